//! Ansible's address facts, made from a host's observed addresses.

use std::net::IpAddr;

use indexmap::{IndexMap, IndexSet};
use minijinja::Value;
use minijinja::value::Serde;
use serde_json::json;

use crate::spec::Network;

/// How the `ansible_` names start that are settings, or facts that are never gathered. Any other may be an interface.
const NOT_ADDRESS_FACTS: [&str; 26] = [
    "architecture",
    "become",
    "check_mode",
    "connection",
    "date_time",
    "distribution",
    "env",
    "group_priority",
    "host_key",
    "kernel",
    "limit",
    "managed",
    "mem",
    "mounts",
    "os_family",
    "pass",
    "play",
    "port",
    "private_key",
    "processor",
    "python",
    "shell",
    "ssh",
    "sudo",
    "user",
    "version",
];

pub fn is_fact(name: &str) -> bool {
    name.strip_prefix("ansible_")
        .is_some_and(|name| name != "host" && !NOT_ADDRESS_FACTS.iter().any(|start| name.starts_with(start)))
}

pub fn value(network: &Network, name: &str) -> Option<Value> {
    let facts = all(network);
    match name.strip_prefix("ansible_")? {
        "facts" => Some(Serde(&facts).into()),
        name => facts.get(name).map(|fact| Serde(fact).into()),
    }
}

fn all(network: &Network) -> IndexMap<String, serde_json::Value> {
    let addresses = |keep: &dyn Fn(&str, &IpAddr) -> bool| -> Vec<IpAddr> {
        network.addresses.iter().filter(|(interface, ip)| keep(interface, ip)).map(|(_, ip)| *ip).collect()
    };
    let route = |default: Option<IpAddr>| {
        let interface = network.addresses.iter().find(|(_, ip)| Some(*ip) == default).map(|(interface, _)| interface);
        default.map_or(json!({}), |ip| json!({"address": ip, "interface": interface, "alias": interface}))
    };
    let interfaces: IndexSet<&str> = network.addresses.iter().map(|(interface, _)| interface.as_str()).collect();
    let mut facts = IndexMap::new();
    for name in &interfaces {
        let entries = |v4: bool| -> Vec<_> {
            let own = addresses(&|interface, ip| interface == *name && ip.is_ipv4() == v4);
            own.iter().map(|ip| json!({"address": ip})).collect()
        };
        let mut fact = json!({"device": name, "ipv6": entries(false)});
        if let Some((primary, secondaries)) = entries(true).split_first() {
            fact["ipv4"] = primary.clone();
            fact["ipv4_secondaries"] = secondaries.into();
        }
        facts.insert(name.replace(['-', ':'], "_"), fact);
    }
    let general = [
        ("all_ipv4_addresses", json!(addresses(&|_, ip| ip.is_ipv4() && !ip.is_loopback()))),
        ("all_ipv6_addresses", json!(addresses(&|_, ip| ip.is_ipv6() && !ip.is_loopback()))),
        ("default_ipv4", route(network.default_ipv4)),
        ("default_ipv6", route(network.default_ipv6)),
        ("fqdn", json!(network.hostname)),
        ("hostname", json!(network.hostname.split('.').next())),
        ("interfaces", json!(interfaces)),
        ("nodename", json!(network.hostname)),
    ];
    facts.extend(general.map(|(name, fact)| (name.to_owned(), fact)));
    facts
}
