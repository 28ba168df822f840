//! The vocabulary of every scenario: what a person types, and what happens to the hosts in between.

use std::collections::BTreeMap;
use std::mem::take;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tempfile::TempDir;

use super::checker::{Checker, Order, Violation};
use super::lies::Lie;
use super::mirror;
use super::model::backups::BACKUP_DIR;
use super::model::disk::file_name;
use super::model::host::Host;
use super::model::{CLIENT, CLUSTERS, World, formats, unit_of};
use super::run::{self, Run};
use super::stage::{Action, On, Stage, When};

/// Hosts that only another site has.
pub const NEIGHBOURS: [&str; 3] = ["other1", "other2", "other3"];
const PAUSED: u8 = 5;

/// Hooks are for the next run only, so a copy of a story has none.
#[derive(Default)]
struct Hooks(Mutex<Vec<(When, Action)>>);

impl Clone for Hooks {
    fn clone(&self) -> Self {
        Self::default()
    }
}

#[derive(Clone)]
pub struct Snapshot {
    pub cluster: &'static str,
    /// The copy on the workstation.
    pub path: PathBuf,
    /// As `HOST:/PATH`.
    pub original: String,
    keys: Vec<u32>,
    _folder: Arc<TempDir>,
}

#[derive(Clone, Default)]
pub struct Story {
    pub world: World,
    pub checker: Checker,
    /// The hosts in the inventory's group `etcd`.
    pub members: Vec<String>,
    /// Further groups, with their hosts. `etcd_clients` has `CLIENT` unless it is given here.
    groups: BTreeMap<String, Vec<String>>,
    pub variables: BTreeMap<String, String>,
    /// The latest comes last.
    pub snapshots: Vec<Snapshot>,
    /// What has happened, for the message of a test that fails.
    pub told: Vec<String>,
    /// The keys that `restore latest` must bring back.
    pub meant_by_latest: Option<Vec<u32>>,
    hooks: Hooks,
    /// The other site, without the world.
    neighbour: Option<Box<Story>>,
}

/// Steps that are chained. Each panics if the checker objects.
impl Story {
    /// Six blank hosts and a client, with the first `members` in the inventory.
    pub fn blank(members: usize) -> Self {
        Self::default().members(&(1..=members).collect::<Vec<_>>())
    }

    pub fn founded(members: usize) -> Self {
        static FOUNDED: [OnceLock<Story>; 7] = [const { OnceLock::new() }; 7];
        FOUNDED[members].get_or_init(|| Self::blank(members).run("apply")).clone()
    }

    pub fn members(self, numbers: &[usize]) -> Self {
        Self { members: numbers.iter().map(|number| format!("host{number}")).collect(), ..self }
    }

    pub fn group(mut self, name: &str, hosts: &[&str]) -> Self {
        self.groups.insert(name.to_owned(), hosts.iter().map(|host| (*host).to_owned()).collect());
        self
    }

