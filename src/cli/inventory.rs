//! `etcdform inventory`: how the inventory was read, and where each value came from.

use std::collections::HashSet;

use console::{measure_text_width, style};
use indexmap::IndexMap;
use serde::Serialize;

use crate::diagnostic::Diagnostic;
use crate::inventory::{Inventory, Reading, Resolved};
use crate::spec::{Cluster, Host, SshTarget, https_url};
use crate::version::Version;

const OPEN: &str = "-";

/// The whole report, ending in a newline. Warnings are in the JSON, but not in the text.
pub fn report(inventory: &Inventory, resolved: &Resolved, json: bool) -> String {
    let report = Report {
        clusters: resolved.spec.clusters.iter().map(ClusterReport::new).collect(),
        hosts: resolved.spec.hosts.iter().map(HostReport::new).collect(),
        groups: inventory.groups().collect(),
        values: &resolved.readings,
        needs_facts: resolved.needs_facts,
        warnings: &resolved.warnings,
    };
    if json { serde_json::to_string_pretty(&report).unwrap_or_default() + "\n" } else { report.text() }
}

#[derive(Serialize)]
struct Report<'a> {
    clusters: Vec<ClusterReport<'a>>,
    hosts: Vec<HostReport<'a>>,
    groups: IndexMap<&'a str, Vec<&'a str>>,
    values: &'a [Reading],
    needs_facts: bool,
    warnings: &'a [Diagnostic],
}

#[derive(Serialize)]
struct ClusterReport<'a> {
    name: &'a str,
    version: Option<Version>,
    managed: bool,
    members: Vec<MemberReport<'a>>,
}

#[derive(Serialize)]
struct MemberReport<'a> {
    host: &'a str,
    name: String,
    peer_url: Option<String>,
    client_url: Option<String>,
    data_dir: &'a str,
}

#[derive(Serialize)]
struct HostReport<'a> {
    name: &'a str,
    member: bool,
    client: bool,
    ssh: SshReport<'a>,
}

#[derive(Serialize)]
struct SshReport<'a> {
    host: &'a str,
    port: Option<u16>,
    user: Option<&'a str>,
    #[serde(rename = "become")]
    sudo: Option<bool>,
    local: bool,
    bastion: Option<Box<SshReport<'a>>>,
}

impl<'a> ClusterReport<'a> {
    /// Names that the inventory leaves open are shown as a new cluster would get them.
    fn new(cluster: &'a Cluster) -> Self {
        let kind = cluster.kind;
        let mut taken: HashSet<String> = cluster.members.iter().filter_map(|member| member.name.clone()).collect();
        let members = cluster.members.iter().zip(1..).map(|(member, position)| {
            let free_name = || {
                let mut names = (position..=usize::MAX).map(|number| format!("etcd{number}{}", kind.member_suffix));
                names.find(|name| taken.insert(name.clone()))
            };
            let address = member.advertise.clone().or(member.listen.map(|address| address.to_string()));
            let url = |given: &Option<String>, port| given.clone().or_else(|| Some(https_url(address.as_ref()?, port)));
            MemberReport {
                host: &member.host,
                name: member.name.clone().or_else(free_name).unwrap_or_default(),
                peer_url: url(&member.peer_url, member.peer_port.unwrap_or(kind.peer_port)),
                client_url: url(&member.client_url, member.client_port.unwrap_or(kind.client_port)),
                data_dir: &member.data_dir,
            }
        });
        Self { name: cluster.name(), version: cluster.version, managed: cluster.managed, members: members.collect() }
    }

    fn text(&self) -> String {
        let version = match (self.managed, self.version) {
            (false, _) => "certificates only".to_owned(),
            (true, Some(version)) => format!("version {version}"),
            (true, None) => format!("the version that runs, or {} if it is new", Version::DEFAULT),
        };
        let rows = self.members.iter().map(|member| {
            let [peer, client] = [&member.peer_url, &member.client_url].map(|url| url.as_deref().unwrap_or(OPEN));
            [member.host, &member.name, peer, client, member.data_dir].map(str::to_owned)
        });
        table(&format!("Cluster {}: {version}", self.name), ["HOST", "MEMBER", "PEER URL", "CLIENT URL", "DATA"], rows)
    }
}

impl<'a> HostReport<'a> {
    fn new(host: &'a Host) -> Self {
        Self { name: &host.name, member: host.is_member, client: host.is_client, ssh: SshReport::new(&host.ssh) }
    }

    fn row(&self) -> [String; 4] {
        let role = match (self.member, self.client) {
            (true, true) => "member, client",
            (true, false) => "member",
            (false, _) => "client",
        };
        let sudo = self.ssh.sudo.map_or("unless root", |sudo| if sudo { "yes" } else { "no" });
        [self.name, role, &self.ssh.text(), sudo].map(str::to_owned)
    }
}

impl<'a> SshReport<'a> {
    fn new(ssh: &'a SshTarget) -> Self {
        let user = ssh.user.as_deref();
        Self {
            host: &ssh.host,
            port: ssh.port,
            user,
            sudo: ssh.sudo.or(user.map(|user| user != "root")),
            local: ssh.local,
            bastion: ssh.bastion.as_deref().map(|bastion| Box::new(Self::new(bastion))),
        }
    }

    fn text(&self) -> String {
        if self.local {
            return "this machine".to_owned();
        }
        let user = self.user.map(|user| format!("{user}@")).unwrap_or_default();
        let port = self.port.map(|port| format!(" port {port}")).unwrap_or_default();
        let bastion = self.bastion.as_ref().map(|bastion| format!(" via {}", bastion.text())).unwrap_or_default();
        format!("{user}{}{port}{bastion}", self.host)
    }
}

impl Report<'_> {
    fn text(&self) -> String {
        let mut sections: Vec<String> = self.clusters.iter().map(ClusterReport::text).collect();
        sections.push(table("Hosts", ["HOST", "ROLE", "LOGIN", "SUDO"], self.hosts.iter().map(HostReport::row)));
        if !self.values.is_empty() {
            let mut values: Vec<&Reading> = self.values.iter().collect();
            values.sort_by_key(|reading| &reading.variable);
            sections.push(table("Values", ["VARIABLE", "FOR", "FROM", "VALUE"], values.into_iter().map(value_row)));
        }
        if self.clusters.iter().flat_map(|cluster| &cluster.members).any(|member| member.peer_url.is_none()) {
            sections.push(format!("A URL shown as {OPEN} is made from the host's own address, after connecting.\n"));
        }
        if self.needs_facts {
            sections.push("Values that use facts from the hosts are left out until etcdform connects.\n".to_owned());
        }
        sections.join("\n")
    }
}

fn value_row(reading: &Reading) -> [String; 4] {
    let hosts = match reading.hosts.as_slice() {
        few @ ([_] | [_, _] | [_, _, _]) => few.join(", "),
        many => format!("{} hosts", many.len()),
    };
    let plain = reading.value.as_str().filter(|text| !text.contains(char::is_control));
    let value = plain.map_or_else(|| reading.value.to_string(), str::to_owned);
    [reading.variable.clone(), hosts, reading.place.to_string(), console::truncate_str(&value, 100, "...").into_owned()]
}

fn table<const N: usize>(title: &str, header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [header.map(|name| style(name).dim().to_string())].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0));
    let mut text = format!("{}\n", style(title).bold());
    for row in &rows {
        let padded =
            |(cell, width): (&String, usize)| format!("  {cell}{}", " ".repeat(width - measure_text_width(cell)));
        text.push_str(row.iter().zip(widths).map(padded).collect::<String>().trim_end());
        text.push('\n');
    }
    text
}
