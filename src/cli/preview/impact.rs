//! What a plan will stop, remove or lose: the first thing that it says, and the last.

use std::collections::BTreeMap;

use indexmap::{IndexMap, IndexSet};

use crate::cli::output::printable;
use crate::host::edit::Edit;
use crate::plan::effects::{Disruption, Loss, Membership, Stop};
use crate::plan::{Change, Consequence, Ending, Plan};
use crate::units::{count, list};

pub const TITLE: &str = "What will stop, be removed or be lost";

/// Whether a person must be told of it ahead of everything else.
pub fn is_felt(disruption: Disruption) -> bool {
    !matches!(disruption, Disruption::Bootstrap | Disruption::Add)
}

fn felt(plan: &Plan) -> BTreeMap<Disruption, Vec<&Change>> {
    let mut felt: BTreeMap<Disruption, Vec<&Change>> = BTreeMap::new();
    for change in plan.shown_changes() {
        for disruption in change.effects().disruptions().into_iter().filter(|disruption| is_felt(*disruption)) {
            felt.entry(disruption).or_default().push(change);
        }
    }
    felt
}

pub fn lines(plan: &Plan) -> Vec<String> {
    let is_outage = |consequence: &&Consequence| matches!(consequence, Consequence::NoQuorum { .. });
    let (outages, others): (Vec<_>, Vec<_>) = plan.consequences.iter().partition(is_outage);
    let mut lines: Vec<String> = outages.into_iter().map(foretold).collect();
    for (disruption, changes) in felt(plan) {
        let mut by_cluster: IndexMap<&str, Vec<&Change>> = IndexMap::new();
        for change in changes {
            let cluster = if disruption == Disruption::Kubelet { None } else { change.cluster() };
            by_cluster.entry(cluster.map_or("", |kind| kind.name)).or_default().push(change);
        }
        lines.extend(by_cluster.iter().filter_map(|(cluster, changes)| sentence(disruption, cluster, changes)));
    }
    let loses_writes = |cluster| format!("{cluster} loses every write that is not in the data that it is rebuilt from");
    lines.extend(rebuilt(plan).into_iter().map(loses_writes));
    let keyless: IndexSet<_> = plan.shown_changes().filter(deletes_key).map(|change| &change.host).collect();
    if !keyless.is_empty() && !plan.consequences.contains(&Consequence::CertificatesDeleted) {
        lines.push(format!("private keys are deleted on {}", list(keyless)));
    }
    lines.extend(others.into_iter().map(foretold));
    lines.iter().map(|line| printable(line)).collect()
}

fn rebuilt(plan: &Plan) -> IndexSet<&'static str> {
    let rebuilds = |change: &&Change| matches!(change.effects().changes_members, Some(Membership::Rebuilt(_)));
    plan.shown_changes().filter(rebuilds).filter_map(|change| Some(change.cluster()?.name)).collect()
}

/// A rotation deletes `ca-next-key.pem` only once it has become `ca-key.pem`.
fn deletes_key(change: &&Change) -> bool {
    let is_key = |path: &str| path.ends_with("-key.pem") && !path.ends_with("/ca-next-key.pem");
    change.edits().iter().any(|edit| matches!(edit, Edit::Delete(path) if is_key(path)))
}

