//! Snapshots kept on a member's host, such as the one that comes before a restart or removal.

use crate::diagnostic::Diagnostic;
use crate::host::backup::{Encryption, Occasion};
use crate::host::backup_info::BackupOrigin;
use crate::host::paths;
use crate::observe::{Data, Lineage};
use crate::plan::draft::Draft;
use crate::plan::effects::{Membership, Stop};
use crate::plan::{Change, ClusterOp, Destination, MoveSnapshots, OnHost, Op, Snapshot};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::site::split::Side;
use crate::site::{ClusterState, Liveness, MemberState};
use crate::snapshot::Out;
use crate::spec::Host;
use crate::units::{bytes, list, stamp};

/// A member whose host can save a snapshot.
pub struct Donor<'a> {
    pub member: &'a MemberState,
    /// False where its etcdctl is only the one beside another tool's process.
    pub is_installed: bool,
    etcdctl: String,
    encryption: Option<Encryption>,
    free: u64,
}

/// What becomes of the snapshots on a host once the run has succeeded. A run that fails prunes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retention {
    Usual,
    PruneNothing,
    /// Nothing is pruned, since that could take the very backup that is being restored. `latest` passes this one over.
    BeforeRestore,
    /// As usual, and this one is kept until the next change of version.
    UntilNextUpgrade,
}

/// Takes the snapshot that a change's effects call for, of the cluster as it is before the change's step.
pub fn before_change(draft: &mut Draft<'_>, change: &Change) -> Result<(), Refusal> {
    let effects = change.effects();
    let ends_member = effects.stops.is_some() || matches!(effects.changes_members, Some(Membership::Remove { .. }));
    let observed = change.cluster().and_then(|kind| draft.observed.cluster(kind));
    if let Some(observed) = observed.filter(|_| ends_member && effects.stops != Some(Stop::OtherSide)).cloned()
        && let Some(side) = observed.other_side(&change.host)
    {
        of_side(draft, &observed, side)?;
    }
    let state = draft.settled.iter().find(|state| Some(state.kind) == change.cluster());
    let Some((event, state)) = effects.needs_snapshot().zip(state) else { return Ok(()) };
    // Stopping a whole cluster is the usual way out once it no longer serves.
    if effects.stops == Some(Stop::WholeCluster) && !state.quorum().holds() {
        return Ok(());
    }
    // `defrag` leaves no file on another tool's hosts.
    if effects.stops.is_none()
        && effects.changes_members.is_none()
        && state.members.iter().any(MemberState::is_unadopted)
    {
        let message = format!("no snapshot of {} is taken before {event}, since it is not adopted", state.kind.name);
        draft.warn(Diagnostic::new(message).hint("take one with `etcdform backup create --out FILE`"));
        return Ok(());
    }
    let leaving = effects.changes_members.is_some().then_some(change.host.as_str());
    let snapshot = prepare(draft, &state.clone(), event, leaving, Retention::Usual)?;
    snapshot.into_iter().for_each(|snapshot| queue(draft, snapshot));
    Ok(())
}

/// Of a cluster that serves beside the one that stays, once in a plan. Its writes are in no other snapshot.
pub fn of_side(draft: &mut Draft<'_>, state: &ClusterState, side: &Side) -> Result<(), Refusal> {
    let (request, name) = (draft.given.request, state.kind.name);
    let members: Vec<&MemberState> = side.hosts.iter().filter_map(|host| state.member(host)).collect();
    let Some(first) = members.first().filter(|_| !request.no_snapshot && !request.purge) else { return Ok(()) };
    if !draft.first_time(format!("snapshot {name} {}", first.host.name)) {
        return Ok(());
    }
    let mut state = state.clone();
    state.lineage = Lineage { id: side.cluster, evicted: Default::default() };
    match donors(draft, &state, &members, "pass --no-snapshot")?.split_first() {
        Some((donor, others)) => {
            let why = format!("of the side that goes, into {}", donor.member.host.layout.backup_dir());
            let place = |donor: &Donor<'_>| OnHost { is_before_restore: true, ..donor.place(draft, &state) };
            let snapshot = donor.change(others, &state, Occasion::Change, place, why);
            queue(draft, snapshot);
        }
        None => {
            let ending = if state.spec.age_recipients.is_empty() { "db" } else { "db.age" };
            let file =
                format!("{name}-on-{}-{}.{ending}", first.host.name.replace('/', "-"), stamp(draft.given.facts.now));
            draft.flush();
            super::backup::on_workstation(draft, &state, first, &members, &Out::File(file.into()));
            draft.flush();
        }
    }
    Ok(())
}

