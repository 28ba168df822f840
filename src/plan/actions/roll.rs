//! Starts and restarts members that have their data.

use super::{adoption, alarms, api_servers, certificates, configure, install, join, revocation, tls_move};
use crate::diagnose::{self, Case};
use crate::diagnostic::Diagnostic;
use crate::digest::sha256;
use crate::env_file::Environment;
use crate::etcd::Url;
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths;
use crate::observe::HostFacts;
use crate::plan::draft::Draft;
use crate::plan::render;
use crate::plan::{ClusterOp, Consequence, Fallback, InitialCheck, Restart, SettingChange, Work};
use crate::refusal::{Reason, Refusal};
use crate::runtime::File;
use crate::runtime::static_pod::ApiServer;
use crate::secret::Secret;
use crate::site::settings;
use crate::site::{ClusterState, Lifecycle, Liveness, MemberState};
use crate::units::list;
use crate::version::Version;

/// A member to restart.
pub struct PendingRestart {
    pub member: MemberState,
    pub why: String,
    /// The files to start it with. `None` leaves them as they are.
    pub files: Option<Vec<File>>,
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
    let has_moved_alone = |state: &&ClusterState| matches!(&state.members[..], [only] if only.has_left_address && only.liveness == Liveness::Down && !only.held);
    let moved: Vec<&str> = draft.clusters()?.iter().filter(has_moved_alone).map(|state| state.kind.name).collect();
    converge(draft, |member| member.liveness == Liveness::Down)?;
    if !moved.is_empty() {
        draft.replan(format!("{} can be told its member's new address once it serves", list(moved)));
    }
    // A restart that is due anyway may bring back the voter that stands in the way of a join.
    let is_in_the_way = |member: &MemberState| member.votes && member.liveness == Liveness::Silent;
    for state in draft.clusters()? {
        if join::needs_room(&state) && state.members.iter().any(is_in_the_way) {
            converge(draft, |member| member.kind == state.kind && is_in_the_way(member))?;
        }
    }
    Ok(())
}

pub fn changed(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    converge(draft, |_| true)?;
    for state in draft.clusters()? {
        while tls_move::advance(draft, &state) {
            converge(draft, |member| member.kind == state.kind)?;
        }
    }
    // These wait for the members that use the programs and the listeners.
    let members = || draft.observed.clusters.iter().flat_map(|state| &state.members);
    let has_moved = |before: &MemberState| {
        let now = draft.site.cluster(before.kind).and_then(|state| state.member(&before.host.name));
        now.is_some_and(|now| now.management != before.management || now.tls != before.tls)
    };
    if members().any(has_moved) {
        install::link_tools(draft);
        configure::etcdctl_wrapper(draft)?;
    }
    draft.clusters()?.iter().for_each(|state| alarms::end_no_space_if_there_is_room(draft, state));
    certificates::settle_key_permissions(draft);
    revocation::disconnect(draft, |_| false);
    Ok(())
}

