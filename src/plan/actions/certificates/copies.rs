//! The copies and links of TLS files that Kubespray and kubeadm leave around a host.

use std::collections::BTreeSet;

use super::trust::Trust;
use crate::diagnostic::Diagnostic;
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths::{self, Pair, Role};
use crate::kubernetes::API_SERVER_MANIFEST;
use crate::observe::HostFacts;
use crate::plan::Given;
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::refusal::{Reason, Refusal};
use crate::secret::Secret;
use crate::spec::{Host, KINDS};
use crate::units::{count, list};

/// Marks a replaced file that something unknown still links to. Its link count falls to 1 once nothing does.
const PIN: &str = ".linked-";

/// Brings every known copy in step with the files in `replaced`. `before` is the host without those changes.
pub fn refresh(
    files: &mut Files<'_>,
    given: Given<'_>,
    host: &Host,
    before: &HostFacts,
    trust: &Trust,
    replaced: &[String],
) {
    let layout = &host.layout;
    let holds_our_ca = |path: &str| before.certificates(path).iter().any(|ca| trust.known.contains(&ca.fingerprint()));
    let bundle = files.facts.text(&layout.ca().certificate).unwrap_or_default().to_owned();
    for path in paths::SYSTEM_TRUST
        .into_iter()
        .filter(|path| before.files.get(*path).is_some_and(|entry| entry.is_plain_file()) && holds_our_ca(path))
    {
        if before.certificates(path) != files.facts.certificates(&layout.ca().certificate) {
            files.file(path, Content::Generated(Secret::new(&bundle)), Permissions::root(0o644));
            files.push(Edit::RebuildSystemTrust, "Kubespray put the CA there");
        }
    }

    let node = layout.leaf(Role::Node, &host.name);
    let common_name = |path: &str| before.certificates(path).first().map(|leaf| leaf.common_name.clone());
    for folder in paths::PLUGIN_DIRS {
        let [ca, certificate, key] = paths::PLUGIN_FILES.map(|name| format!("{folder}/{name}"));
        // A certificate that the site issued for the plugin alone is not ours to replace.
        let is_node =
            common_name(&certificate).is_some() && common_name(&certificate) == common_name(&node.certificate);
        let copies = [
            (ca.clone(), layout.ca().certificate, true),
            (key, node.key.clone(), is_node),
            (certificate, node.certificate.clone(), is_node),
        ];
        for (path, source, _) in copies.into_iter().filter(|(.., ours)| *ours && holds_our_ca(&ca)) {
            let stale = replaced.contains(&source)
                || before.text(&source).is_some() && before.text(&path) != before.text(&source);
            if let Some(entry) = files
                .facts
                .files
                .get(&source)
                .cloned()
                .filter(|_| stale && before.files.get(&path).is_some_and(|entry| entry.is_plain_file()))
            {
                files.facts.files.insert(path.clone(), entry);
                files.push(Edit::HardLink { path, source }, "a network plugin reads this copy");
            }
        }
    }
    if !layout.pki.is_among_kubernetes_files() {
        other_hosts_files(files, given, host, trust, replaced.contains(&node.certificate));
    }
}

/// Pairs in the certificate folder that are named for another host.
pub fn foreign_pairs(facts: &HostFacts, host: &Host) -> Vec<(Role, String, Pair)> {
    let keys = facts.entries_in(&host.layout.cert_dir).filter(|(_, entry)| entry.is_plain_file());
    let named = keys.filter_map(|(path, _)| {
        let (role, other) = paths::file_name(path).strip_suffix("-key.pem")?.split_once('-')?;
        let role = Role::IN_FILE_NAMES.into_iter().find(|known| known.name() == role)?;
        Some((role, other.to_owned(), host.layout.leaf(role, other)))
    });
    // A member that has not been restarted yet may still read its key under an older name.
    let in_use = |pair: &Pair| KINDS.iter().any(|kind| facts.settings(kind).values().any(|value| *value == pair.key));
    named.filter(|(_, other, pair)| *other != host.name && !in_use(pair)).collect()
}

