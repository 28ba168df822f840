//! Reads the output of the script that gathers a host's facts.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::process::Candidate;
use super::script::{Place, WORLD};
use super::sections::Sections;
use super::{ClientHost, Data, Entry, EntryKind, HostFacts, HostRole, Mounts, Origin, Setup, Trace, hung, routes};
use crate::diagnostic::Diagnostic;
use crate::host::edit::Permissions;
use crate::host::record::Record;
use crate::host::{paths, wal};
use crate::kubernetes::API_SERVER_MANIFEST;
use crate::runtime::static_pod;
use crate::runtime::systemd::{Manager, Systemd, Unit};
use crate::secret::Secret;
use crate::spec::{KINDS, Network};
use crate::units::Timestamp;

/// All that a host said. Which of its processes are members is for `site::recognise` to say.
#[derive(Default)]
pub struct Reply {
    pub facts: HostFacts,
    /// The rest is empty for a client host.
    pub sightings: Vec<Sighting>,
    pub candidates: Vec<Candidate>,
    /// The units that may start another tool's etcd, and what they and any distribution turned out to define.
    pub starters: Vec<Unit>,
    pub setups: Vec<Setup>,
}

/// What a host has at one cluster's place.
pub struct Sighting {
    pub place: Place,
    pub unit: Unit,
    /// The one that `place` names.
    pub other_unit: Unit,
    pub data: Data,
}

/// `asked` spans the exchange on the workstation's clock.
pub(super) fn read(
    host: &str,
    reply: &[u8],
    (places, may_have_members): (Vec<Place>, bool),
    asked: RangeInclusive<Timestamp>,
    most_bytes: u64,
) -> Result<Reply, Diagnostic> {
    let garbled = |what: &str| {
        Diagnostic::new(format!("the host's facts came back without {what}"))
            .hint("a host needs sh, coreutils, util-linux, tar and systemd")
    };
    let sections = Sections::read(reply).ok_or_else(|| garbled("their end"))?;
    if let Some(point) = sections.get("unreadable") {
        return Err(hung::finding(point, "").into());
    }

    let system: Vec<&str> = sections.lines("system").collect();
    let [machine, time, user, hostname, connection, ref rest @ ..] = system[..] else {
        return Err(garbled("its system"));
    };
    let time: Timestamp = time.parse().map_err(|_| garbled("its time"))?;
    let names =
        |section| sections.lines(section).filter_map(|line| line.split(':').next()).map(str::to_owned).collect();
    let manager = Manager::read(sections.text("manager"));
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
            sections.text("mounts"),
            sections.text("fstab"),
        ),
        hung: sections.lines("hung").map(str::to_owned).collect(),
        users: names("users"),
        groups: names("groups"),
        files: sections.lines("entries").filter_map(entry).collect(),
        sealed_keys: sections.lines("sealed").map(str::to_owned).collect(),
        free: sections.lines("folders").zip(sections.lines("free")).filter_map(free_space).collect(),
        record: None,
        locked_by: sections.get("locked").map(|holder| holder.lines().nth(1).unwrap_or("another run").to_owned()),
        role: HostRole::default(),
        loose_version: sections.lines("loose").find_map(|line| line.strip_prefix("etcd Version: ")?.parse().ok()),
        distrusted: sections.lines("distrusted").map(str::to_owned).collect(),
        stopped_units: sections.lines("starters").map(|path| paths::file_name(path).to_owned()).collect(),
        passed_checks: sections.all("passed ").map(|(_, check)| check.to_owned()).collect(),
    };
    for (path, target) in sections.lines("links").zip(sections.lines("targets")) {
        let dangling = || Entry::planned(EntryKind::Other, &Permissions::root(0));
        facts.files.entry(path.to_owned()).or_insert_with(dangling).link = Some(target.to_owned());
    }
    read_contents(sections.archive, &mut facts.files, most_bytes).map_err(|_| garbled("its files"))?;
    unpark(&mut facts);
    // Taking an unread file for a missing one could lead to a second CA or a second cluster.
    let unread = |(path, entry): &(&String, &Entry)| {
        entry.kind == EntryKind::File
            && entry.text.is_none()
            && (*path == paths::RECORD || path.ends_with("/ca.pem") || path.ends_with("/ca.crt"))
    };
    if facts.is_root
        && let Some((path, _)) = facts.files.iter().find(unread)
    {
        return Err(facts.lacking_programs(host).map_or(garbled(&format!("the contents of {path}")), Diagnostic::from));
    }
    facts.record = facts.text(paths::RECORD).map(Record::parse).transpose()?;
    if !may_have_members {
        let trace = |Place { kind, .. }: &Place| {
            let runs = sections.get(&format!("runs {}", kind.name)).is_some();
            (kind.name, Trace { data: data(kind.name, &sections), runs })
        };
        facts.role = HostRole::Client(ClientHost { traces: places.iter().map(trace).collect() });
        return Ok(Reply { facts, ..Reply::default() });
    }
    let sighting = |place: Place| Sighting {
        unit: Systemd::of(place.kind).read_unit(|name| sections.get(name)),
        other_unit: Systemd::of(place.kind).read_other_unit(|name| sections.get(name)),
        data: data(place.kind.name, &sections),
        place,
    };
    Ok(Reply {
        facts,
        sightings: places.into_iter().map(sighting).collect(),
        candidates: candidates(&sections),
        starters: sections.all("starter ").map(|(_, shown)| Unit::read(shown)).collect(),
        setups: Vec::new(),
    })
}

fn data(cluster: &str, sections: &Sections<'_>) -> Data {
    let Some(head) = sections.get(&format!("log {cluster}")) else { return Data::None };
    let head = hex::decode(head.split_whitespace().collect::<String>()).unwrap_or_default();
    wal::owner(&head).map_or(Data::Unreadable, Data::Of)
}

