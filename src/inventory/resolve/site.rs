//! Settings that hold for the whole installation. They are read from the members.

use std::time::Duration;

use indexmap::IndexSet;

use super::reader::{Scope, agreed};
use super::values::{self, Parsed};
use crate::diagnostic::Diagnostic;
use crate::inventory::groups;
use crate::inventory::read::text::expand_home;
use crate::secret::Secret;
use crate::spec::{CertificatePolicy, Deployment, Identity, KeyKind, NamedInPolicy, Proxy, Retries, SignerCommand};

/// What the members agree on, or else the default.
fn shared<T: PartialEq>(members: &[Scope], name: &str, parse: impl Fn(&str) -> Parsed<T>) -> Option<T> {
    agreed(members, &[name], |field| field.parse(&parse))
}

fn shared_or_default<T: PartialEq + Default>(members: &[Scope], name: &str, parse: impl Fn(&str) -> Parsed<T>) -> T {
    let default = || members.first().map(|first| first.or_default(name, &parse));
    shared(members, name, &parse).or_else(default).unwrap_or_default()
}

/// Kubespray's sample sets `cluster_name` for `k8s_cluster`, which members need not be in.
pub fn name(members: &[Scope]) -> String {
    let parse = values::word("._-");
    let of_control_plane = || {
        let run = members.first()?.run;
        run.scope(run.catalog().group(groups::CONTROL_PLANE).next()?).get("cluster_name", &parse)
    };
    let name = shared(members, "cluster_name", &parse).or_else(of_control_plane);
    name.unwrap_or_else(|| shared_or_default(members, "cluster_name", &parse))
}

pub fn deployment(members: &[Scope]) -> Option<Deployment> {
    let parse = |kind: &str| match kind {
        "host" => Ok(Deployment::Host),
        "kubeadm" => Ok(Deployment::Kubeadm),
        "docker" => Ok(Deployment::Docker),
        _ => Err("write `host` for systemd units, `kubeadm` for its static pods, or `docker`".to_owned()),
    };
    let named = shared(members, "etcd_deployment_type", parse);
    // Kubespray's older switch, which wins there too.
    if shared(members, "etcd_kubeadm_enabled", values::boolean) == Some(true) {
        Some(Deployment::Kubeadm)
    } else {
        named
    }
}

/// The control plane's hosts are a natural place for it, so their word counts too.
pub fn manages_api_server_endpoints(members: &[Scope]) -> bool {
    let control_plane = members
        .first()
        .into_iter()
        .flat_map(|Scope { run, .. }| run.catalog().group(groups::CONTROL_PLANE).map(|host| run.scope(host)));
    let scopes: Vec<Scope> = members.iter().copied().chain(control_plane).collect();
    shared(&scopes, "etcd_manage_apiserver_endpoints", values::boolean) == Some(true)
}

pub fn certificates(members: &[Scope]) -> CertificatePolicy {
    let (mut alt_names, mut alt_ips) = (IndexSet::new(), IndexSet::new());
    for member in members {
        alt_ips.extend(member.field("etcd_cert_alt_ips").iter().flat_map(|field| field.list(values::ip)));
        for name in
            member.field_or_default("etcd_cert_alt_names").iter().flat_map(|field| field.list(values::certificate_name))
        {
            match values::ip(&name) {
                Ok(address) => alt_ips.insert(address),
                Err(_) => alt_names.insert(name),
            };
        }
    }
    let is_named = |name: &str| members.iter().any(|member| member.field(name).is_some());
    let lifetime_days = shared_or_default(members, "certificates_duration", values::days(1));
    let unmanaged =
        shared(members, "cert_management", values::one_of(&["script", "none"])).is_some_and(|how| how == "none");
    let ca_dir = shared(members, "etcd_ca_dir", values::line).as_deref().map(expand_home);
    let renew_before_days = renewal(members, lifetime_days);
    CertificatePolicy {
        managed: !unmanaged,
        alt_names: alt_names.into_iter().collect(),
        alt_ips: alt_ips.into_iter().collect(),
        lifetime_days,
        key: shared(members, "certificates_key_size", key_kind).unwrap_or(KeyKind::EcdsaP256),
        renew_before_days,
        signer: signer(members, ca_dir.is_some(), renew_before_days),
        ca_dir,
        identity: identity(members),
        named: NamedInPolicy {
            alt_names: is_named("etcd_cert_alt_names"),
            lifetime: is_named("certificates_duration"),
            key: is_named("certificates_key_size"),
            unmanaged,
        },
    }
}

