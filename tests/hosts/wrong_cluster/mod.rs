//! The inventory is not the whole truth, or the hosts change under a run. No other cluster may come to harm.

mod consent;
mod installations;
mod split_brain;
mod survivors;

use crate::lab::Lab;

/// Blank hosts, of which the inventory lists these, for `etcd` alone.
fn lab_of(hosts: u8, members: &[u8]) -> Lab {
    let mut lab = Lab::new(hosts);
    lab.inventory.members(members).set("etcd_events_cluster_enabled", false);
    lab
}