fn other_hosts_files(files: &mut Files<'_>, given: Given<'_>, host: &Host, trust: &Trust, own_is_new: bool) {
    let (spec, layout) = (given.spec, &host.layout);
    let own = layout.leaf(Role::Node, &host.name);
    let link = |files: &mut Files<'_>, pair: &Pair| {
        if !files.facts.has(&own.key) || !files.facts.has(&own.certificate) {
            return;
        }
        files.link(&pair.key, paths::file_name(&own.key));
        files.link(&pair.certificate, paths::file_name(&own.certificate));
    };
    for (role, other, pair) in foreign_pairs(files.facts, host) {
        // kubeadm names one pair for every control-plane host, so here the API server may be reading this one.
        let named = files.facts.text(API_SERVER_MANIFEST).is_some_and(|manifest| manifest.contains(&pair.key));
        let shared =
            role == Role::Node && host.is_control_plane && spec.host(&other).is_none_or(|other| other.is_control_plane);
        let failing = files.facts.credential(&pair).is_none_or(|held| {
            files.is_revoked(&held.leaf)
                || super::leaves::fault(given, &held.leaf, role, &BTreeSet::new(), trust).is_some()
        });
        if (shared || named && host.is_client) && (given.request.prune_keys || own_is_new || failing) {
            link(files, &pair);
        } else if given.request.prune_keys && !named {
            [&pair.key, &pair.certificate].into_iter().for_each(|path| files.delete(path, &format!("it is {other}'s")));
        } else {
            // Only a node key can have a reader here.
            let mode = if role == Role::Node { 0o640 } else { 0o600 };
            files.permissions(&pair.key, Permissions::new("root", &layout.cert_group, mode));
            files.permissions(&pair.certificate, Permissions::new("root", &layout.cert_group, 0o644));
        }
    }
    if given.request.prune_keys && has_spare_ca_key(files.facts, given, host) {
        files.delete(&layout.ca().key, "it does not belong here");
    }
    let names = if host.is_control_plane { control_plane_names(given) } else { BTreeSet::new() };
    for other in names.into_iter().filter(|other| *other != host.name) {
        let pair = layout.leaf(Role::Node, other);
        if files.facts.files.get(&pair.key).is_none_or(|key| !key.is_plain_file()) {
            link(files, &pair);
        }
    }
}

/// The hosts for which kubeadm may name every API server's pair: those of the control plane, and any former one whose
/// pair an API server still reads.
fn control_plane_names(given: Given<'_>) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    for host in given.spec.hosts.iter().filter(|host| host.is_control_plane) {
        let manifest = given.facts.hosts.get(&host.name).and_then(|facts| facts.text(API_SERVER_MANIFEST));
        names.insert(host.name.as_str());
        names.extend(manifest.into_iter().flat_map(|text| node_keys_in(text, &host.layout.cert_dir)));
    }
    names
}

/// The `HOST` of each `node-HOST-key.pem` in `folder` that a manifest names.
fn node_keys_in<'a>(manifest: &'a str, folder: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = manifest.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words = lines.flat_map(|line| line.split([' ', '=', '"', '\'', ',', ']']));
    let names =
        words.filter_map(move |word| word.strip_prefix(folder)?.strip_prefix("/node-")?.strip_suffix("-key.pem"));
    names.filter(|name| {
        (1..=200).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "._-:@+".contains(c))
    })
}

/// Whether the CA's key is on this host although it is safely kept elsewhere.
fn has_spare_ca_key(facts: &HostFacts, given: Given<'_>, host: &Host) -> bool {
    let Some(key) = facts.text(&host.layout.ca().key) else { return false };
    let on_a_member = |member: &Host| {
        given.facts.hosts.get(&member.name).is_some_and(|facts| facts.text(&member.layout.ca().key) == Some(key))
    };
    let local = given
        .facts
        .local_ca
        .as_ref()
        .and_then(|local| local.authority.as_ref().ok())
        // A signer may be withdrawn, so it is no copy of the key.
        .filter(|ca| ca.key().is_some())
        .zip(facts.key(&host.layout.ca().key));
    local.is_some_and(|(ca, key)| ca.certificate.matches(&key))
        || !host.is_member && given.spec.members().any(on_a_member)
}

pub fn report_foreign_keys(draft: &mut Draft<'_>) {
    let held = draft.given.spec.hosts.iter().filter(|host| host.is_member || host.is_client).filter_map(|host| {
        let facts = draft.hosts.get(&host.name)?;
        let keys = foreign_pairs(facts, host).len() + usize::from(has_spare_ca_key(facts, draft.given, host));
        (keys > 0).then(|| format!("{} ({})", host.name, count(keys, "key")))
    });
    let held: Vec<String> = held.collect();
    if !held.is_empty() {
        let message = format!("some hosts hold private keys that are not their own: {}", list(held));
        draft.warn(Diagnostic::new(message).hint("`etcdform apply --prune-keys` removes them"));
    }
}

fn pins(facts: &HostFacts, host: &Host) -> Vec<String> {
    let all = facts.entries_in(&host.layout.cert_dir).map(|(path, _)| path.clone());
    all.filter(|path| paths::file_name(path).starts_with(PIN)).collect()
}

