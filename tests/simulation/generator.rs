//! Random stories: inventories, commands, interruptions and faults, and at the end a person who mends it all.

use std::time::Duration;

use fastrand::Rng;

use crate::harness::checker::{CA_FILE, RECORD, Violation};
use crate::harness::lies::Lie;
use crate::harness::model::process::VERSIONS;
use crate::harness::model::{CLIENT, CLUSTERS, HOSTS, World, unit_of};
use crate::harness::{Action, NEIGHBOURS, On, Story, When};
use crate::installations::{POLICY, beside_another_site};
use crate::unlisted::without_records;

const EVENTS_PER_STORY: usize = 12;
const EVENTS_AFTER_A_LIE: usize = 4;
const MISTAKES_PER_STORY: usize = 5;
const EXTRA: &str = "etcd_extra_vars";
pub const BAD_SETTING: &str = "{'ETCD_V2_DEPRECATION': 'nonsense'}";

type Fault = Box<dyn FnOnce(&mut World) + Send>;

pub struct Teller {
    rng: Rng,
    pub story: Story,
}

impl Teller {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), story: Story::default() }
    }

    fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.rng.usize(..among.len())].clone()
    }

    fn member(&mut self) -> String {
        self.pick(&self.story.members.clone())
    }

    fn set(&mut self, name: &str, value: impl ToString) {
        self.story.told.push(format!("{name}={}", value.to_string()));
        self.story.variables.insert(name.to_owned(), value.to_string());
    }

    /// From blank hosts, through anything, to whole clusters.
    pub fn tell_of_faults(&mut self) -> Result<(), Violation> {
        self.story = Story::blank(self.pick(&[1, 2, 3, 3, 3, 5]));
        self.story.told.push(format!("{:?}", self.story.members));
        let (has_events, version) = (self.rng.u8(..3) == 0, self.pick(&VERSIONS));
        self.set("etcd_events_cluster_enabled", has_events);
        self.set("etcd_version", version);
        self.story.world.jitter = Some(self.rng.fork());
        self.run("apply")?;
        (0..EVENTS_PER_STORY).try_for_each(|_| self.event())?;
        self.story.variables.remove(EXTRA);
        self.story.mend()
    }

    /// A sound cluster with a past, one host that is wrong about it, and then anything.
    pub fn tell_of_a_lie(&mut self, lie: Lie) -> Result<(), Violation> {
        self.story = Story::founded(self.pick(&[3, 3, 5]));
        self.story.world.jitter = Some(self.rng.fork());
        let earlier = self.story.world.clone();
        if matches!(lie, Lie::Stale | Lie::StaleRecord) || self.rng.u8(..4) == 0 {
            let past = self.pick(&["certs rotate --ca", "restore $SNAPSHOT", "member replace host2", "recover"]);
            self.story = lived_through(std::mem::take(&mut self.story), past);
        }
        let host = if self.rng.u8(..3) == 0 { CLIENT.to_owned() } else { self.member() };
        self.story.told.push(format!("{host} lies: {lie:?}"));
        let honest = self.story.world.hosts[&host].disk.clone();
        self.story = std::mem::take(&mut self.story).lie(&host, lie, &earlier);
        let told = self.story.world.hosts[&host].disk.clone();
        self.story.try_attempt("apply --dry-run")?;
        (0..EVENTS_AFTER_A_LIE).try_for_each(|_| self.event())?;
        self.story.variables.remove(EXTRA);
        // Low evidence may stop a command, so the person may have to put right the files that still lie.
        self.story.told.push(format!("{host} is put right"));
        self.story.happen(|world| {
            let disk = &mut world.host(&host).disk;
            let lies = |path: &&String| told.text(path) != honest.text(path) && told.text(path) == disk.text(path);
            let files = [vec![RECORD.to_owned()], told.list(CA_FILE.trim_end_matches("/ca.pem"))].concat();
            files.iter().filter(lies).collect::<Vec<_>>().into_iter().for_each(|path| disk.remove(path));
        })?;
        self.story.mend()
    }

    /// Beside another site that shares the bucket, with inventories that leave members out or list that site's hosts.
    pub fn tell_of_mistakes(&mut self) -> Result<(), Violation> {
        let mut story = Story::founded(self.pick(&[3, 3, 5])).set(POLICY).run("apply").back_up().tick("host1");
        story = beside_another_site(story).next_door(|other| other.set(POLICY).run("apply").tick("other1"));
        let right = story.members.clone();
        self.story = if self.rng.u8(..3) == 0 { without_records(story) } else { story };
        self.story.world.jitter = Some(self.rng.fork());
        for _ in 0..MISTAKES_PER_STORY {
            for _ in 0..self.rng.u8(..3) {
                let (what, fault) = self.fault();
                self.story.told.push(what);
                self.story.happen(fault)?;
            }
            self.mistake(&right);
            self.command()?;
            self.story.members.clone_from(&right);
            let host = self.member();
            self.story = std::mem::take(&mut self.story).group("etcd_clients", &[CLIENT]).tick(&host);
        }
        self.story.mend()
    }

    fn mistake(&mut self, right: &[String]) {
        let (theirs, mut story) = (self.pick(&NEIGHBOURS), std::mem::take(&mut self.story));
        let shows_its_own = story.members.iter().map(|host| &story.world.hosts[host]).any(|host| {
            host.is_on && !host.refuses_login && (host.disk.has(RECORD) || host.disk.has("/var/lib/etcd/member"))
        });
        match self.rng.u8(..5) {
            0 | 1 => {
                story.members = self.rng.choose_multiple(right.iter().cloned(), 1 + usize::from(theirs == "other1"))
            }
            // Beside hosts that show nothing of their own, a neighbour's member is how one grows the neighbour.
            2 if shows_its_own => story.members.push(theirs.to_owned()),
            2 => story.members.push("other3".to_owned()),
            3 => story = story.group("etcd_clients", &[CLIENT, theirs]),
            _ => {
                let colleague =
                    self.pick(&[&["reset --purge", "apply --new-cluster"][..], &["restore $SNAPSHOT"], &["apply"]]);
                let moment = On::call("enter_lock|require_record").nth(self.rng.usize(1..20));
                story.told.push(format!("suspended before {moment:?}, for {colleague:?}"));
                story = story.suspended(moment, move |mut story| {
                    colleague.iter().for_each(|command| drop(story.attempt(command)));
                    story
                });
            }
        }
        story.told.push(format!("the inventory lists {:?}, perhaps with {theirs} as a client", story.members));
        self.story = story;
    }

    fn event(&mut self) -> Result<(), Violation> {
        match self.rng.u8(..10) {
            0..=4 => self.command(),
            5 | 6 => {
                self.edit();
                Ok(())
            }
            _ => {
                let (what, fault) = self.fault();
                self.story.told.push(what);
                self.story.happen(fault)
            }
        }
    }

    fn edit(&mut self) {
        let (any, number) = (self.pick(&HOSTS).to_owned(), self.rng.u8(6..));
        let members = &mut self.story.members;
        match self.rng.u8(..10) {
            0..=2 => return self.set("etcd_max_wals", number),
            3 => return self.set("etcd_events_cluster_enabled", true),
            4 if self.story.variables.remove(EXTRA).is_none() => return self.set(EXTRA, BAD_SETTING),
            4 => return self.story.told.push("the bad setting is taken back".into()),
            5 => self.rng.shuffle(members),
            _ if !members.contains(&any) => members.push(any),
            _ if members.len() > 1 => members.retain(|member| *member != any),
            _ => {}
        }
        self.story.told.push(format!("the inventory lists {members:?}"));
    }

    fn fault(&mut self) -> (String, Fault) {
        let (mut host, cluster) = (self.member(), self.pick(&self.story.clusters()));
        if NEIGHBOURS.contains(&host.as_str()) {
            host.clone_from(&self.story.members[0]);
        }
        let (what, fault): (_, fn(&mut World, &str, &str)) = match self.rng.u8(..14) {
            0 | 1 => ("stop", |world, host, cluster| world.stop(host, &unit_of(cluster))),
            2..=4 => ("wipe", World::wipe),
            5 => ("reimage", |world, host, _| world.reimage(host)),
            6 | 7 => ("power off", |world, host, _| world.power_off(host)),
            8 => ("reboot", |world, host, _| {
                world.power_off(host);
                world.power_on(host);
            }),
            9 => ("slow down", |world, host, _| world.host(host).transfer_time = Duration::from_secs(20)),
            10 => ("fill", |world, _, cluster| world.fill(cluster)),
            11 => ("cut the link to", |world, host, _| world.host(host).cut_links()),
            _ => ("power on all, with", |world, _, _| HOSTS.iter().for_each(|host| world.power_on(host))),
        };
        (format!("{what} {host} ({cluster})"), Box::new(move |world| fault(world, &host, cluster)))
    }

    fn command(&mut self) -> Result<(), Violation> {
        let (member, version) = (self.member(), self.pick(&VERSIONS));
        let off: Vec<String> =
            self.story.members.iter().filter(|host| !self.story.world.hosts[*host].is_on).cloned().collect();
        let lost = if off.is_empty() || self.rng.bool() { String::new() } else { format!(" --lost {}", off.join(",")) };
        let has_snapshot = self.story.snapshots.iter().any(|snapshot| snapshot.cluster == CLUSTERS[0]);
        let command = match self.rng.u8(..28) {
            0..=4 => "apply".to_owned(),
            5..=7 => "apply --prune".to_owned(),
            8 => "restart".to_owned(),
            9 => self.pick(&["restart --allow-downtime", "apply --allow-downtime"]).to_owned(),
            10 => format!("member stop {member}{}", self.pick(&["", "", " --allow-downtime"])),
            11 => format!("member start {member}"),
            12 => format!("member replace {member}"),
            13 => format!("member remove {member}"),
            14 => "certs rotate".to_owned(),
            15 => "certs rotate --ca".to_owned(),
            16 => "certs rotate --ca --clients-reloaded".to_owned(),
            17 | 18 => format!("upgrade --to {version}"),
            19 => format!("downgrade --to {version}"),
            20 => "defrag".to_owned(),
            21 | 22 => format!("recover{lost}"),
            23 => return self.reset(),
            24..=26 if has_snapshot => format!("restore $SNAPSHOT{lost}"),
            _ => "backup create".to_owned(),
        };
        self.run(&command)?;
        self.story.fetch_snapshots();
        // Those who go on without a majority are told to keep it off or wipe it.
        if command.contains("--lost") && off.len() * 2 >= self.story.members.len() {
            self.story.told.push(format!("reimage {off:?}"));
            self.story.happen(|world| off.iter().for_each(|host| world.reimage(host)))?;
        }
        Ok(())
    }

    /// A reset that is begun is seen through, on every host that has anything.
    fn reset(&mut self) -> Result<(), Violation> {
        let command = self.pick(&["reset", "reset --purge"]);
        self.run(command)?;
        self.story.happen(|world| HOSTS.iter().for_each(|host| world.power_on(host)))?;
        self.story.try_attempt(&format!("{command} --no-snapshot")).map(drop)
    }

    fn run(&mut self, command: &str) -> Result<(), Violation> {
        let on = if self.rng.u8(..3) == 0 {
            On::any_call().nth(self.rng.usize(1..600))
        } else {
            On::turning_point().nth(self.rng.usize(1..7))
        };
        let when = if self.rng.bool() { When::Before(on) } else { When::After(on) };
        match self.rng.u8(..8) {
            0..=2 => {
                self.story.told.push(format!("kill {when:?}"));
                self.story.add_hook(when, Action::Kill);
            }
            3 => {
                let (what, fault) = self.fault();
                self.story.told.push(format!("{what} {when:?}"));
                self.story.add_hook(when, Action::Happen(fault));
            }
            _ => {}
        }
        self.story.try_attempt(command).map(drop)
    }
}

pub fn lived_through(story: Story, past: &str) -> Story {
    match past {
        "certs rotate --ca" => story.run(past).run("certs rotate --ca --clients-reloaded"),
        "recover" => story.members.clone()[1..].iter().fold(story, |story, host| story.wipe(host)).run(past),
        _ => story.back_up().run(past),
    }
}
