//! Reads the output of the script that gathers a host's facts.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::{Data, Digests, Entry, EntryKind, HostFacts, Process, Service};
use crate::diagnostic::Diagnostic;
use crate::host::edit::Permissions;
use crate::host::record::Record;
use crate::host::{paths, wal};
use crate::secret::Secret;
use crate::spec::{KINDS, Kind, Network};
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
pub(super) fn read(reply: &[u8], asked: RangeInclusive<Timestamp>) -> Result<HostFacts, Diagnostic> {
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
    let mut facts = HostFacts {
        machine: machine.to_owned(),
        is_root: user == "0",
        has_systemd: rest == ["systemd"],
        systemd_version: sections.lines("systemd").find_map(|line| line.split(' ').nth(1)?.parse().ok()),
        clock_skew: time.saturating_sub(time.min(*asked.end()).max(*asked.start())),
        network: network(hostname, &sections),
        arrival: connection
            .split(' ')
            .nth(2)
            .and_then(|address| address.parse::<IpAddr>().ok())
            .map(|a| a.to_canonical()),
        listening: sections.lines("listening").filter_map(listener).collect(),
        tools: names("tools"),
        users: names("users"),
        groups: names("groups"),
        files: sections.lines("entries").filter_map(entry).collect(),
        free: sections.lines("folders").zip(sections.lines("free")).filter_map(free_space).collect(),
        record: None,
        locked_by: sections.get("locked").map(|holder| holder.lines().nth(1).unwrap_or("another run").to_owned()),
        services: KINDS.iter().map(|kind| (kind.name, service(kind, &sections))).collect(),
        loose_version: sections.lines("loose").find_map(|line| line.strip_prefix("etcd Version: ")?.parse().ok()),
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
    read_contents(archive.get(LAST.len()..).unwrap_or_default(), &mut facts.files).map_err(|_| garbled("its files"))?;
    // Taking an unread file for a missing one could lead to a second CA or a second cluster.
    let unread = |(path, entry): &(&String, &Entry)| {
        entry.kind == EntryKind::File && entry.text.is_none() && (*path == paths::RECORD || path.ends_with("/ca.pem"))
    };
    if let Some((path, _)) = facts.files.iter().find(unread).filter(|_| facts.is_root) {
        return Err(garbled(&format!("the contents of {path}")));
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
        match (after(&["inet", "inet6"]), after(&["src"])) {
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

fn free_space((folder, line): (&str, &str)) -> Option<(String, u64)> {
    let (blocks, size) = line.split_once(' ')?;
    Some((folder.to_owned(), blocks.parse::<u64>().ok()?.saturating_mul(size.parse().ok()?)))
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

fn read_contents(archive: &[u8], files: &mut BTreeMap<String, Entry>) -> std::io::Result<()> {
    let mut texts: BTreeMap<String, Secret> = BTreeMap::new();
    for member in tar::Archive::new(archive).entries()? {
        let mut member = member?;
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes)?;
        // tar stores a file once, and its other names as references.
        let text = match member.link_name_bytes() {
            Some(first) => texts.get(String::from_utf8_lossy(&first).as_ref()).cloned(),
            None => Some(Secret::new(String::from_utf8_lossy(&bytes))),
        };
        texts.extend(text.map(|text| (String::from_utf8_lossy(&member.path_bytes()).into_owned(), text)));
    }
    for (path, entry) in files {
        entry.text = texts.remove(path);
    }
    Ok(())
}

fn service(kind: &Kind, sections: &Sections<'_>) -> Service {
    let section = |name: &str| sections.get(&format!("{name} {}", kind.name));
    let unit: BTreeMap<&str, &str> =
        section("unit").unwrap_or_default().lines().filter_map(|l| l.split_once('=')).collect();
    let property = |name| unit.get(name).copied().unwrap_or_default();
    // An empty environment is that of a process that has just exited.
    let process = section("environment").filter(|environment| !environment.is_empty()).map(|environment| Process {
        invocation: property("InvocationID").to_owned(),
        environment: environment
            .split('\0')
            .filter_map(|pair| pair.split_once('='))
            .map(|(k, v)| (k.into(), v.into()))
            .collect(),
        started_with: section("started").and_then(|started| digests(started, property("InvocationID"))),
    });
    let data = section("log").map_or(Data::None, |head| {
        let head = hex::decode(head.split_whitespace().collect::<String>()).unwrap_or_default();
        wal::owner(&head).map_or(Data::Unreadable, Data::Of)
    });
    let user = Some(property("User")).filter(|user| !user.is_empty()).unwrap_or("root");
    Service {
        enabled: property("UnitFileState") == "enabled",
        user: (property("LoadState") == "loaded").then(|| user.to_owned()),
        crashing: property("SubState").starts_with("auto-restart") || property("SubState") == "failed",
        backup_timer_on: section("timer").is_some_and(|timer| {
            ["ActiveState=active", "UnitFileState=enabled"]
                .iter()
                .all(|wanted| timer.lines().any(|line| line == *wanted))
        }),
        process,
        data,
        last_log_entry: None,
    }
}

fn digests(started: &str, invocation: &str) -> Option<Digests> {
    let mut words =
        started.lines().filter_map(|line| line.trim_start_matches('\\').split(' ').next()).map(str::to_owned);
    words.next().filter(|recorded| recorded == invocation)?;
    Some(Digests { unit: words.next()?, env: words.next()?, ca: words.next()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLY: &str = "\n\x1esystem\naarch64\n400\n0\ncp1\n192.0.2.9 5 ::ffff:192.0.2.1 22\nsystemd\n\
        \n\x1eaddresses\n2: eth0 inet 192.0.2.1/24 scope global\n8.8.8.8 via 192.0.2.254 dev eth0 src 192.0.2.1 uid 0\n\
        \n\x1eunit etcd\nMainPID=7\nInvocationID=ab\nUser=\nLoadState=loaded\nUnitFileState=enabled\n\
        \n\x1eenvironment etcd\nETCD_NAME=a=b\0\n\x1estarted etcd\nolder\n1  u\n2  e\n3  c\n\n\x1elog etcd\n 00 00\n\
        \n\x1elistening\nLISTEN 0 1 [::]:22 *:*\nLISTEN 0 1 127.0.0.53%lo:53 *:*\n\
        \n\x1eentries\n81a0 2 1:9 etcd root 5 /a b\n\n\x1earchive\n";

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
        assert_eq!((process.environment["ETCD_NAME"].as_str(), process.started_with), ("a=b", None));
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
