//! The vocabulary of the scenarios: what a person types, and what happens to the hosts in between.

use etcdform::facts::legacy::Legacy;
use etcdform::facts::{Facts, Offered, Provenance, Remains};
use etcdform::host::v2::Traces;
use etcdform::inventory::{Gathered, Inventory, Sources};
use etcdform::plan::{self, Change, Ending, Given, Plan, Request, Seed};
use etcdform::playbook::{self, Filter, Library};
use etcdform::refusal::Refusal;
use etcdform::spec::{KINDS, Spec};
use etcdform::version::Version;
use serde_json::{Value, json};

use crate::world::{Extent, World};

/// The moment at which a run is killed.
#[derive(Clone, Copy)]
pub enum After {
    Stop(&'static str),
    Start(&'static str),
    MemberAdd,
    MemberRemove,
}

pub struct Story {
    world: World,
    members: Vec<usize>,
    variables: Vec<String>,
    is_full: bool,
    runs: u32,
}

impl Story {
    /// Six blank hosts and a client, with the first `members` in the inventory.
    pub fn blank(members: usize) -> Self {
        let mut world = World::default();
        (1..=6).for_each(|number| world.reimage(&format!("host{number}")));
        world.reimage("client");
        Self { world, members: (1..=members).collect(), variables: Vec::new(), is_full: false, runs: 0 }
    }

    pub fn founded(members: usize) -> Self {
        Self::blank(members).run("apply")
    }

    pub fn members(self, members: &[usize]) -> Self {
        Self { members: members.to_vec(), ..self }
    }

    /// `name=value`, for every host.
    pub fn set(mut self, variable: &str) -> Self {
        self.variables.push(variable.to_owned());
        self
    }

    fn happen(mut self, event: impl FnOnce(&mut World)) -> Self {
        event(&mut self.world);
        self
    }

    pub fn stop(self, host: &str) -> Self {
        self.happen(|world| world.stop(host, &KINDS[0]))
    }

    pub fn wipe(self, host: &str) -> Self {
        self.happen(|world| world.wipe_data(host, &KINDS[0]))
    }

    pub fn reimage(self, host: &str) -> Self {
        self.happen(|world| world.reimage(host))
    }

    pub fn power_off(self, host: &str) -> Self {
        self.happen(|world| world.set_power(host, false))
    }

    pub fn power_on(self, host: &str) -> Self {
        self.happen(|world| world.set_power(host, true))
    }

    /// Overwrites keys until the database meets its quota.
    pub fn fill(self) -> Self {
        Self { is_full: true, ..self }
    }

    /// Takes the snapshot that `$SNAPSHOT` names in a command.
    pub fn back_up(self) -> Self {
        self.run("backup create")
    }

    pub fn run(mut self, command: &str) -> Self {
        loop {
            let plan = self.draw_up(command).unwrap();
            plan.changes().for_each(|change| self.world.apply(change, Extent::Whole).unwrap());
            if plan.is_empty() || !matches!(plan.ending, Ending::Replan(_)) {
                return self;
            }
        }
    }

    pub fn kill_during(mut self, command: &str, moment: After) -> Self {
        for change in self.draw_up(command).unwrap().changes() {
            let extent = match (moment, change.describe().0) {
                (After::Stop(host), "stop" | "restart") if host == change.host => Some(Extent::Begun),
                (After::Start(host), "found" | "join" | "restart") if host == change.host => Some(Extent::Most),
                (After::MemberAdd, "join") | (After::MemberRemove, "remove") => Some(Extent::Begun),
                _ => None,
            };
            self.world.apply(change, extent.unwrap_or(Extent::Whole)).unwrap();
            if extent.is_some() {
                return self;
            }
        }
        panic!("`{command}` ended before it was killed");
    }

    /// What `--dry-run` shows.
    pub fn plan(mut self, command: &str) -> String {
        let result = match self.draw_up(command) {
            Ok(plan) => plan_json(&plan),
            Err(refusal) => json!({"reason": refusal.reason, "errors": [refusal.diagnostic]}),
        };
        crate::outline::outline(command, &result)
    }

    fn draw_up(&mut self, command: &str) -> Result<Plan, Refusal> {
        let members: String = self.members.iter().map(|number| format!("host{number} ip=192.0.2.{number}\n")).collect();
        let text = format!("[etcd]\n{members}[etcd_clients]\nclient\n[all:vars]\n{}\n", self.variables.join("\n"));
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("hosts.ini");
        std::fs::write(&path, text).unwrap();
        let inventory = Inventory::load(&Sources { paths: vec![path], ..Sources::default() }).unwrap();
        let spec = inventory.resolve(&Gathered::new()).unwrap().spec;
        let facts = self.facts(&spec);
        let gathered = facts.hosts.iter().map(|(name, host)| (name.clone(), host.network.clone())).collect();
        let (playbook, request) = parse(command);
        let (playbook, templates) = (Library::default().playbook(&playbook).unwrap(), Library::default().templates());
        let tasks = playbook::bind(&playbook, &Filter::default(), &inventory, &spec, &gathered).unwrap();
        self.runs += 1;
        let (seed, templates) = (&Seed::new(format!("abcdef{:06}", self.runs)), &templates.unwrap());
        plan::plan(Given { spec: &spec, facts: &facts, baseline: &facts, request: &request, templates, seed }, &tasks)
    }

    /// Adds what the world does not model.
    fn facts(&self, spec: &Spec) -> Facts {
        let mut facts = self.world.facts(spec);
        for kind in &KINDS {
            let release = |host: &str| self.world.machines[host].disk.unit_release(kind);
            let lowest = self.world.running(kind).filter_map(|(host, _)| release(host)).min();
            for probe in &mut facts.clusters.get_mut(kind.name).unwrap().probes {
                let status = &mut probe.answer.as_mut().unwrap().status;
                status.version = release(&probe.from);
                status.storage_version = lowest.filter(|lowest| *lowest >= Version::v3(6, 0)).map(Version::series);
                (status.db_size, status.db_size_in_use) = (if self.is_full { 2 << 30 } else { 1 << 20 }, 1 << 19);
                status.errors.extend(self.is_full.then(|| "alarm:NOSPACE".to_owned()));
                let legacy = Legacy { v2_traces: Some(Traces { in_store: false, in_log: false }), ..Legacy::default() };
                facts.legacy.insert((kind.name, probe.from.clone()), legacy);
            }
            for host in facts.hosts.keys() {
                let Some(owner) = self.world.owner(host, kind) else { continue };
                let member_list = self.world.rafts[&owner.cluster].members.clone();
                let remains = Remains { committed: 100, logged: 100, member_list, size: 1 << 20, ..Remains::default() };
                facts.disaster.remains.insert((kind.name, host.clone()), Ok(remains));
            }
        }
        let provenance = Provenance { cluster: "etcd".into(), installation: "abcdef000001".into(), created: facts.now };
        facts.disaster.snapshot = Some(Offered {
            name: "$SNAPSHOT".into(),
            size: 1 << 20,
            sha256: "ab".repeat(32),
            revision: Some(10),
            provenance: Some(provenance),
        });
        facts
    }
}

fn parse(command: &str) -> (String, Request) {
    let words: Vec<&str> = command.split(' ').collect();
    let has = |flag| words.contains(&flag);
    let value = |flag| words.iter().position(|word| *word == flag).map(|index| words[index + 1].to_owned());
    let playbook = match words[0] {
        "member" | "backup" | "certs" => words[..2].join("-") + if has("--ca") { "-ca" } else { "" },
        name => name.to_owned(),
    };
    let request = Request {
        cluster: value("--cluster").or(value("restore").map(|_| "etcd".into())),
        subject: value("member").map(|_| words[2].to_owned()),
        to: value("--to").map(|to| to.parse().unwrap()),
        allow_downtime: has("--allow-downtime"),
        no_snapshot: has("--no-snapshot"),
        prune: has("--prune"),
        new_cluster: has("--new-cluster"),
        clients_reloaded: has("--clients-reloaded"),
        purge: has("--purge"),
        snapshot: value("restore"),
        lost: value("--lost").iter().flat_map(|hosts| hosts.split(',')).map(str::to_owned).collect(),
        new_ca: has("--new-ca"),
        defrag_threshold: value("--threshold").map_or(0, |share| share.parse().unwrap()),
        ..Request::default()
    };
    (playbook, request)
}

/// As `--json` prints it.
fn plan_json(plan: &Plan) -> Value {
    let line = |task: &str, change: &Change| {
        let (action, target) = change.describe();
        let cluster = change.cluster().map(|kind| kind.name);
        json!({"task": task, "host": change.host, "cluster": cluster, "action": action, "target": target, "why": change.why})
    };
    let changes = plan.steps.iter().flat_map(|step| step.changes().into_iter().map(|change| line(&step.task, change)));
    let then = match &plan.ending {
        Ending::Complete => Value::Null,
        Ending::Replan(why) => json!({"action": "replan", "why": why}),
        Ending::Paused(pause) => json!({"action": "pause", "why": pause.message}),
    };
    let changes: Vec<Value> = changes.collect();
    json!({"changes": changes, "then": then, "notes": plan.notes, "warnings": plan.warnings, "errors": plan.left_undone})
}
