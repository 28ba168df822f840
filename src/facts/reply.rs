//! Reads the output of the script that gathers a host's facts.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::attest::is_attested;
use super::process::{Candidate, Container};
use super::script::{Place, WORLD};
use super::{
    Data, Digests, Entry, EntryKind, HostFacts, Mounts, Origin, Process, Service, Supervisor, former, pods, routes,
};
use crate::diagnostic::Diagnostic;
use crate::host::edit::Permissions;
use crate::host::record::Record;
use crate::host::{paths, wal};
use crate::runtime::Runtime;
use crate::runtime::systemd::{Manager, Systemd, Unit};
use crate::secret::Secret;
use crate::spec::Network;
use crate::units::Timestamp;

struct Sections<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Sections<'a> {
    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).copied()
    }

    fn lines(&self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.get(name).unwrap_or_default().lines()
    }
}

/// `asked` spans the exchange on the workstation's clock.
pub(super) fn read(
    host: &str,
    reply: &[u8],
    places: &[Place],
    asked: RangeInclusive<Timestamp>,
    most_bytes: u64,
) -> Result<HostFacts, Diagnostic> {
    const LAST: &[u8] = b"\n\x1earchive\n";
    let garbled = |what: &str| {
        Diagnostic::new(format!("the host's facts came back without {what}"))
            .hint("a host needs sh, coreutils, util-linux, tar and systemd")
    };
    let end = reply.windows(LAST.len()).position(|window| window == LAST).ok_or_else(|| garbled("their end"))?;
    let (text, archive) = reply.split_at(end);
    let text = String::from_utf8_lossy(text);
    let sections = Sections(text.split("\n\x1e").map(|part| part.split_once('\n').unwrap_or((part, ""))).collect());

    let system: Vec<&str> = sections.lines("system").collect();
    let [machine, time, user, hostname, connection, ref rest @ ..] = system[..] else {
        return Err(garbled("its system"));
    };
    let time: Timestamp = time.parse().map_err(|_| garbled("its time"))?;
    let names =
        |section| sections.lines(section).filter_map(|line| line.split(':').next()).map(str::to_owned).collect();
    let manager = Manager::read(sections.get("manager").unwrap_or_default());
    let mut facts = HostFacts {
        machine: machine.to_owned(),
        is_root: user == "0",
        has_systemd: rest == ["systemd"],
        systemd_version: manager.version,
        inherited: manager.environment,
        clock_skew: time.saturating_sub(time.min(*asked.end()).max(*asked.start())),
        network: network(hostname, &sections),
        arrival: connection
            .split(' ')
            .nth(2)
            .and_then(|address| address.parse::<IpAddr>().ok())
            .map(|a| a.to_canonical()),
        listening: sections.lines("listening").filter_map(listener).collect(),
        tools: names("tools"),
        runs_kubelet: sections.get("kubelet").is_some(),
        lacks: names("lacks"),
        sources: sections.lines("addresses").filter_map(routes::source).collect(),
        mounts: Mounts::read(
            sections.lines("folders").zip(sections.lines("real")),
            sections.get("mounts").unwrap_or_default(),
            sections.get("fstab").unwrap_or_default(),
        ),
        users: names("users"),
        groups: names("groups"),
        files: sections.lines("entries").filter_map(entry).collect(),
        sealed_keys: sections.lines("sealed").map(str::to_owned).collect(),
        free: sections.lines("folders").zip(sections.lines("free")).filter_map(free_space).collect(),
        record: None,
        locked_by: sections.get("locked").map(|holder| holder.lines().nth(1).unwrap_or("another run").to_owned()),
        services: BTreeMap::new(),
        strays: Vec::new(),
        loose_version: sections.lines("loose").find_map(|line| line.strip_prefix("etcd Version: ")?.parse().ok()),
        distrusted: sections.lines("distrusted").map(str::to_owned).collect(),
        passed_checks: sections
            .0
            .iter()
            .filter(|(name, _)| name.starts_with("passed "))
            .map(|(_, c)| (*c).to_owned())
            .collect(),
    };
    for (path, target) in sections.lines("links").zip(sections.lines("targets")) {
        let dangling = || Entry::planned(EntryKind::Other, &Permissions::root(0));
        facts.files.entry(path.to_owned()).or_insert_with(dangling).link = Some(target.to_owned());
    }
    let archive = archive.get(LAST.len()..).unwrap_or_default();
    read_contents(archive, &mut facts.files, most_bytes).map_err(|_| garbled("its files"))?;
    pods::unpark(&mut facts);
    let units = places.iter().map(|place| Systemd::of(place.kind).read_unit(|name| sections.get(name)));
    let main_pids: Vec<u32> = units.filter_map(|unit| unit.main_pid).collect();
    let mut candidates = candidates(&sections);
    candidates.retain(|candidate| is_attested(candidate, &main_pids));
    facts.services =
        places.iter().map(|place| (place.kind.name, service(place, &sections, &candidates, &facts))).collect();
    let is_known = |pid| facts.services.values().any(|service| service.process.as_ref().is_some_and(|p| p.pid == pid));
    let strays = candidates.into_iter().map(|candidate| candidate.process).filter(|process| {
        !is_known(process.pid) && !process.is_workload && process.origin.as_ref().is_some_and(Origin::has_database)
    });
    facts.strays = strays.collect();
    // Only the inventory's users are looked up, and an adopted member may run as another.
    let running = facts.services.values().filter(|service| service.process.is_some());
    facts.users.extend(running.filter_map(|service| service.user.clone()));
    // Taking an unread file for a missing one could lead to a second CA or a second cluster.
    let unread = |(path, entry): &(&String, &Entry)| {
        entry.kind == EntryKind::File
            && entry.text.is_none()
            && (*path == paths::RECORD || path.ends_with("/ca.pem") || path.ends_with("/ca.crt"))
    };
    if let Some((path, _)) = facts.files.iter().find(unread).filter(|_| facts.is_root) {
        return Err(facts.lacking_programs(host).map_or(garbled(&format!("the contents of {path}")), Diagnostic::from));
    }
    facts.record = facts.text(paths::RECORD).map(Record::parse).transpose()?;
    Ok(facts)
}

