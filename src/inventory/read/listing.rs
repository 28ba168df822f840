//! Hosts and groups as the inventory files declare them.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::ranges;
use crate::diagnostic::Diagnostic;
use crate::inventory::limits;
use crate::inventory::node::{Data, Map, Node, Origin};

/// A position in the list of hosts, which is in order of first mention.
pub type HostId = usize;
pub type GroupId = usize;

pub const ALL: GroupId = 0;
pub const UNGROUPED: GroupId = 1;

pub struct ListedHost {
    pub origin: Origin,
    /// Weakest first.
    pub vars: Vec<Arc<Map>>,
}

pub struct ListedGroup {
    pub origin: Origin,
    pub hosts: IndexSet<HostId>,
    pub children: IndexSet<GroupId>,
    pub vars: Map,
}

pub struct Listing {
    pub hosts: IndexMap<Arc<str>, ListedHost>,
    pub groups: IndexMap<Arc<str>, ListedGroup>,
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    /// How often a host has been put in a group.
    pub mentions: usize,
}

impl Listing {
    pub fn new() -> Self {
        let mut listing =
            Self { hosts: IndexMap::new(), groups: IndexMap::new(), errors: vec![], warnings: vec![], mentions: 0 };
        let origin = Origin::new("inventory");
        let (all, ungrouped) = (listing.group("all", &origin), listing.group("ungrouped", &origin));
        listing.add_child(all, ungrouped);
        listing
    }

    /// Finds or makes a group.
    pub fn group(&mut self, name: &str, origin: &Origin) -> GroupId {
        self.groups.get_index_of(name).unwrap_or_else(|| {
            let (hosts, children) = Default::default();
            let group = ListedGroup { origin: origin.clone(), hosts, children, vars: Map::new() };
            self.groups.insert_full(name.into(), group).0
        })
    }

    pub fn add_child(&mut self, parent: GroupId, child: GroupId) {
        self.groups[parent].children.insert(child);
    }

    pub fn set_group_var(&mut self, group: GroupId, name: Arc<str>, value: Node) {
        self.groups[group].vars.insert(name, value);
    }

    /// Adds the hosts of an entry that may have ranges and a port.
    pub fn add_hosts(&mut self, group: GroupId, entry: &str, origin: &Origin, vars: Option<&Arc<Map>>) {
        if self.is_full() {
            return;
        }
        let (names, port) = match ranges::expand(entry) {
            Ok(expanded) => expanded,
            Err(error) => return self.errors.push(error.at(origin.place())),
        };
        let port =
            port.map(|port| Arc::new(Map::from([("ansible_port".into(), Node::new(origin, Data::Int(port.into())))])));
        for name in names {
            let first_mention = !self.hosts.contains_key(name.as_str());
            let Some(host) = self.add_host(group, &name, origin) else { return };
            let layers = port.iter().filter(|_| first_mention).chain(vars).filter(|vars| !vars.is_empty());
            self.hosts[host].vars.extend(layers.cloned());
        }
    }

    /// `None` once there are too many.
    pub fn add_host(&mut self, group: GroupId, name: &str, origin: &Origin) -> Option<HostId> {
        if self.is_full() {
            return None;
        }
        let host = self.hosts.get_index_of(name).unwrap_or_else(|| {
            self.hosts.insert_full(name.into(), ListedHost { origin: origin.clone(), vars: Vec::new() }).0
        });
        self.groups[group].hosts.insert(host);
        self.mentions += 1;
        if self.is_full() {
            let (hosts, mentions) = (limits::HOSTS, limits::HOST_MENTIONS);
            let message =
                format!("the inventory passes the limit of {hosts} hosts, or of {mentions} entries in groups");
            self.errors.push(origin.error(message).hint("narrow its ranges"));
        }
        Some(host)
    }

    fn is_full(&self) -> bool {
        self.hosts.len() > limits::HOSTS || self.mentions > limits::HOST_MENTIONS
    }
}
