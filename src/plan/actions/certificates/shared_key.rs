//! A client key that two control-plane hosts hold.
//!
//! `kubeadm join` writes the pair that it downloads to `node-OTHER.pem`, and so through that link into the host's own.

use crate::host::paths::Role;
use crate::plan::Given;
use crate::spec::Host;

/// Why this host needs a key of its own, if it does. Of those that share one, the host that it was issued for keeps
/// it, or else the first.
pub fn problem(given: Given<'_>, host: &Host, role: Role) -> Option<String> {
    // In kubeadm's own layout, one pair is meant to be copied to every API server.
    let has_links = |host: &Host| host.is_control_plane && !host.layout.pki.is_among_kubernetes_files();
    if role != Role::Node || !has_links(host) || !given.spec.certificates.managed {
        return None;
    }
    let held = |host: &Host| given.facts.hosts.get(&host.name)?.credential(&host.layout.leaf(role, &host.name));
    let leaf = held(host)?.leaf;
    let holds_it = |other: &&Host| has_links(other) && held(other).is_some_and(|held| leaf.matches(&held.key));
    let holders = given.spec.hosts.iter().filter(holds_it);
    let owner = holders.min_by_key(|holder| leaf.common_name != format!("etcd-node-{}", holder.name))?;
    (owner.name != host.name).then(|| format!("it has the same key as {}'s", owner.name))
}
