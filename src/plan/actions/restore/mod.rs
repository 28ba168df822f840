//! `restore`: bootstraps a new cluster on one snapshot, in place of whatever the hosts hold.
//!
//! Every member's new data is made while the old cluster still serves. Then all stop, all swap their data, and all
//! start. From the first stop until all serve, the record keeps every other command away.

mod downgrade;
mod encryption;
mod locks;
mod logins;
mod origin;
mod revision;
mod warnings;

use std::collections::BTreeSet;

use self::revision::{bump, can_bump, next_revision};
use self::warnings::{loss, note_new_installation, resumption, warn};
use super::snapshot::{self, Retention};
use super::{adoption, api_servers, certificates, check, configure, install, latest, lost, record, starting_ca};
use crate::diagnostic::Diagnostic;
use crate::etcd::Id;
use crate::host::paths::Storage;
use crate::host::rebuild::{Rebuild, Restoration, Undo};
use crate::host::record::{Bootstrap, InitialMember, Latest};
use crate::observe::{Health, HostFacts, Offered};
use crate::plan::draft::{Draft, Rebuilding};
use crate::plan::{ClusterOp, InitialCheck, Repair, render};
use crate::quote::shell;
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::runtime::staging::{Staging, Unpacking, vital_settings};
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState, settings};
use crate::spec::Identity;
use crate::units::bytes;
use crate::version::Version;

/// Three log files of 64 MB during the trial, and room to spare.
const SPARE_ROOM: u64 = 256 << 20;

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let Some(offered) = &draft.given.facts.disaster.snapshot else {
        return Err(Reason::Usage
            .refuse("the action restore needs a snapshot")
            .hint("run `etcdform restore SNAPSHOT`"));
    };
    let Some(state) = draft.selected().into_iter().next() else {
        return Err(Reason::Usage
            .refuse("the inventory has etcdform manage only the certificates")
            .hint("set etcd_cluster_setup: true"));
    };
    lost::check_names(draft)?;
    let gone = lost::require_named(draft, &state, "restoring")?;
    origin::require_own(draft, &state, offered)?;
    let members = participants(&state);
    require_manifests(&state, &members)?;
    let resumed = resumable(draft, &state, &members, offered);
    let restoration = resumed.clone().unwrap_or_else(|| begin(draft, &state, &members, offered));
    logins::mind_other_users(draft, &state, offered);
    // An earlier stage of this very run finished it.
    let resumed_earlier = draft
        .baseline()
        .cluster(state.kind)
        .and_then(unfinished)
        .filter(|begun| begun.sha256 == offered.sha256)
        .cloned();
    let mut own = [&restoration].into_iter().chain(&resumed_earlier);
    if state.lifecycle == Lifecycle::Live && own.any(|own| state.lineage.id == own.bootstrap.cluster_id()) {
        draft.rebuild = Rebuilding::Done;
        return Ok(());
    }
    draft.rebuild = Rebuilding::Planned;
    super::revocation::recall(draft);
    check_version(draft, offered, restoration.version)?;
    // Once some member has the data, nothing may stand in the way of finishing.
    if resumed.is_none() {
        members.iter().try_for_each(|member| require_known_settings(draft, member))?;
        logins::require_own_works(draft, &state, offered)?;
        encryption::require_readable(draft, &state, offered)?;
    }
    // A member that has the data may have other entries at the very places where these locks would go.
    let holders = if resumed.is_none() { locks::holders(&state, &restoration) } else { Vec::new() };
    locks::foretell(draft, &state, offered, &restoration, !holders.is_empty());
    draft.warn(if resumed.is_some() { resumption(&state, offered) } else { loss(&state, offered) });
    warn(draft, &state, offered, &restoration, &gone);
    let new_ca = starting_ca::is_needed(draft, offered)?;

    note_new_installation(draft);
    latest::begin(draft, &state, Latest::RESTORE, draft.given.request.snapshot.as_ref(), &offered.name);
    let mut way_back = None;
    // Another tool may have installed no etcdctl, which that snapshot takes.
    for member in &members {
        if adoption::is_opaque(member, draft.host(&member.host.name)?) {
            install::release(draft, &member.host, member.version)?;
        }
    }
    draft.flush();
    if resumed.is_none() && serves(&state) {
        way_back = snapshot::prepare(draft, &state, "the restore", None, Retention::BeforeRestore)?;
    }
    // It is taken while the new data is made, unless room is short or the hosts' certificates are about to change.
    let is_cramped = |donor: &str| {
        let free = state.member(donor).and_then(|member| draft.hosts.get(donor)?.free.get(&member.spec.data_dir));
        free.is_some_and(|free| *free < room_for(offered).saturating_add(state.db_size().saturating_mul(3)))
    };
    let first = way_back.take_if(|snapshot| new_ca || is_cramped(&snapshot.host));
    first.into_iter().for_each(|snapshot| snapshot::queue(draft, snapshot));
    // A live cluster stays open to other commands until its replacement is ready. Blank hosts do not, or
    // `apply` would bootstrap an empty one.
    if state.lifecycle != Lifecycle::Live {
        remember(draft, &state, &restoration);
    }
    let restored: BTreeSet<String> = members
        .iter()
        .filter(|member| holds(draft, member, &restoration))
        .map(|member| member.host.name.clone())
        .collect();
    let lost = &draft.given.request.lost;
    draft.update_cluster(&state, |state| await_restore(state, &restoration, &restored, lost));
    let issue = if new_ca { certificates::issue_under_new_ca } else { issue_under_old_ca };
    for action in [check::hosts, install::users, install::releases, issue] {
        action(draft)?;
        draft.flush();
    }
    way_back.into_iter().for_each(|snapshot| snapshot::queue_beside(draft, snapshot));
    replace_data(draft, &draft.current(&state), &restoration, offered, holders)?;
    launch(draft, &draft.current(&state), &restoration, offered)?;
    advise_on_others(draft, &state);
    Ok(())
}

