//! A playbook on its way through the pipe.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::Instant;

use super::closer_look::CloserLook;
use super::outcome::error_of;
use super::{Error, Exit, Outcome, Session, disaster, history, keys, peer_copy, version};
use crate::diagnostic::Diagnostic;
use crate::engine::{Cause, Engine, Event, Events, Failure, Gate, Lock, Place, Taken};
use crate::observe::{Facts, Keys, Offered, accounts};
use crate::plan::consent::Consented;
use crate::plan::{self, Change, Ending, Given, Plan, Request, Seed};
use crate::playbook::{self, Action, Bound, Filter, Playbook};
use crate::refusal::Reason;
use crate::release::{Archive, Lack};
use crate::site::{self, ClusterState, LookAgain, Site};
use crate::snapshot::SnapshotFile;
use crate::spec::{Host, KINDS, Spec};
use crate::templates::Templates;
use crate::units;
use crate::version::{Arch, Version};

/// A bound on observing and planning again, far above what any operation needs.
const MOST_STAGES: usize = 20;

/// A playbook, and what to ask of it.
pub struct Order {
    pub playbook: Playbook,
    /// The site's `apply` playbook, where `playbook` restores or recovers.
    pub finishing: Option<Playbook>,
    pub templates: Templates,
    pub filter: Filter,
    pub request: Request,
    /// Who asks for what, for the history.
    pub author: history::Author,
}

pub struct Execution {
    order: Order,
    seed: Seed,
    /// Who runs what, for anyone who finds the hosts locked.
    holder: String,
    locks_taken: AtomicUsize,
    baseline: Option<Facts>,
    /// The snapshot to restore. It is verified once, and each host checks that it got the same.
    restoring: Option<(Arc<SnapshotFile>, Offered)>,
    taken: Mutex<Vec<Taken>>,
    working: Mutex<BTreeSet<String>>,
    /// Once a plan has needed it, later looks read it along with the rest.
    needs_ca_key: AtomicBool,
    closer_look: CloserLook,
    /// The members that have been told that it began.
    historians: Mutex<Option<Vec<String>>>,
}

impl Execution {
    /// `nonce` is hex that no other run has.
    pub fn new(mut order: Order, nonce: String, holder: String) -> Self {
        // A snapshot holds one cluster.
        if (order.request.snapshot.is_some() || order.request.keys.is_some()) && order.request.cluster.is_none() {
            order.request.cluster = KINDS.first().map(|kind| kind.name.to_owned());
        }
        Self {
            order,
            seed: Seed::new(nonce),
            holder,
            locks_taken: AtomicUsize::new(0),
            baseline: None,
            restoring: None,
            taken: Mutex::default(),
            working: Mutex::default(),
            needs_ca_key: AtomicBool::new(false),
            closer_look: CloserLook::default(),
            historians: Mutex::default(),
        }
    }

    fn check_order(&self, session: &Session) -> Result<(), Error> {
        let Order { filter, playbook, finishing, .. } = &self.order;
        let checked = filter.check(playbook, finishing.as_ref(), &session.inventory, &session.spec);
        checked.and_then(|()| playbook.require_tasks_for(&session.spec)).map_err(|problem| Exit::Usage.because(problem))
    }

    pub async fn preview_offline(&self, session: &mut Session) -> Result<Plan, Error> {
        self.check_order(session)?;
        let facts = Facts::assuming_blank_hosts(&session.spec, &session.inventory)
            .map_err(|problem| Exit::Usage.because(problem))?;
        let resolved = site::resolve(&session.wanted, &session.spec, &facts.hosts);
        session.spec = resolved.unwrap_or_else(|LookAgain(elsewhere)| *elsewhere);
        session.gathered = facts.hosts.keys().map(|host| (host.clone(), Default::default())).collect();
        version::with_checksums(session, self.plan_for(session, &self.bind(session)?, &facts)?).await
    }