fn foretold(consequence: &Consequence) -> String {
    match consequence {
        Consequence::NoQuorum { cluster } => {
            format!("{cluster} has an outage, because too few members stay for a quorum")
        }
        Consequence::ApiServersDown { hosts, cluster, member_host, until } => {
            format!("the API server on {} uses only {cluster} on {member_host}, and is down {until}", list(hosts))
        }
        Consequence::ClientsCutOff { cluster, clients, has_outage: true } => {
            format!("these clients get no answer until {cluster} serves again: {}", list(clients))
        }
        Consequence::ClientsCutOff { cluster, clients, has_outage: false } => {
            format!("these clients of {cluster} lose their connection to a member that stops: {}", list(clients))
        }
        Consequence::LocksLeftOut { cluster, keys, keeps_present: true } => {
            format!("the clients of {cluster} keep their present locks, and the snapshot's are left out: {keys}")
        }
        Consequence::LocksLeftOut { cluster, keys, keeps_present: false } => {
            format!(
                "the clients of {cluster} may have to take their locks again, as the snapshot's are left out: {keys}"
            )
        }
        Consequence::LocksHandedBack { cluster, keys } => {
            format!("these locks in {cluster} go back to their holders of then: {keys}")
        }
        Consequence::UsersShutOut { cluster, who } => {
            format!("{cluster} gets the snapshot's users and passwords back, which may shut out {who}")
        }
        Consequence::OldCaClientsShutOut { clients } => {
            format!("these clients are shut out unless they have a certificate from the new CA: {}", list(clients))
        }
        Consequence::Revoked { certificates } => {
            format!("these certificates are shut out for good: {}", certificates.join(", "))
        }
        Consequence::SuperiorCasDropped { cas } => {
            format!("clients are shut out if their certificates are from another CA under {}", list(cas))
        }
        Consequence::Authentication { cluster, is_on: true } => {
            format!("{cluster} shuts out every client without a user")
        }
        Consequence::Authentication { cluster, is_on: false } => {
            format!("{cluster} stops asking for a login, so every client can use every key")
        }
        Consequence::PasswordsEnd { cluster, users } => {
            format!("in {cluster}, the present password stops working for {}", list(users))
        }
        Consequence::RightsWithdrawn { cluster, users } => {
            format!("in {cluster}, rights are taken from {}", list(users))
        }
        Consequence::PatroniNeedsRestart { clients } => {
            format!(
                "Patroni before 4.1.1 may lose its primary, and not log in again until it restarts: {}",
                list(clients)
            )
        }
        Consequence::LoginNeededForMore { cluster } => format!(
            "{cluster} then asks for a login to list its members or use leases, which breaks Patroni before 4.1.1"
        ),
        Consequence::LeftOut { cluster, hosts } => {
            format!("{cluster} goes on without {}, which must stay off or be wiped", list(hosts))
        }
        Consequence::PlainListenersClose { cluster } => format!("{cluster} stops accepting plain HTTP clients"),
        Consequence::CertificatesDeleted => "the CA and the certificates on the hosts are deleted for good".to_owned(),
        Consequence::RestartsAfterPause { cluster, purpose } => {
            format!("after the pause, {cluster} restarts on every member, {purpose}")
        }
        Consequence::ApiServersRestartAfterPause { hosts } => {
            format!("after the pause, the API server restarts on {}", list(hosts))
        }
        Consequence::OldCaEndsAfterPause => {
            "after the pause, every certificate from the old CA stops working".to_owned()
        }
    }
}

fn sentence(disruption: Disruption, cluster: &str, changes: &[&Change]) -> Option<String> {
    let places: IndexSet<&String> = changes.iter().map(|change| &change.host).collect();
    let hosts = list(&places);
    let all_stop = changes.iter().any(|change| change.effects().stops == Some(Stop::WholeCluster));
    Some(match disruption {
        Disruption::Restart if changes.len() > places.len() => {
            format!("{cluster} restarts on {hosts}, {} times in all", changes.len())
        }
        Disruption::Restart => format!("{cluster} restarts on {hosts}"),
        Disruption::Stop if all_stop => format!("{cluster} stops serving altogether, as it stops on {hosts}"),
        Disruption::Stop => format!("{cluster} stops on {hosts}"),
        Disruption::Pause => format!("{cluster} answers nothing for a while on {hosts}, one at a time"),
        Disruption::Remove => format!("the member of {cluster} is removed on {hosts}"),
        Disruption::Discard(Loss::History) => format!("{cluster} loses the earlier values of its keys"),
        Disruption::Discard(Loss::Values) => format!("{cluster} loses the present values of the overwritten keys"),
        Disruption::Discard(Loss::NewerFormat) => format!("{cluster} loses what only its present version can store"),
        Disruption::Discard(Loss::SetAside) => format!("the present data of {cluster} is set aside on {hosts}"),
        Disruption::Discard(Loss::Unused) => {
            format!("the restored data of {cluster}, which has never served, is deleted on {hosts}")
        }
        Disruption::Discard(Loss::Purge) => format!("the data of {cluster} is deleted for good on {hosts}"),
        Disruption::ApiServer => format!("the API server restarts on {hosts}"),
        Disruption::Trust => format!("the trusted CAs change on {hosts}"),
        Disruption::Disconnect => {
            format!("{cluster} closes the connections that may have a revoked certificate; other clients connect again")
        }
        Disruption::UserRemoval => {
            format!("these users are removed: {}", list(changes.iter().map(|change| change.describe().1)))
        }
        Disruption::RequestsHeld => {
            format!(
                "if the leadership of {cluster} moves, an nftables table on each member delays requests by up to 3 s"
            )
        }
        Disruption::Kubelet => {
            format!("the kubelet on {hosts} may be restarted, or have its connections to the API server closed")
        }
        Disruption::SnapshotsMoved => format!("the snapshots on {hosts} move to a member that stays"),
        Disruption::Command => format!("your own commands run on {hosts}, and may do anything"),
        Disruption::Bootstrap | Disruption::Add => return None,
    })
}

