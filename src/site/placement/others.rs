//! Finds the members that another tool or a person set up, and takes their folders and files as they are.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::{Hosts, checked_folder, checked_path};
use crate::env_file::Environment;
use crate::etcd::{Url, settings};
use crate::host::paths::{self, Pair, Role};
use crate::observe::{Data, HostFacts, Process, Setup, Supervisor};
use crate::runtime::Tool;
use crate::runtime::releases::bin_dir_of;
use crate::site::kept;
use crate::spec::{Adopted, Cluster, Deployment, GivenPki, Host, Kind, Layout, Member, PkiLayout, Spec};

/// A member that is not etcdform's own work, before or after its adoption.
struct Found<'a> {
    facts: &'a HostFacts,
    settings: Environment,
    supervisor: Supervisor,
}

/// A systemd cluster may well use certificates that kubeadm made.
pub(super) fn rule_out_kubeadm(spec: &Spec, hosts: &Hosts) -> bool {
    let has_pods = hosts.values().any(|facts| facts.services().values().any(|service| service.pod.is_some()));
    let found = spec.clusters.iter().flat_map(|cluster| find_all(cluster, hosts)).flatten();
    !has_pods
        && spec.deployment != Some(Deployment::Kubeadm)
        && found.into_iter().any(|found| found.supervisor != Supervisor::StaticPod)
}

pub(super) fn complete(spec: &mut Spec, hosts: &Hosts) {
    let mut with_tls = IndexMap::new();
    for cluster in &mut spec.clusters {
        let found = find_all(cluster, hosts);
        complete_members(cluster, &found, hosts);
        for (member, found) in cluster.members.iter().zip(found) {
            if let Some(found) = found.filter(|found| given_pki(&found.settings).is_some()) {
                with_tls.entry(member.host.clone()).or_insert(found);
            }
        }
    }
    for host in &mut spec.hosts {
        if let Some(found) = with_tls.get(&host.name) {
            complete_pki(host, found);
        }
    }
    complete_bin_dirs(spec, hosts);
    complete_policy(spec, hosts);
    super::distribution::complete(spec, hosts);
}

fn find_all<'a>(cluster: &Cluster, hosts: &'a Hosts) -> Vec<Option<Found<'a>>> {
    let kind = cluster.kind;
    let observed = || cluster.members.iter().map(|member| (member, hosts.get(&member.host)));
    // Beside a cluster that etcdform built, any other etcd is someone else's.
    let is_built = observed()
        .filter_map(|(_, facts)| facts)
        .any(|facts| facts.has_own_definition(kind) && !facts.definition(kind).own_settings.contains_key(kept::MARKER));
    // Beside members that no distribution runs, the files of one that does not run are only a trace.
    let has_ordinary = observed().filter_map(|(member, facts)| Some((member, facts?))).any(|(member, facts)| {
        let setup = setup(kind, member, facts);
        let runs = facts.service(kind).process.is_some() || stray(kind, member, facts).is_some();
        setup.map_or(runs || facts.has_own_definition(kind), |setup| setup.embedded.is_none())
    });
    let find = |member: &Member, facts: &'a HostFacts| {
        let (service, written) = (facts.service(kind), facts.definition(kind).own_settings);
        let supervisor = service.process.as_ref().map(|process| process.supervisor.clone()).unwrap_or_default();
        if facts.has_own_definition(kind) {
            return written.contains_key(kept::MARKER).then_some(Found { facts, settings: written, supervisor });
        }
        let lacks_port =
            |process: &Process| member.client_port.is_some_and(|port| !ports(&process.settings).contains(&port));
        let is_other_program = |process: &Process| process.origin.as_ref().is_some_and(|origin| !origin.has_database());
        let meant = stray(kind, member, facts).filter(|stray| !lacks_port(stray));
        let of_stray =
            |stray: &Process| Found { facts, settings: stray.settings.clone(), supervisor: stray.supervisor.clone() };
        let of_setup = |setup: &Setup| {
            let is_own_unit = setup.unit == crate::runtime::of(kind).service();
            let supervisor = if is_own_unit { Supervisor::Runtime } else { Supervisor::OtherUnit(setup.unit.clone()) };
            Found { facts, settings: setup.settings.clone(), supervisor }
        };
        // An etcd that runs comes before one that only files define.
        let is_meant = |setup: &&Setup| match setup.embedded {
            Some(_) if setup.is_in_use => true,
            Some(_) if has_ordinary => false,
            _ => stray(kind, member, facts).is_none(),
        };
        match service.process {
            None if !is_built && let Some(setup) = setup(kind, member, facts).filter(is_meant) => Some(of_setup(setup)),
            Some(process) if meant.is_some() && (lacks_port(&process) || is_other_program(&process)) => {
                meant.map(of_stray)
            }
            Some(process) if process.started_with.is_some() && !process.settings.contains_key(kept::MARKER) => None,
            Some(process) => Some(Found { facts, settings: process.settings, supervisor }),
            None if facts.has_foreign_unit(kind) && written.contains_key(settings::LISTEN_PEER_URLS) => {
                Some(Found { facts, settings: written, supervisor })
            }
            None if is_built || service.data != Data::None => None,
            None => stray(kind, member, facts).map(of_stray),
        }
    };
    observed().map(|(member, facts)| find(member, facts?)).collect()
}

