//! Mistakes that lie between values which are each fine alone.

use std::collections::HashMap;
use std::path::Path;

use super::cluster::{inherited_names, own_name};
use super::reader::Scope;
use super::settings::WAL_DIR;
use super::values;
use crate::diagnostic::Diagnostic;
use crate::spec::{Cluster, Host, Kind, Member, https_url};

/// `scopes` are in the order of each cluster's members.
pub fn check(scopes: &[Scope], clusters: &[Cluster], hosts: &[Host]) {
    let hosts: HashMap<&str, &Host> =
        hosts.iter().filter(|host| host.is_member).map(|host| (&*host.name, host)).collect();
    for (index, scope) in scopes.iter().enumerate() {
        let members: Vec<_> =
            clusters.iter().filter_map(|cluster| Some((cluster.kind, cluster.members.get(index)?))).collect();
        ports(*scope, &members);
        if let Some(host) = hosts.get(&*scope.entry().name) {
            folders(*scope, &members, host);
        }
    }
    let distinct = |what: &str, settings: &[&str], value: fn(&Kind, &Member) -> Option<String>| {
        // The first cluster's clash explains the second's.
        clusters.iter().any(|cluster| shared_value(scopes, cluster, what, settings, value))
    };
    distinct("name", &["member_name"], |_, member| member.name.clone());
    distinct("peer URL", &["peer_url", "access_address", "address"], |kind, member| {
        let address = member.advertise.clone().or(member.listen.map(|address| address.to_string()));
        member.peer_url.clone().or(Some(https_url(&address?, member.peer_port.unwrap_or(kind.peer_port))))
    });
}

/// Reports members that have the same value, and says whether there were any.
fn shared_value(
    scopes: &[Scope],
    cluster: &Cluster,
    what: &str,
    settings: &[&str],
    value: fn(&Kind, &Member) -> Option<String>,
) -> bool {
    let mut names: Vec<String> = settings.iter().flat_map(|setting| inherited_names(cluster.kind, setting)).collect();
    if settings.contains(&"address") {
        names.extend(["access_ip", "ip", "access_ip6", "ip6"].map(String::from));
    }
    let (mut owners, mut found) = (HashMap::new(), false);
    for (scope, member) in scopes.iter().zip(&cluster.members) {
        let Some(value) = value(cluster.kind, member) else { continue };
        let (first, first_scope) = *owners.entry(value.clone()).or_insert((member, scope));
        if first.host != member.host {
            found = true;
            let error = Diagnostic::new(format!("{} and {} both have the {what} `{value}`", first.host, member.host))
                .at(scope.place(&names))
                .detail(format!("{} has it from {}", first.host, first_scope.place(&names)));
            scope.run.error(error.hint(format!("give each member its own {what}, as a variable of its host")));
        }
    }
    found
}

fn ports(scope: Scope, members: &[(&Kind, &Member)]) {
    let mut taken: HashMap<u16, String> = HashMap::new();
    for (kind, member) in members {
        let listeners = member.settings.listen_metrics_urls.iter().filter_map(|url| values::listen_url(url).ok());
        let mut metrics: Vec<_> = listeners.map(|(_, port)| (port, "listen_metrics_urls")).collect();
        if metrics.is_empty() {
            metrics.extend(member.settings.metrics_port.map(|port| (port, "metrics_port")));
        }
        let client = (member.client_port.unwrap_or(kind.client_port), "client_port");
        let peer = (member.peer_port.unwrap_or(kind.peer_port), "peer_port");
        for (port, setting) in [client, peer].into_iter().chain(metrics) {
            let name = own_name(kind, setting);
            let first = taken.entry(port).or_insert_with(|| name.clone());
            if *first != name {
                let error = Diagnostic::new(format!("`{first}` and `{name}` both use port {port}"));
                let place = scope.place(&[&name, first, &own_name(kind, "extra_vars")]);
                scope.error(error.at(place).hint("give one of them another port"));
            }
        }
    }
}

/// A data folder belongs to the service user and may be moved aside, so nothing else may be in it.
fn folders(scope: Scope, members: &[(&Kind, &Member)], host: &Host) {
    let layout = &host.layout;
    let logs = members.iter().filter_map(|(kind, member)| {
        Some((format!("{}.{WAL_DIR}", own_name(kind, "extra_vars")), member.settings.extra.get(WAL_DIR)?))
    });
    let data = members.iter().map(|(kind, member)| (own_name(kind, "data_dir"), &member.data_dir));
    let data: Vec<_> = data.chain(logs).collect();
    let others = [
        ("bin_dir", &layout.bin_dir),
        ("etcd_config_dir", &layout.config_dir),
        ("etcd_cert_dir", &layout.cert_dir),
        ("etcd_backup_prefix", &layout.backup_prefix),
    ];
    for (index, (name, folder)) in data.iter().enumerate().filter(|(_, (_, folder))| !folder.is_empty()) {
        let other_data = data.iter().enumerate().filter(|(other, (_, path))| *other > index || path != folder);
        let mut rest = other_data.map(|(_, (name, path))| (name.as_str(), *path)).chain(others);
        if let Some((inner, _)) = rest.find(|(_, path)| Path::new(path).starts_with(folder)) {
            let error = Diagnostic::new(format!("`{inner}` is inside `{name}`"));
            let variables = [inner, name].map(|name| name.split('.').next().unwrap_or(name));
            scope.error(
                error.at(scope.place(&variables)).hint("give each cluster's data a directory that holds nothing else"),
            );
        }
    }
}