    /// `name=value`, for every host.
    pub fn set(mut self, variable: &str) -> Self {
        let (name, value) = variable.split_once('=').unwrap();
        self.variables.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Anything that happens to the hosts without etcdform.
    pub fn then(mut self, event: impl FnOnce(&mut World)) -> Self {
        let verdict = self.happen(event);
        self.require(verdict);
        self
    }

    pub fn stop(self, host: &str) -> Self {
        self.then(|world| world.stop_member(host, "etcd"))
    }

    pub fn start(self, host: &str) -> Self {
        self.then(|world| world.start(host, &unit_of("etcd")).unwrap())
    }

    pub fn wipe(self, host: &str) -> Self {
        self.then(|world| world.wipe(host, "etcd"))
    }

    pub fn reimage(self, host: &str) -> Self {
        self.then(|world| world.reimage(host))
    }

    pub fn power_off(self, host: &str) -> Self {
        self.then(|world| world.power_off(host))
    }

    pub fn power_on(self, host: &str) -> Self {
        self.then(|world| world.power_on(host))
    }

    pub fn reboot(self, host: &str) -> Self {
        self.power_off(host).power_on(host)
    }

    /// Overwrites keys until the database meets its quota.
    pub fn fill(self) -> Self {
        self.then(|world| world.fill("etcd"))
    }

    /// `earlier` is what a stale host goes back to.
    pub fn lie(self, host: &str, lie: Lie, earlier: &World) -> Self {
        let truth = self.checker.truths["etcd"].clone();
        self.then(|world| lie.tell(host, &mut world.host(host).disk, &earlier.hosts[host].disk, &truth))
    }

    /// Takes the snapshot that a command names as `$SNAPSHOT`, on the workstation, or as `$BACKUP`, on its host.
    pub fn back_up(self) -> Self {
        let mut story = self.run("backup create");
        story.fetch_snapshots();
        story
    }

    /// Runs a command that must succeed or pause.
    pub fn run(mut self, command: &str) -> Self {
        let run = self.attempt(command);
        assert!(matches!(run.exit, Some(0 | PAUSED)), "`{command}` did not succeed\n{}", self.told.join("\n"));
        self
    }

    /// Kills the run once that call is done. The script that the call is in still runs to its end.
    pub fn kill_during(self, command: &str, after: On) -> Self {
        let mut story = self.hook(When::After(after), Action::Kill);
        assert_eq!(story.attempt(command).exit, None, "`{command}` was not killed\n{}", story.told.join("\n"));
        story
    }

    pub fn before(self, call: On, event: impl FnOnce(&mut World) + Send + 'static) -> Self {
        self.hook(When::Before(call), Action::Happen(Box::new(event)))
    }

    pub fn after(self, call: On, event: impl FnOnce(&mut World) + Send + 'static) -> Self {
        self.hook(When::After(call), Action::Happen(Box::new(event)))
    }

    pub fn after_preview(self, event: impl FnOnce(&mut World) + Send + 'static) -> Self {
        self.hook(When::Previewed, Action::Happen(Box::new(event)))
    }

    /// The next run is suspended before that call, while a colleague takes these steps.
    pub fn suspended(self, call: On, colleague: impl FnOnce(Self) -> Self + Send + 'static) -> Self {
        let same_site = self.clone();
        let meanwhile = move |world, checker| {
            let Self { world, checker, .. } = colleague(Self { world, checker, ..same_site });
            (world, checker)
        };
        self.hook(When::Before(call), Action::Suspend(Box::new(meanwhile)))
    }

    /// Steps on another site, with an inventory and a checker of its own. At first it has `other1` alone, still blank.
    pub fn next_door(mut self, steps: impl FnOnce(Self) -> Self) -> Self {
        let (mut world, theirs) = (take(&mut self.world), NEIGHBOURS.map(str::to_owned));
        for (name, number) in theirs.iter().zip(21..) {
            world.hosts.entry(name.clone()).or_insert_with(|| Host::blank(&format!("192.0.2.{number}")));
        }
        world.neighbours = world.hosts.keys().filter(|host| !theirs.contains(host)).cloned().collect();
        let new = || Self { members: theirs[..1].to_vec(), ..Self::default() }.group("etcd_clients", &[]);
        let mut other = steps(Self { world, ..self.neighbour.take().map_or_else(new, |other| *other) }.then(|_| ()));
        self.world = take(&mut other.world);
        self.world.neighbours = theirs.into();
        self.told.extend(other.told.drain(..).map(|told| format!("next door: {told}")));
        Self { neighbour: Some(Box::new(other)), ..self }.then(|_| ())
    }

    /// The backup timer fires on a host.
    pub fn tick(mut self, host: &str) -> Self {
        self.world.tick(host);
        self.require(self.checker.check_bystanders(&self.world));
        self.then(|_| ())
    }

    /// As `after`, but the checker holds etcdform responsible.
    pub fn sabotage(self, call: On, event: impl FnOnce(&mut World) + Send + 'static) -> Self {
        self.hook(When::After(call), Action::Sabotage(Box::new(event)))
    }

    fn hook(mut self, when: When, action: Action) -> Self {
        self.add_hook(when, action);
        self
    }
}

impl Story {
    pub fn add_hook(&mut self, when: When, action: Action) {
        self.hooks.0.get_mut().unwrap().push((when, action));
    }

    /// Runs a command, however it ends. Panics if the checker objects, or if a hook's call never came.
    pub fn attempt(&mut self, command: &str) -> Run {
        let run = self.try_attempt(command);
        let run = self.require(run);
        assert!(run.unfired.is_empty(), "never reached: {:?}\n{}", run.unfired, self.told.join("\n"));
        run
    }