    /// Changes nothing and takes no lock. With `wait_for_lock`, first makes sure that no other run is under way.
    pub async fn preview(&mut self, session: &mut Session, wait_for_lock: bool) -> Result<Plan, Error> {
        self.check_order(session)?;
        session.expendable.extend(self.order.request.subject.iter().chain(&self.order.request.lost).cloned());
        session.former_members.extend(self.order.request.subject.clone());
        let (mut facts, mut tasks) = self.observe(session).await?;
        let holder = session
            .spec
            .members()
            .find_map(|host| Some((host.name.clone(), facts.hosts.get(&host.name)?.locked_by.clone()?)));
        // What another run is in the middle of changing is no basis for a plan, nor for a refusal.
        if holder.is_some() && wait_for_lock {
            let foreign = Site::observed(&session.spec, &facts).foreign.into_keys().collect();
            self.lock(session, &foreign).await.map_err(|failure| error_of(vec![failure], false))?.release().await;
            (facts, tasks) = self.observe(session).await?;
        }
        if let Some(wanted) = &self.order.request.snapshot {
            let (file, offered) = disaster::verified(wanted, &self.order.request, session, &facts).await?;
            disaster::offer(session, &offered, &mut facts).await;
            self.restoring = Some((file, offered));
        }
        if let Some(wanted) = &self.order.request.keys {
            facts.disaster.keys = Some(Arc::new(keys::offered(wanted, &self.order.request, session, &facts).await?));
        }
        let mut plan = self.plan_with_care(session, &tasks, &mut facts).await?;
        if !wait_for_lock {
            version::note_missing(session, &facts, &mut plan).await?;
        }
        if let Some((host, holder)) = holder.filter(|_| !wait_for_lock) {
            plan.warnings.push(
                Diagnostic::new(format!("another run holds the lock on {host}, so this plan may be out of date"))
                    .detail(holder),
            );
        }
        self.baseline = Some(facts);
        Ok(plan)
    }

    async fn observe(&self, session: &mut Session) -> Result<(Facts, Vec<Bound>), Error> {
        let (mut facts, tasks) = self.observe_hosts(session).await?;
        if let Some((_, offered)) = &self.restoring {
            disaster::offer(session, offered, &mut facts).await;
        }
        if let Some(first) = self.baseline.as_ref().and_then(|first| first.disaster.keys.as_ref()) {
            facts.disaster.keys = Some(Arc::new(keys::refreshed(first, &self.order.request, session, &facts).await?));
        }
        // It also tells whether Cluster API owns the cluster.
        let needs_it = |action| {
            use Action::{Downgrade, Record, RotateCa, SetEndpoints, Upgrade};
            matches!(action, Record | SetEndpoints | Upgrade | Downgrade | RotateCa)
        };
        if self.order.finishing.iter().chain([&self.order.playbook]).any(|playbook| playbook.holds(needs_it)) {
            session.read_kubeadm_config(&mut facts, self.order.request.sets_endpoints).await;
        }
        let needs_users = |action| matches!(action, Action::SetUsers | Action::SetAuthentication | Action::Join);
        if self.order.finishing.iter().chain([&self.order.playbook]).any(|playbook| playbook.holds(needs_users)) {
            facts.accounts = accounts::observe(&session.fleet, &session.spec, &facts).await;
        }
        if self.order.playbook.holds(|action| matches!(action, Action::Recover | Action::Restore | Action::Reset)) {
            let site = Site::observed(&session.spec, &facts);
            let recovers = self.order.playbook.holds(|action| action == Action::Recover);
            let remains = async { if recovers { disaster::remains(session, &site).await } else { BTreeMap::new() } };
            let listening = disaster::listening(session, &site, self.order.request.cluster.as_deref());
            (facts.disaster.remains, facts.outside.listening) = tokio::join!(remains, listening);
        }
        Ok((facts, tasks))
    }

