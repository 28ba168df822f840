//! A host's login, roles and folders.

use super::access;
use super::reader::{Run, Scope};
use super::values::{self, Parsed};
use crate::inventory::groups;
use crate::inventory::read::listing::HostId;
use crate::inventory::read::text::expand_home;
use crate::secret::Secret;
use crate::spec::{Host, Layout, PkiLayout, SshTarget};

pub struct Bastion {
    host: HostId,
    ssh: SshTarget,
}

pub fn bastion<'a>(run: &'a Run<'a>) -> Option<Bastion> {
    let host = run.catalog().group(groups::BASTION).next()?;
    Some(Bastion { host, ssh: ssh(run.scope(host)) })
}

pub fn is_client(scope: Scope) -> bool {
    let is_in = |group| scope.run.catalog().is_in(scope.host, group);
    is_in(groups::CONTROL_PLANE)
        || is_in(groups::CLIENTS)
        || (is_in(groups::KUBERNETES) && network_uses_etcd(scope))
        || scope.field(access::CLIENT_CERTIFICATES).is_some_and(|field| !field.items().is_empty())
}

fn network_uses_etcd(scope: Scope) -> bool {
    let plugin = scope.or_default("kube_network_plugin", values::line);
    ["flannel", "canal", "cilium"].contains(&plugin.as_str())
        || scope.get("cilium_deploy_additionally", values::boolean) == Some(true)
        || (plugin == "calico" && scope.or_default("calico_datastore", values::line) == "etcd")
}

/// An inventory that lists no worker may have left them out, so it has to name the plugin's datastore to count.
pub fn has_workers_as_clients<'a>(run: &'a Run<'a>) -> bool {
    let catalog = run.catalog();
    let nodes = || catalog.group(groups::KUBERNETES);
    // Nothing else reads this on the control plane, so a value that cannot be evaluated must not become an error.
    let trial = Run::new(run.inventory, run.evaluator.clone());
    nodes().all(|host| is_client(run.scope(host)))
        && nodes().any(|host| !catalog.is_in(host, groups::CONTROL_PLANE) || network_uses_etcd(trial.scope(host)))
}

pub fn is_ipv6_only(scope: Scope) -> bool {
    scope.get("ipv4_stack", values::boolean) == Some(false)
}

