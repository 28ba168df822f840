//! `clients`: what depends on each cluster.

use console::style;
use serde::Serialize;

use super::args::Common;
use super::look::Look;
use super::output::{self, printable};
use crate::diagnostic::Diagnostic;
use crate::digest;
use crate::doctor;
use crate::observe::connections::{Clients, Connected};
use crate::plan::certificates::inspection::Details;
use crate::run::{Error, Exit};
use crate::site::ClusterState;
use crate::site::api_servers::Listing;
use crate::units::{count, list};

#[derive(Serialize)]
struct Report {
    clusters: Vec<ClusterClients>,
    client_hosts: Vec<ClientHost>,
    issued_certificates: Vec<IssuedCertificate>,
}

#[derive(Serialize)]
struct ClusterClients {
    name: &'static str,
    connections: Vec<Connected>,
    /// The members' hosts whose connections are missing from that.
    unseen: Vec<String>,
    api_servers: Vec<ApiServerClient>,
}

#[derive(Serialize)]
struct ApiServerClient {
    host: String,
    /// `None` if it could not be asked.
    ready: Option<bool>,
    endpoints: Vec<String>,
}

#[derive(Serialize)]
struct ClientHost {
    host: String,
    has_reload_command: bool,
}

#[derive(Serialize)]
struct IssuedCertificate {
    name: String,
    #[serde(flatten)]
    certificate: Details,
}

pub async fn show(common: &Common) -> Result<Exit, Error> {
    let look = Look::take(common).await?;
    let seen = doctor::look_at_clients(&look.session.fleet, &look.session.spec, &look.facts, &look.scope, true).await;
    let report = look.close(Report::of(&look, &seen)).await;
    for cluster in report.clusters.iter().filter(|cluster| !cluster.unseen.is_empty()) {
        let message = format!("the connections to {} on {} could not be listed", cluster.name, list(&cluster.unseen));
        output::warning(&Diagnostic::new(message).hint("see `etcdform doctor`"));
    }
    Ok(if common.json { output::json(&serde_json::json!(report)) } else { output::result(&report.text()) })
}

impl Report {
    fn of(look: &Look<'_>, seen: &Clients) -> Self {
        let (spec, facts) = (&look.session.spec, &look.facts);
        let of_cluster = |state: &ClusterState| {
            let mut own = seen.connections.get(state.kind.name).cloned().unwrap_or_default();
            own.unseen.extend(
                state
                    .members
                    .iter()
                    .map(|member| member.host.name.clone())
                    .filter(|host| facts.unknown.contains_key(host)),
            );
            own.clients.retain(|client| {
                look.scope.hosts.is_none() || client.host.as_ref().is_some_and(|host| look.scope.covers(host))
            });
            let hosts = facts.hosts.iter().filter(|(host, _)| look.scope.covers(host));
            let api_servers =
                hosts.filter_map(|(host, facts)| Listing::of(host, facts, state)).map(|listing| ApiServerClient {
                    host: listing.host.to_owned(),
                    ready: seen.api_servers.get(listing.host).copied(),
                    endpoints: listing.endpoints,
                });
            ClusterClients {
                name: state.kind.name,
                connections: own.clients,
                unseen: own.unseen,
                api_servers: api_servers.collect(),
            }
        };
        let hosts = spec.hosts.iter().filter(|host| host.is_client && look.scope.covers(&host.name));
        let issued = look.site.issued_outside(spec, facts).into_iter();
        Self {
            clusters: look.clusters().into_iter().map(of_cluster).collect(),
            client_hosts: hosts
                .map(|host| ClientHost {
                    host: host.name.clone(),
                    has_reload_command: host.client_reload_command.is_some(),
                })
                .collect(),
            issued_certificates: issued
                .map(|one| IssuedCertificate { certificate: Details::of(&one.leaf, facts.now), name: one.name })
                .collect(),
        }
    }

    fn text(&self) -> String {
        let mut parts = Vec::new();
        for ClusterClients { name, connections, api_servers, .. } in &self.clusters {
            let known = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
            let rows = connections.iter().map(|one| {
                let program =
                    [known(&one.program)].into_iter().chain(one.patroni_version.clone()).collect::<Vec<_>>().join(" ");
                vec![one.address.to_string(), known(&one.host), program, one.connections.to_string()]
            });
            parts.push(part(&format!("Connected to {name}"), &["ADDRESS", "HOST", "PROGRAM", "CONNECTIONS"], rows));
            let rows = api_servers.iter().map(|one| {
                let state = one.ready.map_or("unknown", |is_ready| if is_ready { "ready" } else { "not ready" });
                vec![one.host.clone(), state.to_owned(), one.endpoints.join(",")]
            });
            parts.extend(
                (!api_servers.is_empty())
                    .then(|| part(&format!("API servers of {name}"), &["HOST", "STATE", "ENDPOINTS"], rows)),
            );
        }
        let rows = self
            .client_hosts
            .iter()
            .map(|one| vec![one.host.clone(), if one.has_reload_command { "yes" } else { "no" }.to_owned()]);
        parts.push(part("Client hosts", &["HOST", "RELOAD COMMAND"], rows));
        let rows = self.issued_certificates.iter().map(|IssuedCertificate { name, certificate }| {
            let left = count(usize::try_from(certificate.days_left).unwrap_or(0), "day");
            vec![name.clone(), left, digest::short(&certificate.serial, 12), certificate.issuer.clone()]
        });
        parts.push(part("Issued certificates", &["NAME", "LEFT", "SERIAL", "ISSUER"], rows));
        parts.join("\n")
    }
}

fn part(title: &str, headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> = rows.map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let table = if rows.is_empty() { "none\n".to_owned() } else { output::table(headings, &rows) };
    format!("{}\n{table}", style(title).bold())
}