fn network(hostname: &str, sections: &Sections<'_>) -> Network {
    let mut network = Network { hostname: hostname.to_owned(), ..Network::default() };
    for line in sections.lines("addresses") {
        let words: Vec<&str> = line.split_whitespace().collect();
        let after = |keys: &[&str]| -> Option<IpAddr> {
            words.iter().skip_while(|word| !keys.contains(word)).nth(1)?.split('/').next()?.parse().ok()
        };
        let is_to_the_world = words.first().is_some_and(|to| WORLD.contains(to));
        match (after(&["inet", "inet6"]), after(&["src"]).filter(|_| is_to_the_world)) {
            (Some(address), _) => {
                network.addresses.push((words.get(1).copied().unwrap_or_default().to_owned(), address))
            }
            (None, source @ Some(IpAddr::V4(_))) => network.default_ipv4 = source,
            (None, Some(IpAddr::V6(source))) if !source.is_loopback() && !source.is_unicast_link_local() => {
                network.default_ipv6 = Some(source.into());
            }
            _ => {}
        }
    }
    network
}

fn listener(line: &str) -> Option<(Option<IpAddr>, u16)> {
    let (address, port) = line.split_whitespace().nth(3)?.rsplit_once(':')?;
    let address: Option<IpAddr> = address.split('%').next()?.trim_matches(['[', ']']).parse().ok();
    Some((
        address.map(|address| address.to_canonical()).filter(|address| !address.is_unspecified()),
        port.parse().ok()?,
    ))
}

/// A filesystem without a free inode is as full as one without a free block.
fn free_space((folder, line): (&str, &str)) -> Option<(String, u64)> {
    let free = match line.split(' ').map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>()?[..] {
        [_, _, 0, inodes] if inodes > 0 => 0,
        [blocks, size, ..] => blocks.saturating_mul(size),
        _ => return None,
    };
    Some((folder.to_owned(), free))
}

