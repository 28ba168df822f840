//! Whether the members' disks are large enough and fast enough.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;

use super::{Check, Exam, NO_MEMBER};
use crate::diagnose;
use crate::diagnostic::finding::{Code, Finding};
use crate::host::shell::DATA;
use crate::script::call;
use crate::units::bytes;

/// etcd's makers ask that the log be synced within this time.
const SLOW: Duration = Duration::from_millis(10);
const SAMPLES: usize = 21;
const DEADLINE: Duration = Duration::from_secs(60);

pub(super) fn space(exam: &Exam<'_>) -> Check {
    let (mut findings, mut least) = (Vec::new(), None::<u64>);
    for (state, member, facts) in exam.members() {
        if let Some(fault) = diagnose::storage_fault(member, facts) {
            findings.push(fault);
            continue;
        }
        let (host, cluster) = (&member.host.name, state.kind.name);
        // The rest of the quota for growth, and the size of the database for the copy that defragmenting makes.
        let room = member.quota.unwrap_or(member.spec.settings.quota_backend_bytes).max(state.db_size());
        let needs = [
            (
                member.spec.data_dir.clone(),
                room,
                "to reach its quota and be defragmented",
                "lower etcd_quota_backend_bytes",
            ),
            (member.host.layout.backup_dir(), state.db_size(), "for a snapshot", "move etcd_backup_prefix"),
        ];
        for (folder, needed, purpose, remedy) in needs {
            let Some(&free) = facts.free.get(&folder) else { continue };
            least = Some(least.map_or(free, |least| least.min(free)));
            if free < needed {
                let message = format!(
                    "{folder} on {host} has {} free, and {cluster} needs {} {purpose}",
                    bytes(free),
                    bytes(needed)
                );
                findings.push(Code::LowSpace.for_person(message, format!("free some space, or {remedy}")));
            }
        }
    }
    Check::new("space", format!("at least {} free for data and snapshots", bytes(least.unwrap_or(0))), findings)
        .skipped_if(least.is_none(), NO_MEMBER)
}

pub(super) async fn latency(exam: &Exam<'_>) -> Check {
    let on_host = async |host: &String| {
        // A disk that is full, read-only or not mounted has a finding already.
        let members = exam.members().into_iter().filter(|(_, member, facts)| {
            member.host.name == *host && !member.is_unmounted() && diagnose::storage_fault(member, facts).is_none()
        });
        let members = members.map(|(_, member, _)| member);
        let folders: BTreeSet<String> = members
            .map(|member| member.storage().separate_wal.unwrap_or_else(|| member.spec.data_dir.clone()))
            .collect();
        let mut medians = Vec::new();
        // One after another, since they may share a disk.
        for folder in folders {
            medians.push(measure(exam, host, &folder).await);
        }
        medians
    };
    let hosts = exam.hosts();
    let writable = hosts.iter().filter(|(_, facts)| facts.is_root);
    let outcomes = join_all(writable.map(|(host, _)| on_host(&host.name))).await.concat();
    let slowest = outcomes.iter().flatten().max().copied();
    let passed = format!("a write is synced in {} on the slowest disk", milliseconds(slowest.unwrap_or_default()));
    Check::new("fsync", passed, outcomes.into_iter().filter_map(Result::err)).skipped_if(slowest.is_none(), NO_MEMBER)
}

async fn measure(exam: &Exam<'_>, host: &str, folder: &str) -> Result<Duration, Finding> {
    let unmeasured = |why: &str| {
        let message = format!("the disk under {folder} on {host} could not be timed");
        Code::DiskError.for_person(message, "check that it is mounted, writable and not full").detail(why)
    };
    let said = exam.fleet.run(host, &call!(DATA, "time_syncs", folder, SAMPLES), DEADLINE).await;
    let said = said.map_err(|error| unmeasured(&error.diagnostic.message))?;
    let median = median(&String::from_utf8_lossy(&said)).ok_or_else(|| unmeasured("dd gave no times"))?;
    if median <= SLOW {
        return Ok(median);
    }
    let (took, wanted) = (milliseconds(median), milliseconds(SLOW));
    let message = format!("syncing a write under {folder} on {host} takes {took}, and etcd needs {wanted} or less");
    let finding = Code::SlowDisk.for_person(message, "give etcd an SSD that nothing else writes to");
    Err(finding.detail("a slow disk causes timeouts and needless elections"))
}

/// Reads lines such as `2300 bytes (2.3 kB, 2.2 KiB) copied, 0.0012 s, 1.9 MB/s`.
fn median(said: &str) -> Option<Duration> {
    let time = |line: &str| {
        let seconds = line.split_once("copied, ")?.1.split(' ').next()?;
        Duration::try_from_secs_f64(seconds.parse().ok()?).ok()
    };
    let mut times: Vec<Duration> = said.lines().filter_map(time).collect();
    times.sort();
    times.get(times.len() / 2).copied()
}

fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1000.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_one_stall_and_lines_that_are_not_times() {
        let line = |seconds| format!("1+0 records out\n2300 bytes (2.3 kB) copied, {seconds} s, 1 MB/s\n");
        let said = ["9", "5e-05", "0.002", "-1", "inf"].map(line).concat();
        assert_eq!(median(&said), Some(Duration::from_millis(2)));
        assert_eq!(median("1+0 records out\n"), None);
    }
}