fn signer(members: &[Scope], has_ca_dir: bool, renew_before_days: u32) -> Option<SignerCommand> {
    const NAME: &str = "etcd_cert_signer";
    let (text, member) = shared(members, NAME, values::script).zip(members.first())?;
    if !has_ca_dir {
        let error = Diagnostic::new(format!("`{NAME}` is set without `etcd_ca_dir`")).at(member.place(&[NAME]));
        member.run.error(error.hint("set `etcd_ca_dir` to a directory with the signer's CA in ca.pem"));
    }
    let is_secret = member.run.secrets.borrow().are_in(&text);
    Some(SignerCommand { text: Secret::new(text), is_secret, renew_before_days })
}

fn key_kind(size: &str) -> Parsed<KeyKind> {
    match size {
        "2048" => Ok(KeyKind::Rsa2048),
        "3072" => Ok(KeyKind::Rsa3072),
        "4096" => Ok(KeyKind::Rsa4096),
        _ => Err("write 2048, 3072 or 4096 for RSA, or leave it out for ECDSA P-256".to_owned()),
    }
}

/// A window as long as the lifetime would renew on every run.
fn renewal(members: &[Scope], lifetime_days: u32) -> u32 {
    const NAME: &str = "etcd_cert_renew_before";
    let Some(days) = shared(members, NAME, values::days(0)) else {
        return if lifetime_days > 30 { 30 } else { lifetime_days / 3 };
    };
    if let Some(member) = members.first().filter(|_| days >= lifetime_days) {
        let warning = Diagnostic::new(format!("`{NAME}` makes every `apply` renew the certificates"))
            .at(member.place(&[NAME]))
            .hint(format!("make it shorter than `certificates_duration`, which is {lifetime_days} days"));
        member.run.warnings.borrow_mut().insert(warning);
    }
    days
}

fn identity(members: &[Scope]) -> Identity {
    const PASSWORD: &str = "etcd_auth_password";
    let password =
        agreed(members, &[PASSWORD], |field| field.parse_verbatim(|text| values::line(text.trim_end_matches('\n'))));
    match (shared(members, "etcd_auth_user", values::line), password) {
        (Some(user), Some(password)) => Identity::Password { user, password: Secret::new(password) },
        (Some(user), None) => Identity::CommonName(user),
        (None, password) => {
            if let Some(member) = password.and(members.first()) {
                let error =
                    Diagnostic::new(format!("`{PASSWORD}` is set without a user")).at(member.place(&[PASSWORD]));
                member.run.error(error.hint("set `etcd_auth_user` too"));
            }
            Identity::AdminCertificate
        }
    }
}

pub fn retries(members: &[Scope]) -> Retries {
    Retries {
        count: shared_or_default(members, "etcd_retries", values::number(0..=1000)),
        delay: Duration::from_secs(shared_or_default(members, "retry_stagger", values::number(0..=3600))),
    }
}

/// Downloads happen once, on the workstation, so the first member's settings serve.
pub fn proxy(first: Scope) -> Proxy {
    let url = |name| first.get(name, values::line).map(Secret::new);
    let hosts = |name| first.field(name).map(|field| field.list(|host| values::line(host.trim())).join(","));
    // As in Kubespray, `no_proxy` is the whole list where it is set.
    let whole = hosts("no_proxy");
    let additional = if whole.is_none() { hosts("additional_no_proxy") } else { None };
    Proxy {
        http: url("http_proxy"),
        https: url("https_proxy"),
        bypass_is_additional: additional.is_some(),
        bypass: whole.or(additional.map(|hosts| format!("{hosts},127.0.0.1,localhost"))),
    }
}

/// A checksum may come from the same server as its archive, so that server's certificate is always checked.
pub fn warn_of_unchecked_downloads(first: Scope) {
    const NAME: &str = "download_validate_certs";
    let written = first.run.catalog().variable(first.host, NAME).and_then(|node| node.scalar());
    if written.is_some_and(|text| values::boolean(&text) == Ok(false)) {
        let warning = Diagnostic::new(format!("`{NAME}` has no effect: etcdform always checks a mirror's certificate"))
            .at(first.place(&[NAME]))
            .hint("add the mirror's CA to this machine's trust store, or name it in SSL_CERT_FILE");
        first.run.warnings.borrow_mut().insert(warning);
    }
}
