//! Every call of a run passes through here: time is brought up to date, hooks fire, and the checker looks.

use std::time::Duration;

use tokio::time::Instant;

use super::checker::{Checker, Violation, strangers};
use super::model::{CLUSTERS, Place, World};

/// Among the many calls that write a file, these few decide a cluster's fate.
const TURNING_POINTS: &str = "start_unit|stop_unit|kill_unit|swap_data|run_alone|set_data_aside|save_snapshot|\
    start_pod|stop_pod|restart_api_server|remove_container|put_back_data|\
    etcd.add_learner|etcd.promote|etcd.remove|etcd.move_leader|etcd.enable_downgrade|etcd.defragment";

/// A shell function or an etcd call. The latter are named `etcd.METHOD`, and `host` is that of the member.
#[derive(Clone, Debug)]
pub struct Call {
    pub host: String,
    pub name: String,
    pub arguments: Vec<String>,
}

impl Call {
    pub fn is_turning_point(&self) -> bool {
        TURNING_POINTS.split('|').any(|name| name == self.name)
    }

    /// The unit, or whatever else comes first.
    pub fn subject(&self) -> &str {
        self.arguments.first().map_or("", String::as_str)
    }
}

/// Picks one call of a run.
#[derive(Clone, Debug, Default)]
pub struct On {
    names: Vec<String>,
    host: Option<String>,
    argument: Option<String>,
    skip: usize,
    /// The last call that matched, where a request that is repeated counts once.
    last: Option<String>,
}

impl On {
    pub fn any_call() -> Self {
        Self::default()
    }

    pub fn turning_point() -> Self {
        Self { last: Some(String::new()), ..Self::call(TURNING_POINTS) }
    }

    /// Names are separated by `|`.
    pub fn call(names: &str) -> Self {
        Self { names: names.split('|').map(str::to_owned).collect(), ..Self::default() }
    }

    pub fn host(self, host: &str) -> Self {
        Self { host: Some(host.to_owned()), ..self }
    }

    /// Only calls with an argument that holds this text.
    pub fn with(self, text: &str) -> Self {
        Self { argument: Some(text.to_owned()), ..self }
    }

    /// Counted from 1.
    pub fn nth(self, number: usize) -> Self {
        Self { skip: number - 1, ..self }
    }

    fn is_due(&mut self, call: &Call) -> bool {
        let matches = (self.names.is_empty() || self.names.contains(&call.name))
            && self.host.as_ref().is_none_or(|host| *host == call.host)
            && self.argument.as_ref().is_none_or(|text| call.arguments.iter().any(|argument| argument.contains(text)));
        let is_new = |last: &mut String| std::mem::replace(last, format!("{call:?}")) != *last;
        matches
            && self.last.as_mut().is_none_or(is_new)
            && self.skip.checked_sub(1).map(|left| self.skip = left).is_none()
    }
}

pub type Event = Box<dyn FnOnce(&mut World) + Send>;

#[derive(Debug)]
pub enum When {
    Before(On),
    After(On),
    /// The plan has been shown, and nothing has been locked or changed.
    Previewed,
}

pub enum Action {
    Happen(Event),
    /// Done as if by etcdform, so that the checker judges it.
    Sabotage(Event),
    Kill,
    /// The run sleeps until its lock has ended, while this is done. Its links stay open.
    Suspend(Box<dyn FnOnce(World, Checker) -> (World, Checker) + Send>),
}

pub struct Stage {
    pub world: World,
    pub checker: Checker,
    pub hooks: Vec<(When, Action)>,
    pub calls: Vec<Call>,
    pub violation: Option<Violation>,
    /// No further script or request may begin.
    pub is_killed: bool,
    /// The world's clock at this instant of the run's.
    origin: (Duration, Instant),
}

impl Stage {
    pub fn new(world: World, checker: Checker, hooks: Vec<(When, Action)>) -> Self {
        let origin = (world.clock, Instant::now());
        Self { world, checker, hooks, calls: Vec::new(), violation: None, is_killed: false, origin }
    }