/// Takes the plan's snapshot of a cluster sooner than any change calls for it.
pub fn before(draft: &mut Draft<'_>, state: &ClusterState, event: &str, retention: Retention) -> Result<(), Refusal> {
    let snapshot = prepare(draft, &draft.current(state), event, None, retention)?;
    snapshot.into_iter().for_each(|snapshot| queue(draft, snapshot));
    Ok(())
}

/// Keeps the plan from taking any snapshot of a cluster.
pub fn waive(draft: &mut Draft<'_>, cluster: &str) -> bool {
    draft.first_time(format!("snapshot {cluster}"))
}

/// Once for each cluster in a plan, on a member other than `leaving` where there is one. The caller queues it.
pub fn prepare(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    event: &str,
    leaving: Option<&str>,
    retention: Retention,
) -> Result<Option<Change>, Refusal> {
    let cluster = state.kind.name;
    if draft.given.request.no_snapshot || !waive(draft, cluster) {
        return Ok(None);
    }
    let mut members: Vec<&MemberState> =
        state.members.iter().filter(|member| member.liveness == Liveness::Serving && member.is_established()).collect();
    members.sort_by_key(|member| {
        (
            has_lost_its_files(draft, member),
            Some(member.host.name.as_str()) == leaving,
            !draft.allows(&member.host.name),
        )
    });
    let donors = donors(draft, state, &members, "pass --no-snapshot")?;
    let Some((donor, others)) = donors.split_first() else {
        if members.iter().any(|member| member.is_adoptable()) {
            return Err(Reason::UnfitHost
                .refuse(format!("no member of {cluster} has an etcdctl that can take a snapshot before {event}"))
                .hint("run `etcdform apply`, which installs one; or run `etcdform backup create --out FILE`, and pass --no-snapshot"));
        }
        draft.warn(Diagnostic::new(format!("no member of {cluster} can give a snapshot before {event}")));
        return Ok(None);
    };
    let folders = state.members.iter().map(|member| (member.host.name.clone(), member.host.layout.backup_dir()));
    let prunes = matches!(retention, Retention::Usual | Retention::UntilNextUpgrade);
    let place = |donor: &Donor<'_>| OnHost {
        keep: donor.member.host.layout.backup_retention.filter(|_| prunes),
        is_before_restore: retention == Retention::BeforeRestore,
        upgrade: (retention == Retention::UntilNextUpgrade).then(|| folders.clone().collect()),
        ..donor.place(draft, state)
    };
    let why = format!("before {event}, into {}", donor.member.host.layout.backup_dir());
    Ok(Some(donor.change(others, state, Occasion::Change, place, why)))
}

impl Donor<'_> {
    pub fn place(&self, draft: &Draft<'_>, state: &ClusterState) -> OnHost {
        let (site, host) = (draft.given.spec.site.clone(), &self.member.host);
        let members = state.members.iter().filter(|member| member.votes || member.is_established());
        let members = members.map(|member| (member.host.name.clone(), member.addresses.peer_url.clone())).collect();
        OnHost {
            dir: host.layout.backup_dir(),
            installation: draft.site.installation.id.clone(),
            origin: BackupOrigin { site, host: host.name.clone(), members, revoked: draft.site.revoked.clone() },
            etcdctl: self.etcdctl.clone(),
            keep: None,
            upgrade: None,
            is_before_restore: false,
            encryption: self.encryption.clone(),
            uploader: None,
        }
    }

    /// `others` stand in if it fails.
    pub fn change(
        &self,
        others: &[Self],
        state: &ClusterState,
        occasion: Occasion,
        place: impl Fn(&Self) -> OnHost,
        why: String,
    ) -> Change {
        let why = if self.encryption.is_some() { format!("{why}, encrypted") } else { why };
        let destination = |donor: &Self| Destination::Host(Box::new(place(donor)));
        let stand_ins = others.iter().map(|other| (other.member.host.name.clone(), destination(other))).collect();
        let snapshot = Snapshot { occasion, destination: destination(self), stand_ins };
        state.change(&self.member.host.name, why, ClusterOp::Snapshot(snapshot))
    }
}