/// A host that kubeadm has not set up joins through kubeadm afterwards.
fn participants(state: &ClusterState) -> Vec<&MemberState> {
    state.members.iter().filter(|member| member.disk != Disk::Unknown && !member.lacks_manifest()).collect()
}

/// A member whose manifest was only moved away would bring the old cluster's data back with it.
fn require_manifests(state: &ClusterState, participants: &[&MemberState]) -> Result<(), Refusal> {
    let mut with_data = state.members.iter().filter(|member| member.disk == Disk::Current);
    with_data.try_for_each(|member| super::kubeadm::require_manifest(state, member))?;
    match state.members.iter().find(|member| member.lacks_manifest()) {
        Some(member) if participants.is_empty() => Err(Reason::KubeadmsJob
            .refuse(format!("no host has a manifest for {}, so nothing could run the restored data", state.kind.name))
            .hint(format!(
                "on {}, put /etc/kubernetes/pki back and run `kubeadm init --config FILE`; then restore",
                member.host.name
            ))),
        _ => Ok(()),
    }
}

fn unfinished(state: &ClusterState) -> Option<&Restoration> {
    if let Some(Rebuild::Restore(restoration)) = &state.records.rebuild { Some(restoration) } else { None }
}

fn held_cluster(draft: &Draft<'_>, member: &MemberState) -> Option<Id> {
    Some(draft.hosts.get(&member.host.name)?.service(member.kind).data.owner()?.cluster)
}

fn holds(draft: &Draft<'_>, member: &MemberState, restoration: &Restoration) -> bool {
    held_cluster(draft, member) == Some(restoration.bootstrap.cluster_id())
}

/// An unfinished restore of this snapshot onto these hosts, once it has replaced some member's data.
/// Until then the old cluster may have served more, so the revision is chosen again. Likewise if it serves once more.
fn resumable(
    draft: &Draft<'_>,
    state: &ClusterState,
    members: &[&MemberState],
    offered: &Offered,
) -> Option<Restoration> {
    let begun = unfinished(state).filter(|begun| begun.sha256 == offered.sha256)?;
    if state.has_member_list && begun.replaces.contains(&state.lineage.id) {
        return None;
    }
    let initial_members: BTreeSet<_> = begun.bootstrap.initial_members.iter().map(|f| (&f.host, &f.peer_url)).collect();
    let present: BTreeSet<_> = members.iter().map(|member| (&member.host.name, &member.addresses.peer_url)).collect();
    (initial_members == present && members.iter().any(|member| holds(draft, member, begun))).then(|| begun.clone())
}

