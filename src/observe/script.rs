//! What one script asks a host, so that its facts take one round trip.

use std::collections::BTreeSet;

use super::{Keys, hung, routes};
use crate::host::paths::{self, RUN_DIR, Storage};
use crate::host::{drill, issued, wal};
use crate::kubernetes::distribution::Embedded;
use crate::kubernetes::{
    ADMIN_KUBECONFIG, API_SERVER_MANIFEST, CERTIFICATE_DIRS, CLUSTER_API_DIR, KUBESPRAY_CONFIGURATION, MANIFEST_DIR,
    kubeadm,
};
use crate::runtime::static_pod::{self, ImagePod, StaticPod};
use crate::runtime::systemd::job::{self, ScheduledJob};
use crate::runtime::systemd::{self, Systemd};
use crate::runtime::{Runtime, Tool};
use crate::script::{Functions, Script, call};
use crate::spec::{GivenPki, Host, KINDS, Kind, KubeadmPki, Layout, Spec};

static OBSERVE: Functions = Functions(include_str!("observe.sh"));

/// Addresses far away, whose route is the default one. Nothing is sent to them.
pub(super) const WORLD: [&str; 2] = ["8.8.8.8", "2001:4860:4860::8888"];
const PROGRAMS_ON_CLIENTS: &str = "tar sha256sum";
const PROGRAMS_ON_MEMBERS: &str = "tar sha256sum sed grep flock timeout realpath getent chroot";

/// What a site's own tasks need to know about a host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    pub contents: BTreeSet<String>,
    pub presence: BTreeSet<String>,
    pub checks: BTreeSet<String>,
}

/// What to ask one host.
pub struct Question<'a> {
    pub host: &'a Host,
    /// The inventory's, which `host` may have left for the one that is in use.
    pub named_layout: &'a Layout,
    /// False for a client host, whose units, processes and snapshots are not read.
    pub may_have_members: bool,
    pub wishes: &'a Wishes,
}

/// Where one cluster's member would be found on a host.
pub struct Place {
    pub kind: &'static Kind,
    pub storage: Storage,
    /// `None` if the inventory puts no member of this cluster here.
    pub client_port: Option<u16>,
    pub other_unit: Option<String>,
}

/// A host that has left the inventory is taken to keep its data where the others do.
pub(super) fn places(spec: &Spec, host: &Host) -> Vec<Place> {
    let place = |kind: &'static Kind| {
        let cluster = spec.cluster(kind.name);
        let own = cluster.and_then(|cluster| cluster.member(&host.name));
        let model = own.or(cluster.and_then(|cluster| cluster.members.first()));
        Place {
            kind,
            storage: model.map_or_else(|| Storage { data_dir: kind.data_dir.into(), separate_wal: None }, Storage::of),
            client_port: own.map(|member| member.client_port.unwrap_or(kind.client_port)),
            other_unit: own.and_then(|member| member.other_unit.clone()),
        }
    };
    KINDS.iter().map(place).collect()
}

pub(super) fn observe(spec: &Spec, question: &Question<'_>, places: &[Place], keys: Keys) -> Script {
    let Question { host, wishes, .. } = question;
    let layout = &host.layout;
    let programs = if host.is_member { PROGRAMS_ON_MEMBERS } else { PROGRAMS_ON_CLIENTS };
    let peers = if host.is_member { routes::known_beforehand(spec) } else { BTreeSet::new() };
    let system = call!(OBSERVE, "observe_system", job::PATH, programs).with(WORLD).with(peers);
    let members = spec.clusters.iter().filter_map(|cluster| cluster.member(&host.name));
    let users = members.filter_map(|member| member.service_user.as_ref());
    let users = users.chain(host.client_certificates.iter().map(|one| &one.owner));
    let groups = host.client_certificates.iter().filter_map(|one| one.group.as_deref());
    let groups: Vec<&str> = groups.chain([layout.cert_group.as_str()]).collect();
    let mut script = call!(OBSERVE, "observe_accounts", groups.join(" "), layout.owner).with(users);
    for Place { kind, storage, .. } in places {
        script += call!(OBSERVE, "observe_log", kind.name, storage.wal_dir(), wal::HEAD_BYTES);
    }
    script += if question.may_have_members { of_members(question, places) } else { of_client(places) };
    let checks = wishes.checks.iter().enumerate().map(|(index, check)| call!(OBSERVE, "observe_check", index, check));
    let mut last = Script::default();
    if let Some(ca) = layout.pki.given().and_then(|pki| pki.ca.as_ref()) {
        last += call!(OBSERVE, "observe_sealed_keys").with(GivenPki::key_places(&ca.certificate));
    }
    last += files(host, keys, wishes);
    // The checks are left out of this, since they may hold secrets.
    let reach = reach(script.paths().into_iter().chain(last.paths()).collect(), &layout.backup_dir(), wishes);
    system + reach + script + checks.collect() + last
}

/// Only the backups can be done without. Any other file that went unread would be taken for a missing one.
fn reach(mut paths: BTreeSet<&str>, backup_dir: &str, wishes: &Wishes) -> Script {
    let all = hung::with_ancestors(paths.iter().copied());
    paths.retain(|path| *path != backup_dir || wishes.presence.contains(*path));
    let needed = hung::with_ancestors(paths);
    call!(OBSERVE, "observe_reach", needed.len()).with(&needed).with(all.difference(&needed))
}

fn of_client(places: &[Place]) -> Script {
    let trace = |place: &Place| call!(OBSERVE, "observe_trace", place.kind.name, place.storage.database());
    call!(OBSERVE, "observe_client") + places.iter().map(trace).collect()
}