fn ports(settings: &Environment) -> Vec<u16> {
    let urls = [settings::LISTEN_CLIENT_URLS, settings::ADVERTISE_CLIENT_URLS].map(|name| settings.get(name));
    urls.into_iter().flatten().flat_map(|urls| Url::list(urls)).map(|url| url.port).collect()
}

/// Whether the inventory may mean the member that has these settings.
fn fits(kind: &Kind, member: &Member, settings: &Environment) -> bool {
    let by_port = member.client_port.map(|port| ports(settings).contains(&port));
    let by_folder = member.names_data_dir.then(|| settings.get(settings::DATA_DIR) == Some(&member.data_dir));
    let is_for_events = settings.get("ETCD_NAME").is_some_and(|name| name.contains("events"));
    by_port.max(by_folder).unwrap_or(is_for_events == kind.api_resource.is_some())
}

/// The likeliest comes first.
fn rank(kind: &Kind, settings: &Environment) -> (bool, Vec<u16>) {
    (!ports(settings).contains(&kind.client_port), ports(settings))
}

/// Of the members that run in no usual place, the one that the inventory most likely means.
fn stray<'a>(kind: &Kind, member: &Member, facts: &'a HostFacts) -> Option<&'a Process> {
    let fitting = facts.member_host()?.strays.iter().filter(|process| fits(kind, member, &process.settings));
    fitting.min_by_key(|process| rank(kind, &process.settings))
}

/// The same of those that other tools' files define. Data in the usual place outweighs all but that of a unit in use.
fn setup<'a>(kind: &Kind, member: &Member, facts: &'a HostFacts) -> Option<&'a Setup> {
    let service = facts.service(kind);
    let outweighs = |setup: &Setup| setup.is_in_use && setup.has_database && service.setup.is_none();
    let is_here = |setup: &Setup| service.setup.as_ref().is_some_and(|own| own.unit == setup.unit);
    let fitting = facts.member_host()?.setups.iter().filter(|setup| {
        let is_named = setup.embedded.is_some() && kind.api_resource.is_none() && is_here(setup);
        (is_named || fits(kind, member, &setup.settings))
            && (service.data == Data::None || is_here(setup) || outweighs(setup))
    });
    fitting.min_by_key(|setup| (!setup.is_in_use, setup.embedded.is_some(), rank(kind, &setup.settings)))
}

/// A member that is stopped, or that joins later, is taken to be like the others.
fn complete_members(cluster: &mut Cluster, found: &[Option<Found<'_>>], hosts: &Hosts) {
    let (kind, known) = (cluster.kind, || found.iter().flatten());
    if known().next().is_none() {
        return;
    }
    let own_unit = crate::runtime::of(kind).service();
    let unit = |found: &Found<'_>| match &found.supervisor {
        Supervisor::OtherUnit(name) if *name != own_unit => Some(name.clone()),
        _ => found.facts.systemd(kind).other_unit().cloned(),
    };
    let folder = |found: &Found<'_>, name: &str| checked_folder(found.settings.get(name)?);
    let usual_folder = |name: &str| {
        let mut folders = known().map(|found| folder(found, name));
        folders.next().flatten().filter(|first| folders.all(|other| other.as_ref() == Some(first)))
    };
    let usual_settings = kept::usual(known().map(|found| kept::of(&found.settings, &found.facts.inherited)));
    for (member, found) in cluster.members.iter_mut().zip(found) {
        if found.is_none() && hosts.get(&member.host).is_some_and(|facts| facts.has_own_definition(kind)) {
            continue;
        }
        let folder = |name| found.as_ref().map_or_else(|| usual_folder(name), |found| folder(found, name));
        if !member.names_data_dir
            && let Some(folder) = folder(settings::DATA_DIR)
        {
            member.data_dir = folder;
        }
        if let Some(folder) = folder(settings::WAL_DIR) {
            member.settings.extra.entry(settings::WAL_DIR.into()).or_insert(folder);
        }
        member.other_unit = found.as_ref().and_then(unit).or_else(|| known().find_map(unit));
        member.adopted = Some(match found {
            Some(Found { facts, settings, .. }) => {
                Adopted { settings: kept::of(settings, &facts.inherited), tls_files: kept::tls_files(settings) }
            }
            None => Adopted { settings: usual_settings.clone(), ..Adopted::default() },
        });
    }
}