fn begin(draft: &Draft<'_>, state: &ClusterState, members: &[&MemberState], offered: &Offered) -> Restoration {
    let (given, earlier) = (draft.given, unfinished(state));
    let initial_member = |member: &&MemberState| InitialMember {
        host: member.host.name.clone(),
        name: member.name.clone(),
        peer_url: member.addresses.peer_url.clone(),
    };
    let token = format!("{}-{}", state.kind.name, given.seed.nonce);
    let bootstrap = Bootstrap { token, initial_members: members.iter().map(initial_member).collect() };

    let mut replaces: BTreeSet<Id> = members.iter().filter_map(|member| held_cluster(draft, member)).collect();
    replaces
        .extend(state.records.ids.iter().copied().chain(state.records.bootstraps.iter().map(Bootstrap::cluster_id)));
    replaces.extend(earlier.iter().flat_map(|e| e.replaces.iter().copied().chain([e.bootstrap.cluster_id()])));
    replaces.remove(&bootstrap.cluster_id());

    // Clients may have been served by any cluster that answers at these addresses.
    let probes = given.facts.clusters.get(state.kind.name).into_iter().flat_map(|cluster| &cluster.probes);
    let reported = probes.filter_map(|probe| Some(probe.report()?.status.revision));
    let recorded =
        [Some(offered.contents.revision()), state.records.restored_to, earlier.map(|earlier| earlier.revision)];
    let highest = reported.chain(recorded.into_iter().flatten()).max().unwrap_or(0);

    // A later patch release is worth taking if only it can move the revision.
    let patched = state.spec.version.filter(|wanted| wanted.series() == state.version.series() && can_bump(*wanted));
    Restoration {
        again: format!("etcdform restore {}{}", shell(&offered.name), lost::options(draft)),
        snapshot: offered.name.clone(),
        sha256: offered.sha256.clone(),
        bootstrap,
        version: patched.filter(|_| !can_bump(state.version)).unwrap_or(state.version),
        revision: next_revision(highest, given.facts.now),
        replaces,
        ends_leases: !given.request.keep_leases,
        // Some releases wait for a token's index even while authentication is off.
        moves_index: offered.contents.has_authentication || is_authenticating(draft, offered),
        undo: undo(draft, state, members),
        former_members: origin::former_members(draft, state, offered),
    }
}

/// A restore that takes over from another has the same old data to go back to, as long as that one has replaced none.
fn undo(draft: &Draft<'_>, state: &ClusterState, members: &[&MemberState]) -> Undo {
    let is_untouched =
        |earlier| state.records.no_way_back.is_none() && members.iter().all(|member| !holds(draft, member, earlier));
    let (mark, is_final) = match &state.records.rebuild {
        Some(Rebuild::Restore(earlier)) => (Some(&earlier.undo.mark), !is_untouched(earlier)),
        Some(Rebuild::Recover(_)) => (None, state.records.no_way_back.is_some()),
        None => (None, false),
    };
    let mark = mark.filter(|mark| !mark.is_empty()).unwrap_or(&draft.given.seed.nonce);
    Undo { mark: mark.clone(), is_final: is_final || state.is_split() }
}

/// etcd before 3.6 starts on data of any version, so the trial start cannot tell.
fn check_version(draft: &mut Draft<'_>, offered: &Offered, running: Version) -> Result<(), Refusal> {
    let Some(made) = offered.contents.version.filter(|made| made.series() > running.series()) else { return Ok(()) };
    let (name, needed) = (&offered.name, made.short());
    let problem = Diagnostic::new(format!("{name} is from etcd {needed}, and the members would run {running}"));
    let way = format!(
        "upgrade to {needed} first; if the cluster does not serve, reset it and set etcd_version to a release of {needed}"
    );
    if made.series() > Version::v3(running.minor.saturating_add(1), 0) {
        let problem = problem.detail("the next minor version would refuse this data, so no upgrade could succeed");
        return Err(Reason::Mismatch.because(problem.hint(way)));
    }
    draft.warn(problem.detail("etcd does not support data from a later version, and may not start on it").hint(way));
    Ok(())
}

