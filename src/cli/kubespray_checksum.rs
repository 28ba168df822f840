//! The checksum without which Kubespray cannot evaluate its downloads, even with its etcd role skipped.
//!
//! It looks `etcd_version` up in a table of its own, which ends at the releases that it was published with.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::diagnostic::Diagnostic;
use crate::inventory::Inventory;
use crate::observe::Facts;
use crate::run::Session;
use crate::version::{Arch, Version};

/// The value for `etcd_binary_checksum`, or `None` if Kubespray needs none.
pub async fn value(session: &Session, facts: &Facts) -> Result<Option<String>, Diagnostic> {
    let Session { inventory, spec, store, .. } = session;
    // Where kubeadm runs the members, Kubespray downloads an image instead.
    if spec.runs_images() {
        return Ok(None);
    }
    let Some((version, is_old)) = spec.members().next().and_then(|host| unchecked_version(inventory, &host.name))
    else {
        return Ok(None);
    };
    let machines = spec.members().filter_map(|host| Arch::named(&facts.hosts.get(&host.name)?.machine));
    let mut checksums = BTreeMap::new();
    for arch in machines.collect::<BTreeSet<_>>() {
        let sha256 = store.checksum(&inventory.release_source(version, arch)?).await.map_err(|why| {
            Diagnostic::new(format!("Kubespray will fail unless it knows the checksum of etcd {version} for {arch}"))
                .detail(why.message)
                .hint("set etcd_binary_checksum in the inventory")
        })?;
        checksums.insert(arch, sha256);
    }
    Ok(Some(template(&checksums, is_old)))
}

/// The inventory's `etcd_version`, unless it has a checksum too. A leading `v` tells of a Kubespray before 2.28.
fn unchecked_version(inventory: &Inventory, host: &str) -> Option<(Version, bool)> {
    let written = inventory.render(host, "{{ etcd_version }}", &Default::default()).ok()?;
    let is_set = |name| inventory.sets(host, name);
    let is_unchecked = is_set("etcd_version") && !is_set("etcd_binary_checksum");
    Some((written.parse().ok()?, written.starts_with('v'))).filter(|_| is_unchecked)
}

/// Kubespray's own checksum comes first. A worker with another processor downloads no etcd, but must get some value,
/// and an empty one would turn the check off.
fn template(checksums: &BTreeMap<Arch, String>, is_old: bool) -> String {
    let prefix = if is_old { "" } else { "sha256:" };
    let ours: BTreeMap<_, _> =
        checksums.iter().map(|(arch, sha256)| (arch.to_string(), format!("{prefix}{sha256}"))).collect();
    let ours = json!(ours).to_string().replace('"', "'");
    format!(
        "{{{{ etcd_binary_checksums[image_arch][etcd_version] | default({ours}[image_arch]) | default('unknown') }}}}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::Sources;

    fn inventory(vars: &str) -> Inventory {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("etcd:\n  hosts:\n    a: {vars}\n")).unwrap();
        Inventory::load(&Sources { paths: vec![file.path().into()], ..Sources::default() }).unwrap()
    }

    #[test]
    fn only_a_version_that_the_inventory_chose_and_gave_no_checksum_needs_one() {
        let version = Version::v3(6, 17);
        for (vars, wanted) in [
            ("{}", None),
            ("{etcd_version: 3.6.17}", Some((version, false))),
            ("{etcd_version: '{{ mine }}', mine: v3.6.17}", Some((version, true))),
            ("{etcd_version: 3.6.17, etcd_binary_checksum: x}", None),
        ] {
            assert_eq!(unchecked_version(&inventory(vars), "a"), wanted, "{vars}");
        }
    }

    #[test]
    fn the_value_evaluates_on_every_host_and_yields_to_kubesprays_own() {
        let evaluate = |arch: &str, version: &str, is_old| {
            let table = "{amd64: {3.5.1: theirs}, arm64: {}}";
            let vars = format!("{{image_arch: {arch}, etcd_version: {version}, etcd_binary_checksums: {table}}}");
            let value = template(&[(Arch::Amd64, "ours".to_owned())].into(), is_old);
            inventory(&vars).render("a", &value, &Default::default()).unwrap()
        };
        assert_eq!(evaluate("amd64", "3.6.17", false), "sha256:ours");
        assert_eq!(evaluate("amd64", "v3.6.17", true), "ours");
        assert_eq!(evaluate("amd64", "3.5.1", false), "theirs");
        assert_eq!(evaluate("arm64", "3.6.17", false), "unknown");
    }
}