fn converge(draft: &mut Draft<'_>, wanted: impl Fn(&MemberState) -> bool) -> Result<(), Refusal> {
    for state in draft.clusters()? {
        let (mut turns, case) = (Vec::new(), Case { spec: draft.given.spec, facts: draft.given.facts, state: &state });
        if state.lifecycle == Lifecycle::Live && state.has_moved() {
            return Err(
                Reason::NoQuorum.refuse(format!("starting the members of {} cannot make a quorum", state.kind.name))
            );
        }
        for member in candidates(draft, &state).into_iter().filter(&wanted) {
            if let Some(damage) = diagnose::damage(case, &member) {
                draft.leave_undone(damage);
                continue;
            }
            let rendered = render::member_files(draft.given, &member, draft.host(&member.host.name)?)?;
            let mut reasons = configure::restart_reasons(draft, &member, &rendered)?;
            reasons.extend((member.liveness == Liveness::Down).then(|| "it is not running".to_owned()));
            let is_spared =
                member.liveness == Liveness::Down || state.quorum().may_stop(&member.host.name, "restarting").is_ok();
            let is_too_costly = !reasons.is_empty() && !is_spared && !draft.given.request.allow_downtime;
            if is_too_costly && reasons == [configure::GUARDS_PEER_PORT] {
                let message = format!("the peer port of {} still admits clients' certificates", state.kind.name);
                draft.warn(
                    Diagnostic::new(message)
                        .detail("closing it takes a restart, for which the quorum cannot spare a member")
                        .hint("run `etcdform apply` once it can, or with --allow-downtime"),
                );
            } else if is_too_costly && draft.is_finishing() {
                let message = format!(
                    "{} on {} keeps its settings, since a restart would cost the quorum",
                    state.kind.name, member.host.name
                );
                draft.warn(
                    Diagnostic::new(message)
                        .details(reasons)
                        .hint("run `etcdform apply` once the other members are back"),
                );
            } else if !reasons.is_empty() {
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

fn note_lack_of_nft(draft: &mut Draft<'_>, state: &ClusterState) {
    let lacks = |host: &&str| draft.hosts.get(*host).is_some_and(|facts| !facts.tools.contains("nft"));
    let lacking: Vec<&str> = state.members.iter().map(|member| member.host.name.as_str()).filter(lacks).collect();
    if state.has_api_servers && state.members.len() > 1 && !lacking.is_empty() {
        draft.note(
            Diagnostic::new("an API server may fail a write in the moment when leadership moves")
                .detail(format!("requests cannot be held back on {}, where nft is not installed", list(lacking)))
                .hint("install the package nftables there; its service need not run"),
        );
    }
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
        if running.iter().any(|turn| leader.as_ref() == Some(&turn.member.host.name)) {
            note_lack_of_nft(draft, state);
        }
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
    let unknown = after.members.iter().filter(|member| member.votes && member.liveness.is_in_doubt()).count();
    if quorum.healthy() + unknown >= quorum.needed() {
        return Ok(());
    }
    let problem = Diagnostic::new(format!("too few members of {} can be started to make a quorum", state.kind.name))
        .detail(quorum.summary())
        .hint("bring a majority back; if it is gone for good, run `etcdform recover`");
    Err(Reason::NoQuorum.because(after.minding_holds(problem)))
}

fn round(draft: &mut Draft<'_>, state: &ClusterState, turns: Vec<PendingRestart>) -> Result<(), Refusal> {
    let allow_downtime = draft.given.request.allow_downtime;
    let mut changes = Vec::new();
    draft.flush();
    for turn in turns {
        let host = &turn.member.host.name;
        let was_running = turn.member.liveness != Liveness::Down;
        match draft.current(state).quorum().may_stop(host, "restarting").err().filter(|_| was_running) {
            Some(cost) if !allow_downtime => return Err(Reason::Quorum.because(state.minding_holds(cost))),
            Some(_) => {
                draft.foretell(Consequence::NoQuorum { cluster: state.kind.name });
                draft.warn(Diagnostic::new(format!("{} will be unavailable while it restarts", state.kind.name)));
            }
            None => {}
        }
        let restart = restart(draft, state, &turn)?;
        changes.push(state.change(host, turn.why, ClusterOp::Restart(restart)));
    }
    let would_wait = changes.iter().any(|change| matches!(change.initial_check(), InitialCheck::Required));
    let throttle = if would_wait { 1 } else { draft.throttle().unwrap_or(state.spec.restart_throttle) };
    draft.push_step(Work::Roll { changes, throttle });
    Ok(())
}

fn restart(draft: &mut Draft<'_>, state: &ClusterState, turn: &PendingRestart) -> Result<Restart, Refusal> {
    let (member, host) = (&turn.member, &turn.member.host.name);
    let before = draft.host(host)?.clone();
    let no_id =
        || Reason::Mismatch.refuse(format!("{host} has no data for {}", state.kind.name)).hint("run `etcdform apply`");
    let id = member.id.ok_or_else(no_id)?;
    let dependents = api_servers::dependents(draft, &draft.current(state), host).into_iter().filter_map(|client| {
        let facts = draft.hosts.get(&client).filter(|facts| facts.tools.contains("kubectl"))?;
        Some((client, ApiServer::on(facts)?))
    });
    let dependents = dependents.collect();
    let version_before = draft.current(state).member(host).map_or(member.version, |current| current.version);
    if turn.files.is_some() {
        configure::require_installed(draft, member)?;
    }
    let predecessor = adoption::predecessor(member, &before).filter(|_| turn.files.is_some());
    if predecessor.is_some() {
        adoption::require_nothing_lost(member, &before)?;
    }
    let replacing = turn.files.as_ref().filter(|_| predecessor.is_none());
    let good = replacing.and_then(|files| last_good(member, &before).filter(|good| differ(good, files)));
    let edits = draft.capture(host, |files| {
        predecessor.iter().for_each(|predecessor| adoption::begin(files, member, predecessor));
        // Kept on the host, so that a later run can still go back if this one is killed.
        for File { path, text, .. } in good.iter().flatten() {
            files.file(&paths::previous(path), Content::Generated(Secret::new(text)), Permissions::root(0o600));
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
        configure::protect(files, member);
        configure::run_as_written(files.facts, member);
    });
    let tidy = draft.capture(host, |files| configure::forget_previous(files, member));
    let fallback = match &predecessor {
        Some(predecessor) => adoption::fallback(member, &before, predecessor, version_before),
        None => good.map(|good| fallback(member, &before, &good, version_before)),
    };
    let old_peer_url = member.old_peer_url().filter(|_| turn.files.is_some());
    draft.update_member(member, |current| {
        *current = MemberState {
            liveness: Liveness::Serving,
            held: false,
            last_words: None,
            running_tls: if turn.files.is_some() { Some(member.tls) } else { member.running_tls },
            ..member.clone()
        };
        if turn.files.is_some() {
            current.become_adopted();
        }
        current
            .peer
            .iter_mut()
            .filter(|_| old_peer_url.is_some())
            .for_each(|peer| peer.peer_urls = vec![member.addresses.peer_url.clone()]);
    });
    let mut launch = member.launch();
    if turn.files.is_none() {
        // Another tool's unit may give its settings in a way that only the process shows.
        let settings =
            if member.is_adoptable() { before.settings(member.kind) } else { before.definition(member.kind).settings };
        launch.client_listeners = client_listeners(&settings);
    }
    // Another tool's unit that stays may give its settings in a way that cannot be foreseen.
    let next =
        if member.is_adoptable() && turn.files.is_none() { &before } else { draft.host(host)? }.settings(member.kind);
    let check = match InitialCheck::of(member.kind, &draft.host(host)?.definition(member.kind)) {
        InitialCheck::Skippable(_) if member.is_adoptable() => InitialCheck::Required,
        check => check,
    };
    Ok(Restart {
        check,
        settings: SettingChange::between(&before.settings(member.kind), &next, &draft.plan.secrets),
        member: id,
        launch,
        was_running: member.liveness != Liveness::Down,
        adopts: predecessor.is_some(),
        allow_downtime: draft.given.request.allow_downtime,
        edits,
        tidy,
        old_peer_url,
        fallback,
        dependents,
    })
}

/// The files with which the member last worked: those saved by an interrupted restart, else those in place.
fn last_good(member: &MemberState, facts: &HostFacts) -> Option<Vec<File>> {
    let process = facts.service(member.kind).process.filter(|_| member.liveness == Liveness::Serving);
    let started = process.and_then(|process| process.started_with).map(|started| started.files).unwrap_or_default();
    let file = |path: String| {
        let in_place = facts.text(&path);
        let proven = in_place.filter(|text| started.get(&path) == Some(&sha256(text)));
        let text = proven.or(facts.text(&paths::previous(&path))).or(in_place)?.to_owned();
        Some(File { mode: facts.files.get(&path).map_or(0o640, |entry| entry.mode), path, text })
    };
    let files: Vec<File> = member.runtime.paths().into_iter().map(file).collect::<Option<_>>()?;
    // Going back is a start like any other.
    settings::hazard(member, &settings::defined_by(member, facts, &files)).is_none().then_some(files)
}

fn differ(some: &[File], others: &[File]) -> bool {
    some.iter().zip(others).any(|(one, other)| one.text != other.text)
}

fn client_listeners(settings: &Environment) -> Vec<Url> {
    settings.get("ETCD_LISTEN_CLIENT_URLS").map(|urls| Url::list(urls)).unwrap_or_default()
}

fn fallback(member: &MemberState, before: &HostFacts, good: &[File], version: Version) -> Fallback {
    let write = |file: &File| Edit::Write {
        path: file.path.clone(),
        content: Content::Text(file.text.clone()),
        permissions: Permissions::root(file.mode),
        before: None,
    };
    let mut edits: Vec<Edit> = good.iter().chain(&settings::isolation_for(member, before, good)).map(write).collect();
    let user = before.service(member.kind).user.filter(|user| *user != member.user && member.gets_own_unit());
    edits.extend(user.map(|user| Edit::HandOver { storage: member.storage(), user }));
    Fallback {
        edits,
        version,
        client_listeners: client_listeners(&settings::defined_by(member, before, good).settings),
    }
}
