//! `endpoints`: what a client needs in order to reach the clusters, in the form that it reads.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::json;

use super::args::Common;
use super::{context, kubespray_checksum, output};
use crate::diagnostic::Diagnostic;
use crate::host::paths::Role;
use crate::observe::Facts;
use crate::playbook;
use crate::quote::env_value;
use crate::run::{Error, Exit, Session};
use crate::site::{ClusterState, Lifecycle, Site};
use crate::spec::{Host, Kind, Spec};

#[derive(clap::Args)]
pub struct EndpointsArgs {
    /// Who is to read the settings. --limit HOST chooses whose certificate they name
    #[arg(long, value_enum, default_value_t = Format::Plain)]
    format: Format,
    /// Put the members into each API server's --etcd-servers, restarting one API server at a time
    #[arg(long)]
    pub apply: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// A line of URLs for each cluster
    Plain,
    /// Variables for etcdctl
    Env,
    /// Part of a ClusterConfiguration
    Kubeadm,
    /// Flags for kube-apiserver
    Apiserver,
    /// Variables for running Kubespray with `--skip-tags etcd`
    Kubespray,
    /// The plan of --apply, for a pull request
    Markdown,
}

impl EndpointsArgs {
    pub fn check(&self) -> Result<(), Diagnostic> {
        match (self.apply, self.format) {
            (true, Format::Plain | Format::Markdown) => Ok(()),
            (true, _) => Err(Diagnostic::new("--apply prints a plan, not settings").hint("leave out --format")),
            (false, Format::Markdown) => Err(Diagnostic::new("--format markdown is for a plan").hint("add --apply")),
            (false, _) => Ok(()),
        }
    }
}

struct Settings {
    clusters: Vec<(&'static Kind, Vec<String>)>,
    client: Client,
    /// kubeadm runs the members beside its API servers.
    is_stacked: bool,
    /// Where each of those reaches its own member.
    local: Option<String>,
}

/// The TLS files on one host.
#[derive(Serialize)]
struct Client {
    host: String,
    ca_file: String,
    cert_file: String,
    key_file: String,
    /// Unknown if the host did not answer, or has no certificate yet.
    serial: Option<String>,
}

pub async fn show(args: &EndpointsArgs, common: &Common) -> Result<Exit, Error> {
    let mut session = context::open(common)?;
    let settings = observe(&mut session, common).await;
    session.fleet.close().await;
    let (settings, facts) = settings?;
    let client = &settings.client;
    if client.serial.is_none() && (args.format != Format::Plain || common.json) {
        let problem = Diagnostic::new(format!("{} could not be read on {}", client.cert_file, client.host))
            .hint("`etcdform apply` issues it; --limit HOST chooses another host");
        if args.format == Format::Kubespray {
            return Err(Exit::Failed.because(problem));
        }
        output::warning(&problem);
    }
    if common.json {
        let clusters = settings.clusters.iter().map(|(kind, urls)| json!({"name": kind.name, "endpoints": urls}));
        return Ok(output::json(&json!({"clusters": clusters.collect::<Vec<_>>(), "client": client})));
    }
    let lines = match args.format {
        Format::Plain | Format::Markdown => settings.clusters.iter().map(|(_, urls)| urls.join(",")).collect(),
        Format::Env => settings.env(),
        Format::Kubeadm => settings.kubeadm(),
        Format::Apiserver => settings.apiserver(),
        Format::Kubespray => {
            let checksum = kubespray_checksum::value(&session, &facts).await;
            settings.kubespray(checksum.inspect_err(output::warning).unwrap_or_default())
        }
    };
    Ok(output::result(&output::printable(&(lines.join("\n") + "\n"))))
}

async fn observe(session: &mut Session, common: &Common) -> Result<(Settings, Facts), Error> {
    let limit = common.limit.as_ref().map(|pattern| playbook::select(pattern, &session.inventory, &session.spec));
    let limit = limit.transpose().map_err(context::usage)?;
    let facts = session.observe().await?;
    let site = Site::observed(&session.spec, &facts);
    let mut clusters = Vec::new();
    for state in site.clusters.iter().filter(|state| common.cluster.as_ref().is_none_or(|name| name == state.kind.name))
    {
        if state.lifecycle != Lifecycle::Live {
            let message = format!("{} was not found running, so its endpoints are the inventory's", state.kind.name);
            output::warning(&Diagnostic::new(message).hint("see `etcdform status`"));
        }
        clusters.push((state.kind, live_urls(state)?));
    }
    let client = Client::choose(&session.spec, &facts, limit.as_ref())
        .ok_or_else(|| context::usage(Diagnostic::new("no host has a client certificate")))?;
    let is_stacked = session.spec.is_stacked();
    let local = site.clusters.first().and_then(ClusterState::local_endpoint);
    Ok((Settings { clusters, client, is_stacked, local }, facts))
}

/// Only voters serve clients. One that the inventory has dropped is left out, since it is about to go.
fn live_urls(state: &ClusterState) -> Result<Vec<String>, Error> {
    let mut urls = Vec::new();
    for member in state.members.iter().filter(|member| member.votes) {
        let published = member.peer.iter().flat_map(|peer| &peer.client_urls).collect::<Vec<_>>();
        let wanted = &member.addresses.client_url;
        urls.push(published.first().filter(|_| !published.contains(&wanted)).copied().unwrap_or(wanted).clone());
    }
    if urls.is_empty() {
        let message = format!("none of the inventory's hosts is a voting member of {}", state.kind.name);
        return Err(Exit::Failed.because(Diagnostic::new(message).hint("see `etcdform status`")));
    }
    Ok(urls)
}

impl Client {
    /// The first control-plane host, else the first client host, else the first member. One that answered comes first.
    fn choose(spec: &Spec, facts: &Facts, limit: Option<&BTreeSet<String>>) -> Option<Self> {
        let candidates = spec.hosts.iter().filter(|host| limit.is_none_or(|limit| limit.contains(&host.name)));
        let rank = |host: &&Host| (!host.is_control_plane, !host.is_client, !facts.hosts.contains_key(&host.name));
        let host = candidates.min_by_key(rank)?;
        let pair = host.layout.leaf(if host.is_client { Role::Node } else { Role::Admin }, &host.name);
        let leaf =
            facts.hosts.get(&host.name).and_then(|facts| facts.certificates(&pair.certificate).into_iter().next());
        Some(Self {
            host: host.name.clone(),
            ca_file: host.layout.ca().certificate,
            cert_file: pair.certificate,
            key_file: pair.key,
            serial: leaf.map(|leaf| leaf.serial),
        })
    }
}

/// JSON is YAML too, and its quotes keep a serial such as `12E3` from being read as a number.
fn yaml(value: impl Serialize) -> String {
    json!(value).to_string()
}

impl Settings {
    /// The endpoints of the cluster that stores everything which has no cluster of its own.
    fn servers(&self) -> Option<&Vec<String>> {
        self.clusters.iter().find(|(kind, _)| kind.api_resource.is_none()).map(|(_, urls)| urls)
    }