pub fn read(scope: Scope, bastion: Option<&Bastion>) -> Host {
    let name = scope.entry().name.to_string();
    if !values::is_word(&name, "._-:@+") || name.len() > 200 {
        let error = scope.entry().origin.error(format!("`{}` cannot be a host's name", name.escape_debug()));
        scope.run.error(error.hint("use letters, digits and `._-`, and put the address in `ansible_host`"));
    }
    let mut ssh = ssh(scope);
    ssh.bastion = bastion.filter(|bastion| bastion.host != scope.host && !ssh.local).map(|bastion| {
        // As in Kubespray, the host's key also opens a bastion that names none.
        let private_key = bastion.ssh.private_key.clone().or_else(|| ssh.private_key.clone());
        SshTarget { private_key, ..bastion.ssh.clone() }.into()
    });

    let mut addresses = Vec::new();
    let own = ["ip", "ip6"].map(|name| scope.get(name, values::own_ip));
    let access = ["access_ip", "access_ip6"].map(|name| scope.get(name, values::ip_or_name)?.parse().ok());
    for address in own.into_iter().zip(access).flat_map(<[_; 2]>::from).flatten() {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    let labels = scope.field("etcd_labels").map(|labels| labels.entries()).unwrap_or_default();
    let layout = layout(scope);
    Host {
        name,
        ssh,
        is_member: scope.run.catalog().is_in(scope.host, groups::MEMBERS),
        is_client: is_client(scope),
        is_control_plane: scope.run.catalog().is_in(scope.host, groups::CONTROL_PLANE),
        addresses,
        ipv6_only: is_ipv6_only(scope),
        client_certificates: access::client_certificates(scope, &layout),
        layout,
        labels: (labels.into_iter().filter(|(_, field)| !field.node.is_null()))
            .filter_map(|(key, field)| Some((key.escape_debug().to_string(), field.parse(values::line)?)))
            .collect(),
        client_reload_command: scope.get("etcd_client_reload_command", values::script),
    }
}

fn layout(scope: Scope) -> Layout {
    Layout {
        bin_dir: scope.or_default("bin_dir", values::path),
        config_dir: scope.or_default("etcd_config_dir", values::own_folder),
        cert_dir: scope.or_default("etcd_cert_dir", values::own_folder),
        owner: scope.or_default("etcd_owner", values::account),
        cert_group: scope.or_default("etcd_cert_group", values::account),
        backup_prefix: scope.or_default("etcd_backup_prefix", values::path),
        backup_retention: scope.or_default("etcd_backup_retention_count", values::retention),
        pki: PkiLayout::Kubespray,
    }
}

/// Where a setting has several names, they are tried in the order that Ansible prefers them.
fn ssh(scope: Scope) -> SshTarget {
    let options = &scope.run.inventory.sources;
    let field = |names: &[&str]| scope.first_exact(names);
    let flag = |names: &[&str]| field(names)?.parse(values::boolean);
    let secret = |names: &[&str]| {
        field(names)?.parse_verbatim(|text| values::line(text.trim_end_matches('\n'))).map(Secret::new)
    };

    let address = field(&["ansible_ssh_host", "ansible_host"]).and_then(|field| field.parse(ssh_address));
    let address = address.unwrap_or_else(|| scope.entry().name.to_string());
    let (login, host) = address.rsplit_once('@').map_or((None, address.as_str()), |(user, host)| (Some(user), host));
    let user = field(&["ansible_ssh_user", "ansible_user"]).and_then(|field| field.parse(values::ssh_user));
    let key = field(&["ansible_ssh_private_key_file", "ansible_private_key_file"])
        .and_then(|field| field.parse(values::line));
    let args = ["ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args"]
        .map(|name| field(&[name])?.parse(words));
    let timeout = field(&["ansible_ssh_timeout"]).and_then(|field| field.parse(values::number(1..=3600)));
    let timeout = timeout.map(|seconds: u32| format!("-oConnectTimeout={seconds}"));

    let sudo = flag(&["ansible_become"]).or(options.force_become.then_some(true));
    if sudo != Some(false) {
        let only = |name, allowed: &'static [&str], hint: &str| {
            field(&[name])?.parse(|text| values::one_of(allowed)(text).map_err(|_| hint.to_owned()))
        };
        only("ansible_become_method", &["sudo", "ansible.builtin.sudo"], "etcdform uses sudo, or logs in as root");
        only("ansible_become_user", &["root"], "etcdform needs to become root");
    }
    SshTarget {
        local: field(&["ansible_connection"]).and_then(|field| field.parse(is_local)).unwrap_or(false),
        host: host.trim_start_matches('[').trim_end_matches(']').to_owned(),
        port: field(&["ansible_ssh_port", "ansible_port"]).and_then(|field| field.parse(values::port)),
        user: user.or_else(|| options.user.clone()).or_else(|| login.map(str::to_owned)),
        private_key: key.as_deref().map(expand_home).or_else(|| options.private_key.clone()),
        password: secret(&["ansible_ssh_password", "ansible_ssh_pass", "ansible_password"]),
        args: args.into_iter().flatten().flatten().chain(timeout).collect(),
        host_key_checking: flag(&["ansible_ssh_host_key_checking", "ansible_host_key_checking"]),
        sudo,
        sudo_password: secret(&[
            "ansible_sudo_pass",
            "ansible_become_pass",
            "ansible_become_password",
            "ansible_sudo_password",
        ]),
        bastion: None,
    }
}

/// It reaches `ssh` and a `ProxyCommand`'s shell as `%h`.
fn ssh_address(text: &str) -> Parsed<String> {
    let host = text.rsplit_once('@').map_or(Ok(text), |(user, host)| values::ssh_user(user).map(|_| host))?;
    if values::host_and_port(host).is_ok() {
        return Err("put the port in `ansible_port`".to_owned());
    }
    match values::is_word(host, "._-:%+[]") {
        true => Ok(text.to_owned()),
        false => Err("write an address, a DNS name or a `Host` from your ssh_config".to_owned()),
    }
}

fn words(text: &str) -> Parsed<Vec<String>> {
    values::script(text).and_then(|text| shlex::split(&text).ok_or_else(|| "close the quote".to_owned()))
}

fn is_local(connection: &str) -> Parsed<bool> {
    match connection.trim_start_matches("ansible.builtin.") {
        "local" => Ok(true),
        "ssh" | "smart" | "paramiko" | "paramiko_ssh" => Ok(false),
        _ => Err("etcdform connects with `ssh` or `local`".to_owned()),
    }
}
