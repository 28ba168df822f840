//! A seeded property test of the planner: random inventories, faults, commands and interruptions on a simulated fleet.

mod checker;
mod regressions;
mod world;

use std::collections::BTreeSet;

use etcdform::facts::Facts;
use etcdform::inventory::{Gathered, Inventory, Sources};
use etcdform::plan::{self, Change, Ending, Given, Plan, Request, Seed, Work};
use etcdform::playbook::{self, Filter, Library, Templates};
use etcdform::refusal::Refusal;
use etcdform::spec::{KINDS, Spec};
use fastrand::Rng;

use crate::checker::{Checker, Violation};
use crate::world::{Extent, World};

/// A client host that is never reimaged, and so can remember the clusters.
const CLIENT: &str = "client";
const HOSTS: usize = 6;
const EVENTS_PER_STORY: usize = 14;

/// A fault put into the planner's way on purpose, to show that the checker would notice.
#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    None,
    NoQuorumGuard,
    NoMemory,
}

struct Story {
    rng: Rng,
    world: World,
    checker: Checker,
    sabotage: Sabotage,
    templates: Templates,
    members: Vec<usize>,
    events: bool,
    max_wals: u32,
    told: Vec<String>,
}

fn host(number: usize) -> String {
    format!("host{number}")
}

