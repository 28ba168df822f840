//! Says which of a host's processes are members, and what runs each.

mod attest;
mod former;
mod pods;

use std::sync::Arc;

use self::attest::is_attested;
use crate::etcd::settings::CONFIG_FILE;
use crate::observe::{
    Candidate, Container, Data, Digests, HostFacts, HostRole, MemberHost, Origin, Place, Process, Reply, Service,
    Setup, Sighting, Stranger, Supervisor,
};
use crate::runtime::Runtime;
use crate::runtime::systemd::{Systemd, Unit};

pub fn recognise(Reply { mut facts, sightings, mut candidates, setups, .. }: Reply) -> HostFacts {
    if facts.member_host().is_none() {
        return facts;
    }
    candidates.iter_mut().for_each(|candidate| name_config_file(&mut candidate.process, &setups));
    let main_pids: Vec<u32> = sightings.iter().filter_map(|seen| seen.unit.main_pid).collect();
    let has_own_unit = |seen: &Sighting| Systemd::of(seen.place.kind).definition(&facts).release.is_some();
    let is_placed = sightings.iter().any(|seen| seen.data != Data::None || has_own_unit(seen));
    let (attested, others): (Vec<_>, Vec<_>) =
        candidates.into_iter().partition(|one| is_attested(one, &main_pids, is_placed));
    let stranger = |one: &Candidate| Stranger {
        pid: one.process.pid,
        uid: one.in_unit.uids.first().copied(),
        ports: one.client_ports().collect(),
    };
    let mut host = MemberHost {
        services: sightings
            .iter()
            .map(|seen| (seen.place.kind.name, service(seen, &attested, &setups, &facts)))
            .collect(),
        setups,
        strays: Vec::new(),
        strangers: others.iter().filter(|one| one.shares_network).map(stranger).collect(),
    };
    let running: Vec<&Service> = host.services.values().filter(|service| service.process.is_some()).collect();
    // Only the inventory's users are looked up, and an adopted member may run as another.
    facts.users.extend(running.iter().filter_map(|service| service.user.clone()));
    let is_stray = |process: &Process| {
        let is_known = running.iter().flat_map(|service| &service.process).any(|own| own.pid == process.pid);
        !is_known && !process.is_workload && process.origin.as_ref().is_some_and(Origin::has_database)
    };
    let is_settled = |seen: &Sighting| {
        let service = host.services.get(seen.place.kind.name).filter(|service| service.process.is_some());
        let has_own_unit = || Systemd::of(seen.place.kind).definition(&facts).release.is_some();
        seen.place.client_port.is_none() || service.is_some_and(|service| service.pod.is_some() || has_own_unit())
    };
    // Once each of the inventory's members is found, any other etcd is someone else's.
    if !sightings.iter().all(is_settled) {
        host.strays = attested.into_iter().map(|one| one.process).filter(is_stray).collect();
    }
    HostFacts { role: HostRole::Member(host), ..facts }
}

/// k3s has etcd built in, so no flag names the file with its settings.
fn name_config_file(process: &mut Process, setups: &[Setup]) {
    let data_dir = process.origin.as_ref().and_then(Origin::data_dir);
    let embedded = setups.iter().filter(|setup| setup.data_dir() == data_dir).find_map(|setup| setup.embedded.as_ref());
    process.settings.extend(embedded.and_then(|embedded| Some((CONFIG_FILE.to_owned(), embedded.config_file()?))));
}

fn service(seen: &Sighting, attested: &[Candidate], setups: &[Setup], facts: &HostFacts) -> Service {
    let Sighting { place, unit, other_unit, data } = seen;
    let (process, container) = process(place, unit, attested, facts).unzip();
    let here = setups.iter().filter(|setup| setup.data_dir() == Some(&place.storage.data_dir));
    let mut service = Service {
        process,
        setup: here.min_by_key(|setup| !setup.is_in_use).cloned().map(Arc::new),
        enabled: unit.enabled,
        masked: [other_unit, unit].into_iter().find(|unit| unit.is_masked).map(|unit| unit.name.clone()),
        user: unit.user.clone(),
        crashing: unit.crashing,
        is_starting: unit.is_starting,
        timers: unit.timers.clone(),
        data: *data,
        ..Service::default()
    };
    pods::recognise(place.kind, facts, &mut service, container.unwrap_or_default());
    if service.pod.is_none() {
        let other = place.other_unit.as_ref().map(|name| (name, other_unit));
        former::recognise(place.kind, facts, &mut service, unit, other);
        // A unit that is root's may hand over to another user, by su or sudo.
        let runs_as = match &service.process {
            Some(Process { container: None, origin: Some(origin), .. }) => origin.user.clone(),
            Some(_) => None,
            None => facts.files.get(&place.storage.database()).map(|database| database.owner.clone()),
        };
        let is_own = Systemd::of(place.kind).definition(facts).release.is_some();
        if !is_own && service.user.as_deref() == Some("root") {
            service.user = runs_as.filter(|user| user != "UNKNOWN").or(service.user);
        }
    }
    if let Some(process) = service.process.as_mut().filter(|process| process.started_with.is_some()) {
        process.origin = None;
    }
    service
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
    use crate::host::paths::Storage;
    use crate::spec::KINDS;

    /// Process 7 is etcd under its own unit, if `main_pid` says so. Process 9 claims the member's port.
    fn host(main_pid: u32, about: &str) -> HostFacts {
        let (kind, shown) = (&KINDS[0], format!("MainPID={main_pid}\nLoadState=loaded\n"));
        let unit = || Systemd::of(kind).read_unit(|name| (name == "unit etcd").then_some(shown.as_str()));
        let storage = Storage { data_dir: "/d".into(), separate_wal: None };
        let place = Place { kind, storage, client_port: Some(22), other_unit: None };
        let (about, claim) = (format!("{about}\ncgroup 0::/x.service"), "kv\x01--listen-client-urls=http://a:22\x01");
        let candidates = [Candidate::read(7, "", "etcd\x01", ""), Candidate::read(9, &about, claim, "")];
        recognise(Reply {
            facts: HostFacts { listening: vec![(None, 22)], ..HostFacts::blank() },
            sightings: vec![Sighting { place, unit: unit(), other_unit: unit(), data: Data::None }],
            candidates: candidates.into_iter().flatten().collect(),
            ..Reply::default()
        })
    }

    #[test]
    fn an_attested_process_that_holds_the_data_or_the_port_is_the_member() {
        let supervisor = |main_pid, about| host(main_pid, about).service(&KINDS[0]).process.map(|own| own.supervisor);
        let other = Some(Supervisor::OtherUnit("x.service".into()));
        assert_eq!(supervisor(7, "holds /d/member/snap/db"), other);
        assert_eq!(supervisor(7, "host-network\nmain 9"), Some(Supervisor::Runtime));
        assert_eq!(supervisor(0, "host-network\nmain 9"), other);
        assert_eq!(supervisor(0, "host-network\nmain 8"), None);
        assert_eq!(supervisor(0, "main 9"), None);
    }

    #[test]
    fn any_other_is_a_stranger() {
        let facts = host(0, "host-network\nmain 8\nuid 1000\nuid 0");
        let [Stranger { pid, uid, ports }] = &facts.member_host().unwrap().strangers[..] else { panic!("{facts:?}") };
        assert_eq!((*pid, *uid, &ports[..]), (9, Some(1000), &[22][..]));
    }
}