/// Shows each parked manifest in its usual place too. One that is really there has superseded the parked one.
fn unpark(facts: &mut HostFacts) {
    for manifest in KINDS.iter().map(paths::static_pod_manifest).chain([API_SERVER_MANIFEST.to_owned()]) {
        let parked = static_pod::parked(&manifest);
        match facts.files.get(&parked).cloned() {
            Some(_) if facts.has(&manifest) => drop(facts.files.remove(&parked)),
            Some(entry) => drop(facts.files.insert(manifest, entry)),
            None => {}
        }
    }
}

fn network(hostname: &str, sections: &Sections<'_>) -> Network {
    let mut network = Network { hostname: hostname.to_owned(), ..Network::default() };
    for line in sections.lines("addresses") {
        let words: Vec<&str> = line.split_whitespace().collect();
        let after = |keys: &[&str]| -> Option<IpAddr> {
            words.iter().skip_while(|word| !keys.contains(word)).nth(1)?.split('/').next()?.parse().ok()
        };
        let is_to_the_world = words.first().is_some_and(|to| WORLD.contains(to));
        match (after(&["inet", "inet6"]), after(&["src"])) {
            (Some(address), _) => {
                network.addresses.push((words.get(1).copied().unwrap_or_default().to_owned(), address))
            }
            _ if !is_to_the_world => {}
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
            None if member.path_bytes().ends_with(paths::REVOCATION_LIST.as_bytes()) => {
                Some(Secret::new(base64::Engine::encode(&base64::engine::general_purpose::STANDARD, &bytes)))
            }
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

fn candidates(sections: &Sections<'_>) -> Vec<Candidate> {
    let read = |(pid, about): (&str, &str)| {
        let pid = pid.parse().ok()?;
        let [arguments, environment, origin] =
            ["arguments", "environment", "origin"].map(|part| sections.get(&format!("{part} {pid}")));
        let mut candidate = Candidate::read(pid, about, arguments?, environment?)?;
        candidate.process.origin = origin.map(|text| Origin::read(pid, text, sections.text("mounts")));
        Some(candidate)
    };
    sections.all("process ").filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECTIONS: [(&str, &str); 11] = [
        ("system", "aarch64\n400\n0\ncp1\n192.0.2.9 5 ::ffff:192.0.2.1 22\nsystemd"),
        ("addresses", "2: eth0 inet 192.0.2.1/24 scope global\n8.8.8.8 via 192.0.2.254 dev eth0 src 192.0.2.1 uid 0"),
        ("unit etcd", "MainPID=7\nInvocationID=ab\nUser=\nLoadState=loaded\nUnitFileState=enabled"),
        ("process 7", ""),
        ("arguments 7", "etcd\x01"),
        ("environment 7", "ETCD_NAME=a=b\x01"),
        ("started etcd", "older\n1  u\n2  e\n3  c"),
        ("log etcd", " 00 00"),
        ("listening", "LISTEN 0 1 [::]:22 *:*\nLISTEN 0 1 127.0.0.53%lo:53 *:*"),
        ("entries", "81a0 2 1:9 etcd root 5 /a b"),
        ("archive", ""),
    ];

    fn reply() -> Vec<u8> {
        SECTIONS.map(|(name, text)| format!("{} {name}\n{text}", text.len())).concat().into_bytes()
    }

    fn read_as(is_member: bool, reply: &[u8], asked: RangeInclusive<Timestamp>) -> Result<Reply, Diagnostic> {
        let storage = paths::Storage { data_dir: "/d".into(), separate_wal: None };
        let place = Place { kind: &KINDS[0], storage, client_port: Some(22), other_unit: None };
        super::read("cp1", reply, (vec![place], is_member), asked, 1000)
    }

    fn read(reply: &[u8], asked: RangeInclusive<Timestamp>) -> Result<Reply, Diagnostic> {
        read_as(true, reply, asked)
    }

    #[test]
    fn a_client_host_gives_no_unit_and_no_process_whatever_it_says() {
        let Reply { facts, sightings, candidates, .. } = read_as(false, &reply(), 0..=0).unwrap();
        assert!(sightings.is_empty() && candidates.is_empty() && facts.member_host().is_none());
        assert_eq!(facts.trace(&KINDS[0]).data, Data::Unreadable);
    }

    #[test]
    fn links_cannot_multiply_an_archive_beyond_the_bound() {
        let with_links = |count: usize| {
            let (mut archive, mut header) = (tar::Builder::new(reply()), tar::Header::new_gnu());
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
        let Reply { facts, sightings, candidates, .. } = read(&reply(), 1000..=1001).unwrap();
        assert_eq!(facts.clock_skew, -600);
        assert_eq!((facts.arrival, facts.network.default_ipv4), ("192.0.2.1".parse().ok(), "192.0.2.1".parse().ok()));
        assert_eq!(facts.listening, [(None, 22), ("127.0.0.53".parse().ok(), 53)]);
        assert_eq!(facts.files["/a b"].permissions(), Permissions::new("etcd", "root", 0o640));
        let Sighting { unit, data, .. } = &sightings[0];
        assert_eq!((unit.user.as_deref(), &unit.started_with, *data), (Some("root"), &None, Data::Unreadable));
        assert_eq!(candidates[0].process.settings["ETCD_NAME"], "a=b");
    }

    #[test]
    fn a_reply_cut_anywhere_is_an_error() {
        assert!((0..reply().len()).all(|length| read(&reply()[..length], 0..=0).is_err()));
    }

    #[test]
    fn fuzzed_replies() {
        crate::fuzz::bytes(&[&reply()], |reply| read(reply, 0..=1).is_ok());
    }
}
