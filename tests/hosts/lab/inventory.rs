//! The YAML inventory of a lab.

use std::fmt::Write;

use indexmap::IndexMap;
use serde_json::Value;

use super::assets;
use super::site::Site;

type Variables = IndexMap<String, Value>;

/// Hosts are given by number. `Lab` writes the file anew for each command.
#[derive(Clone)]
pub struct Inventory {
    network: String,
    variables: Variables,
    host_variables: IndexMap<u8, Variables>,
    groups: IndexMap<String, Vec<u8>>,
}

impl Inventory {
    pub(super) fn new(site: &Site) -> Self {
        let mut inventory = Self {
            network: format!("10.213.{}", site.number),
            variables: Variables::new(),
            host_variables: IndexMap::new(),
            groups: IndexMap::new(),
        };
        let known_hosts = format!("-o UserKnownHostsFile={}/known_hosts", site.dir.display());
        inventory
            .set("ansible_user", "ops")
            .set("ansible_ssh_private_key_file", site.dir.join("key").to_str())
            .set("ansible_ssh_common_args", known_hosts)
            .set("etcd_version", assets::V3_6)
            .set("etcd_download_url", assets::download_url())
            .set("etcd_events_cluster_enabled", true)
            .set("etcd_election_timeout", 1500)
            .set("retry_stagger", 1);
        inventory
    }

    /// Sets a variable for all hosts.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) -> &mut Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    pub fn unset(&mut self, name: &str) -> &mut Self {
        self.variables.shift_remove(name);
        self
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.variables.get(name)
    }

    pub fn set_on(&mut self, host: u8, name: &str, value: impl Into<Value>) -> &mut Self {
        self.host_variables.entry(host).or_default().insert(name.into(), value.into());
        self
    }

    pub fn unset_on(&mut self, host: u8, name: &str) -> &mut Self {
        self.host_variables.entry(host).or_default().shift_remove(name);
        self
    }

    /// Replaces a group's hosts. A host in no group is left out of the file.
    pub fn group(&mut self, name: &str, hosts: &[u8]) -> &mut Self {
        self.groups.insert(name.into(), hosts.into());
        self
    }

    /// Replaces the hosts of the group `etcd`.
    pub fn members(&mut self, hosts: &[u8]) -> &mut Self {
        self.group("etcd", hosts)
    }

    pub fn hosts_in(&self, group: &str) -> &[u8] {
        self.groups.get(group).map_or(&[], Vec::as_slice)
    }

    /// One variable a line, its value as JSON, which is YAML too.
    pub fn to_yaml(&self) -> String {
        let mut yaml = String::from("all:\n  vars:\n");
        for (name, value) in &self.variables {
            writeln!(yaml, "    {name}: {value}").unwrap();
        }
        for (group, hosts) in &self.groups {
            writeln!(yaml, "{group}:\n  hosts:").unwrap();
            for host in hosts {
                writeln!(yaml, "    node{host}:").unwrap();
                let address = format!("{}.{}", self.network, 10 + host);
                let mut variables = Variables::from([("ansible_host".into(), address.into())]);
                variables.extend(self.host_variables.get(host).cloned().unwrap_or_default());
                for (name, value) in variables {
                    writeln!(yaml, "      {name}: {value}").unwrap();
                }
            }
        }
        yaml
    }
}