fn of_members(&Question { host, named_layout, .. }: &Question<'_>, places: &[Place]) -> Script {
    let (layout, mut script) = (&host.layout, Script::default());
    let mut contents = vec![layout.wrapper(), layout.revocation_list()];
    let mut presence = vec![layout.bin_dir.clone(), layout.releases_dir(), layout.backup_dir(), ImagePod::manifest()];
    presence.extend(Tool::ALL.map(|tool| layout.linked_tool(tool)));
    presence.extend(paths::PACKAGE_SCRIPTS.map(str::to_owned));
    for Place { kind, storage, other_unit, .. } in places {
        let unit = Systemd::of(kind);
        script += unit.observe(&ScheduledJob::all(kind));
        script += other_unit.iter().map(|other| unit.observe_other(other)).collect();
        contents.extend([unit.predecessor_path(), drill::record_path(kind), paths::login(kind)]);
        contents.extend(other_unit.as_deref().map(systemd::retirement_path));
        contents.extend(unit.paths().into_iter().flat_map(|file| [paths::previous(&file), file]));
        contents.extend(StaticPod::observed_files(kind));
        for job in ScheduledJob::all(kind) {
            contents.extend(job.observed_files());
            presence.extend([job.stamp_file(), job.state_dir, job.run_dir]);
        }
        presence.extend([storage.data_dir.clone(), storage.member_dir(), storage.database()]);
        presence.extend(storage.staging_folders());
        presence.extend([unit.initial_cluster_path(), static_pod::held(&paths::static_pod_manifest(kind))]);
        presence.extend(storage.separate_wal.iter().map(|wal| paths::parent(wal).to_owned()));
    }
    script += call!(OBSERVE, "observe_processes").with(places.iter().map(|place| place.storage.database()));
    if host.is_member {
        script += systemd::observe_starters();
        script += call!(OBSERVE, "want_old_databases").with(places.first().map(|place| &place.storage.data_dir));
        let named = places.iter().filter_map(|place| Embedded::around(&place.storage.data_dir, false));
        contents.extend(named.chain(Embedded::usual()).map(|embedded| embedded.sign()));
        let mut folders: BTreeSet<String> = places.iter().flat_map(|place| place.storage.folders()).cloned().collect();
        folders.extend([layout.releases_dir(), layout.backup_dir(), layout.cert_dir.clone(), paths::STATE_DIR.into()]);
        folders.insert(named_layout.releases_dir());
        presence.push(named_layout.linked_tool(Tool::Etcd));
        script += systemd::observe_manager();
        script += call!(OBSERVE, "observe_member_host", RUN_DIR, layout.linked_tool(Tool::Etcd)).with(folders);
    }
    script
        + call!(OBSERVE, "want_contents").with(contents)
        + call!(OBSERVE, "want_presence").with(presence)
        + call!(OBSERVE, "want_all", issued::PATH_START)
        + call!(OBSERVE, "want_snapshots", layout.backup_dir()).with(KINDS.iter().map(|kind| format!("{}_", kind.name)))
}

/// Those that any host may have. It comes last.
fn files(host: &Host, keys: Keys, wishes: &Wishes) -> Script {
    let layout = &host.layout;
    let mut contents = vec![paths::RECORD.into(), API_SERVER_MANIFEST.into(), static_pod::parked(API_SERVER_MANIFEST)];
    contents.extend(layout.pki.files());
    contents.extend(paths::SYSTEM_TRUST.map(str::to_owned));
    contents.extend(paths::PLUGIN_DIRS.iter().flat_map(|dir| paths::PLUGIN_FILES.map(|file| format!("{dir}/{file}"))));
    let mut presence = vec![layout.config_dir.clone(), layout.cert_dir.clone(), paths::STATE_DIR.to_owned()];
    for one in &host.client_certificates {
        contents.extend([one.pair().certificate, one.pair().key, one.ca_file()]);
        presence.push(one.dir.clone());
    }
    presence.extend(wishes.presence.iter().cloned());
    presence.extend([ADMIN_KUBECONFIG.into(), KUBESPRAY_CONFIGURATION.into(), CLUSTER_API_DIR.into()]);
    presence.extend(CERTIFICATE_DIRS.map(|folder| KubeadmPki::under(folder).peer.certificate));
    if host.is_member || host.is_control_plane {
        contents.extend(kubeadm::control_plane_certificates());
    }
    let unread = keys.unread(host);
    presence.extend(contents.extract_if(.., |path| unread.iter().any(|ending| path.ends_with(ending))));
    contents.extend(keys.named(host).into_iter().chain(wishes.contents.iter().cloned()));
    let manifests =
        (host.is_member || host.is_control_plane).then(|| call!(OBSERVE, "want_all", format!("{MANIFEST_DIR}/")));
    call!(OBSERVE, "want_contents").with(contents)
        + manifests.unwrap_or_default()
        + call!(OBSERVE, "want_presence").with(presence)
        + call!(OBSERVE, "observe_files", layout.cert_dir, layout.releases_dir()).with(unread)
}

pub(super) fn read_file(path: &str) -> Script {
    call!(OBSERVE, "read_small_file", path)
}

pub(super) fn observe_program(etcd: &str, database: &str) -> Script {
    call!(OBSERVE, "observe_program", etcd, database)
}

pub(super) fn read_process_file(pid: u32, path: &str) -> Script {
    call!(OBSERVE, "read_process_file", pid, path)
}

pub(super) fn observe_routes(names: &BTreeSet<String>) -> Script {
    call!(OBSERVE, "observe_routes").with(names)
}