    pub fn require<T>(&self, verdict: Result<T, Violation>) -> T {
        verdict.unwrap_or_else(|violation| panic!("{violation:?}\n{}", self.told.join("\n")))
    }

    pub fn happen(&mut self, event: impl FnOnce(&mut World)) -> Result<(), Violation> {
        event(&mut self.world);
        self.world.settle();
        self.checker.notice(&self.world)
    }

    pub fn clusters(&self) -> Vec<&'static str> {
        let has_events = self.variables.get("etcd_events_cluster_enabled").is_some_and(|value| value == "true");
        CLUSTERS[..1 + usize::from(has_events)].to_vec()
    }

    pub fn try_attempt(&mut self, command: &str) -> Result<Run, Violation> {
        // A person takes a while to type.
        self.happen(|world| _ = world.advance_to(world.clock + Duration::from_secs(10)))?;
        self.checker.write_as_a_client(&mut self.world);
        let line = match self.snapshots.iter().rfind(|snapshot| snapshot.cluster == "etcd") {
            Some(latest) => {
                command.replace("$SNAPSHOT", &latest.path.to_string_lossy()).replace("$BACKUP", &latest.original)
            }
            None => command.to_owned(),
        };
        let named = self.snapshots.iter().rfind(|snapshot| line.contains(file_name(&snapshot.original)));
        let snapshot = named.map(|snapshot| snapshot.keys.clone()).or_else(|| self.meant_by_latest.clone());
        let order = Order { line: line.clone(), members: self.members.clone(), clusters: self.clusters(), snapshot };
        self.checker.begin(&self.world, order);

        let hooks = take(self.hooks.0.get_mut().unwrap());
        let (inventory, world, checker) = (self.inventory(), take(&mut self.world), take(&mut self.checker));
        let (run, Stage { world, checker, violation, .. }) =
            run::execute(&line, &inventory, || Stage::new(world, checker, hooks));
        (self.world, self.checker) = (world, checker);
        self.told.push(format!("$ {line}\n{run}"));
        violation.map_or_else(|| self.checker.end(&self.world, run.exit), Err)?;
        Ok(run)
    }

    fn inventory(&self) -> String {
        let line = |host: &String| format!("{host} ip={}\n", self.world.hosts[host].address);
        let members: String = self.members.iter().map(line).collect();
        let variables: String = self.variables.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
        let mut groups = BTreeMap::from([("etcd_clients".to_owned(), vec![CLIENT.to_owned()])]);
        groups.extend(self.groups.clone());
        let groups: String = groups.iter().map(|(name, hosts)| format!("[{name}]\n{}\n", hosts.join("\n"))).collect();
        format!("[etcd]\n{members}{groups}[all:vars]\n{}{variables}", *mirror::VARIABLES)
    }

    /// Copies what `backup create` has left on the hosts to the workstation.
    pub fn fetch_snapshots(&mut self) {
        let folder = Arc::new(tempfile::tempdir().unwrap());
        for (name, host) in &self.world.hosts {
            for file in host.disk.list(BACKUP_DIR).into_iter().filter(|file| file.ends_with("_manual.db")) {
                let (original, bytes) = (format!("{name}:{file}"), host.disk.read(&file).unwrap());
                if self.snapshots.iter().all(|known| known.original != original) {
                    let cluster = CLUSTERS.into_iter().rfind(|cluster| file_name(&file).starts_with(cluster)).unwrap();
                    let (path, keys) =
                        (folder.path().join(file_name(&file)), formats::keyspace_in(&bytes).unwrap().keys);
                    std::fs::write(&path, bytes).unwrap();
                    self.snapshots.push(Snapshot { cluster, path, original, keys, _folder: folder.clone() });
                }
            }
        }
    }

    /// The hosts whose members are in the real cluster's quorum.
    pub fn serving(&self, cluster: &str) -> Vec<&str> {
        let places = self.checker.quorum(&self.world, cluster).into_iter().flat_map(|quorum| &quorum.members);
        let mut hosts: Vec<&str> = places.map(|place| place.host.as_str()).collect();
        hosts.sort_unstable();
        hosts
    }
}