/// A member whose data was deleted under it still serves, but may not be able to give a snapshot.
pub fn has_lost_its_files(draft: &Draft<'_>, member: &MemberState) -> bool {
    let observed = draft.given.facts.hosts.get(&member.host.name);
    observed.is_some_and(|facts| facts.service(member.kind).data == Data::None)
}

pub fn encryption(state: &ClusterState, member: &MemberState) -> Option<Encryption> {
    let (recipients, files) = (state.spec.age_recipients.clone(), state.spec.backup_files.clone());
    (!recipients.is_empty()).then(|| Encryption { recipients, ca: member.host.layout.ca(), files })
}

/// How to install `age` on a member's host, if its snapshots must be encrypted and it cannot do that.
fn lacks_age(draft: &Draft<'_>, state: &ClusterState, member: &MemberState) -> Option<String> {
    let facts = draft.hosts.get(&member.host.name).filter(|facts| !facts.tools.contains("age"))?;
    (!state.spec.age_recipients.is_empty() && !draft.given.facts.assumed)
        .then(|| format!("{}: {}", member.host.name, facts.install_command(&["age"])))
}

pub fn warn_of_missing_age(draft: &mut Draft<'_>, state: &ClusterState) {
    let lacking: Vec<String> = state.members.iter().filter_map(|member| lacks_age(draft, state, member)).collect();
    if !lacking.is_empty() {
        draft.warn(Diagnostic::new("a host without age cannot give an encrypted snapshot").details(lacking));
    }
}

/// Those of `members` that are not outvoted and have etcdctl, `age` if need be and room, in the same order. It is a
/// refusal if only the last two are lacking, whose hint ends in `otherwise`.
pub fn donors<'a>(
    draft: &Draft<'_>,
    state: &ClusterState,
    members: &[&'a MemberState],
    otherwise: &str,
) -> Result<Vec<Donor<'a>>, Refusal> {
    let unproven = draft.observed.cluster(state.kind).map(ClusterState::unproven).unwrap_or_default();
    let equipped = |member: &&'a MemberState| {
        member.id.is_none_or(|id| !unproven.contains(&id)).then_some(())?;
        let (facts, layout) = (draft.hosts.get(&member.host.name)?, &member.host.layout);
        let beside = || draft.given.facts.hosts.get(&member.host.name)?.program_beside(member.kind, Tool::Etcdctl);
        let installed = member.runtime.tool(facts, layout, member.version, Tool::Etcdctl);
        let etcdctl = installed.clone().or_else(beside)?;
        let free = facts.free.get(&layout.backup_dir()).copied().unwrap_or(u64::MAX);
        Some(Donor { member, is_installed: installed.is_some(), etcdctl, encryption: encryption(state, member), free })
    };
    let hang = |Donor { member: MemberState { host, .. }, .. }: &Donor<'_>| {
        draft.hosts.get(&host.name)?.hang_under(&host.name, &host.layout.backup_dir())
    };
    let (sound, hung): (Vec<_>, Vec<_>) = members.iter().filter_map(equipped).partition(|donor| hang(donor).is_none());
    if let Some(hang) = hung.iter().find_map(hang).filter(|_| sound.is_empty()) {
        return Err(Reason::UnfitHost.because(hang.hint(format!("bring its server or disk back, or {otherwise}"))));
    }
    let (ready, lacking): (Vec<_>, Vec<_>) =
        sound.into_iter().partition(|donor| lacks_age(draft, state, donor.member).is_none());
    if ready.is_empty() && !lacking.is_empty() {
        return Err(Reason::UnfitHost
            .refuse(format!("no member has age, with which a snapshot of {} must be encrypted", state.kind.name))
            .details(lacking.iter().filter_map(|donor| lacks_age(draft, state, donor.member)))
            .hint(format!("install it, or {otherwise}")));
    }
    // The copies that it takes at once and one more, so that it cannot be what fills a disk that it shares with etcd.
    let needed = state.db_size().saturating_mul(if state.spec.age_recipients.is_empty() { 2 } else { 3 });
    let (roomy, cramped): (Vec<_>, Vec<_>) = ready.into_iter().partition(|donor| donor.free >= needed);
    if !roomy.is_empty() || cramped.is_empty() {
        return Ok(roomy);
    }
    Err(Reason::UnfitHost
        .refuse(format!("no member has the {} of room that a snapshot of {} needs", bytes(needed), state.kind.name))
        .details(cramped.iter().map(|Donor { member, free, .. }| {
            format!("{}: {} free in {}", member.host.name, bytes(*free), member.host.layout.backup_dir())
        }))
        .hint(format!("free some space, set etcd_backup_prefix, or {otherwise}")))
}

