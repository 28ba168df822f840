//! Keeps each host's record in step with what is known.

use std::collections::BTreeSet;

use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::etcd::Url;
use crate::host::record::{ClusterRecord, MemberAddress};
use crate::observe::{Address, Mounts};
use crate::plan::draft::Draft;
use crate::refusal::Refusal;
use crate::site::veto::Disputed;
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState};
use crate::spec::Host;

/// Before a host gets a unit, so that the unit is never mistaken for the trace of a lost cluster.
pub fn before_configuring(draft: &mut Draft<'_>, state: &ClusterState, member: &MemberState) {
    if member.disk == Disk::Current {
        return;
    }
    let why = if state.lifecycle == Lifecycle::Live {
        format!("the ID of {}", state.kind.name)
    } else {
        format!("the initial members of {}", state.kind.name)
    };
    draft.edit(&member.host.name, |files| {
        files.amend_record(&why, |record| {
            let cluster = record.cluster(state.kind.name);
            identify(cluster, state);
            cluster.held = member.held;
        });
    });
}

fn identify(record: &mut ClusterRecord, state: &ClusterState) {
    record.id = Some(state.lineage.id);
    record.superseded.clone_from(&state.records.superseded);
    record.evicted.clone_from(&state.records.evicted);
    record.parted_at.clone_from(&state.records.parted_at);
    (record.rebuild, record.restored_to) = (None, state.records.restored_to);
    record.regrowing =
        state.records.regrowing && state.members.iter().any(|member| member.needs_joining() && !member.held);
    record.bootstrap =
        if let Lifecycle::Bootstrapping(bootstrap) = &state.lifecycle { Some(bootstrap.clone()) } else { None };
}

pub fn outcome(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for state in draft.clusters()?.iter().filter(|state| state.lifecycle == Lifecycle::Live && state.quorum().holds()) {
        super::latest::note_end_of_restore(draft, state);
        super::alarms::end_corrupt_if_they_agree(draft, state);
        let silent =
            state.members.iter().filter(|member| member.is_established() && member.liveness == Liveness::Silent);
        for host in silent.map(|member| &member.host.name) {
            let message = format!("{} runs on {host} but is not serving", state.kind.name);
            draft.warn(Diagnostic::new(message).hint("see `etcdform doctor`"));
        }
    }
    everywhere(draft);
    super::clients::share_issued(draft);
    let forgotten = diagnose::forgotten_revocations(draft.given.spec, draft.given.facts, &draft.site);
    forgotten.into_iter().for_each(|finding| draft.warn(finding));
    if draft.selected().first().is_some_and(|state| state.kind.api_resource.is_none()) {
        super::kubeadm::keep_config_in_step(draft, Default::default());
    }
    Ok(())
}

/// Client hosts too, so that a cluster is remembered when all its members have been wiped.
pub fn everywhere(draft: &mut Draft<'_>) {
    let clusters: Vec<ClusterState> =
        draft.selected().into_iter().filter(|state| state.lifecycle == Lifecycle::Live).collect();
    let (retired, is_idle) = (draft.site.retired_cas.clone(), draft.site.operation.is_none());
    let site = &draft.given.spec.site;
    let is_wanted = |host: &&Host| {
        let is_open = draft.allows(&host.name)
            && !draft.site.is_disputed(&host.name, Disputed::Record)
            && !draft.site.is_foreign(&host.name);
        (host.is_member || host.is_client) && !clusters.is_empty() && is_open
    };
    for host in draft.given.spec.hosts.iter().filter(is_wanted).collect::<Vec<_>>() {
        draft.edit(&host.name, |files| {
            let mounts = files.facts.mounts.clone();
            files.amend_record(
                if host.is_member { "the clusters' IDs and members" } else { "the clusters' IDs" },
                |record| {
                    record.retired_cas.clone_from(&retired);
                    record.operation.take_if(|_| is_idle);
                    for state in &clusters {
                        let cluster = record.cluster(state.kind.name);
                        identify(cluster, state);
                        if let Some(member) = state.member(&host.name) {
                            cluster.held = member.held;
                            list_members(cluster, state);
                            note_mounts(cluster, member, &mounts);
                            cluster.former_members.clone_from(&state.records.former_members);
                            cluster.latest.clone_from(&state.records.latest);
                            cluster.endpoints.clear();
                        } else if state.quorum().holds() {
                            cluster.endpoints = endpoints(state);
                        }
                    }
                },
            );
            for state in
                clusters.iter().filter(|state| state.member(&host.name).is_some_and(MemberState::is_established))
            {
                super::backup_policy::note_origin(files, site, &host.name, state.kind);
            }
        });
    }
}

/// Loopback would lead a client host to itself.
fn endpoints(state: &ClusterState) -> BTreeSet<Address> {
    let urls = state.client_endpoints().into_iter().filter_map(|url| Url::parse(&url));
    urls.filter(|url| !url.is_loopback()).map(|url| url.address()).collect()
}

/// So that a disk which is not mounted is never taken for a wiped one.
fn note_mounts(record: &mut ClusterRecord, member: &MemberState, mounts: &Mounts) {
    if member.is_established() && member.problem.is_none() {
        let storage = member.storage();
        let under = storage
            .folders()
            .filter_map(|folder| Some((folder.clone(), mounts.under.get(folder)?.mount_point.clone())));
        record.mounts = under.filter(|(_, point)| point != "/").collect();
    }
}

fn list_members(record: &mut ClusterRecord, state: &ClusterState) {
    let mut known = state.records.members.clone();
    for member in &state.members {
        let (name, ssh) = (&member.host.name, &member.host.ssh);
        if member.is_established() {
            let peer_url = member.old_peer_url().unwrap_or_else(|| member.addresses.peer_url.clone());
            known.insert(
                name.clone(),
                MemberAddress { name: member.name.clone(), peer_url, ssh_host: ssh.host.clone(), ssh_port: ssh.port },
            );
        } else if state.has_member_list && member.peer.is_none() {
            known.remove(name);
        }
    }
    // A host that the inventory renamed is not one that it dropped.
    known.retain(|host, address| {
        let is_same = |member: &MemberState| {
            let ssh = &member.host.ssh;
            member.is_established() && ssh.host == address.ssh_host && ssh.port == address.ssh_port
        };
        state.member(host).is_some() || !state.members.iter().any(is_same)
    });
    // A host that was away may still list one that has since been removed.
    let is_listed = |host: &String| {
        state.member(host).is_some_and(|member| member.votes)
            || state.unlisted_members.iter().any(|unlisted| unlisted.host.as_ref() == Some(host))
    };
    known.retain(|host, _| !state.records.removed.contains(host) || is_listed(host));
    record.removed = state.records.removed.iter().filter(|host| !known.contains_key(*host)).cloned().collect();
    record.members = known;
}
