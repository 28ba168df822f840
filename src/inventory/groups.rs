//! The group hierarchy, with the groups that Kubespray derives at run time.

use std::collections::HashSet;

use std::sync::Arc;

use indexmap::IndexSet;

use super::limits;
use super::node::Origin;
use super::read::listing::{ALL, GroupId, HostId, Listing, UNGROUPED};
use crate::diagnostic::Diagnostic;

pub const MEMBERS: &str = "etcd";
/// What the playbooks for Patroni call the members.
const OTHER_MEMBERS: &str = "etcd_cluster";
pub const CLIENTS: &str = "etcd_clients";
pub const CONTROL_PLANE: &str = "kube_control_plane";
pub const KUBERNETES: &str = "k8s_cluster";
pub const BASTION: &str = "bastion";

/// Each group with those whose hosts it takes in.
const DERIVED: [(&str, &[&str]); 5] = [
    (CONTROL_PLANE, &["kube-master"]),
    ("kube_node", &["kube-node"]),
    ("calico_rr", &["calico-rr"]),
    ("no_floating", &["no-floating"]),
    (KUBERNETES, &["k8s-cluster", CONTROL_PLANE, "kube_node", "calico_rr"]),
];

pub fn is_well_known(name: &str) -> bool {
    [MEMBERS, CLIENTS, BASTION].contains(&name)
        || DERIVED.iter().any(|(group, sources)| *group == name || sources.contains(&name))
}

/// Completes the hierarchy, and returns every group but `all` from the weakest to the strongest.
pub fn complete(listing: &mut Listing) -> Result<Vec<GroupId>, Diagnostic> {
    settle_ungrouped(listing);
    let has_members = listing.groups.get_index_of(MEMBERS).is_some_and(|group| !hosts_of(listing, group).is_empty());
    let stand_in = (!has_members).then_some((MEMBERS, &[OTHER_MEMBERS][..]));
    for (name, sources) in DERIVED.into_iter().chain(stand_in) {
        let sources = sources.iter().filter_map(|source| listing.groups.get_index_of(*source));
        let hosts: Vec<HostId> = sources.flat_map(|source| hosts_of(listing, source)).collect();
        if !hosts.is_empty() {
            let group = listing.group(name, &Origin::new("inventory"));
            let present = hosts_of(listing, group);
            listing.groups[group].hosts.extend(hosts.into_iter().filter(|host| !present.contains(host)));
        }
    }
    // Kubespray goes by the host's name.
    if let Some(host) = listing.hosts.get_index_of(BASTION) {
        let group = listing.group(BASTION, &Origin::new("inventory"));
        if hosts_of(listing, group).is_empty() {
            listing.groups[group].hosts.insert(host);
        }
    }
    let nested: HashSet<GroupId> = listing.groups.values().flat_map(|group| &group.children).copied().collect();
    let top_level = (UNGROUPED..listing.groups.len()).filter(|group| !nested.contains(group));
    listing.groups[ALL].children.extend(top_level);

    let depths = depths(listing)?;
    let mut ranked = Vec::new();
    for (id, ((name, group), depth)) in listing.groups.iter().zip(depths).enumerate().skip(1) {
        let priority = match group.vars.get("ansible_group_priority") {
            None => 1,
            Some(node) => node.scalar().and_then(|text| text.trim().parse::<i64>().ok()).ok_or_else(|| {
                node.origin.error("`ansible_group_priority` is not a whole number").hint("write a number such as 10")
            })?,
        };
        ranked.push((depth, priority, name, id));
    }
    ranked.sort();
    Ok(ranked.into_iter().map(|(.., id)| id).collect())
}

fn settle_ungrouped(listing: &mut Listing) {
    let grouped: HashSet<HostId> =
        listing.groups.values().skip(UNGROUPED + 1).flat_map(|group| &group.hosts).copied().collect();
    let ungrouped = &mut listing.groups[UNGROUPED].hosts;
    ungrouped.extend(0..listing.hosts.len());
    ungrouped.retain(|host| !grouped.contains(host));
}

/// The members' names, in a listing that has not been completed.
pub fn members_of(listing: &Listing) -> IndexSet<Arc<str>> {
    let groups = [MEMBERS, OTHER_MEMBERS].into_iter().filter_map(|name| listing.groups.get_index_of(name));
    let hosts = groups.flat_map(|group| hosts_of(listing, group));
    hosts.filter_map(|host| Some(listing.hosts.get_index(host)?.0.clone())).collect()
}

/// A group's own hosts, then its descendants', level by level.
pub fn hosts_of(listing: &Listing, group: GroupId) -> IndexSet<HostId> {
    let mut groups = IndexSet::from([group]);
    let mut hosts = IndexSet::new();
    let mut next = 0;
    while let Some(group) = groups.get_index(next).map(|id| &listing.groups[*id]) {
        hosts.extend(&group.hosts);
        groups.extend(&group.children);
        next += 1;
    }
    hosts
}

/// The longest path from `all` to each group.
fn depths(listing: &Listing) -> Result<Vec<usize>, Diagnostic> {
    let mut parents_left = vec![0_usize; listing.groups.len()];
    listing.groups.values().flat_map(|group| &group.children).for_each(|child| parents_left[*child] += 1);
    let mut depths = vec![0; listing.groups.len()];
    let mut ready = if parents_left[ALL] == 0 { vec![ALL] } else { Vec::new() };
    while let Some(parent) = ready.pop() {
        if depths[parent] > limits::NESTING {
            let message = format!("groups are nested deeper than the limit of {} levels", limits::NESTING);
            return Err(listing.groups[parent].origin.error(message).hint("flatten them"));
        }
        for &child in &listing.groups[parent].children {
            depths[child] = depths[child].max(depths[parent] + 1);
            parents_left[child] -= 1;
            if parents_left[child] == 0 {
                ready.push(child);
            }
        }
    }
    match parents_left.iter().rposition(|left| *left > 0) {
        None => Ok(depths),
        Some(stuck) => Err(cycle(listing, stuck, &parents_left)),
    }
}

/// Walks up from a group that could not be placed, until one comes round again.
fn cycle(listing: &Listing, mut group: GroupId, parents_left: &[usize]) -> Diagnostic {
    let mut unplaced_parent = vec![ALL; parents_left.len()];
    for (id, parent) in listing.groups.values().enumerate().filter(|(id, _)| parents_left[*id] > 0) {
        parent.children.iter().for_each(|child| unplaced_parent[*child] = id);
    }
    let mut path = IndexSet::new();
    while path.insert(group) {
        group = unplaced_parent[group];
    }
    let circle = path.iter().skip_while(|id| **id != group).filter_map(|id| listing.groups.get_index(*id));
    let names: Vec<String> = circle.map(|(name, _)| format!("`{name}`")).collect();
    listing.groups[group]
        .origin
        .error(format!("a group is its own descendant: {}", names.join(", ")))
        .hint("remove one of them from the `children` that lists it")
}