/// As far as the cluster says, or else the inventory.
fn is_authenticating(draft: &Draft<'_>, offered: &Offered) -> bool {
    offered.present.as_ref().is_some_and(|present| present.has_authentication)
        || draft.given.spec.certificates.identity != Identity::AdminCertificate
}

fn serves(state: &ClusterState) -> bool {
    state.members.iter().any(|member| member.liveness == Liveness::Serving)
}

/// The usual way out of a CA that cannot sign is a rotation, and that needs a cluster to be there.
fn issue_under_old_ca(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    certificates::issue(draft).map_err(|refusal| match refusal.reason {
        _ if draft.given.facts.has_closed_ca_key() => refusal,
        Reason::Certificates if draft.site.clusters.iter().all(|state| !state.has_member_list) => {
            refusal.detail("to start over with a new CA, move ca.pem away on every member and pass --new-ca")
        }
        _ => refusal,
    })
}

fn remember(draft: &mut Draft<'_>, state: &ClusterState, restoration: &Restoration) {
    let retired = draft.site.retired_cas.clone();
    draft.flush();
    for initial_member in &restoration.bootstrap.initial_members {
        draft.edit(&initial_member.host, |files| {
            files.amend_record("the restore", |record| {
                record.retired_cas.clone_from(&retired);
                record.cluster(state.kind.name).rebuild = Some(Rebuild::Restore(restoration.clone()));
            });
        });
    }
    draft.flush();
}

/// The cluster as one that is yet to be bootstrapped, so that its hosts are prepared like any initial member's.
fn await_restore(state: &mut ClusterState, restoration: &Restoration, restored: &BTreeSet<String>, lost: &[String]) {
    lost::forget_outsiders(state, lost);
    (state.sides, state.split) = Default::default();
    (state.lifecycle, state.health) = (Lifecycle::Bootstrapping(restoration.bootstrap.clone()), Health::default());
    (state.lineage.id, state.version) = (restoration.bootstrap.cluster_id(), restoration.version);
    (state.lineage.evicted, state.records.evicted) = Default::default();
    for member in &mut state.members {
        member.become_outsider();
        (member.version, member.held) = (restoration.version, false);
        if let Some(initial_member) =
            restoration.bootstrap.initial_members.iter().find(|initial_member| initial_member.host == member.host.name)
        {
            member.name.clone_from(&initial_member.name);
        }
        if restored.contains(&member.host.name) {
            member.disk = Disk::Current;
        }
    }
}

