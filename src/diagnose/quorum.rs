//! A cluster without a quorum that starting its members cannot bring back.

use super::{Case, damage};
use crate::diagnostic::finding::{Code, Finding};
use crate::etcd::Peer;
use crate::etcd::last_words::Fatal;
use crate::quote::shell;
use crate::site::{ClusterState, Disk, MemberState};
use crate::spec::KINDS;
use crate::units::{count, list};

/// `None` while a majority still has sound data, or may have it on hosts or disks that are away.
pub(super) fn beyond_starting(case: Case<'_>) -> Option<Finding> {
    let (state, name) = (case.state, case.state.kind.name);
    let hosts = |wanted: &dyn Fn(&MemberState) -> bool| -> Vec<&str> {
        state.members.iter().filter(|member| wanted(member)).map(|member| member.host.name.as_str()).collect()
    };
    let damaged = hosts(&|member| damage(case, member).is_some());
    let sound = hosts(&|member| member.is_established() && !damaged.contains(&member.host.name.as_str()));
    let unreachable = hosts(&|member| member.disk == Disk::Unknown);
    let unmounted = hosts(&|member| member.disk != Disk::Current && member.is_unmounted());
    let (outsiders, voters) = (state.outsiders(), state.known_voters());
    let unborn: Vec<String> = never_started(state).collect();
    let away = unreachable.len() + unmounted.len() + outsiders.iter().filter(|label| !unborn.contains(label)).count();
    let lost: Vec<&str> = damaged.into_iter().chain(unreachable).chain(outsiders.iter().map(String::as_str)).collect();
    let names = lost.join(",");
    let words = if lost.is_empty() { vec!["recover"] } else { vec!["recover", "--lost", &names] };
    // Such a host may well be up, and hold the latest writes.
    let denied = hosts(&|member| case.facts.denied.contains(&member.host.name));
    let recover = |code: Code, message: String| match denied.is_empty() {
        true => code.finding(message, case.command(&words)),
        false => {
            let obstacle = case.facts.obstacle(&denied);
            code.for_person(message, format!("mend {obstacle}, then run `etcdform status`"))
        }
    };

    if sound.len() * 2 > voters {
        return state.has_moved().then(|| {
            let message = format!("every member of {name} has a new address, so they cannot find each other");
            recover(Code::AddressesChanged, message)
        });
    }
    if (sound.len() + away) * 2 > voters || sound.is_empty() && away > 0 {
        return None;
    }
    if sound.is_empty() {
        return Some(no_member_left(case));
    }
    let message = match (sound.len() + unborn.len()) * 2 > voters {
        true => format!("{name} has no quorum, since {} was added as a member and never started", list(unborn)),
        false => format!("{name} has no quorum, and a majority of its members has lost its data"),
    };
    let left = format!("of {}, only {} has sound data", count(voters, "member"), list(sound));
    Some(recover(Code::MajorityLost, message).detail(left))
}

/// The voters that were added and have never run, and so hold no write.
pub(super) fn never_started(state: &ClusterState) -> impl Iterator<Item = String> {
    let has_started = |member: &MemberState| member.peer.as_ref().is_some_and(Peer::has_started);
    // In a cluster that has never served, no member has said that it runs.
    let has_served = state.members.iter().any(has_started);
    let blank =
        state.members.iter().filter(|member| member.disk == Disk::Blank && member.votes && member.peer.is_some());
    let listed = blank.filter(move |member| !has_started(member)).map(|member| member.host.name.clone());
    let unlisted =
        state.unlisted_members.iter().filter(|one| !one.peer.has_started() && !one.peer.is_learner && !one.answers);
    listed.chain(unlisted.map(|one| one.label())).filter(move |_| has_served)
}

/// A member without a quorum still gives a snapshot.
pub(super) fn what_can_be_saved(case: Case<'_>) -> Option<String> {
    let host = &case.state.readable().first().copied()?.host.name;
    Some(format!("before you change anything, `etcdform backup create --out FILE` saves what {host} holds"))
}

/// Those that were put aside beside the members' data, or by `kubeadm upgrade`.
pub(super) fn old_databases(case: Case<'_>) -> Vec<String> {
    let is_restorable = case.state.kind.api_resource.is_none() && case.state.embedded().is_none();
    let of_member = |member: &MemberState| {
        let (host, own) = (member.host.name.clone(), member.storage());
        let is_old = move |path: &&String| {
            let is_anothers =
                KINDS.iter().any(|kind| kind != case.state.kind && path.starts_with(&format!("{}/", kind.data_dir)));
            path.ends_with("/snap/db")
                && **path != own.database()
                && !path.starts_with(&own.staging_dir())
                && !is_anothers
        };
        let paths = case.facts.hosts.get(&host).into_iter().flat_map(|facts| facts.files.keys()).filter(is_old);
        paths.map(move |path| shell(&format!("{host}:{path}")).to_string())
    };
    let places = case.state.members.iter().filter(|_| is_restorable).flat_map(of_member);
    places
        .take(6)
        .map(|place| format!("another database is there, which may be an older copy: `etcdform restore {place} --raw-database --dry-run`"))
        .collect()
}

pub(super) fn no_member_left(case: Case<'_>) -> Finding {
    database_left(case).unwrap_or_else(|| {
        Code::AllDataLost
            .for_person(
                format!("{} has no quorum, and no member has sound data", case.state.kind.name),
                format!("find a backup with `etcdform backup list`, and run `{}`", case.state.kind.restore_command()),
            )
            .details(old_databases(case))
    })
}

pub(super) fn database_left(case: Case<'_>) -> Option<Finding> {
    let revision = |member: &MemberState| {
        let service = case.facts.hosts.get(&member.host.name)?.service(member.kind);
        let is_damaged = service
            .last_words
            .as_ref()
            .is_some_and(|words| matches!(words.fatal, Fatal::DamagedLog | Fatal::OlderDatabase));
        if service.data.owner().is_none() || is_damaged { service.database_revision } else { None }
    };
    // etcd makes an empty database, at revision 1, whenever it is started on a blank folder.
    let holders = case.state.members.iter().filter_map(|member| Some((revision(member).filter(|r| *r > 1)?, member)));
    let (revision, member) = holders.max_by_key(|(revision, _)| *revision)?;
    let (host, database) = (&member.host.name, member.storage().database());
    let message =
        format!("no member of {} has a log that it can start on, but {host} has its database", case.state.kind.name);
    let restore = case.command(&["restore", &format!("{host}:{database}"), "--raw-database"]);
    Some(
        Code::OnlyDatabaseLeft
            .finding(message, restore)
            .detail(format!("it holds revision {revision}; `etcdform backup list` shows whether a backup is newer")),
    )
}
