//! The values that the templates are given, and the files that they make for one member.

use super::Given;
use crate::etcd::version_flags;
use crate::facts::HostFacts;
use crate::host::paths::{self, Role};
use crate::refusal::{Reason, Refusal};
use crate::runtime::{File, MemberConfig, Tool};
use crate::spec::https_url;
use crate::state::MemberState;
use crate::version::{Arch, Version};

pub fn member_files(given: Given<'_>, member: &MemberState, facts: &HostFacts) -> Result<Vec<File>, Refusal> {
    member
        .runtime
        .files(&config(given, member, facts), facts, given.templates)
        .map_err(|problem| Reason::Usage.because(problem))
}

pub fn etcdctl_wrapper(given: Given<'_>, member: &MemberState, facts: &HostFacts) -> Result<String, Refusal> {
    member
        .runtime
        .wrapper(&config(given, member, facts), given.templates)
        .map_err(|problem| Reason::Usage.because(problem))
}

/// The group through which a service user who does not own the member's key reads it.
fn key_group(given: Given<'_>, member: &MemberState, facts: &HostFacts) -> Option<String> {
    let layout = &member.host.layout;
    let existing =
        facts.files.get(&layout.leaf(Role::Member, &member.host.name).key).filter(|_| !given.spec.certificates.managed);
    let (owner, group) = existing.map_or((&layout.owner, &layout.cert_group), |key| (&key.owner, &key.group));
    (member.user != *owner && member.user != "root").then(|| group.clone())
}

fn running_version(given: Given<'_>, member: &MemberState) -> Option<Version> {
    given.facts.clusters.get(member.kind.name)?.on(&member.host.name)?.report()?.status.version
}

fn writable(member: &MemberState) -> Vec<String> {
    let storage = member.storage();
    let logs = member.spec.settings.extra.get("ETCD_LOG_OUTPUTS").into_iter().flat_map(|outputs| outputs.split(','));
    // etcd makes a new log folder beside its final place, and renames it.
    let beside = storage.separate_wal.as_deref().into_iter().chain(logs.filter(|output| output.starts_with('/')));
    [storage.data_dir.clone()].into_iter().chain(beside.map(|path| paths::parent(path).to_owned())).collect()
}

fn config<'a>(given: Given<'a>, member: &'a MemberState, facts: &HostFacts) -> MemberConfig<'a> {
    const RECENT_SYSTEMD: u32 = 252;
    let (kind, layout, addresses, settings) =
        (member.kind, &member.host.layout, &member.addresses, &member.spec.settings);
    let own = layout.leaf(Role::Member, &member.host.name);
    let admin = Some(layout.leaf(Role::Admin, &member.host.name));
    let admin =
        admin.filter(|admin| given.spec.certificates.managed || facts.has(&admin.key)).unwrap_or_else(|| own.clone());
    let mut spelled = version_flags::for_version(member.version, &member.name, settings, &member.carried);
    if let Some(arch @ (Arch::Arm64 | Arch::S390x)) =
        Arch::named(&facts.machine).filter(|_| member.version < Version::v3(5, 0))
    {
        spelled.insert("ETCD_UNSUPPORTED_ARCH".into(), arch.to_string());
    }
    let writable = writable(member);
    let uses = |roots: &[&str]| {
        let mut paths = writable.iter().chain([&layout.bin_dir, &layout.cert_dir]);
        paths.any(|path| roots.iter().any(|root| format!("{path}/").starts_with(root)))
    };
    MemberConfig {
        cluster: kind.name,
        host: &member.host.name,
        name: &member.name,
        version: member.version,
        series: format!("{}.{}", member.version.major, member.version.minor),
        systemd: facts.systemd_version.unwrap_or(RECENT_SYSTEMD),
        settings,
        resources: &member.spec.resources,
        spelled,
        data_dir: &member.spec.data_dir,
        listen_client_urls: addresses.client_listeners().iter().map(|(host, port)| https_url(host, *port)).collect(),
        listen_peer_url: https_url(&addresses.listen, addresses.peer_port),
        client_url: &addresses.client_url,
        peer_url: &addresses.peer_url,
        local_url: addresses.local_url(),
        metrics_urls: member.metrics_urls(),
        ca_file: layout.ca().certificate,
        cert_file: own.certificate,
        key_file: own.key,
        admin_cert_file: admin.certificate,
        admin_key_file: admin.key,
        program: layout.tool(member.version, Tool::Etcd),
        etcdctl: layout.linked_tool(Tool::Etcdctl),
        user: &member.user,
        key_group: key_group(given, member, facts),
        uses_home: uses(&["/home/", "/root/"]),
        uses_tmp: uses(&["/tmp/", "/var/tmp/"]),
        writable,
        low_port: [addresses.client_port, addresses.peer_port]
            .into_iter()
            .chain(settings.metrics_port)
            .any(|port| port < 1024),
        // Well above the time for which etcd drains its clients.
        stop_seconds: (settings.election_timeout_ms / 250).max(60),
        named: member.named_settings(),
        current_version: running_version(given, member).unwrap_or(member.version),
        image_tag: given.spec.cluster(kind.name).and_then(|cluster| cluster.image_tag.as_deref()),
        cleaning_snapshot_count: member.cleaning_snapshot_count,
    }
}
