//! Starts and restarts members that have their data.

use super::{certificates, configure, snapshot};
use crate::diagnostic::Diagnostic;
use crate::digest::sha256;
use crate::facts::{Digests, HostFacts, Process};
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::{env_file, paths};
use crate::plan::draft::Draft;
use crate::plan::render::{self, Rendered};
use crate::plan::survey::{Life, Pulse, Seat, View};
use crate::plan::{ClusterOp, Fallback, Reason, Refusal, Restart, Work};

/// A member to restart.
pub struct Turn {
    pub seat: Seat,
    pub why: String,
    /// The files to start it with. `None` leaves them as they are.
    pub files: Option<Rendered>,
}

/// The members that may be started or restarted. One founded or joined by this plan has no ID yet, and needs neither.
pub fn candidates(draft: &mut Draft<'_>, view: &View) -> Vec<Seat> {
    let mut seats = draft.reachable_seats(view);
    seats.retain(|seat| view.life == Life::Live && seat.is_established() && seat.id.is_some() && !seat.held);
    seats
}

pub fn start_stopped(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    converge(draft, |seat| seat.pulse == Pulse::Down)
}

pub fn changed(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    converge(draft, |_| true)?;
    certificates::settle_key_permissions(draft);
    Ok(())
}

fn converge(draft: &mut Draft<'_>, wanted: impl Fn(&Seat) -> bool) -> Result<(), Refusal> {
    for view in draft.clusters()? {
        let mut turns = Vec::new();
        for seat in candidates(draft, &view).into_iter().filter(&wanted) {
            let rendered = render::member_files(draft.given, &seat, draft.host(&seat.host.name)?)?;
            let mut reasons = configure::restart_reasons(draft, &seat, &rendered)?;
            reasons.extend((seat.pulse == Pulse::Down).then(|| "it is not running".to_owned()));
            if !reasons.is_empty() {
                turns.push(Turn { seat, why: reasons.join("; "), files: Some(rendered) });
            }
        }
        roll(draft, &view, turns)?;
    }
    Ok(())
}

/// `etcdform restart`
pub fn everyone(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for view in draft.live_clusters()? {
        let invocation = |facts: Option<&HostFacts>| Some(facts?.service(view.kind).process?.invocation);
        let mut seats = candidates(draft, &view);
        seats.retain(|seat| {
            let now = invocation(draft.hosts.get(&seat.host.name));
            now.is_none() || now == invocation(draft.given.baseline.hosts.get(&seat.host.name))
        });
        roll(
            draft,
            &view,
            seats.into_iter().map(|seat| Turn { seat, why: "asked for".into(), files: None }).collect(),
        )?;
    }
    Ok(())
}

/// One gated round of restarts in one cluster, after a snapshot.
pub fn roll(draft: &mut Draft<'_>, view: &View, mut turns: Vec<Turn>) -> Result<(), Refusal> {
    let leader = view.leader();
    turns.sort_by_key(|turn| (turn.seat.pulse == Pulse::Serving, leader.as_ref() == Some(&turn.seat.host.name)));
    let (stopped, running): (Vec<Turn>, Vec<Turn>) = turns.into_iter().partition(|turn| turn.seat.pulse == Pulse::Down);
    // Starting the stopped may be what brings back the quorum, and with it a member that can give a snapshot.
    if !stopped.is_empty() {
        let had_quorum = draft.current(view).quorum().holds();
        round(draft, view, stopped)?;
        if !had_quorum {
            expect_quorum(draft, view)?;
        }
    }
    if !running.is_empty() {
        snapshot::before(draft, view, "the restarts", None)?;
        round(draft, view, running)?;
    }
    Ok(())
}

/// Members that were only waiting for a quorum are expected to serve, if there are enough to make one.
fn expect_quorum(draft: &mut Draft<'_>, view: &View) -> Result<(), Refusal> {
    draft.update_cluster(view, |view| {
        let waiting = view.seats.iter_mut().filter(|seat| seat.pulse == Pulse::Silent && seat.is_established());
        waiting.for_each(|seat| seat.pulse = Pulse::Serving);
    });
    // Members that were never added do not count, but only the member list could tell them from wiped ones.
    let after = draft.current(view);
    let recorded = |seat: &&Seat| {
        after.memory.members.is_empty() || after.memory.members.contains_key(&seat.host.name) || seat.is_established()
    };
    let unrecorded: Vec<Seat> =
        after.seats.iter().filter(|seat| !recorded(seat) && seat.peer.is_none()).cloned().collect();
    for seat in &unrecorded {
        draft.update_seat(seat, |seat| seat.votes = false);
    }
    let after = draft.current(view);
    let quorum = after.quorum();
    // A host that SSH does not reach may well be running its member.
    let unknown = after.seats.iter().filter(|seat| seat.votes && seat.pulse == Pulse::Silent).count();
    if quorum.healthy() + unknown >= quorum.needed() {
        return Ok(());
    }
    Err(Reason::NoQuorum
        .refuse(format!("too few members of {} can be started to make a quorum", view.kind.name))
        .detail(quorum.summary())
        .hint("start any that are held with `etcdform member start`; if their data is gone for good, run `etcdform recover`"))
}