/// What the plan and the consent to it hold for.
pub fn subject(plan: &Plan) -> Option<String> {
    let names = plan.subject.names();
    (!names.is_empty() && !plan.is_empty()).then(|| format!("In this plan, {}.", names.join(", ")))
}

/// The last line, which agrees with the exit code.
pub fn summary(plan: &Plan) -> String {
    let hosts: IndexSet<&String> = plan.shown_changes().map(|change| &change.host).collect();
    let left = if !plan.left_undone.is_empty() {
        Some(format!("{} to mend", count(plan.left_undone.len(), "error")))
    } else if plan.upgrade_due {
        Some("an upgrade pending".to_owned())
    } else if matches!(plan.ending, Ending::Paused(_)) {
        Some("a pause for you to act".to_owned())
    } else {
        (hosts.is_empty() && !plan.closes_plain_listeners.is_empty()).then(|| "a plain listener still open".to_owned())
    };
    let digest = plan.digest();
    if hosts.is_empty() {
        return match left {
            Some(left) => format!("Nothing for this command to change, with {left}. Digest {digest}"),
            None => format!("No changes. Digest {digest}"),
        };
    }
    let felt = felt(plan);
    let stops =
        [Disruption::Restart, Disruption::Stop, Disruption::ApiServer].iter().any(|stop| felt.contains_key(stop));
    let foretells = |is: fn(&Consequence) -> bool| plan.consequences.iter().any(is);
    let has_outage = foretells(|consequence| matches!(consequence, Consequence::NoQuorum { .. }));
    let restarts_later = foretells(|consequence| matches!(consequence, Consequence::RestartsAfterPause { .. }));
    let rebuilds = !rebuilt(plan).is_empty();
    let said = |(holds, words): (bool, &str)| holds.then(|| words.to_owned());
    let first = [(!stops && !restarts_later && !rebuilds, "no restarts"), (has_outage, "an outage")].map(said);
    let last = [(rebuilds, "later writes lost"), (restarts_later, "restarts in a later stage")].map(said);
    let tallies = felt.iter().map(|(disruption, changes)| tally(*disruption, changes));
    let told: Vec<String> = first.into_iter().chain(tallies).chain(last).chain([left]).flatten().collect();
    let (changes, hosts) = (count(plan.shown_changes().count(), "change"), count(hosts.len(), "host"));
    format!("Plan: {changes} on {hosts}, {}. Digest {digest}", told.join(", "))
}

fn tally(disruption: Disruption, changes: &[&Change]) -> Option<String> {
    let members: IndexSet<_> =
        changes.iter().map(|change| (&change.host, change.cluster().map(|kind| kind.name))).collect();
    let members = count(members.len(), "member");
    Some(match disruption {
        Disruption::Restart => count(changes.len(), "restart"),
        Disruption::Stop => format!("{members} stopped"),
        Disruption::Pause => format!("{members} paused"),
        Disruption::Remove => format!("{members} removed"),
        Disruption::Discard(Loss::History) => "history dropped".to_owned(),
        Disruption::Discard(Loss::Values) => "live keys overwritten".to_owned(),
        Disruption::Discard(Loss::NewerFormat) => "storage downgraded".to_owned(),
        Disruption::Discard(Loss::SetAside) => format!("the data of {members} set aside"),
        Disruption::Discard(Loss::Unused) => format!("the restored data of {members} deleted"),
        Disruption::Discard(Loss::Purge) => format!("the data of {members} deleted"),
        Disruption::ApiServer => count(changes.len(), "API server restart"),
        Disruption::Trust => "the trusted CAs changed".to_owned(),
        Disruption::Disconnect => "connections closed".to_owned(),
        Disruption::UserRemoval => format!("{} removed", count(changes.len(), "user")),
        Disruption::SnapshotsMoved => "snapshots moved".to_owned(),
        Disruption::Command => format!("{} of your own", count(changes.len(), "command")),
        Disruption::Bootstrap | Disruption::Add | Disruption::RequestsHeld | Disruption::Kubelet => return None,
    })
}
