//! From variables to a checked and typed [`Spec`].

mod access;
mod backup;
mod clashes;
mod cluster;
mod host;
mod names;
mod reader;
mod release;
mod s3;
mod settings;
mod site;
pub mod values;
mod verbatim;

use indexmap::IndexSet;

use self::reader::{Run, Scope};
use super::read::listing::HostId;
use super::read::text::place_of;
use super::{Gathered, Inventory, Resolved, groups};
use crate::diagnostic::{Diagnostic, nearest};
use crate::spec::Deployment;
use crate::spec::{Host, ReleaseSource, Spec};
use crate::version::{Arch, Version};

pub fn spec(inventory: &Inventory, facts: &Gathered) -> Result<Resolved, Vec<Diagnostic>> {
    let catalog = &inventory.catalog;
    let faults = catalog.faults();
    if !faults.is_empty() {
        return Err(faults);
    }
    let run = Run::new(inventory, inventory.evaluator(facts));
    let first = run.scope(first_member(inventory).map_err(|error| vec![error])?);
    let members: Vec<Scope> = catalog.group(groups::MEMBERS).map(|host| run.scope(host)).collect();
    let is_used = |host: &HostId| catalog.is_in(*host, groups::MEMBERS) || host::is_client(run.scope(*host));
    let used: Vec<HostId> = (0..catalog.hosts.len()).filter(is_used).collect();

    let deployment = site::deployment(&members);
    let bastion = host::bastion(&run);
    let under_kubespray = members.iter().filter(|_| deployment == Some(Deployment::Kubeadm));
    let kubespray_faults: IndexSet<Diagnostic> = under_kubespray.flat_map(|member| verbatim::faults(*member)).collect();
    let certificates = site::certificates(&members);
    let spec = Spec {
        kubespray_faults: kubespray_faults.iter().cloned().collect(),
        site: site::name(&members),
        hosts: used.iter().map(|host| host::read(run.scope(*host), bastion.as_ref())).collect(),
        clusters: cluster::read_all(&members, deployment),
        auth: access::auth(&members, &certificates.identity),
        certificates,
        retries: site::retries(&members),
        proxy: site::proxy(first),
        deployment,
        manages_api_server_endpoints: site::manages_api_server_endpoints(&members),
        has_workers_as_clients: host::has_workers_as_clients(&run),
        secrets: run.secrets.take(),
    };
    clashes::check(&members, &spec.clusters, &spec.hosts);
    // The hosts' architecture is not known yet, but a mistake here is the same for any.
    let versions: IndexSet<_> =
        spec.clusters.iter().map(|cluster| cluster.version.unwrap_or(Version::DEFAULT)).collect();
    let mut readings = run.readings();
    for version in versions {
        match release::read(inventory, first.host, version, Arch::Amd64) {
            Ok((_, read)) => readings.extend(read),
            Err(errors) => errors.into_iter().for_each(|error| run.error(error)),
        }
    }
    site::warn_of_unchecked_downloads(first);
    names::check(&run, used.into_iter());

    let spec = run.finish(spec)?;
    let warnings = catalog.warnings.iter().cloned().chain(run.warnings.take()).chain(kubespray_faults).collect();
    Ok(Resolved { spec, warnings, needs_facts: run.needs_facts.get(), readings })
}

pub fn one_host(inventory: &Inventory, host: HostId) -> Result<Host, Vec<Diagnostic>> {
    let run = Run::new(inventory, inventory.evaluator(&Gathered::new()));
    inventory.catalog.hosts[host].faults().for_each(|fault| run.error(fault.clone()));
    run.finish(host::read(run.scope(host), host::bastion(&run).as_ref()))
}

pub fn release_source(inventory: &Inventory, version: Version, arch: Arch) -> Result<ReleaseSource, Diagnostic> {
    release::read(inventory, first_member(inventory)?, version, arch).map(|(source, _)| source).map_err(|errors| {
        let merged = errors.into_iter().reduce(|first, other| first.detail(other.to_string()));
        merged.unwrap_or_else(|| Diagnostic::new("the release cannot be located"))
    })
}

fn first_member(inventory: &Inventory) -> Result<HostId, Diagnostic> {
    let catalog = &inventory.catalog;
    catalog.group(groups::MEMBERS).next().ok_or_else(|| {
        let populated = catalog.groups.iter().filter(|(_, hosts)| !hosts.is_empty()).map(|(name, _)| name.as_ref());
        let alike = populated
            .clone()
            .find(|name| name.to_ascii_lowercase().contains(groups::MEMBERS) && *name != groups::CLIENTS);
        let hint = match alike.or_else(|| nearest(groups::MEMBERS, populated)) {
            Some(name) => format!("rename `{name}` to `etcd`, or make it a child of `etcd`"),
            None => "list the members in a group named `etcd`; `etcdform init` writes an example".to_owned(),
        };
        let mut error = Diagnostic::new("the group `etcd` has no hosts").hint(hint);
        error.place = inventory.paths().first().map(|path| place_of(path).into());
        error
    })
}