fn round(draft: &mut Draft<'_>, view: &View, turns: Vec<Turn>) -> Result<(), Refusal> {
    let allow_downtime = draft.given.request.allow_downtime;
    let mut changes = Vec::new();
    for turn in turns {
        let host = &turn.seat.host.name;
        let was_running = turn.seat.pulse != Pulse::Down;
        match draft.current(view).quorum().may_stop(host, "restarting").err().filter(|_| was_running) {
            Some(cost) if !allow_downtime => return Err(Reason::Quorum.because(view.minding_holds(cost))),
            Some(_) => draft.warn(Diagnostic::new(format!("{} will be unavailable while it restarts", view.kind.name))),
            None => {}
        }
        let restart = restart(draft, view, &turn)?;
        changes.push(view.change(host, turn.why, ClusterOp::Restart(restart)));
    }
    let throttle = draft.throttle().unwrap_or(view.spec.restart_throttle);
    draft.push_step(Work::Roll { changes, throttle, allow_downtime });
    Ok(())
}

fn restart(draft: &mut Draft<'_>, view: &View, turn: &Turn) -> Result<Restart, Refusal> {
    let (seat, host) = (&turn.seat, &turn.seat.host.name);
    let before = draft.host(host)?.clone();
    let no_id =
        || Reason::Mismatch.refuse(format!("{host} has no data for {}", view.kind.name)).hint("run `etcdform apply`");
    let member = seat.id.ok_or_else(no_id)?;
    let version_before = draft.current(view).seat(host).map_or(seat.version, |current| current.version);
    if turn.files.is_some() {
        configure::require_installed(draft, seat)?;
    }
    let good = turn
        .files
        .as_ref()
        .and_then(|files| last_good(seat, &before).filter(|good| good.env != files.env || good.unit != files.unit));
    let edits = draft.capture(host, |files| {
        // Kept on the host, so that a later run can still go back if this one is killed.
        for (path, text, _) in good.iter().flat_map(|good| files_of(seat, good)) {
            files.file(
                &paths::previous(&path),
                Content::Generated(crate::secret::Secret::new(text)),
                Permissions::root(0o600),
            );
        }
        turn.files.iter().for_each(|rendered| configure::write(files, seat, rendered));
        if before
            .record
            .as_ref()
            .is_some_and(|record| record.clusters.get(seat.kind.name).is_some_and(|cluster| cluster.held))
        {
            files.set_enabled(seat.kind, true);
            files.amend_record("the hold ends", |record| record.cluster(seat.kind.name).held = false);
        }
        run_as_written(files.facts, seat);
    });
    let tidy = draft.capture(host, |files| configure::forget_previous(files, seat));
    let fallback = good.map(|good| fallback(seat, &before, &good, version_before));
    let old_peer_url = seat.old_peer_url().filter(|_| turn.files.is_some());
    draft.update_seat(seat, |current| {
        *current = Seat {
            pulse: Pulse::Serving,
            held: false,
            foreign_unit: seat.foreign_unit && turn.files.is_none(),
            ..seat.clone()
        };
        current
            .peer
            .iter_mut()
            .filter(|_| old_peer_url.is_some())
            .for_each(|peer| peer.peer_urls = vec![seat.addresses.peer_url.clone()]);
    });
    let mut launch = seat.launch();
    if turn.files.is_none() {
        launch.client_listeners = client_listeners(before.text(&seat.kind.env_file()).unwrap_or_default());
    }
    Ok(Restart { member, launch, was_running: seat.pulse != Pulse::Down, edits, tidy, old_peer_url, fallback })
}

/// The files with which the member last worked: those saved by an interrupted restart, else those in place.
fn last_good(seat: &Seat, facts: &HostFacts) -> Option<Rendered> {
    let started = facts
        .service(seat.kind)
        .process
        .and_then(|process| process.started_with)
        .filter(|_| seat.pulse == Pulse::Serving);
    let text = |path: String, running: Option<&String>| {
        let in_place = facts.text(&path);
        let proven = in_place.filter(|text| running == Some(&sha256(text)));
        proven.or(facts.text(&paths::previous(&path))).or(in_place).map(str::to_owned)
    };
    Some(Rendered {
        env: text(seat.kind.env_file(), started.as_ref().map(|started| &started.env))?,
        unit: text(seat.kind.unit_file(), started.as_ref().map(|started| &started.unit))?,
    })
}

fn files_of(seat: &Seat, rendered: &Rendered) -> [(String, String, u32); 2] {
    [(seat.kind.env_file(), rendered.env.clone(), 0o640), (seat.kind.unit_file(), rendered.unit.clone(), 0o644)]
}

fn client_listeners(env: &str) -> Vec<crate::facts::Address> {
    env_file::parse(env).get("ETCD_LISTEN_CLIENT_URLS").map(|urls| env_file::addresses(urls)).unwrap_or_default()
}

fn fallback(seat: &Seat, before: &HostFacts, good: &Rendered, version: crate::version::Version) -> Fallback {
    let write = |(path, text, mode)| Edit::Write {
        path,
        content: Content::Text(text),
        permissions: Permissions::root(mode),
        before: None,
    };
    let mut edits: Vec<Edit> = files_of(seat, good).map(write).into();
    let user = before.service(seat.kind).user.filter(|user| *user != seat.user);
    edits.extend(user.map(|user| Edit::HandOver { storage: seat.storage(), user }));
    Fallback { edits, version, client_listeners: client_listeners(&good.env) }
}

/// The process as the restart will leave it.
fn run_as_written(facts: &mut HostFacts, seat: &Seat) {
    let text = |path: String| facts.text(&path).unwrap_or_default();
    let (env, unit, ca) =
        (text(seat.kind.env_file()), text(seat.kind.unit_file()), text(seat.host.layout.ca().certificate));
    let started_with =
        facts.unit_release(seat.kind).map(|_| Digests { unit: sha256(unit), env: sha256(env), ca: sha256(ca) });
    let process = Process { invocation: "planned".into(), environment: env_file::parse(env), started_with };
    facts.services.entry(seat.kind.name).or_default().process = Some(process);
}
