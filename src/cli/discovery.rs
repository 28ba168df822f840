//! `init --from-hosts`: writes the inventory of a cluster that runs.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use indexmap::IndexMap;
use serde_json::json;

use super::args::Common;
use super::context::{self, usage};
use super::init::{self, InitArgs, Login};
use super::output;
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::etcd::Url;
use crate::host::paths;
use crate::observe::Facts;
use crate::run::{Error, Exit};
use crate::site::{ClusterState, Disk, MemberState, PeerTls, Placement, Site, TlsStage, kept};
use crate::spec::{ClientTls, Deployment, Identity, KINDS};
use crate::units::{count, list};

struct Look {
    spec: Placement,
    facts: Facts,
    /// Those that run.
    clusters: Vec<ClusterState>,
}

pub async fn run(args: &InitArgs, path: &Path, common: &Common) -> Result<Exit, Error> {
    init::require_free(path, args.force).map_err(usage)?;
    let mut logins: Vec<Login> =
        args.hosts.iter().map(|host| init::login(host)).collect::<Result<_, _>>().map_err(usage)?;
    let given = logins.len();
    let mut look = look(&logins, given, common).await?;
    let others = look.other_members(&logins);
    if !others.is_empty() {
        logins.extend(others);
        look = self::look(&logins, given, common).await?;
    }
    for (host, problem) in &look.facts.unknown {
        output::warning(diagnose::unreachable(host, problem, Some("check its line in the inventory".into())).text());
    }
    let is_member = |login: &Login| {
        let mut members = look.clusters.iter().filter_map(|state| state.member(&login.host));
        members.any(|member| matches!(member.disk, Disk::Current | Disk::Unknown) || member.peer.is_some())
    };
    for login in logins.extract_if(.., |login| !is_member(login)) {
        output::warning(&Diagnostic::new(format!("{} has no member of this cluster, and is left out", login.host)));
    }
    logins.sort_by_key(|login| look.name(login).unwrap_or(login.host.clone()));
    let text = look.inventory(&logins, common);
    if common.dry_run {
        return Ok(init::show(&text, path, common.json));
    }
    init::save(&text, path, args.force).map_err(usage)?;
    if common.json {
        return Ok(output::json(&json!({"written": path})));
    }
    let (members, option) = (count(logins.len(), "member"), init::inventory_option(path));
    Ok(output::result(&format!(
        "Wrote {}, with {members}. Next:\n  etcdform status{option}   # look at the cluster\n  etcdform plan{option}     # preview its adoption\n",
        path.display()
    )))
}

/// A fault in logging in to any of the first `given` hosts is an error.
async fn look(logins: &[Login], given: usize, common: &Common) -> Result<Look, Error> {
    let failed = |error| Exit::Failed.because(Diagnostic::new(format!("cannot write a temporary file: {error}")));
    let folder = tempfile::tempdir().map_err(failed)?;
    let path = folder.path().join("hosts.yml");
    let hosts: String = logins.iter().map(|login| init::host_line(&login.host, &login.variables())).collect();
    std::fs::write(&path, format!("etcd:\n  vars: {{etcd_events_cluster_enabled: true}}\n  hosts:\n{hosts}"))
        .map_err(failed)?;
    let mut session = context::open(&Common { inventory: vec![path], ..common.clone() })?;
    session.expendable.extend(logins.iter().skip(given).map(|login| login.host.clone()));
    let facts = session.observe().await;
    session.fleet.close().await;
    let (facts, spec) = (facts?, session.spec);
    let mut clusters = Site::observed(&spec, &facts).clusters;
    let main = clusters.first().filter(|state| state.health.last_known_member_list().is_none());
    if let Some(state) = main {
        let answers = facts.clusters.get(state.kind.name).into_iter().flat_map(|cluster| &cluster.probes);
        let answers = answers.filter_map(|probe| Some(format!("{}: {}", probe.from, probe.answer.as_ref().err()?)));
        let hosts = list(logins.iter().map(|login| &login.host));
        let silence = Diagnostic::new(format!("no etcd on {hosts} gives its member list"))
            .details(answers)
            .hint("name a host whose member runs; without --from-hosts, init writes an inventory for a new cluster");
        return Err(Exit::Failed.because(state.check(None).err().map_or(silence, |refusal| *refusal.diagnostic)));
    }
    clusters.retain(|state| state.health.last_known_member_list().is_some());
    Ok(Look { spec, facts, clusters })
}

impl Look {
    /// At the addresses by which their peers know them, and logged in to like the first host.
    fn other_members(&self, known: &[Login]) -> Vec<Login> {
        let mut logins = Vec::new();
        for unlisted in self.clusters.iter().take(1).flat_map(|state| &state.unlisted_members) {
            let urls = unlisted.peer.peer_urls.iter().filter_map(|url| Url::parse(url));
            let host = urls.filter(|url| !url.is_loopback()).find_map(|url| init::login(&url.host).ok());
            match host
                .filter(|login| {
                    login.user.is_none() && known.iter().chain(&logins).all(|other| other.host != login.host)
                })
                .zip(known.first())
            {
                Some((login, first)) => logins.push(Login { host: login.host, ..first.clone() }),
                None => output::warning(&Diagnostic::new(format!(
                    "the member {} has no host of its own, and is left out",
                    unlisted.label()
                ))),
            }
        }
        logins
    }