fn replace_data(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    restoration: &Restoration,
    offered: &Offered,
    holders: Vec<(String, Storage)>,
) -> Result<(), Refusal> {
    let waiting: Vec<&MemberState> = participants(state).into_iter().filter(|member| member.needs_joining()).collect();
    let (mut swaps, mut stagings) = (Vec::new(), Vec::new());
    for (index, member) in waiting.iter().enumerate() {
        // From 3.6 on, etcdctl no longer restores.
        let has_image = member.runtime.programs().are_in_an_image();
        if has_image && member.version >= Version::v3(6, 0) {
            install::with_etcdutl(draft, member, member.version)?;
        }
        let (host, staging) = (&member.host.name, staging(draft, member, offered)?);
        draft.edit(host, |files| configure::data_folders(files, member));
        let layout = &member.host.layout;
        // Before 3.5 there is no etcdutl. An adopted 3.5 may lack it too, and its etcdctl still restores.
        // An image that has not been seen yet may lack it as well.
        let is_doubtful =
            |facts: &HostFacts, tool: &str| has_image && member.version < Version::v3(6, 0) && facts.is_planned(tool);
        let etcdutl = Some(layout.tool(member.version, Tool::Etcdutl))
            .filter(|tool| draft.hosts.get(host).is_some_and(|facts| facts.has(tool) && !is_doubtful(facts, tool)));
        let unpacking = Unpacking {
            tool: etcdutl.unwrap_or_else(|| layout.tool(member.version, Tool::Etcdctl)),
            name: member.name.clone(),
            peer_url: member.addresses.peer_url.clone(),
            bootstrap: restoration.bootstrap.clone(),
            bump: can_bump(member.version).then_some(bump(restoration.revision, offered.contents.newest)),
            // The first member gives the snapshot from before the restore.
            trial: index + 1 == waiting.len(),
            digest: offered.digest.clone(),
            opening: locks::opening(restoration, offered),
        };
        let why = format!("{}, into {}", bytes(offered.size), staging.storage.staging_dir());
        let unpack = Repair::Unpack { staging: staging.clone(), unpacking, sha256: offered.sha256.clone() };
        draft.queue(host, state.change(host, why, ClusterOp::Repair(unpack)));
        stagings.push((host.clone(), staging.clone()));
        let has_data = member.disk != Disk::Blank;
        let why = if has_data { "the old data is set aside" } else { "it has none" };
        let swap = Repair::Swap { staging, has_data, mark: restoration.undo.mark.clone() };
        swaps.push(state.change(host, why, ClusterOp::Repair(swap)));
    }
    remember(draft, state, restoration);
    let reader = holders.first().map(|(host, _)| host.clone());
    locks::queue(
        draft,
        state,
        reader.as_ref(),
        "those that clients hold now",
        Repair::NoteLocks { logs: holders, companions: locks::companions(offered) },
    );
    // No sooner, or a restore that is called off before any member stops would still restart them.
    api_servers::note_all_due(draft);
    // All are down before any is replaced, so that two clusters never serve at once.
    waiting.iter().try_for_each(|member| halt(draft, state, member))?;
    draft.flush();
    locks::queue(draft, state, reader.as_ref(), "into every member's new data", Repair::CarryLocks(stagings));
    swaps.into_iter().for_each(|swap| draft.queue(&swap.host.clone(), swap));
    draft.flush();
    Ok(())
}

/// Otherwise the member would come back with guessed ports, TLS and folders.
fn require_known_settings(draft: &Draft<'_>, member: &MemberState) -> Result<(), Refusal> {
    let (host, unit) = (&member.host.name, member.unit());
    crate::site::masked(member, draft.host(host)?).map_or(Ok(()), Err)?;
    let unread = crate::site::stopped_unread(member, draft.host(host)?);
    unread.map_or(Ok(()), |unread| {
        Err(Reason::Mismatch.refuse(unread.diagnostic.message.clone()).hint(format!(
            "have {unit} on {host} start etcd itself, with its settings as flags or in an env file; it need not run"
        )))
    })
}

/// Another tool's member is adopted as it stops, since a later run might not be able to read its settings.
fn halt(draft: &mut Draft<'_>, state: &ClusterState, member: &MemberState) -> Result<(), Refusal> {
    const WHY: &str = "its data is being replaced";
    let (host, facts) = (&member.host.name, draft.host(&member.host.name)?);
    let Some(predecessor) = adoption::predecessor(member, facts).filter(|_| adoption::is_opaque(member, facts)) else {
        lost::halt(draft, state, host, WHY);
        return Ok(());
    };
    adoption::require_nothing_lost(member, facts)?;
    let rendered = render::member_files(draft.given, member, facts)?;
    let edits = draft.capture(host, |files| {
        adoption::begin(files, member, &predecessor);
        configure::write(files, &MemberState { held: true, ..member.clone() }, &rendered);
    });
    let halt = ClusterOp::Repair(Repair::Halt { edits, is_survivor: false });
    draft.queue(host, state.change(host, format!("{WHY}, and etcdform's unit takes over"), halt));
    Ok(())
}

fn room_for(offered: &Offered) -> u64 {
    offered.size.saturating_mul(2).saturating_add(SPARE_ROOM)
}

