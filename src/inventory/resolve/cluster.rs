//! A cluster and its members.

use super::reader::{Field, Scope, agreed};
use super::values::{self, Parsed};
use super::{backup, host, settings};
use crate::spec::{ClientTls, Cluster, Deployment, KINDS, Kind, Member, Resources};

/// A host's variables as one cluster sees them.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub scope: Scope<'a>,
    pub kind: &'static Kind,
    pub deployment: Option<Deployment>,
}

pub fn own_name(kind: &Kind, setting: &str) -> String {
    format!("{}{setting}", kind.variable_prefix)
}

/// The cluster's own name for a setting, then the general one.
pub fn inherited_names(kind: &Kind, setting: &str) -> [String; 2] {
    [own_name(kind, setting), own_name(&KINDS[0], setting)]
}

impl<'a> View<'a> {
    /// A setting that two clusters on one host cannot share.
    pub fn own(self, setting: &str) -> Option<Field<'a>> {
        self.scope.field(&own_name(self.kind, setting))
    }

    pub fn inherited(self, setting: &str) -> Option<Field<'a>> {
        self.scope.first(&inherited_names(self.kind, setting))
    }

    pub fn get<T>(self, setting: &str, parse: impl Fn(&str) -> Parsed<T>) -> Option<T> {
        self.inherited(setting)?.parse(parse)
    }
}

/// The clusters that the inventory turns on.
pub fn read_all(members: &[Scope], deployment: Option<Deployment>) -> Vec<Cluster> {
    let flag = |name: String| agreed(members, &[name], |field| field.parse(values::boolean)) == Some(true);
    // As in Kubespray, `setup` alone builds a cluster that the API server does not use yet.
    let is_on = |kind: &&Kind| {
        kind.api_resource.is_none() || flag(own_name(kind, "cluster_enabled")) | flag(own_name(kind, "cluster_setup"))
    };
    KINDS.iter().filter(is_on).map(|kind| read(members, kind, deployment)).collect()
}

fn read(members: &[Scope], kind: &'static Kind, deployment: Option<Deployment>) -> Cluster {
    let names = |setting| inherited_names(kind, setting);
    let throttle = agreed(members, &names("restart_throttle"), |field| field.parse(values::number(1..=i64::MAX)));
    let backups = |kind| agreed(members, &[own_name(kind, "backup_policy")], backup::read).unwrap_or_default();
    let own = backups(kind);
    Cluster {
        kind,
        managed: agreed(members, &names("cluster_setup"), |field| field.parse(values::boolean)).unwrap_or(true),
        version: agreed(members, &names("version"), |field| field.parse(values::version)),
        image_tag: members.iter().find_map(|member| image_tag(*member)),
        restart_throttle: throttle.unwrap_or(1),
        peer_tls: agreed(members, &names("peer_tls"), |field| field.parse(values::boolean)),
        client_tls: agreed(members, &names("client_tls"), |field| field.parse(client_tls)),
        backup_policy: own.policy,
        backup_files: own.files,
        // Whoever encrypts the main cluster's snapshots does not expect plain ones of the other.
        age_recipients: own.age_recipients.or_else(|| backups(&KINDS[0]).age_recipients).unwrap_or_default(),
        defrag_policy: agreed(members, &names("defrag_policy"), |field| Some(backup::defrag(field))).flatten(),
        members: members.iter().map(|&scope| member(View { scope, kind, deployment })).collect(),
    }
}

fn client_tls(text: &str) -> Parsed<ClientTls> {
    match values::boolean(text) {
        Ok(true) => Ok(ClientTls::Tls),
        Ok(false) => Ok(ClientTls::Plain),
        Err(_) if text.eq_ignore_ascii_case("both") => Ok(ClientTls::Both),
        Err(_) => Err("write true, false, or `both` to serve TLS and plain HTTP while clients move".to_owned()),
    }
}

/// Only static pods use it, so a value that cannot be read is no error.
fn image_tag(scope: Scope) -> Option<String> {
    const NAME: &str = "etcd_image_tag";
    let node = scope.run.evaluator.resolve(scope.host, NAME, scope.run.catalog().variable(scope.host, NAME)?).ok()?;
    values::word("._-@:")(node.scalar()?.trim()).ok()
}

fn member(view: View) -> Member {
    let View { scope, kind, .. } = view;
    let (ip, access_ip) = if host::is_ipv6_only(scope) { ("ip6", "access_ip6") } else { ("ip", "access_ip") };
    // Kubespray has both clusters listen on `etcd_address`.
    let [own_address, address] = inherited_names(kind, "address");
    let name = view.inherited("member_name").and_then(|field| {
        let suffix = if field.name == own_name(kind, "member_name") { "" } else { kind.member_suffix };
        Some(field.parse(values::word("._-"))? + suffix)
    });
    Member {
        host: scope.entry().name.to_string(),
        name,
        listen: scope.first(&[&own_address, &address, ip]).and_then(|field| field.parse(values::own_ip)),
        advertise: (scope.first(&[&own_name(kind, "access_address"), access_ip]))
            .and_then(|field| field.parse(values::ip_or_name)),
        client_port: view.own("client_port").and_then(|field| field.parse(values::port)),
        peer_port: view.own("peer_port").and_then(|field| field.parse(values::port)),
        client_url: view.own("client_url").and_then(|field| field.parse(values::member_url)),
        peer_url: view.own("peer_url").and_then(|field| field.parse(values::member_url)),
        data_dir: scope.or_default(&own_name(kind, "data_dir"), values::own_folder),
        names_data_dir: view.own("data_dir").is_some(),
        service_user: view.get("service_user", values::account),
        settings: settings::read(view),
        resources: view.inherited("resources").as_ref().map(resources).unwrap_or_default(),
        other_unit: None,
        adopted: None,
    }
}

fn resources(field: &Field) -> Resources {
    let [memory_max, cpu_weight, io_weight] = field.record_of(["memory_max", "cpu_weight", "io_weight"]);
    let weight = |field: Option<Field>| field?.parse(values::number(1..=10_000));
    Resources {
        memory_max: memory_max.and_then(|field| field.parse(values::memory)),
        cpu_weight: weight(cpu_weight),
        io_weight: weight(io_weight),
    }
}