    /// Certificates are named after a host's name in the inventory, so the one that they have comes first.
    fn name(&self, login: &Login) -> Option<String> {
        let facts = self.facts.hosts.get(&login.host)?;
        let settings = facts.settings(&KINDS[0]);
        let in_file = settings
            .get("ETCD_CERT_FILE")
            .and_then(|path| paths::file_name(path).strip_prefix("member-")?.strip_suffix(".pem"));
        let name = in_file.unwrap_or(&facts.network.hostname);
        init::login(name).ok().filter(|read| read.host == name && name != "localhost").map(|read| read.host)
    }

    fn inventory(&self, logins: &[Login], common: &Common) -> String {
        let mut names: Vec<String> =
            logins.iter().map(|login| self.name(login).unwrap_or(login.host.clone())).collect();
        if names.iter().collect::<BTreeSet<_>>().len() < names.len() {
            names = logins.iter().map(|login| login.host.clone()).collect();
        }
        let mut variables: IndexMap<&String, Vec<String>> = IndexMap::new();
        for login in logins.iter().filter(|login| self.facts.hosts.contains_key(&login.host)) {
            let members = self.clusters.iter().filter_map(|state| state.member(&login.host));
            variables.insert(&login.host, members.flat_map(|member| self.member_variables(member)).collect());
        }
        let mut shared = variables.values().next().cloned().unwrap_or_default();
        shared.retain(|line| !line.starts_with("ip:") && variables.values().all(|own| own.contains(line)));
        let line = |(login, name): (&Login, &String)| {
            let own = variables.get(&login.host).into_iter().flatten().filter(|line| !shared.contains(line)).cloned();
            let address = (*name != login.host).then(|| format!("ansible_host: \"{}\"", login.host));
            init::host_line(name, &address.into_iter().chain(login.variables()).chain(own).collect::<Vec<_>>())
        };
        let hosts: String = logins.iter().zip(&names).map(line).collect();
        let key = common.private_key.as_ref().and_then(|path| std::path::absolute(path).ok());
        let login = [
            common.user.as_ref().map(|user| variable("ansible_user", user)),
            key.map(|path| variable("ansible_ssh_private_key_file", &path.to_string_lossy())),
        ];
        let lines = login.into_iter().flatten().chain(self.cluster_variables()).chain(shared.iter().cloned());
        let lines: String = lines.map(|line| format!("    {line}\n")).collect();
        format!(
            "# An Ansible inventory of the etcd that ran on these hosts when it was written.\n\netcd:\n  hosts:\n{hosts}  vars:\n{lines}"
        )
    }

    fn cluster_variables(&self) -> Vec<String> {
        let deployment = self.spec.deployment_seen(&self.facts.hosts).map(|deployment| match deployment {
            Deployment::Host => "host",
            Deployment::Kubeadm => "kubeadm",
            Deployment::Docker => "docker",
        });
        let mut lines = Vec::from_iter(deployment.map(|kind| format!("etcd_deployment_type: {kind}")));
        match &self.spec.certificates.identity {
            Identity::AdminCertificate => {}
            Identity::CommonName(user) => lines.push(variable("etcd_auth_user", user)),
            Identity::Password { user, .. } => lines.extend([
                variable("etcd_auth_user", user),
                "# etcd_auth_password: give it with -e, or put it here with ansible-vault".to_owned(),
            ]),
        }
        for state in &self.clusters {
            let prefix = state.kind.variable_prefix;
            lines.extend(state.kind.api_resource.map(|_| format!("{prefix}cluster_enabled: true")));
            // kubeadm's next upgrade chooses the version anew.
            lines.extend((!self.spec.runs_images()).then(|| format!("{prefix}version: {}", state.version)));
            let Some(tls) = TlsStage::least(&state.members) else { continue };
            lines.extend((tls.peer != PeerTls::Tls).then(|| format!("{prefix}peer_tls: false")));
            lines.extend(match tls.client {
                ClientTls::Plain => Some(format!("{prefix}client_tls: false")),
                ClientTls::Both => Some(format!("{prefix}client_tls: both")),
                ClientTls::Tls => None,
            });
        }
        lines
    }

    /// All that differs from what a new member would get.
    fn member_variables(&self, member: &MemberState) -> Vec<String> {
        let (kind, addresses, prefix) = (member.kind, &member.addresses, member.kind.variable_prefix);
        if member.running_tls.is_none() {
            return Vec::new();
        }
        let is_own =
            |address: &IpAddr| !address.is_unspecified() && !address.is_loopback() && kind.api_resource.is_none();
        let process = self.facts.hosts.get(&member.host.name).and_then(|facts| facts.service(kind).process);
        let is_on_host = process.is_none_or(|process| !process.has_own_network);
        let address = addresses.listen.parse().ok().filter(|address| is_own(address) && is_on_host);
        let ports =
            [("client", addresses.client_port, kind.client_port), ("peer", addresses.peer_port, kind.peer_port)];
        let ports = ports.into_iter().filter(|(_, own, usual)| own != usual && is_on_host);
        let folder = &member.spec.data_dir;
        let mut lines = Vec::from_iter(address.map(|address| format!("ip: \"{address}\"")));
        lines.extend(ports.map(|(side, port, _)| format!("{prefix}{side}_port: {port}")));
        let is_named = folder != kind.data_dir && !folder.starts_with("/proc/");
        lines.extend(is_named.then(|| variable(&format!("{prefix}data_dir"), folder)));
        let kept = member.spec.adopted.iter().flat_map(|adopted| &adopted.settings);
        let kept = kept.filter(|(name, value)| !self.spec.secrets.hide(name, value));
        let kept = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        lines.extend(kept::as_variables(&kept, prefix, |_, value| value.to_owned()));
        lines
    }
}

fn variable(name: &str, value: &str) -> String {
    format!("{name}: {}", kept::as_yaml(value))
}
