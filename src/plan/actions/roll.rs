//! Starts and restarts members that have their data.

use super::{certificates, configure, snapshot};
use crate::diagnostic::Diagnostic;
use crate::digest::sha256;
use crate::facts::{Digests, HostFacts, Process};
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::{env_file, paths};
use crate::plan::draft::Draft;
use crate::plan::render::{self, Rendered};
use crate::plan::{ClusterOp, Fallback, Restart, Work};
use crate::refusal::{Reason, Refusal};
use crate::state::{ClusterState, Lifecycle, Liveness, MemberState};

/// A member to restart.
pub struct PendingRestart {
    pub member: MemberState,
    pub why: String,
    /// The files to start it with. `None` leaves them as they are.
    pub files: Option<Rendered>,
}

/// The members that may be started or restarted. One bootstrapped or joined by this plan has no ID yet, and needs neither.
pub fn candidates(draft: &mut Draft<'_>, state: &ClusterState) -> Vec<MemberState> {
    let mut members = draft.reachable_members(state);
    members.retain(|member| {
        state.lifecycle == Lifecycle::Live && member.is_established() && member.id.is_some() && !member.held
    });
    members
}

pub fn start_stopped(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    converge(draft, |member| member.liveness == Liveness::Down)
}

pub fn changed(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    converge(draft, |_| true)?;
    certificates::settle_key_permissions(draft);
    Ok(())
}

fn converge(draft: &mut Draft<'_>, wanted: impl Fn(&MemberState) -> bool) -> Result<(), Refusal> {
    for state in draft.clusters()? {
        let mut turns = Vec::new();
        for member in candidates(draft, &state).into_iter().filter(&wanted) {
            let rendered = render::member_files(draft.given, &member, draft.host(&member.host.name)?)?;
            let mut reasons = configure::restart_reasons(draft, &member, &rendered)?;
            reasons.extend((member.liveness == Liveness::Down).then(|| "it is not running".to_owned()));
            if !reasons.is_empty() {
                turns.push(PendingRestart { member, why: reasons.join("; "), files: Some(rendered) });
            }
        }
        roll(draft, &state, turns)?;
    }
    Ok(())
}

/// `etcdform restart`
pub fn everyone(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for state in draft.live_clusters()? {
        let invocation = |facts: Option<&HostFacts>| Some(facts?.service(state.kind).process?.invocation);
        let mut members = candidates(draft, &state);
        members.retain(|member| {
            let now = invocation(draft.hosts.get(&member.host.name));
            now.is_none() || now == invocation(draft.given.baseline.hosts.get(&member.host.name))
        });
        roll(
            draft,
            &state,
            members.into_iter().map(|member| PendingRestart { member, why: "asked for".into(), files: None }).collect(),
        )?;
    }
    Ok(())
}

/// One gated round of restarts in one cluster, after a snapshot.
pub fn roll(draft: &mut Draft<'_>, state: &ClusterState, mut turns: Vec<PendingRestart>) -> Result<(), Refusal> {
    let leader = state.leader();
    turns.sort_by_key(|turn| {
        (turn.member.liveness == Liveness::Serving, leader.as_ref() == Some(&turn.member.host.name))
    });
    let (stopped, running): (Vec<PendingRestart>, Vec<PendingRestart>) =
        turns.into_iter().partition(|turn| turn.member.liveness == Liveness::Down);
    // Starting the stopped may be what brings back the quorum, and with it a member that can give a snapshot.
    if !stopped.is_empty() {
        let had_quorum = draft.current(state).quorum().holds();
        round(draft, state, stopped)?;
        if !had_quorum {
            expect_quorum(draft, state)?;
        }
    }
    if !running.is_empty() {
        snapshot::before(draft, state, "the restarts", None)?;
        round(draft, state, running)?;
    }
    Ok(())
}

/// Members that were only waiting for a quorum are expected to serve, if there are enough to make one.
fn expect_quorum(draft: &mut Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    draft.update_cluster(state, |state| {
        let waiting =
            state.members.iter_mut().filter(|member| member.liveness == Liveness::Silent && member.is_established());
        waiting.for_each(|member| member.liveness = Liveness::Serving);
    });
    // Members that were never added do not count, but only the member list could tell them from wiped ones.
    let after = draft.current(state);
    let recorded = |member: &&MemberState| {
        after.records.members.is_empty()
            || after.records.members.contains_key(&member.host.name)
            || member.is_established()
    };
    let unrecorded: Vec<MemberState> =
        after.members.iter().filter(|member| !recorded(member) && member.peer.is_none()).cloned().collect();
    for member in &unrecorded {
        draft.update_member(member, |member| member.votes = false);
    }
    let after = draft.current(state);
    let quorum = after.quorum();
    // A host that SSH does not reach may well be running its member.
    let unknown = after.members.iter().filter(|member| member.votes && member.liveness == Liveness::Silent).count();
    if quorum.healthy() + unknown >= quorum.needed() {
        return Ok(());
    }
    Err(Reason::NoQuorum
        .refuse(format!("too few members of {} can be started to make a quorum", state.kind.name))
        .detail(quorum.summary())
        .hint("start any that are held with `etcdform member start`; if their data is gone for good, run `etcdform recover`"))
}