impl Story {
    fn new(seed: u64, sabotage: Sabotage) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut world = World::default();
        (1..=HOSTS).map(host).chain([CLIENT.to_owned()]).for_each(|name| world.reimage(&name));
        let (members, events) = ((1..=[1, 2, 3, 3, 3, 5][rng.usize(..6)]).collect(), rng.bool());
        let templates = Library::default().templates().unwrap();
        Self {
            rng,
            world,
            checker: Checker::default(),
            sabotage,
            templates,
            members,
            events,
            max_wals: 5,
            told: Vec::new(),
        }
    }

    fn inventory(&self) -> (Inventory, Spec) {
        let members: String = self.members.iter().map(|number| format!("host{number} ip=192.0.2.{number}\n")).collect();
        let text = format!(
            "[etcd]\n{members}[etcd_clients]\n{CLIENT}\n[all:vars]\netcd_events_cluster_enabled={}\netcd_max_wals={}\n",
            self.events, self.max_wals
        );
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("hosts.ini");
        std::fs::write(&path, text).unwrap();
        let inventory = Inventory::load(&Sources { paths: vec![path], ..Sources::default() }).unwrap();
        let spec = inventory.resolve(&Gathered::new()).unwrap().spec;
        (inventory, spec)
    }

    fn plan(&mut self, playbook: &str, request: &Request) -> Result<Plan, Refusal> {
        let (inventory, spec) = self.inventory();
        let mut facts: Facts = self.world.facts(&spec);
        let request = Request {
            allow_downtime: self.sabotage == Sabotage::NoQuorumGuard,
            new_cluster: request.new_cluster || self.sabotage == Sabotage::NoMemory,
            ..request.clone()
        };
        facts.hosts.values_mut().for_each(|host| host.network.hostname = "simulated".into());
        let gathered = facts.hosts.iter().map(|(name, host)| (name.clone(), host.network.clone())).collect();
        let playbook = Library::default().playbook(playbook).unwrap();
        let tasks = playbook::bind(&playbook, &Filter::default(), &inventory, &spec, &gathered).unwrap();
        let seed = Seed::new(format!("{:012x}", self.rng.u32(..)));
        plan::plan(
            Given {
                spec: &spec,
                facts: &facts,
                baseline: &facts,
                request: &request,
                templates: &self.templates,
                seed: &seed,
            },
            &tasks,
        )
    }

    /// One of the orders in which the engine could carry a plan out.
    fn interleave(&mut self, plan: &Plan) -> Vec<Change> {
        let mut order = Vec::new();
        for step in &plan.steps {
            let mut lanes = match &step.work {
                Work::Lanes { lanes, .. } => lanes.clone(),
                Work::Roll { changes, .. } => vec![changes.clone()],
            };
            while !lanes.is_empty() {
                let lane = self.rng.usize(..lanes.len());
                order.extend((!lanes[lane].is_empty()).then(|| lanes[lane].remove(0)));
                lanes.retain(|lane| !lane.is_empty());
            }
        }
        order
    }

    fn run(
        &mut self,
        playbook: &str,
        request: &Request,
        may_be_killed: bool,
    ) -> Result<Result<Plan, Refusal>, Violation> {
        let plan = match self.plan(playbook, request) {
            Ok(plan) => plan,
            Err(refusal) => {
                self.told.push(format!("{playbook} {:?}: refused: {}", request.subject, refusal.diagnostic.message));
                return Ok(Err(refusal));
            }
        };
        let changes = self.interleave(&plan);
        // Kills fall mostly near the end, where members are started and stopped.
        let from_end = if self.rng.bool() { changes.len().min(14) } else { changes.len() };
        let killed_at = (may_be_killed && from_end > 0 && self.rng.u8(..3) == 0)
            .then(|| changes.len() - 1 - self.rng.usize(..from_end));
        self.told.push(format!("{playbook} {:?} prune={}: {} changes", request.subject, request.prune, changes.len()));
        for (index, change) in changes.iter().enumerate() {
            let extent = if killed_at == Some(index) {
                [Extent::Begun, Extent::Most, Extent::Whole][self.rng.usize(..3)]
            } else {
                Extent::Whole
            };
            let before = self.world.clone();
            let applied = self.world.apply(change, extent);
            self.told
                .extend(change.cluster().map(|_| format!("  {}: {:?} {applied:?}", change.host, change.describe())));
            self.checker.check(&before, change, &self.world)?;
            if killed_at == Some(index) || applied.is_err() {
                self.told.push(format!("  ended at {}: {:?}", change.host, change.describe()));
                break;
            }
        }
        Ok(Ok(plan))
    }

    fn happen(&mut self) -> Result<(), Violation> {
        let number = self.rng.usize(1..=HOSTS);
        let (any, member) = (host(number), host(self.members[self.rng.usize(..self.members.len())]));
        let kind = &KINDS[self.rng.usize(..KINDS.len())];
        let about = Request { subject: Some(member.clone()), ..Request::default() };
        let event = self.rng.u8(..24);
        let (playbook, request) = match event {
            0..=5 => ("apply", Request { prune: self.rng.bool(), ..Request::default() }),
            6 => ("restart", Request::default()),
            7 => ("member-stop", about),
            8 => ("member-start", about),
            9 => ("member-replace", about),
            10 => ("member-remove", about),
            11 => ("certs-rotate", Request::default()),
            12 => {
                self.checker.rotations += 1;
                ("certs-rotate-ca", Request { clients_reloaded: self.rng.bool(), ..Request::default() })
            }
            _ => {
                self.told.push(format!("fault or edit {event} with {any}, {member}, {}", kind.name));
                match event {
                    13 | 14 => self.max_wals += 1,
                    15 => self.events = true,
                    16 | 17 if !self.members.contains(&number) => self.members.push(number),
                    16 | 17 if self.members.len() > 1 && !self.is_only_trace(number) => {
                        self.members.retain(|other| *other != number)
                    }
                    16 | 17 => {}
                    18 => self.rng.shuffle(&mut self.members),
                    19 => self.world.stop(&member, kind),
                    20 => self.world.wipe_data(&member, kind),
                    21 => self.world.reimage(&member),
                    22 => self.world.set_power(&member, false),
                    _ => self.world.set_power(&any, true),
                }
                return Ok(());
            }
        };
        self.run(playbook, &request, true).map(drop)
    }

    /// Whether nothing else in the inventory leads to a cluster. Without that host, `apply` is meant to bootstrap another.
    fn is_only_trace(&self, number: usize) -> bool {
        let holds = |number: &usize| KINDS.iter().any(|kind| self.world.owner(&host(*number), kind).is_some());
        let client = self.world.machines[CLIENT].disk.record.as_ref();
        self.members.iter().copied().filter(holds).eq([number])
            && client.is_none_or(|record| record.clusters.is_empty())
    }

    /// Ends every hold, as a person would who follows the hints.
    fn release_holds(&mut self) -> Result<(), Violation> {
        let mut emptied = Vec::new();
        for number in self.members.clone() {
            let about = Request { subject: Some(host(number)), ..Request::default() };
            let refusal = self.run("member-start", &about, false)?.err();
            if refusal.and_then(|refusal| refusal.diagnostic.hint).is_some_and(|hint| hint.contains("member replace")) {
                for kind in &KINDS[..1 + usize::from(self.events)] {
                    let _ =
                        self.run("member-start", &Request { cluster: Some(kind.name.into()), ..about.clone() }, false)?;
                }
                emptied.push(about);
            }
        }
        emptied.iter().try_for_each(|about| self.run("member-replace", about, false).map(drop))
    }

    /// With every host back, running the commands again must end with nothing to do, unless a majority's data is gone.
    fn converge(&mut self) -> Result<(), Violation> {
        self.told.push(format!("converging on {:?}", self.members));
        (1..=HOSTS).for_each(|number| self.world.set_power(&host(number), true));
        let mut last = None;
        // Not --prune at first, which refuses to bootstrap a cluster.
        for (round, prune) in [false, true, true, true].into_iter().enumerate() {
            // A held member that lost its data can be replaced only once `apply` has mended the others.
            if round < 2 {
                self.release_holds()?;
            }
            last = Some(self.run("apply", &Request { prune, ..Request::default() }, false)?);
        }
        let (_, spec) = self.inventory();
        let is_whole = |kind| {
            let owners: Vec<_> = self
                .world
                .running(kind)
                .filter(|(host, _)| spec.host(host).is_some())
                .map(|(_, owner)| owner)
                .collect();
            let clusters: BTreeSet<_> = owners.iter().map(|owner| owner.cluster).collect();
            let voters = |id| self.world.rafts[id].members.iter().filter(|peer| !peer.is_learner).count();
            owners.len() == self.members.len()
                && clusters.len() == 1
                && clusters.iter().all(|id| voters(id) == owners.len())
        };
        match last.unwrap() {
            Ok(plan)
                if plan.is_empty()
                    && plan.ending == Ending::Complete
                    && spec.clusters.iter().all(|cluster| is_whole(cluster.kind)) =>
            {
                Ok(())
            }
            _ if self.needs_a_person(&spec) => Ok(()),
            Ok(plan) => {
                Err(Violation::NoConvergence(format!("{:?}", plan.changes().map(Change::describe).collect::<Vec<_>>())))
            }
            Err(refusal) => Err(Violation::NoConvergence(refusal.diagnostic.to_string())),
        }
    }

    /// What `apply` must not mend by itself: a lost majority, a cluster with no member left in the inventory,
    /// a lost CA key, two CAs from foundings that never began, or a restart that a cluster of fewer than three cannot survive.
    fn needs_a_person(&self, spec: &Spec) -> bool {
        let unreachable = |kind| {
            !self.world.running(kind).any(|(host, owner)| spec.host(host).is_some() && self.world.serves(owner.cluster))
        };
        let was_founded = |kind| self.world.rafts.values().any(|raft| raft.kind == kind);
        let is_small = |raft: &world::Raft| raft.members.len() < 3;
        let has_key = |host: &etcdform::spec::Host| self.world.machines[&host.name].disk.has(&host.layout.ca().key);
        KINDS.iter().any(|kind| was_founded(kind) && unreachable(kind))
            || (self.members.len() < 3 || self.world.rafts.values().any(is_small))
                && self.told.last().is_some_and(|line| line.contains("restarting"))
            || self.world.rafts.is_empty()
                && self.told.last().is_some_and(|line| line.contains("disagree about the CA"))
            || !self.world.rafts.is_empty() && !spec.members().any(has_key)
    }
}

