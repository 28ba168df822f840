//! Whether a process that looks like etcd may be believed. Any user can start one, with any name and any settings.

use crate::observe::{Candidate, Supervisor};
use crate::runtime::{Runtime, systemd::Systemd};
use crate::spec::KINDS;

/// True if it has a member's database open, or if root arranged for it to run. Only such a process gives settings,
/// paths or programs. `main_pids` are those of the members' own units. `is_placed` says that the host has a member's data
/// or unit where it was looked for.
pub(super) fn is_attested(candidate: &Candidate, main_pids: &[u32], is_placed: bool) -> bool {
    let process = &candidate.process;
    if !candidate.databases.is_empty() || main_pids.contains(&process.pid) {
        return true;
    }
    match &process.supervisor {
        Supervisor::Runtime | Supervisor::StaticPod => true,
        Supervisor::Container => !process.is_workload,
        Supervisor::OtherUnit(name) if KINDS.iter().any(|kind| Systemd::of(kind).service() == *name) => true,
        Supervisor::OtherUnit(_) => is_the_units_own(candidate) || !is_placed && runs_as_its_unit(candidate),
        Supervisor::Unknown => false,
    }
}

/// sshd's unit and cron's also hold whatever their users start.
fn is_the_units_own(Candidate { process, in_unit, .. }: &Candidate) -> bool {
    let launchers = process.origin.iter().flat_map(|origin| &origin.launchers);
    launchers.chain([&process.pid]).any(|pid| Some(*pid) == in_unit.main_pid)
}

/// It may be a member under a supervisor of its own, or just as well a job of some service. So it counts only towards
/// finding the data, and from then on must have that open.
fn runs_as_its_unit(Candidate { in_unit, .. }: &Candidate) -> bool {
    matches!(in_unit.uids[..], [own, main] if own == main && main != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_root_arranged_or_what_holds_the_data_is_believed() {
        let (id, pod) = ("ab".repeat(32), "c1".repeat(16));
        let in_a_pod = format!("kubepods-pod{pod}.slice/cri-containerd-{id}.scope");
        for (about, expected) in [
            ("cgroup 0::/system.slice/kv.service\nmain 9".to_owned(), true),
            ("cgroup 0::/system.slice/kv.service\nmain 8\nuid 70\nuid 70".to_owned(), true),
            ("cgroup 0::/system.slice/etcd.service\nmain 8\nuid 70\nuid 0".to_owned(), true),
            ("cgroup 0::/user.slice/session-1.scope\nholds /var/lib/etcd/member/snap/db".to_owned(), true),
            (format!("cgroup 0::/kubepods.slice/{in_a_pod}"), true),
            (format!("cgroup 0::/system.slice/docker-{id}.scope"), true),
            ("cgroup 0::/system.slice/ssh.service\nmain 8\nuid 1000\nuid 0".to_owned(), false),
            ("cgroup 0::/system.slice/ssh.service\nmain 8\nuid 0\nuid 0".to_owned(), false),
            ("cgroup 0::/user.slice/session-1.scope".to_owned(), false),
            ("cgroup 0::/user.slice/user@1000.service/etcd.service\nmain 9".to_owned(), false),
            (format!("cgroup 0::/user.slice/user@1000.service/{in_a_pod}"), false),
            (format!("cgroup 0::/user.slice/user@1000.service/docker-{id}.scope"), false),
            (format!("cgroup 0::/kubepods.slice/kubepods-pod0a1b2c3d_0a1b.slice/crio-{id}.scope"), false),
        ] {
            let candidate = Candidate::read(9, &about, "etcd\x01", "").unwrap();
            assert_eq!(is_attested(&candidate, &[], false), expected, "{about}");
        }
    }

    #[test]
    fn a_services_job_is_a_stranger_where_a_member_is_known() {
        let job =
            Candidate::read(9, "cgroup 0::/system.slice/ci.service\nmain 8\nuid 70\nuid 70", "etcd\x01", "").unwrap();
        assert!(!is_attested(&job, &[], true));
    }
}