fn staging(draft: &Draft<'_>, member: &MemberState, offered: &Offered) -> Result<Staging, Refusal> {
    configure::require_installed(draft, member)?;
    let (facts, storage) = (draft.host(&member.host.name)?, member.storage());
    let needed = room_for(offered);
    if let Some(free) = facts.free.get(&storage.data_dir).filter(|free| **free < needed) {
        return Err(Reason::UnfitHost
            .refuse(format!("{} on {} has {} free", storage.data_dir, member.host.name, bytes(*free)))
            .detail(format!("the snapshot and the data made from it need {}", bytes(needed)))
            .hint("free some space; its directories staging and set-aside-* hold only what earlier runs left"));
    }
    let settings = settings::defined_by(member, facts, &render::member_files(draft.given, member, facts)?).own_settings;
    Ok(Staging {
        kind: member.kind,
        runtime: member.runtime.clone(),
        storage,
        user: member.user.clone(),
        etcd: member.host.layout.tool(member.version, Tool::Etcd),
        quota_backend_bytes: member.spec.settings.quota_backend_bytes,
        settings: vital_settings(settings),
    })
}

fn launch(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    restoration: &Restoration,
    offered: &Offered,
) -> Result<(), Refusal> {
    let initial_members = participants(state);
    for member in &initial_members {
        let rendered = render::member_files(draft.given, member, draft.host(&member.host.name)?)?;
        if member.is_adoptable() {
            adoption::require_nothing_lost(member, draft.host(&member.host.name)?)?;
            draft.edit(&member.host.name, |files| adoption::carry_over(files, member));
        }
        draft.edit(&member.host.name, |files| {
            configure::write(files, member, &rendered);
            configure::forget_previous(files, member);
            files.delete(&member.runtime.initial_cluster_path(), "the member has its data");
        });
    }
    certificates::settle_key_permissions(draft);
    draft.flush();
    for member in initial_members {
        let why = format!("as {}, with etcd {} at {}", member.name, member.version, member.addresses.peer_url);
        let launch = Repair::Launch {
            launch: member.launch(),
            db_size: offered.size,
            members: restoration.bootstrap.member_ids(),
            has_moved: false,
            check: InitialCheck::of(member.kind, &draft.host(&member.host.name)?.definition(member.kind)),
        };
        draft.edit(&member.host.name, |files| configure::run_as_written(files.facts, member));
        draft.queue(&member.host.name, state.change(&member.host.name, why, ClusterOp::Repair(launch)));
        draft.update_member(member, |member| {
            member.become_voter();
            member.become_adopted();
        });
    }
    draft.flush();
    downgrade::end(draft, state, restoration, offered);
    draft.update_cluster(state, |state| {
        (state.lifecycle, state.has_member_list) = (Lifecycle::Live, true);
        state.records.former_members.extend(&restoration.former_members);
        (state.records.rebuild, state.records.restored_to) = (None, Some(restoration.revision));
        state.records.superseded.extend(&restoration.replaces);
    });
    restoration.replaces.iter().for_each(|replaced| lost::note_parting(draft, state, *replaced));
    record::everywhere(draft);
    draft.flush();
    configure::etcdctl_wrapper(draft)
}

/// Whatever took one cluster has usually taken the other.
fn advise_on_others(draft: &mut Draft<'_>, restored: &ClusterState) {
    let is_down = |state: &&ClusterState| state.kind != restored.kind && state.spec.managed && !state.has_member_list;
    let has_data = |state: &ClusterState| state.members.iter().any(|member| member.disk == Disk::Current);
    let down: Vec<(&str, bool)> =
        draft.site.clusters.iter().filter(is_down).map(|state| (state.kind.name, has_data(state))).collect();
    for (name, has_data) in down {
        let hint = match has_data {
            true => "some of its members have their data, and `etcdform status` shows the way back".to_owned(),
            false => format!(
                "restore it with --cluster {name}; where its members are blank, `etcdform apply --new-cluster` starts it empty"
            ),
        };
        draft.warn(Diagnostic::new(format!("{name} is not serving, and this restore leaves it as it is")).hint(hint));
    }
}