fn tell(seed: u64, sabotage: Sabotage) -> Result<(), (Violation, String)> {
    let mut story = Story::new(seed, sabotage);
    let mut whole = || {
        let _ = story.run("apply", &Request::default(), true)?;
        (0..EVENTS_PER_STORY).try_for_each(|_| story.happen())?;
        story.converge()
    };
    whole().map_err(|violation| (violation, story.told.join("\n")))
}

fn assert_safe(seeds: impl IntoIterator<Item = u64>) {
    let failures: Vec<_> =
        seeds.into_iter().filter_map(|seed| Some((seed, tell(seed, Sabotage::None).err()?))).collect();
    let all: Vec<String> =
        failures.iter().map(|(seed, (violation, _))| format!("seed {seed}: {violation:?}")).collect();
    if let Some((seed, (_, story))) = failures.iter().min_by_key(|(_, (_, story))| story.len()) {
        panic!("{}\n\nthe story of seed {seed}:\n{story}", all.join("\n"));
    }
}

#[test]
fn no_plan_breaks_an_invariant_and_running_again_converges() {
    assert_safe(0..60);
}

#[test]
#[ignore = "takes minutes"]
fn sweep_of_many_more_stories() {
    assert_safe(60..1500);
}

#[test]
fn the_checker_catches_a_broken_quorum_guard() {
    assert!((0..200).any(|seed| matches!(tell(seed, Sabotage::NoQuorumGuard), Err((Violation::QuorumLost(_), _)))));
}

#[test]
fn the_checker_catches_a_planner_that_forgets_a_cluster() {
    let caught =
        |seed| matches!(tell(seed, Sabotage::NoMemory), Err((Violation::SecondCluster(_) | Violation::SecondCa(_), _)));
    assert!((0..200).any(caught));
}

#[test]
fn a_founder_that_is_wiped_after_serving_does_not_found_again() {
    assert_safe([508, 623, 1428]);
}

#[test]
fn a_held_member_can_be_started_while_the_other_cluster_waits_for_it() {
    assert_safe([104, 361, 509, 642, 898]);
}