fn entry(line: &str) -> Option<(String, Entry)> {
    let [mode, links, inode, owner, group, size, path] = line.splitn(7, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let mode = u32::from_str_radix(mode, 16).ok()?;
    let kind = match mode & 0o170_000 {
        0o100_000 => EntryKind::File,
        0o040_000 => EntryKind::Dir,
        _ => EntryKind::Other,
    };
    let entry = Entry {
        size: size.parse().ok()?,
        hard_links: links.parse().ok()?,
        inode: inode.to_owned(),
        ..Entry::planned(kind, &Permissions::new(owner, group, mode & 0o7777))
    };
    Some((path.to_owned(), entry))
}

/// A small archive can stand for huge files, through holes and links, so what it unpacks to is bounded too.
fn read_contents(archive: &[u8], files: &mut BTreeMap<String, Entry>, most_bytes: u64) -> std::io::Result<()> {
    let (mut texts, mut left) = (BTreeMap::<String, Secret>::new(), most_bytes);
    for member in tar::Archive::new(archive).entries()? {
        let mut member = member?;
        let mut bytes = Vec::new();
        (&mut member).take(left.saturating_add(1)).read_to_end(&mut bytes)?;
        // tar stores a file once, and its other names as references.
        let text = match member.link_name_bytes() {
            Some(first) => texts.get(String::from_utf8_lossy(&first).as_ref()).cloned(),
            None => Some(Secret::new(String::from_utf8_lossy(&bytes))),
        };
        let size = text.as_ref().map_or(0, |text| text.expose().len()).max(bytes.len());
        left = left.checked_sub(size as u64).ok_or(std::io::ErrorKind::FileTooLarge)?;
        texts.extend(text.map(|text| (String::from_utf8_lossy(&member.path_bytes()).into_owned(), text)));
    }
    for (path, entry) in files {
        entry.text = texts.remove(path);
    }
    Ok(())
}

fn service(place: &Place, sections: &Sections<'_>, candidates: &[Candidate], facts: &HostFacts) -> Service {
    let unit = Systemd::of(place.kind).read_unit(|name| sections.get(name));
    let data = sections.get(&format!("log {}", place.kind.name)).map_or(Data::None, |head| {
        let head = hex::decode(head.split_whitespace().collect::<String>()).unwrap_or_default();
        wal::owner(&head).map_or(Data::Unreadable, Data::Of)
    });
    let (process, container) = process(place, &unit, candidates, facts).unzip();
    let mut service = Service {
        process,
        enabled: unit.enabled,
        user: unit.user.clone(),
        crashing: unit.crashing,
        is_starting: unit.is_starting,
        timers: unit.timers.clone(),
        data,
        ..Service::default()
    };
    pods::recognise(place.kind, facts, &mut service, container.unwrap_or_default());
    if service.pod.is_none() {
        let other = Systemd::of(place.kind).read_other_unit(|name| sections.get(name));
        former::recognise(place.kind, facts, &mut service, &unit, place.other_unit.as_ref().map(|name| (name, other)));
        // A unit that is root's may hand over to another user, by su or sudo.
        let runs_as = match &service.process {
            Some(process) => {
                process.origin.as_ref().filter(|_| process.container.is_none()).and_then(|o| o.user.clone())
            }
            None => facts.files.get(&place.storage.database()).map(|database| database.owner.clone()),
        };
        let is_own = Systemd::of(place.kind).definition(facts).release.is_some();
        if !is_own && service.user.as_deref() == Some("root") {
            service.user = runs_as.filter(|user| user != "UNKNOWN").or(service.user);
        }
    }
    service
}

fn candidates(sections: &Sections<'_>) -> Vec<Candidate> {
    let read = |(name, about): (&&str, &&str)| {
        let pid = name.strip_prefix("process ")?.parse().ok()?;
        let [arguments, environment, origin] =
            ["arguments", "environment", "origin"].map(|part| sections.get(&format!("{part} {pid}")));
        let mut candidate = Candidate::read(pid, about, arguments?, environment?)?;
        candidate.process.origin =
            origin.map(|text| Origin::read(pid, text, sections.get("mounts").unwrap_or_default()));
        Some(candidate)
    };
    sections.0.iter().filter_map(read).collect()
}

/// The process that has the member's database open, else its unit's, else an etcd that listens on its client port.
fn process(place: &Place, unit: &Unit, candidates: &[Candidate], facts: &HostFacts) -> Option<(Process, Container)> {
    let is_main = |candidate: &&Candidate| Some(candidate.process.pid) == unit.main_pid;
    let holding = || candidates.iter().filter(|candidate| candidate.databases.contains(&place.storage.database()));
    let port = place.client_port.filter(|port| facts.listening.iter().any(|(_, open)| open == port));
    let listens = |candidate: &&Candidate| {
        // A config file is read later, and may give any port.
        candidate.shares_network
            && candidate.databases.is_empty()
            && candidate.process.config_file().is_none()
            && candidate.client_ports().any(|own| Some(own) == port)
    };
    let own_unit = Supervisor::OtherUnit(Systemd::of(place.kind).service());
    // The unit's main process may be a script that only starts the member.
    let is_launcher = |main: &Candidate| main.process.origin.as_ref().is_some_and(|origin| !origin.has_database());
    let launched = |candidate: &&Candidate| {
        let has_database = candidate.process.origin.as_ref().is_some_and(Origin::has_database);
        has_database && (candidate.process.supervisor == own_unit || listens(candidate))
    };
    let main = candidates.iter().find(is_main);
    let main = main.filter(|main| is_launcher(main)).and_then(|_| candidates.iter().find(launched)).or(main);
    let found = holding().find(is_main).or_else(|| holding().next());
    let found = found.or(main).or_else(|| candidates.iter().find(listens))?;

    let is_own = match &found.process.supervisor {
        // etcdform's name for the unit may be only an alias of another.
        unit_name @ Supervisor::OtherUnit(_) => unit.main_pid.is_some() && *unit_name == own_unit,
        _ => is_main(&found),
    };
    if !is_own {
        return Some((found.process.clone(), found.container.clone()));
    }
    let process = Process {
        supervisor: Supervisor::Runtime,
        invocation: unit.invocation.clone(),
        started_with: unit.started_with.clone().map(|(files, ca)| Digests { files, ca }),
        ..found.process.clone()
    };
    Some((process, Container::default()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::KINDS;

    const REPLY: &str = "\n\x1esystem\naarch64\n400\n0\ncp1\n192.0.2.9 5 ::ffff:192.0.2.1 22\nsystemd\n\
        \n\x1eaddresses\n2: eth0 inet 192.0.2.1/24 scope global\n8.8.8.8 via 192.0.2.254 dev eth0 src 192.0.2.1 uid 0\n\
        \n\x1eunit etcd\nMainPID=7\nInvocationID=ab\nUser=\nLoadState=loaded\nUnitFileState=enabled\n\
        \n\x1eprocess 7\n\n\x1earguments 7\netcd\0\n\x1eenvironment 7\nETCD_NAME=a=b\0\n\x1estarted etcd\nolder\n1  u\n2  e\n3  c\n\n\x1elog etcd\n 00 00\n\
        \n\x1elistening\nLISTEN 0 1 [::]:22 *:*\nLISTEN 0 1 127.0.0.53%lo:53 *:*\n\
        \n\x1eentries\n81a0 2 1:9 etcd root 5 /a b\n\n\x1earchive\n";

    fn read(reply: &[u8], asked: RangeInclusive<Timestamp>) -> Result<HostFacts, Diagnostic> {
        let storage = paths::Storage { data_dir: "/d".into(), separate_wal: None };
        super::read(
            "cp1",
            reply,
            &[Place { kind: &KINDS[0], storage, client_port: Some(22), other_unit: None }],
            asked,
            1000,
        )
    }

    #[test]
    fn an_attested_process_that_holds_the_data_or_the_port_is_the_member() {
        let supervisor = |reply: &str, about: &str| {
            let other = format!(
                "\x1eprocess 9\n{about}\ncgroup 0::/x.service\n\x1earguments 9\nkv\0--listen-client-urls=http://a:22\0"
            );
            let reply = reply.replace("\x1eentries", &format!("{other}\n\x1eenvironment 9\n\n\x1eentries"));
            read(reply.as_bytes(), 0..=0).unwrap().service(&KINDS[0]).process.map(|process| process.supervisor)
        };
        let (stopped, other) =
            (REPLY.replace("MainPID=7", "MainPID=0"), Some(Supervisor::OtherUnit("x.service".into())));
        assert_eq!(supervisor(REPLY, "holds /d/member/snap/db"), other);
        assert_eq!(supervisor(REPLY, "host-network\nmain 9"), Some(Supervisor::Runtime));
        assert_eq!(supervisor(&stopped, "host-network\nmain 9"), other);
        assert_eq!(supervisor(&stopped, "host-network\nmain 8"), None);
        assert_eq!(supervisor(&stopped, "main 9"), None);
    }

    #[test]
    fn links_cannot_multiply_an_archive_beyond_the_bound() {
        let with_links = |count: usize| {
            let (mut archive, mut header) = (tar::Builder::new(REPLY.as_bytes().to_vec()), tar::Header::new_gnu());
            header.set_size(400);
            archive.append_data(&mut header, "a", &[b'x'; 400][..]).unwrap();
            header.set_size(0);
            header.set_entry_type(tar::EntryType::Link);
            (0..count).for_each(|index| archive.append_link(&mut header, index.to_string(), "a").unwrap());
            read(&archive.into_inner().unwrap(), 0..=0).is_ok()
        };
        assert_eq!([1, 2].map(with_links), [true, false]);
    }

    #[test]
    fn each_section_reaches_its_fact() {
        let facts = read(REPLY.as_bytes(), 1000..=1001).unwrap();
        assert_eq!(facts.clock_skew, -600);
        assert_eq!((facts.arrival, facts.network.default_ipv4), ("192.0.2.1".parse().ok(), "192.0.2.1".parse().ok()));
        assert_eq!(facts.listening, [(None, 22), ("127.0.0.53".parse().ok(), 53)]);
        assert_eq!(facts.files["/a b"].permissions(), Permissions::new("etcd", "root", 0o640));
        let service = facts.service(&KINDS[0]);
        assert_eq!((service.user.as_deref(), service.data), (Some("root"), Data::Unreadable));
        let process = service.process.unwrap();
        assert_eq!((process.settings["ETCD_NAME"].as_str(), process.started_with), ("a=b", None));
    }

    #[test]
    fn a_reply_cut_anywhere_is_an_error() {
        assert!((0..REPLY.len()).all(|length| read(&REPLY.as_bytes()[..length], 0..=0).is_err()));
    }

    #[test]
    fn fuzzed_replies() {
        crate::fuzz::bytes(&[REPLY.as_bytes()], |reply| read(reply, 0..=1).is_ok());
    }
}