/// The TLS files, and pins of their earlier selves, that have a hard link which etcdform does not know.
fn unknown_links(facts: &HostFacts, host: &Host) -> Vec<String> {
    let layout = &host.layout;
    let own = host.roles().map(|role| layout.leaf(role, &host.name));
    let shared = foreign_pairs(facts, host).into_iter().filter(|(role, ..)| *role == Role::Node).map(|(.., pair)| pair);
    let leaves = own.chain(shared).flat_map(|pair| [pair.certificate, pair.key]);
    let candidates = [layout.ca().certificate].into_iter().chain(leaves).chain(pins(facts, host));
    let known =
        |inode: &str| facts.files.values().filter(|entry| entry.link.is_none() && entry.inode == inode).count() as u64;
    candidates
        .filter(|path| {
            facts.files.get(path).is_some_and(|entry| entry.link.is_none() && entry.hard_links > known(&entry.inode))
        })
        .collect()
}

fn find_them(path: &str) -> String {
    format!("find them with `find / -xdev -samefile {path}`, and replace each of the others with a symbolic link")
}

/// A rename leaves other hard links with the old contents. Pinning keeps track of those that it cannot refresh.
pub fn pin_unknown_links(files: &mut Files<'_>, host: &Host, replaced: &[String]) -> Vec<Diagnostic> {
    let linked = unknown_links(files.facts, host);
    for pin in pins(files.facts, host).into_iter().filter(|pin| !linked.contains(pin)) {
        files.delete(&pin, "nothing links to it any more");
    }
    let mut warnings = Vec::new();
    for source in linked.into_iter().filter(|path| replaced.contains(path)) {
        let Some(entry) = files.facts.files.get(&source).cloned() else { continue };
        let path = format!(
            "{}/{PIN}{}-{}",
            host.layout.cert_dir,
            entry.inode.replace(':', "-"),
            paths::file_name(&source).replace(".pem", "")
        );
        warnings.push(
            Diagnostic::new(format!("hard links to {source} on {} will keep its old contents", host.name))
                .hint(find_them(&path)),
        );
        files.push(Edit::Pin { path, source }, "something else links to the old file");
    }
    warnings
}

/// Hard links that an earlier replacement left with the old contents.
pub fn stale_links(facts: &HostFacts, host: &Host) -> Vec<Diagnostic> {
    let linked = unknown_links(facts, host);
    let stale = pins(facts, host).into_iter().filter(|pin| linked.contains(pin));
    let message = format!("hard links on {} still hold a TLS file that has been replaced", host.name);
    stale.map(|pin| Diagnostic::new(&message).hint(find_them(&pin))).collect()
}

/// Calico runs on every node, so a copy on one host tells of workers that a rotation would not reach.
pub fn require_no_unlisted_calico(draft: &Draft<'_>) -> Result<(), Refusal> {
    let ([folder, _], [name, ..]) = (paths::PLUGIN_DIRS, paths::PLUGIN_FILES);
    let (spec, path) = (draft.given.spec, format!("{folder}/{name}"));
    let uses_our_ca = |host: &&Host| {
        draft.hosts.get(&host.name).is_some_and(|facts| {
            let ours = facts.certificates(&host.layout.ca().certificate);
            facts.certificates(&path).iter().any(|ca| ours.contains(ca))
        })
    };
    let Some(host) = spec.hosts.iter().filter(|_| !spec.has_workers_as_clients).find(uses_our_ca) else {
        return Ok(());
    };
    Err(Reason::Certificates
        .refuse("Calico seems to keep its data in etcd, and the inventory does not say so")
        .detail(format!("{path} on {} holds etcd's CA", host.name))
        .detail("the workers would get no new certificates, and be shut out with the old CA")
        .hint(format!(
            "set `calico_datastore: etcd` and list every worker in kube_node; \
             if Calico no longer uses etcd, delete {path} on each host"
        )))
}

/// Whatever reads an unknown link would be shut out when the old CA is dropped.
pub fn require_no_unknown_links(draft: &Draft<'_>) -> Result<(), Refusal> {
    for host in &draft.given.spec.hosts {
        if let Some(path) = draft.hosts.get(&host.name).and_then(|facts| unknown_links(facts, host).into_iter().next())
        {
            return Err(Reason::Certificates
                .refuse(format!("{path} on {} has hard links that etcdform does not know", host.name))
                .detail("they would keep the old contents, and whatever reads them would be shut out with the old CA")
                .hint(find_them(&path)));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_name_in_the_folder_is_taken_from_a_manifest() {
        let manifest = "- --etcd-keyfile=/ssl/node-a-key.pem\n- '/ssl/node-b.example-key.pem'\n# /ssl/node-c-key.pem\n\
                        - /other/node-d-key.pem\n- /ssl/node-e/../../f-key.pem\n- /ssl/node--key.pem\n";
        assert_eq!(node_keys_in(manifest, "/ssl").collect::<Vec<_>>(), ["a", "b.example"]);
    }
}
