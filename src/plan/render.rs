//! The values that the templates are given, and the files that they make for one member.

use super::Given;
use crate::etcd::{Url, version_flags};
use crate::host::paths::{self, Pair, Role};
use crate::observe::HostFacts;
use crate::pki::{Certificate, Name};
use crate::refusal::{Reason, Refusal};
use crate::runtime::{File, MemberConfig, Tool};
use crate::site::MemberState;
use crate::spec::GivenPki;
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

/// The groups through which a service user who does not own the member's TLS files reads them.
fn key_group(given: Given<'_>, member: &MemberState, facts: &HostFacts) -> Option<String> {
    let layout = &member.host.layout;
    member.tls_files().first()?;
    let is_given = !given.spec.certificates.managed || layout.pki.given().is_some();
    let existing = facts.files.get(&layout.leaf(Role::Member, &member.host.name).key).filter(|_| is_given);
    let (owner, group) = existing.map_or((&layout.owner, &layout.cert_group), |key| (&key.owner, &key.group));
    // With both, it can start before and after etcdform gives the key its own group.
    let is_regrouped = existing.is_none() && group != paths::MEMBER_KEY_GROUP;
    let groups = if is_regrouped { format!("{group} {}", paths::MEMBER_KEY_GROUP) } else { group.clone() };
    (member.user != *owner && member.user != "root").then_some(groups)
}

/// The certificate that tools on the host show. A site that makes its own need not have made an admin's.
pub fn admin_pair(given: Given<'_>, member: &MemberState, facts: &HostFacts) -> Pair {
    let [admin, own, peer] =
        [Role::Admin, Role::Member, Role::Peer].map(|role| member.host.layout.leaf(role, &member.host.name));
    let is_for_servers_alone = facts.certificates(&own.certificate).first().is_some_and(|leaf| !leaf.authenticates);
    match given.spec.certificates.managed || facts.has(&admin.key) {
        true => admin,
        false if is_for_servers_alone => peer,
        false => own,
    }
}

/// How tools on the host reach the member. An adopted one's certificate may not cover loopback.
pub fn local_url(member: &MemberState, facts: &HostFacts) -> String {
    let (layout, url) = (&member.host.layout, member.addresses.local_url());
    let leaf = facts.certificates(&layout.leaf(Role::Member, &member.host.name).certificate).into_iter().next();
    let is_refused =
        |leaf: Certificate| Url::parse(&url).is_some_and(|url| url.is_tls && !leaf.covers(&Name::of(&url.host)));
    if layout.pki.given().is_some() && leaf.is_some_and(is_refused) { member.addresses.client_url.clone() } else { url }
}

/// The file of CAs for tools on the host. A certificate from no CA that the host has stands for itself.
pub fn ca_file(member: &MemberState) -> String {
    let layout = &member.host.layout;
    match layout.pki.given() {
        Some(GivenPki { ca: None, server, .. }) => server.certificate.clone(),
        _ if member.tls_files().is_empty() => "/dev/null".to_owned(),
        _ => layout.ca().certificate,
    }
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
    let (admin, tls_files) = (admin_pair(given, member, facts), member.tls_files());
    let mut spelled = version_flags::for_version(member.version, &member.name, settings, &member.carried);
    if let Some(arch @ (Arch::Arm64 | Arch::S390x)) =
        Arch::named(&facts.machine).filter(|_| member.version < Version::v3(5, 0))
    {
        spelled.insert("ETCD_UNSUPPORTED_ARCH".into(), arch.to_string());
    }
    let writable = writable(member);
    let uses = |roots: &[&str]| {
        let mut paths = writable.iter().chain([&layout.bin_dir, &layout.cert_dir]).chain(&tls_files);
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
        listen_client_urls: addresses.listen_client_urls.clone(),
        listen_peer_url: addresses.listen_peer_urls.join(","),
        client_url: addresses.advertised.join(","),
        peer_url: &addresses.peer_url,
        local_url: local_url(member, facts),
        metrics_urls: member.metrics_urls(),
        tls: member.tls_settings(),
        ca_file: ca_file(member),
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
        secrets: &given.spec.secrets,
        current_version: running_version(given, member).unwrap_or(member.version),
        image_tag: given.spec.cluster(kind.name).and_then(|cluster| cluster.image_tag.as_deref()),
        cleaning_snapshot_count: member.cleaning_snapshot_count,
        moves: addresses.moves,
    }
}
