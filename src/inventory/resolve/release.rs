//! Where a release archive comes from, and its checksum.

use super::reader::{Field, Run, Scope};
use super::values;
use crate::diagnostic::Diagnostic;
use crate::inventory::jinja::{Evaluator, Failure, Release};
use crate::inventory::read::listing::HostId;
use crate::inventory::{Gathered, Inventory, Reading};
use crate::spec::ReleaseSource;
use crate::version::{Arch, Version};

const URL: &str = "etcd_download_url";
const CHECKSUM: &str = "etcd_binary_checksum";

/// With the values that were read for it.
pub fn read(
    inventory: &Inventory,
    host: HostId,
    version: Version,
    arch: Arch,
) -> Result<(ReleaseSource, Vec<Reading>), Vec<Diagnostic>> {
    let plain = Run::new(inventory, inventory.evaluator(&Gathered::new()));
    let stated = plain.scope(host).field("etcd_version").and_then(|field| field.node.scalar());
    let attempt = |spelling: String| {
        let release = Some(Release { version: spelling, arch });
        let evaluator = Evaluator::new(inventory.catalog.clone(), inventory.language.clone(), Gathered::new(), release);
        let run = Run::new(inventory, evaluator);
        let scope = run.scope(host);
        let is_stated = stated.as_deref().is_none_or(|stated| stated.parse().ok() == Some(version));
        let sha256 = single_checksum(scope, is_stated).or_else(|| listed_checksum(scope, version, arch));
        let url = scope.field_or_default(URL).and_then(|field| field.parse(values::url(&["https", "http", "file"])));
        run.finish(url)?
            .map(|url| (ReleaseSource { version, arch, url, sha256 }, run.readings()))
            .ok_or_else(|| vec![Failure::NeedsFacts.into_error(&format!("`{URL}`")).at(scope.place(&[URL]))])
    };
    // Older inventories have the `v` in the version, newer ones in the URL.
    let prefixed = stated.as_deref().filter(|stated| stated.starts_with('v')).map(|_| attempt(format!("v{version}")));
    match prefixed {
        Some(Ok(found)) if !found.0.url.as_str().contains(&format!("vv{version}")) => Ok(found),
        _ => attempt(version.to_string()),
    }
}

/// A checksum that does not vary with the version can only be that of the inventory's own version.
fn single_checksum(scope: Scope, is_stated_version: bool) -> Option<String> {
    let node = scope.run.catalog().variable(scope.host, CHECKSUM)?;
    match scope.run.evaluator.resolve_marked(scope.host, CHECKSUM, node) {
        (Err(Failure::Undefined(_)), marks) if marks.version => None,
        (Err(Failure::NeedsFacts), _) => {
            scope.error(Failure::NeedsFacts.into_error(&format!("`{CHECKSUM}`")).at(node.origin.place()));
            None
        }
        (_, marks) => scope.get(CHECKSUM, values::sha256).filter(|_| marks.version || is_stated_version),
    }
}

fn listed_checksum(scope: Scope, version: Version, arch: Arch) -> Option<String> {
    fn entry<'a>(field: &Field<'a>, matches: impl Fn(&str) -> bool) -> Option<Field<'a>> {
        field.entries().into_iter().find(|(key, field)| matches(key) && !field.node.is_null()).map(|(_, field)| field)
    }
    let table = scope.field("etcd_binary_checksums")?;
    if let Some(stray) = entry(&table, |key| key.parse::<Version>().is_ok()) {
        stray.reject("list checksums by architecture first, as in `amd64: {3.6.14: sha256:...}`");
    }
    let versions = entry(&table, |key| Arch::named(key) == Some(arch))?;
    // Kubespray writes 0 where upstream has no such build.
    let checksum = entry(&versions, |key| key.parse().ok() == Some(version))?;
    checksum.parse(|text| if text == "0" { Ok(None) } else { values::sha256(text).map(Some) })?
}