    /// Leaves an empty stage to the tasks that outlive the run.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(World::default(), Checker::default(), Vec::new()))
    }

    /// Long, so that a wait takes few looks. Where it varies, hosts that work at the same time take turns in another order.
    pub fn latency(&mut self) -> Duration {
        Duration::from_millis(self.world.jitter.as_mut().map_or(80, |rng| rng.u64(20..150)))
    }

    pub fn catch_up(&mut self) {
        let clock = self.origin.0 + self.origin.1.elapsed();
        if clock > self.world.clock && self.world.advance_to(clock) {
            let noticed = self.checker.notice(&self.world);
            self.judge(noticed);
        }
    }

    pub fn judge(&mut self, verdict: Result<(), Violation>) {
        if let (Err(violation), None) = (verdict, &self.violation) {
            (self.violation, self.is_killed) = (Some(violation), true);
        }
    }

    /// Fires the hooks that come before a call, and notes it.
    pub fn begin(&mut self, call: &Call) {
        self.catch_up();
        self.fire(&call.host, |when| matches!(when, When::Before(_)) && when.is_due(call));
        if self.violation.is_none() {
            self.calls.push(call.clone());
        }
    }

    /// `wrote` is false for a call that cannot change the world.
    pub fn end(&mut self, call: &Call, wrote: bool) {
        self.judge(strangers::check_call(&self.world, call, wrote));
        if wrote {
            self.check(&call.host);
        }
        if self.world.neighbours.contains(&call.host) {
            let is_request = wrote && call.name.starts_with("etcd.");
            let request = if is_request { Err(Violation::NeighbourHarmed(call.name.clone())) } else { Ok(()) };
            self.judge(request.and(self.checker.check_bystanders(&self.world)));
        }
        self.fire(&call.host, |when| matches!(when, When::After(_)) && when.is_due(call));
    }

    pub fn previewed(&mut self) {
        self.fire("", |when| matches!(when, When::Previewed));
        // The run observes every host again.
        self.checker.unseen.clear();
    }

    fn check(&mut self, host: &str) {
        let verdict = self.checker.check(&self.world, host);
        self.judge(verdict);
        self.checker.write_as_a_client(&mut self.world);
    }

    fn fire(&mut self, host: &str, mut is_due: impl FnMut(&mut When) -> bool) {
        let due: Vec<_> = self.hooks.extract_if(.., |(when, _)| is_due(when)).collect();
        for (_, action) in due {
            match action {
                Action::Kill => self.is_killed = true,
                Action::Suspend(meanwhile) => self.suspend(meanwhile),
                Action::Sabotage(event) => {
                    event(&mut self.world);
                    self.check(host);
                }
                Action::Happen(event) => {
                    let before = self.in_quorums();
                    event(&mut self.world);
                    self.world.settle();
                    let after = self.in_quorums();
                    let failed = before.into_iter().filter(|place| !after.contains(place));
                    self.checker.unseen.extend(failed.map(|place| place.host));
                    self.checker.forget_the_traceless(&self.world);
                    let noticed = self.checker.notice(&self.world);
                    self.judge(noticed);
                }
            }
        }
    }

    fn suspend(&mut self, meanwhile: impl FnOnce(World, Checker) -> (World, Checker) + Send) {
        let (mut world, asleep) = (std::mem::take(&mut self.world), self.checker.clone());
        let links: Vec<u64> = world.hosts.values().map(|host| host.session).collect();
        world.hosts.values_mut().for_each(|host| host.is_locked = false);
        // Each run has a runtime of its own, and a thread can have only one.
        let checker = asleep.clone();
        let outcome = std::thread::scope(|scope| scope.spawn(|| meanwhile(world, checker)).join());
        (self.world, self.checker) = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.world.hosts.values_mut().zip(links).for_each(|(host, session)| host.session = session);
        self.origin = (self.world.clock, Instant::now());
        self.checker.wake(asleep);
    }

    fn in_quorums(&self) -> Vec<Place> {
        CLUSTERS
            .iter()
            .flat_map(|cluster| self.world.quorums_of(cluster))
            .flat_map(|quorum| quorum.members.clone())
            .collect()
    }
}

impl When {
    fn is_due(&mut self, call: &Call) -> bool {
        if let Self::Before(on) | Self::After(on) = self { on.is_due(call) } else { false }
    }
}