fn round(draft: &mut Draft<'_>, state: &ClusterState, turns: Vec<PendingRestart>) -> Result<(), Refusal> {
    let allow_downtime = draft.given.request.allow_downtime;
    let mut changes = Vec::new();
    for turn in turns {
        let host = &turn.member.host.name;
        let was_running = turn.member.liveness != Liveness::Down;
        match draft.current(state).quorum().may_stop(host, "restarting").err().filter(|_| was_running) {
            Some(cost) if !allow_downtime => return Err(Reason::Quorum.because(state.minding_holds(cost))),
            Some(_) => {
                draft.warn(Diagnostic::new(format!("{} will be unavailable while it restarts", state.kind.name)))
            }
            None => {}
        }
        let restart = restart(draft, state, &turn)?;
        changes.push(state.change(host, turn.why, ClusterOp::Restart(restart)));
    }
    let throttle = draft.throttle().unwrap_or(state.spec.restart_throttle);
    draft.push_step(Work::Roll { changes, throttle, allow_downtime });
    Ok(())
}

fn restart(draft: &mut Draft<'_>, state: &ClusterState, turn: &PendingRestart) -> Result<Restart, Refusal> {
    let (member, host) = (&turn.member, &turn.member.host.name);
    let before = draft.host(host)?.clone();
    let no_id =
        || Reason::Mismatch.refuse(format!("{host} has no data for {}", state.kind.name)).hint("run `etcdform apply`");
    let id = member.id.ok_or_else(no_id)?;
    let version_before = draft.current(state).member(host).map_or(member.version, |current| current.version);
    if turn.files.is_some() {
        configure::require_installed(draft, member)?;
    }
    let good = turn
        .files
        .as_ref()
        .and_then(|files| last_good(member, &before).filter(|good| good.env != files.env || good.unit != files.unit));
    let edits = draft.capture(host, |files| {
        // Kept on the host, so that a later run can still go back if this one is killed.
        for (path, text, _) in good.iter().flat_map(|good| files_of(member, good)) {
            files.file(
                &paths::previous(&path),
                Content::Generated(crate::secret::Secret::new(text)),
                Permissions::root(0o600),
            );
        }
        turn.files.iter().for_each(|rendered| configure::write(files, member, rendered));
        if before
            .record
            .as_ref()
            .is_some_and(|record| record.clusters.get(member.kind.name).is_some_and(|cluster| cluster.held))
        {
            files.set_enabled(member.kind, true);
            files.amend_record("the hold ends", |record| record.cluster(member.kind.name).held = false);
        }
        run_as_written(files.facts, member);
    });
    let tidy = draft.capture(host, |files| configure::forget_previous(files, member));
    let fallback = good.map(|good| fallback(member, &before, &good, version_before));
    let old_peer_url = member.old_peer_url().filter(|_| turn.files.is_some());
    draft.update_member(member, |current| {
        *current = MemberState {
            liveness: Liveness::Serving,
            held: false,
            foreign_unit: member.foreign_unit && turn.files.is_none(),
            ..member.clone()
        };
        current
            .peer
            .iter_mut()
            .filter(|_| old_peer_url.is_some())
            .for_each(|peer| peer.peer_urls = vec![member.addresses.peer_url.clone()]);
    });
    let mut launch = member.launch();
    if turn.files.is_none() {
        launch.client_listeners = client_listeners(before.text(&member.kind.env_file()).unwrap_or_default());
    }
    Ok(Restart {
        member: id,
        launch,
        was_running: member.liveness != Liveness::Down,
        edits,
        tidy,
        old_peer_url,
        fallback,
    })
}

/// The files with which the member last worked: those saved by an interrupted restart, else those in place.
fn last_good(member: &MemberState, facts: &HostFacts) -> Option<Rendered> {
    let started = facts
        .service(member.kind)
        .process
        .and_then(|process| process.started_with)
        .filter(|_| member.liveness == Liveness::Serving);
    let text = |path: String, running: Option<&String>| {
        let in_place = facts.text(&path);
        let proven = in_place.filter(|text| running == Some(&sha256(text)));
        proven.or(facts.text(&paths::previous(&path))).or(in_place).map(str::to_owned)
    };
    Some(Rendered {
        env: text(member.kind.env_file(), started.as_ref().map(|started| &started.env))?,
        unit: text(member.kind.unit_file(), started.as_ref().map(|started| &started.unit))?,
    })
}

fn files_of(member: &MemberState, rendered: &Rendered) -> [(String, String, u32); 2] {
    [(member.kind.env_file(), rendered.env.clone(), 0o640), (member.kind.unit_file(), rendered.unit.clone(), 0o644)]
}

fn client_listeners(env: &str) -> Vec<crate::facts::Address> {
    env_file::parse(env).get("ETCD_LISTEN_CLIENT_URLS").map(|urls| env_file::addresses(urls)).unwrap_or_default()
}

fn fallback(member: &MemberState, before: &HostFacts, good: &Rendered, version: crate::version::Version) -> Fallback {
    let write = |(path, text, mode)| Edit::Write {
        path,
        content: Content::Text(text),
        permissions: Permissions::root(mode),
        before: None,
    };
    let mut edits: Vec<Edit> = files_of(member, good).map(write).into();
    let user = before.service(member.kind).user.filter(|user| *user != member.user);
    edits.extend(user.map(|user| Edit::HandOver { storage: member.storage(), user }));
    Fallback { edits, version, client_listeners: client_listeners(&good.env) }
}

/// The process as the restart will leave it.
fn run_as_written(facts: &mut HostFacts, member: &MemberState) {
    let text = |path: String| facts.text(&path).unwrap_or_default();
    let (env, unit, ca) =
        (text(member.kind.env_file()), text(member.kind.unit_file()), text(member.host.layout.ca().certificate));
    let started_with =
        facts.unit_release(member.kind).map(|_| Digests { unit: sha256(unit), env: sha256(env), ca: sha256(ca) });
    let process = Process { invocation: "planned".into(), environment: env_file::parse(env), started_with };
    facts.services.entry(member.kind.name).or_default().process = Some(process);
}