fn given_pki(settings: &Environment) -> Option<GivenPki> {
    let file = |name: &str| checked_path(settings.get(&format!("ETCD_{name}_FILE"))?);
    let pair =
        |stem: &str| Some(Pair { certificate: file(&format!("{stem}CERT"))?, key: file(&format!("{stem}KEY"))? });
    let self_signed = || {
        settings.get("ETCD_AUTO_TLS").filter(|value| settings::is_true(value))?;
        let folder = format!("{}/fixtures/client", settings.get(settings::DATA_DIR)?);
        Some(Pair { certificate: format!("{folder}/cert.pem"), key: format!("{folder}/key.pem") })
    };
    let server = pair("").or_else(self_signed).or_else(|| pair("PEER_"))?;
    let for_peers = file("PEER_TRUSTED_CA");
    let ca = file("TRUSTED_CA").or(for_peers.clone());
    Some(GivenPki {
        peer_ca: for_peers.filter(|path| Some(path) != ca.as_ref()),
        ca: ca.map(|certificate| Pair { key: GivenPki::key_places(&certificate)[0].clone(), certificate }),
        peer: pair("PEER_").unwrap_or_else(|| server.clone()),
        server,
        client: None,
    })
}

fn complete_pki(host: &mut Host, found: &Found<'_>) {
    let Some(mut pki) = given_pki(&found.settings) else { return };
    let cert_dir = paths::parent(&pki.server.certificate).to_owned();
    let moved = Layout { cert_dir, pki: PkiLayout::Kubespray, ..host.layout.clone() };
    let is_kubesprays = checked_folder(&moved.cert_dir).is_some()
        && pki.ca.as_ref().is_some_and(|ca| ca.certificate == moved.ca().certificate)
        && pki.peer_ca.is_none()
        && [&pki.server, &pki.peer] == [&moved.leaf(Role::Member, &host.name); 2];
    if is_kubesprays {
        host.layout = moved;
        return;
    }
    if let Some(ca) = &mut pki.ca {
        let places = GivenPki::key_places(&ca.certificate);
        places.into_iter().filter(|path| found.facts.has(path)).for_each(|path| ca.key = path);
    }
    host.layout.pki = PkiLayout::Given(Box::new(pki));
}

/// Flatcar has a read-only /usr, so Kubespray puts the programs elsewhere whatever the inventory says.
fn complete_bin_dirs(spec: &mut Spec, hosts: &Hosts) {
    let in_use = |facts: &HostFacts| {
        let programs = spec.clusters.iter().filter_map(|cluster| {
            let running = facts.service(cluster.kind).process.filter(|process| process.container.is_none());
            // Releases go there and are run as root, so it must be a folder that no other user can write to.
            if let Some(origin) = running.and_then(|process| process.origin) {
                return facts.program_beside(cluster.kind, Tool::Etcd).map(|_| origin.program);
            }
            let unit = facts.definition(cluster.kind);
            unit.program.filter(|program| unit.release.is_some() || program == "/opt/bin/etcd")
        });
        programs.filter_map(|program| checked_path(&bin_dir_of(&program)?)).find(|folder| !folder.starts_with("/usr/"))
    };
    let folders: IndexMap<&String, String> =
        hosts.iter().filter_map(|(name, facts)| Some((name, in_use(facts)?))).collect();
    for host in spec.hosts.iter_mut().filter(|host| host.is_member) {
        let Some(facts) = hosts.get(&host.name).filter(|facts| !facts.has(&host.layout.linked_tool(Tool::Etcd))) else {
            continue;
        };
        if facts.mounts.is_read_only(&host.layout.releases_dir())
            && let Some(folder) = folders.get(&host.name).or(folders.values().next())
        {
            host.layout.bin_dir.clone_from(folder);
        }
    }
}

/// Certificates that etcdform could not issue again stay the site's own business.
fn complete_policy(spec: &mut Spec, hosts: &Hosts) {
    let given: Vec<(&Host, &GivenPki)> =
        spec.hosts.iter().filter_map(|host| Some((host, host.layout.pki.given()?))).collect();
    if given.is_empty() {
        return;
    }
    let has_key = |(host, pki): &(&Host, &GivenPki)| {
        let Some((facts, ca)) = hosts.get(&host.name).zip(pki.ca.as_ref()) else { return false };
        facts.has_unread_key(&ca.key) || facts.key(&ca.key).is_some()
    };
    let has_one_ca = given.iter().all(|(_, pki)| pki.ca.is_some() && pki.peer_ca.is_none());
    let can_issue = has_one_ca && (spec.certificates.ca_dir.is_some() || given.iter().any(has_key));
    let is_uniform = given.iter().map(|(host, _)| host.layout.pki.files()).collect::<BTreeSet<_>>().len() == 1;
    let usual = if is_uniform && !can_issue { given.first().map(|(host, _)| host.layout.pki.clone()) } else { None };
    // The site brings a new member's files, and will put them where the others have theirs.
    let is_new = |host: &&mut Host| {
        let has_own = |facts: &HostFacts| facts.has(&host.layout.leaf(Role::Member, &host.name).certificate);
        host.is_member && host.layout.pki.given().is_none() && !hosts.get(&host.name).is_some_and(has_own)
    };
    if let Some(usual) = usual {
        spec.hosts.iter_mut().filter(is_new).for_each(|host| host.layout.pki = usual.clone());
    }
    let policy = &mut spec.certificates;
    policy.managed = can_issue && !policy.named.unmanaged;
    if !policy.named.alt_names {
        policy.alt_names.clear();
    }
}