    /// A script goes on after its link is lost, and may just have started a member. A plan made at once would count
    /// that member as down, and refuse to restart the next.
    async fn observe_once_started(&self, session: &mut Session, waits: bool) -> Result<(Facts, Vec<Bound>), Error> {
        const START: Duration = Duration::from_secs(30);
        let began = Instant::now();
        loop {
            let (facts, tasks) = self.observe(session).await?;
            let is_starting = || {
                let site = Site::observed(&session.spec, &facts);
                site.clusters.iter().any(ClusterState::awaits_a_member)
            };
            if !waits || began.elapsed() >= START || !is_starting() {
                return Ok((facts, tasks));
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    fn keys(&self, spec: &Spec) -> Keys {
        use Action::{Abort, IssueCertificates, Recover, Restore, RestoreKeys, RotateCa, RotateCertificates};
        let Order { playbook, request, .. } = &self.order;
        if playbook.holds(|action| matches!(action, RotateCertificates | RotateCa | Restore | Recover | Abort)) {
            return Keys::ALL;
        }
        // The CA is saved beside a snapshot that is encrypted on the workstation.
        let saves_here = request.out.is_some() || playbook.holds(|action| action == RestoreKeys);
        let encrypts = spec.clusters.iter().any(|cluster| !cluster.age_recipients.is_empty());
        Keys {
            of_ca: saves_here && encrypts || self.needs_ca_key.load(Ordering::Relaxed),
            of_clients: playbook.holds(|action| matches!(action, IssueCertificates | Action::RevokeCertificates)),
        }
    }

    /// Observes again if the first look shows that more hosts, or more files, matter.
    async fn observe_hosts(&self, session: &mut Session) -> Result<(Facts, Vec<Bound>), Error> {
        session.fleet.keys = self.keys(&session.spec);
        // A snapshot has the users of its time, and none for a member that has joined since.
        session.fleet.logs_in_as_root =
            session.spec.auth.is_some() && self.order.playbook.holds(|action| action == Action::Restore);
        let facts = session.observe().await?;
        let former = Site::observed(&session.spec, &facts).former_hosts(&session.spec);
        let mut leaving: BTreeSet<&String> = former.keys().filter(|_| self.order.request.prune).collect();
        leaving.extend(&self.order.request.subject);
        let added = leaving.into_iter().filter(|host| session.add_former_host(host, former.get(*host))).count();

        let tasks = self.bind(session)?;
        tasks.iter().for_each(|task| session.fleet.secrets().extend(&task.secrets));
        let mut wishes = BTreeMap::new();
        tasks.iter().for_each(|task| task.wish(&mut wishes));
        if added == 0 && wishes == session.wishes {
            return Ok((version::with_legacy(session, facts, &tasks, self.order.request.to).await, tasks));
        }
        session.wishes = wishes;
        let facts = session.observe().await?;
        Ok((version::with_legacy(session, facts, &tasks, self.order.request.to).await, tasks))
    }

    fn bind(&self, session: &Session) -> Result<Vec<Bound>, Error> {
        let bind = |playbook| {
            playbook::bind(playbook, &self.order.filter, &session.inventory, &session.spec, &session.gathered)
                .map_err(|problem| Exit::Usage.because(problem))
        };
        let finishing = self.order.finishing.as_ref().map(bind).transpose()?.into_iter().flatten();
        let finishing = finishing.map(|task| Bound { is_finishing: true, ..task });
        Ok(bind(&self.order.playbook)?.into_iter().chain(finishing).collect())
    }

    async fn plan_with_care(&self, session: &Session, tasks: &[Bound], facts: &mut Facts) -> Result<Plan, Error> {
        let mut planned = self.plan_for(session, tasks, facts);
        // The CA's key stays on the hosts unless the plan cannot be made without it.
        if planned.as_ref().is_err_and(|error| error.reason == Some(Reason::Certificates))
            && session.read_ca_keys(facts).await.map_err(|problem| Exit::Usage.because(problem))?
        {
            self.needs_ca_key.store(true, Ordering::Relaxed);
            planned = self.plan_for(session, tasks, facts);
        }
        let plan = planned?;
        let knows_more = self.closer_look.take(session, &plan, facts).await;
        version::with_checksums(session, if knows_more { self.plan_for(session, tasks, facts)? } else { plan }).await
    }

    fn plan_for(&self, session: &Session, tasks: &[Bound], facts: &Facts) -> Result<Plan, Error> {
        let baseline = self.baseline.as_ref().unwrap_or(facts);
        let given = Given {
            spec: &session.spec,
            facts,
            baseline,
            request: &self.order.request,
            templates: &self.order.templates,
            seed: &self.seed,
        };
        version::with_sources(session, plan::plan(given, tasks)?, tasks)
    }

    async fn lock(&self, session: &Session, foreign: &BTreeSet<String>) -> Result<Lock, Failure> {
        let place = |host: &Host| {
            let members = session.spec.clusters.iter().filter_map(|cluster| cluster.member(&host.name));
            let data_dirs = members.map(|member| member.data_dir.clone()).collect();
            (host.name.clone(), Place { data_dirs, leaves_no_file: self.leaves_no_file(&host.name) })
        };
        let hosts = session
            .spec
            .members()
            .filter(|host| session.fleet.link(&host.name).is_ok() && !foreign.contains(&host.name));
        let holder = format!("{}, since {}", self.holder, units::rfc3339(session.transport.now()));
        let token = format!("{}.{}", self.seed.nonce, self.locks_taken.fetch_add(1, Ordering::Relaxed));
        Lock::acquire(&session.fleet, hosts.map(place).collect(), &token, &holder).await
    }

    /// Whether a command that only looks would otherwise leave the first of etcdform's files on a host.
    fn leaves_no_file(&self, host: &str) -> bool {
        let Order { playbook, request, .. } = &self.order;
        let only_looks = |action| {
            matches!(action, Action::Defrag | Action::RestoreKeys)
                || action == Action::CreateBackup && request.out.is_some()
        };
        let facts = self.baseline.as_ref().and_then(|facts| facts.hosts.get(host));
        playbook.holds_only(only_looks) && facts.is_some_and(|facts| facts.record.is_none())
    }

    /// Locks, plans again, and carries that plan out, provided that it holds no disruption which `preview` lacked.
    /// With `exactly`, the first plan must be the previewed one in every detail.
    pub async fn carry_out(&self, session: &mut Session, preview: &Plan, exactly: bool, events: Events<'_>) -> Outcome {
        if preview.is_empty() {
            return self.conclude(session, preview).await;
        }
        let progress = Mutex::new((String::new(), Outcome::default()));
        let state = || progress.lock().unwrap_or_else(PoisonError::into_inner);
        let consented = Mutex::new(Consented::to(preview));
        let consent = || consented.lock().unwrap_or_else(PoisonError::into_inner);
        let track = |event: Event<'_>| {
            let (task, outcome) = &mut *state();
            match event {
                Event::Task { name, .. } => name.clone_into(task),
                Event::Began(change) => {
                    outcome.began |= !change.effects().only_looks;
                    consent().begin(change);
                }
                Event::Saved(_, place) => outcome.saved.push(place.to_owned()),
                Event::Done(change) => outcome.done.push((task.clone(), change.clone())),
                // The command's own `Done` comes next.
                Event::Output(_, text) => drop(outcome.outputs.insert(outcome.done.len(), text.to_owned())),
                _ => {}
            }
            events(event);
        };
        let mut archives = BTreeMap::new();
        let mut resumptions = session.spec.retries.count;
        let mut last_lock = None;
        let stages = async {
            let mut is_resuming = false;
            self.fetch(session, preview, self.baseline.as_ref(), &mut archives, &track).await.map_err(Stop::Error)?;
            for _ in 0..MOST_STAGES {
                let (done, began) = {
                    let (_, outcome) = &*state();
                    (outcome.done.iter().map(|(_, change)| change.clone()).collect::<Vec<_>>(), outcome.began)
                };
                let approve = |plan: &Plan| {
                    consent().check(plan)?;
                    approve(plan, preview, &done, exactly && !began).inspect(|()| consent().follow(plan))
                };
                let is_resumed = std::mem::take(&mut is_resuming);
                let outcome = match self.lock(session, &preview.subject.foreign).await {
                    Ok(lock) => {
                        let lock = last_lock.insert(lock);
                        self.stage(session, lock, (preview, approve), is_resumed, &mut archives, &track).await
                    }
                    Err(failure) => Err(Stop::Failures(vec![failure])),
                };
                match outcome {
                    Ok(plan) if matches!(plan.ending, Ending::Replan(_)) && !plan.is_empty() => {
                        release(last_lock.take()).await;
                    }
                    Err(Stop::Failures(failures))
                        if resumptions > 0 && failures.iter().any(|failure| failure.cause.calls_for_a_new_plan()) =>
                    {
                        release(last_lock.take()).await;
                        resumptions -= 1;
                        track(Event::Warning(&why_resumed(&failures)));
                        session.reconnect().await.map_err(Stop::Error)?;
                        is_resuming = true;
                    }
                    outcome => return outcome,
                }
            }
            Err(Stop::Error(
                Exit::Failed
                    .because(Diagnostic::new("the hosts keep needing more changes").hint("see `etcdform plan`")),
            ))
        };
        let result = stages.await;
        let outcome = std::mem::take(&mut state().1);
        let outcome = match result {
            Ok(plan) => outcome.carried_out(plan),
            Err(Stop::Failures(failures)) => outcome.failed(failures),
            Err(Stop::Error(error)) => outcome.stopped(error),
        };
        let note_the_end = async {
            let hosts = self.historians.lock().unwrap_or_else(PoisonError::into_inner).take();
            history::note(session, &hosts.unwrap_or_default(), &history::end(&self.seed.nonce, session, &outcome))
                .await;
        };
        tokio::join!(note_the_end, release(last_lock));
        outcome
    }

    /// A command that promises to leave no file on a host leaves none for the history either.
    async fn note_the_beginning(&self, session: &Session, preview: &Plan, plan: &Plan) {
        let keeps_it = |host: &String| {
            self.order.request.out.is_none() && !self.leaves_no_file(host) && !plan.subject.foreign.contains(host)
        };
        let hosts: Vec<String> = session.spec.members().map(|host| host.name.clone()).filter(keeps_it).collect();
        if self.historians.lock().unwrap_or_else(PoisonError::into_inner).replace(hosts.clone()).is_none() {
            let entry = history::beginning(&self.seed.nonce, session, &self.order.author, preview);
            history::note(session, &hosts, &entry).await;
        }
    }

    /// With nothing to change there is no lock and no second look, but success still means that writes are accepted.
    async fn conclude(&self, session: &Session, preview: &Plan) -> Outcome {
        if preview.is_conclusive()
            && let Err(failures) = Gate::new(&session.fleet, preview).conclude(self.baseline.as_ref()).await
        {
            return Outcome::default().failed(failures);
        }
        Outcome::default().carried_out(preview.clone())
    }

    async fn stage(
        &self,
        session: &mut Session,
        lock: &Lock,
        (preview, approve): (&Plan, impl Fn(&Plan) -> Result<(), Diagnostic>),
        is_resuming: bool,
        archives: &mut BTreeMap<(Version, Arch), Archive>,
        events: Events<'_>,
    ) -> Result<Plan, Stop> {
        let (mut facts, tasks) = self.observe_once_started(session, is_resuming).await.map_err(Stop::Error)?;
        if let Some(host) = session.spec.members().find(|host| {
            facts.hosts.contains_key(&host.name) != lock.covers(&host.name) && session.fleet.needs_dialling(&host.name)
        }) {
            return Err(Stop::Failures(vec![
                Cause::LinkLost.because(Diagnostic::new(format!("{}: the link dropped", host.name))),
            ]));
        }
        let plan = self.plan_with_care(session, &tasks, &mut facts).await.map_err(Stop::Error)?;
        approve(&plan).map_err(|problem| Stop::Error(Exit::Refused.because(problem)))?;
        self.fetch(session, &plan, Some(&facts), archives, events).await.map_err(Stop::Error)?;
        self.note_the_beginning(session, preview, &plan).await;
        let restoring = self.restoring.as_ref().map(|(file, _)| file);
        let (transport, taken, working) = (session.transport.as_ref(), &self.taken, &self.working);
        Engine {
            transport,
            taken,
            working,
            restoring,
            fleet: &session.fleet,
            lock,
            subject: &plan.subject,
            archives,
            events,
        }
        .execute(&plan)
        .await
        .map_err(Stop::Failures)?;
        Ok(plan)
    }

    /// Downloads and verifies every archive that a plan installs, before it changes anything.
    async fn fetch(
        &self,
        session: &Session,
        plan: &Plan,
        facts: Option<&Facts>,
        archives: &mut BTreeMap<(Version, Arch), Archive>,
        events: Events<'_>,
    ) -> Result<(), Error> {
        let mut needed = version::archives(plan);
        needed.retain(|release| !archives.contains_key(release));
        let needs_etcdutl = self.order.playbook.holds(|action| matches!(action, Action::Restore | Action::Upgrade));
        let get = async |(version, arch)| {
            let source =
                session.inventory.release_source(version, arch).map_err(|problem| Exit::Usage.because(problem))?;
            let archive = match (session.store.try_get(&source).await, facts) {
                (Ok(archive), _) => Ok(archive),
                (Err(Lack::Unverifiable(why)), Some(facts)) => {
                    let copied = peer_copy::archive(session, facts, &source, needs_etcdutl, why).await;
                    copied.inspect(|(_, warning)| events(Event::Warning(warning))).map(|(archive, _)| archive)
                }
                (Err(Lack::Unverifiable(why) | Lack::Failed(why)), _) => Err(why),
            };
            Ok::<_, Error>(((version, arch), archive.map_err(|problem| Exit::Failed.because(problem))?))
        };
        archives.extend(try_join_all(needed.into_iter().map(get)).await?);
        Ok(())
    }
}

async fn release(lock: Option<Lock>) {
    if let Some(lock) = lock {
        lock.release().await;
    }
}

fn why_resumed(failures: &[Failure]) -> Diagnostic {
    let headline = match failures.iter().any(|failure| failure.cause == Cause::LinkLost) {
        true => "a link was lost; connecting and observing again",
        false => "the hosts changed after the plan was made; observing again",
    };
    let reasons = failures.iter().filter(|failure| failure.cause.calls_for_a_new_plan());
    Diagnostic::new(headline).details(reasons.map(|failure| &failure.diagnostic.message))
}

enum Stop {
    Error(Error),
    Failures(Vec<Failure>),
}

fn approve(plan: &Plan, preview: &Plan, done: &[Change], exactly: bool) -> Result<(), Diagnostic> {
    if exactly && plan.digest() != preview.digest() {
        return Err(Diagnostic::new("the hosts changed after the plan was made").hint("make the plan again"));
    }
    let unshown = plan::consent::unshown(plan, preview, done);
    let line = |change: &&Change| format!("{}: {} {}", change.host, change.describe().0, change.describe().1);
    if unshown.is_empty() {
        return Ok(());
    }
    Err(Diagnostic::new("what is needed now includes changes that the plan did not show")
        .details(unshown.iter().map(line))
        .hint("run the command again to see them"))
}