    fn overrides(&self) -> Option<String> {
        let entry = |(kind, urls): &(&Kind, Vec<String>)| Some(format!("{}#{}", kind.api_resource?, urls.join(";")));
        Some(self.clusters.iter().filter_map(entry).collect::<Vec<_>>().join(",")).filter(|all| !all.is_empty())
    }

    fn env(&self) -> Vec<String> {
        let Client { ca_file, cert_file, key_file, .. } = &self.client;
        let line = |name: &str, value: &str| format!("{name}={}", env_value(value));
        let mut lines = Vec::new();
        for (index, (kind, urls)) in self.clusters.iter().enumerate() {
            let prefix = if index == 0 { "ETCDCTL_".to_owned() } else { kind.variable_prefix.to_uppercase() };
            lines.push(line(&format!("{prefix}ENDPOINTS"), &urls.join(",")));
        }
        lines.extend([line("ETCDCTL_CACERT", ca_file), line("ETCDCTL_CERT", cert_file), line("ETCDCTL_KEY", key_file)]);
        lines
    }

    fn apiserver(&self) -> Vec<String> {
        let Client { ca_file, cert_file, key_file, .. } = &self.client;
        let flags = [
            ("servers", self.servers().map(|urls| urls.join(","))),
            ("servers-overrides", self.overrides()),
            ("cafile", Some(ca_file.clone())),
            ("certfile", Some(cert_file.clone())),
            ("keyfile", Some(key_file.clone())),
        ];
        flags.into_iter().filter_map(|(name, value)| Some(format!("--etcd-{name}={}", value?))).collect()
    }

    fn kubeadm(&self) -> Vec<String> {
        let Client { ca_file, cert_file, key_file, .. } = &self.client;
        let mut lines = vec!["apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration".to_owned()];
        if let Some(urls) = self.servers().filter(|_| self.is_stacked) {
            lines.push("apiServer:\n  extraArgs:\n    - name: etcd-servers".to_owned());
            let urls: Vec<&str> = self.local.iter().chain(urls).map(String::as_str).collect();
            lines.push(format!("      value: {}", yaml(urls.join(","))));
            return lines;
        }
        if let Some(urls) = self.servers() {
            lines.push("etcd:\n  external:\n    endpoints:".to_owned());
            lines.extend(urls.iter().map(|url| format!("      - {}", yaml(url))));
            let files = [("caFile", ca_file), ("certFile", cert_file), ("keyFile", key_file)];
            lines.extend(files.map(|(name, path)| format!("    {name}: {}", yaml(path))));
        }
        if let Some(overrides) = self.overrides() {
            lines.push("apiServer:\n  extraArgs:\n    - name: etcd-servers-overrides".to_owned());
            lines.push(format!("      value: {}", yaml(overrides)));
        }
        lines
    }

    fn kubespray(&self, checksum: Option<String>) -> Vec<String> {
        let mut lines = vec![
            "# Run Kubespray with `--skip-tags etcd -e @THIS_FILE`.".to_owned(),
            format!("etcd_client_cert_serial: {}", yaml(&self.client.serial)),
        ];
        for (kind, urls) in &self.clusters {
            let name = format!("{}access_addresses", kind.variable_prefix);
            lines.push(format!("{name}: {}", yaml(urls.join(","))));
            if kind.api_resource.is_some() {
                lines.push(format!("{name}_semicolon: {}", yaml(urls.join(";"))));
            }
        }
        lines.extend(checksum.map(|value| format!("etcd_binary_checksum: {}", yaml(value))));
        lines
    }
}
