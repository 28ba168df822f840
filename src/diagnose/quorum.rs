//! A cluster without a quorum that starting its members cannot bring back.

use super::{Case, damage};
use crate::diagnostic::finding::{Code, Finding};
use crate::etcd::last_words::Fatal;
use crate::site::{Disk, MemberState};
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
    let away = unreachable.len() + unmounted.len() + outsiders.len();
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
    let message = format!("{name} has no quorum, and a majority of its members has lost its data");
    let left = format!("of {}, only {} has sound data", count(voters, "member"), list(sound));
    Some(recover(Code::MajorityLost, message).detail(left))
}

pub(super) fn no_member_left(case: Case<'_>) -> Finding {
    database_left(case).unwrap_or_else(|| {
        Code::AllDataLost.for_person(
            format!("{} has no quorum, and no member has sound data", case.state.kind.name),
            format!("find a backup with `etcdform backup list`, and run `{}`", case.state.kind.restore_command()),
        )
    })
}

pub(super) fn database_left(case: Case<'_>) -> Option<Finding> {
    let revision = |member: &MemberState| {
        let service = case.facts.hosts.get(&member.host.name)?.service(member.kind);
        let is_damaged = service.last_words.as_ref().is_some_and(|words| words.fatal == Fatal::DamagedLog);
        if service.data.owner().is_none() || is_damaged { service.database_revision } else { None }
    };
    // etcd makes an empty database, at revision 1, whenever it is started on a blank folder.
    let holders = case.state.members.iter().filter_map(|member| Some((revision(member).filter(|r| *r > 1)?, member)));
    let (revision, member) = holders.max_by_key(|(revision, _)| *revision)?;
    let (host, database) = (&member.host.name, member.storage().database());
    let message = format!("no member of {} has its log, but {host} has its database", case.state.kind.name);
    let restore = case.command(&["restore", &format!("{host}:{database}"), "--raw-database"]);
    Some(Code::OnlyDatabaseLeft.finding(message, restore).detail(format!("it holds revision {revision}")))
}
