//! Files for Prometheus: scrape settings, alert rules, and the runbook that the alerts link to.

use serde::Serialize;

use crate::diagnostic::Diagnostic;
use crate::etcd::Url;
use crate::etcd::settings::LISTEN_CLIENT_HTTP_URLS;
use crate::observe::Facts;
use crate::site::{ClusterState, MemberState};

pub const RUNBOOK: &str = include_str!("../../docs/alerts.md");
const RULES: &str = include_str!("rules.yml");
pub const CLIENT_NAME: &str = "prometheus";

#[derive(Debug, Serialize)]
pub struct Target {
    pub cluster: &'static str,
    pub host: String,
    /// `HOST:PORT`
    pub address: String,
    pub is_tls: bool,
}

/// A plain metrics listener that other hosts can reach needs no certificate, so it comes first.
fn target(member: &MemberState, facts: &Facts) -> Option<Target> {
    let client = Url::parse(&member.addresses.client_url)?;
    let settings = facts.hosts.get(&member.host.name).map(|facts| facts.settings(member.kind));
    let listeners = match &settings {
        Some(settings) => settings.get("ETCD_LISTEN_METRICS_URLS").map(|urls| Url::list(urls)).unwrap_or_default(),
        None => {
            let wanted = &member.spec.settings;
            let by_port = wanted.metrics_port.map(|port| Url { port, is_tls: false, ..client.clone() });
            Url::list(&wanted.listen_metrics_urls.join(",")).into_iter().chain(by_port).collect()
        }
    };
    // Beside listeners for HTTP, the clients' own serve no metrics.
    let for_http = settings.as_ref().unwrap_or(&member.spec.settings.extra).get(LISTEN_CLIENT_HTTP_URLS);
    let for_http = for_http.and_then(|urls| Url::list(urls).into_iter().min_by_key(Url::is_loopback));
    let url = match listeners.into_iter().find(|url| !url.is_loopback() && !url.is_tls).or(for_http) {
        Some(url) if ["0.0.0.0", "::"].contains(&url.host.as_str()) => Url { host: client.host, ..url },
        other => other.unwrap_or(client),
    };
    let address = url.to_string().split_once("://")?.1.to_owned();
    Some(Target { cluster: member.kind.name, host: member.host.name.clone(), address, is_tls: url.is_tls })
}

pub fn targets(clusters: &[&ClusterState], facts: &Facts) -> (Vec<Target>, Vec<Diagnostic>) {
    let members = clusters.iter().flat_map(|state| &state.members);
    let targets: Vec<Target> = members.filter_map(|member| target(member, facts)).collect();
    let is_local =
        |target: &&Target| Url::parse(&format!("http://{}", target.address)).is_some_and(|url| url.is_loopback());
    let warnings = targets.iter().filter(is_local).map(|target| {
        Diagnostic::new(format!("{} on {} can be scraped only from that host", target.cluster, target.host))
            .hint("set etcd_metrics_port, and run `etcdform apply`")
    });
    let warnings = warnings.collect();
    (targets, warnings)
}

/// JSON's strings are YAML's too.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// `folder` is where Prometheus will find the certificates.
pub fn scrape_settings(site: &str, targets: &[Target], folder: &str) -> String {
    let mut text =
        "# Written by `etcdform monitoring`. Run it again when the members change.\nscrape_configs:\n".to_owned();
    for members in targets.chunk_by(|a, b| a.cluster == b.cluster) {
        let Some(cluster) = members.first().map(|target| target.cluster) else { continue };
        text += &format!("  - job_name: {}\n    scrape_interval: 15s\n", quoted(&format!("{cluster}/{site}")));
        if members.iter().any(|target| target.is_tls) {
            let [ca, certificate, key] =
                ["ca", CLIENT_NAME, &format!("{CLIENT_NAME}-key")].map(|name| quoted(&format!("{folder}/{name}.pem")));
            text += &format!(
                "    tls_config:\n      ca_file: {ca}\n      cert_file: {certificate}\n      key_file: {key}\n"
            );
        }
        text += "    static_configs:\n";
        for Target { host, address, is_tls, .. } in members {
            let (site, host, address, scheme) =
                (quoted(site), quoted(host), quoted(address), if *is_tls { "https" } else { "http" });
            text += &format!("      - targets: [{address}]\n");
            text += &format!("        labels: {{job: {cluster}, site: {site}, host: {host}, __scheme__: {scheme}}}\n");
        }
    }
    text
}

/// `runbook` is its URL or path.
pub fn rules(runbook: &str) -> String {
    let escaped = quoted(runbook);
    RULES.replace("RUNBOOK#", &format!("{}#", escaped.get(1..escaped.len() - 1).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alert_links_to_its_own_section_of_the_runbook() {
        let parsed: serde_json::Value = serde_saphyr::from_str(&rules("/a \"b\"/runbook.md")).unwrap();
        let alerts: Vec<_> =
            parsed["groups"].as_array().unwrap().iter().flat_map(|group| group["rules"].as_array().unwrap()).collect();
        let sections: Vec<&str> = RUNBOOK.lines().filter_map(|line| line.strip_prefix("### ")).collect();
        assert_eq!(alerts.iter().map(|alert| alert["alert"].as_str().unwrap()).collect::<Vec<_>>(), sections);
        for (alert, name) in alerts.iter().zip(sections) {
            assert_eq!(alert["annotations"]["runbook_url"], format!("/a \"b\"/runbook.md#{}", name.to_lowercase()));
        }
    }
}
