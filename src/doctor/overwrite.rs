//! Whether another tool has changed what etcdform set up. Kubespray's etcd role does, unless it is skipped.

use std::collections::BTreeSet;

use super::{Check, Exam};
use crate::diagnostic::finding::{Code, Remedy};
use crate::observe::HostFacts;
use crate::site::{Disk, MemberState};

pub(super) fn check(exam: &Exam<'_>) -> Check {
    let mut members = exam.members();
    let why_none = match members.iter().all(|(_, member, _)| member.gets_own_unit()) {
        true => "etcdform has not set up or adopted any member yet",
        false => "these members' files are kubeadm's",
    };
    members.retain(|(state, member, facts)| {
        let is_recorded = facts.record.as_ref().is_some_and(|record| record.clusters.contains_key(state.kind.name));
        // A change to one member of another tool's cluster leaves a record on all, but a drop-in only on that one.
        let had_unit = !member.is_unadopted() || facts.has(&facts.systemd(member.kind).isolation_file());
        state.spec.managed && member.gets_own_unit() && member.disk == Disk::Current && is_recorded && had_unit
    });
    let mut findings = Vec::new();
    for (host, _) in exam.hosts() {
        let own = members.iter().filter(|(_, member, _)| member.host.name == host.name);
        let signs: BTreeSet<String> =
            own.flat_map(|(_, member, facts)| signs(member, facts, exam.spec.certificates.managed)).collect();
        if !signs.is_empty() {
            findings.push(
                Code::FilesOverwritten.finding(format!("another tool, probably Kubespray, has overwritten etcdform's files on {}", host.name), Remedy::apply())
                    .details(signs)
                    .hint("run `etcdform apply`; run Kubespray with `--skip-tags etcd` and the variables from `etcdform endpoints --format kubespray`"),
            );
        }
    }
    Check::new("overwrite", "no other tool has replaced a unit or taken over the certificates", findings)
        .skipped_if(members.is_empty(), why_none)
}

fn signs(member: &MemberState, facts: &HostFacts, manages_certificates: bool) -> Vec<String> {
    let layout = &member.host.layout;
    let mut signs = Vec::new();
    if member.is_unadopted() {
        signs.push(format!("{} is not etcdform's", member.runtime.main_path()));
    }
    if !manages_certificates {
        return signs;
    }
    if let Some(folder) = facts.files.get(&layout.cert_dir).filter(|folder| folder.owner != "root") {
        signs.push(format!("{} now belongs to {}", layout.cert_dir, folder.owner));
    }
    // Kubespray's Calico role changes the CA's mode through a hard link, even with the etcd role skipped.
    let path = layout.ca().certificate;
    let in_group = member.user != layout.owner;
    let is_closed = facts.files.get(&path).is_some_and(|ca| {
        let as_group = ca.mode & 0o040 != 0 && (ca.group == member.user || in_group && ca.group == layout.cert_group);
        ca.mode & 0o004 == 0 && ca.owner != member.user && !as_group
    });
    if is_closed && member.user != "root" {
        signs.push(format!("the user {} cannot read {path}, so its members cannot start again", member.user));
    }
    signs
}