/// As a step of its own.
pub fn queue(draft: &mut Draft<'_>, snapshot: Change) {
    draft.flush();
    queue_beside(draft, snapshot);
    draft.flush();
}

/// In the step being gathered, with a lane of its own.
pub fn queue_beside(draft: &mut Draft<'_>, snapshot: Change) {
    let host = snapshot.host.clone();
    let record = draft.capture(&host, |files| files.amend_record("", |_| {}));
    let why = "the installation's ID, which names its backups";
    let record = record.into_iter().map(|edit| Change { host: host.clone(), why: why.to_owned(), op: Op::Edit(edit) });
    record.chain([snapshot]).for_each(|change| draft.queue("snapshot", change));
}

/// A host that leaves would otherwise keep readable copies that no listing shows, and take the only ones with it.
pub fn move_off(draft: &mut Draft<'_>, state: &ClusterState, host: &Host) {
    let (from, cluster) = (host.layout.backup_dir(), state.kind.name);
    if let Some(hang) = draft.hosts.get(&host.name).and_then(|facts| facts.hang_under(&host.name, &from)) {
        return draft.warn(hang.detail("so any snapshots there stay where they are"));
    }
    let is_one = |path: &String| paths::file_name(path).starts_with(&format!("{cluster}_"));
    if !draft.hosts.get(&host.name).is_some_and(|facts| facts.entries_in(&from).any(|(path, _)| is_one(path))) {
        return;
    }
    let staying = state.members.iter().filter(|member| member.host.name != host.name && member.is_established());
    let with_room = staying.filter_map(|member| {
        Some((*draft.hosts.get(&member.host.name)?.free.get(&member.host.layout.backup_dir())?, &member.host))
    });
    let mut heirs: Vec<(u64, &Host)> = with_room.collect();
    // In whole GiB, so that a plan's digest does not follow every write.
    heirs.sort_by_key(|(free, _)| std::cmp::Reverse(free >> 30));
    let Some((_, heir)) = heirs.first() else {
        let others = list(state.members.iter().map(|member| &member.host.name).filter(|name| **name != host.name));
        let message = format!("{} keeps its snapshots of {cluster} in {from}, where no listing shows them", host.name);
        return draft.warn(Diagnostic::new(message).hint(format!("move them to one of {others}, or delete them")));
    };
    let op = MoveSnapshots {
        installations: draft.site.installation.with_parents().map(str::to_owned).collect(),
        cluster,
        to: (heir.name.clone(), heir.layout.backup_dir()),
        spare: state.db_size().saturating_mul(3),
        from,
    };
    let why = format!("those of {cluster}, to {}", heir.name);
    draft.queue(&host.name, Change { host: host.name.clone(), why, op: Op::MoveSnapshots(Box::new(op)) });
}
