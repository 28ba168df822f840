//! Reads an Ansible inventory and resolves it to a [`Spec`]. Nothing here connects anywhere.
//!
//! `read` parses files, `catalog` puts variables in Ansible's order of precedence, `jinja` evaluates those that
//! are used, and `resolve` checks and types them.

mod ansible_cfg;
mod catalog;
#[cfg(test)]
mod fuzz;
mod groups;
mod jinja;
mod limits;
mod node;
mod pattern;
mod read;
mod resolve;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::ansible_cfg::AnsibleConfig;
use self::catalog::Catalog;
use self::jinja::{Evaluator, Language};
use self::read::listing::HostId;
pub use self::read::text::decode_text;
pub use self::read::vault::{is_vault_data, vault_needs_password};
pub use self::resolve::values;
use crate::diagnostic::{Diagnostic, Place};
use crate::secret::{Secret, Secrets};
use crate::spec::{Host, Network, ReleaseSource, Spec};
use crate::version::{Arch, Version};

/// The command-line options that say what the inventory is.
#[derive(Clone, Default)]
pub struct Sources {
    pub paths: Vec<PathBuf>,
    pub extra_vars: Vec<String>,
    pub vault_password_files: Vec<PathBuf>,
    pub vault_password: Option<Secret>,
    /// `-u`. As in Ansible, a variable beats this and the next two.
    pub user: Option<String>,
    pub private_key: Option<PathBuf>,
    pub force_become: bool,
    pub ansible: AnsibleConfig,
}

/// Observed addresses, by host name.
pub type Gathered = BTreeMap<String, Network>;

#[derive(Clone, Debug)]
pub struct Resolved {
    pub spec: Spec,
    pub warnings: Vec<Diagnostic>,
    /// A used value names facts that were not given. It was left open; resolve again with facts.
    pub needs_facts: bool,
    /// The values that the inventory gave and that were used.
    pub readings: Vec<Reading>,
}

/// One value, and the hosts that it applies to.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Reading {
    pub variable: String,
    /// Safe to print: secrets are hidden.
    pub value: serde_json::Value,
    pub place: Place,
    pub hosts: Vec<String>,
}

#[derive(Clone)]
pub struct Inventory {
    sources: Sources,
    catalog: Arc<Catalog>,
    language: Arc<Language>,
}

impl Inventory {
    pub fn load(sources: &Sources) -> Result<Self, Vec<Diagnostic>> {
        let catalog = Arc::new(Catalog::load(sources).map_err(abridge)?);
        Ok(Self { sources: sources.clone(), language: Arc::new(Language::new(&catalog)), catalog })
    }

    pub fn resolve(&self, facts: &Gathered) -> Result<Resolved, Vec<Diagnostic>> {
        resolve::spec(self, facts).map_err(abridge)
    }

    /// Any host that the inventory lists, even one that is neither a member nor a client.
    pub fn host(&self, name: &str) -> Option<Result<Host, Vec<Diagnostic>>> {
        Some(resolve::one_host(self, self.catalog.hosts.get_index_of(name)?))
    }

    pub fn release_source(&self, version: Version, arch: Arch) -> Result<ReleaseSource, Diagnostic> {
        resolve::release_source(self, version, arch)
    }

    /// Renders Jinja text with a host's variables and etcdform's defaults.
    pub fn render(&self, host: &str, template: &str, facts: &Gathered) -> Result<String, Diagnostic> {
        Ok(self.render_marked(host, template, facts)?.0)
    }

    /// As `render`, with the vault's values that went into the text.
    pub fn render_marked(&self, host: &str, template: &str, facts: &Gathered) -> Result<(String, Secrets), Diagnostic> {
        self.evaluator(facts).render(self.listed(host)?, template)
    }

    /// Whether the inventory itself gives a host this variable.
    pub fn sets(&self, host: &str, variable: &str) -> bool {
        self.listed(host).is_ok_and(|host| self.catalog.variable(host, variable).is_some_and(|node| !node.is_blank()))
    }

    /// Evaluates a task's `when`.
    pub fn holds(&self, host: &str, condition: &str, facts: &Gathered) -> Result<bool, Diagnostic> {
        self.evaluator(facts).holds(self.listed(host)?, condition)
    }

    /// The hosts that an Ansible host pattern names, which may be none.
    pub fn select(&self, pattern: &str) -> Result<Vec<String>, Diagnostic> {
        let hosts = pattern::select(&self.catalog, pattern)?;
        Ok(hosts.into_iter().map(|host| self.catalog.hosts[host].name.to_string()).collect())
    }

    /// Opens a file that Ansible Vault has encrypted. `what` names it in an error.
    pub fn decrypt(&self, text: &str, what: &str) -> Result<String, Diagnostic> {
        self.catalog.vault.decrypt_text(text, what)
    }

    pub fn has_vault_password(&self) -> bool {
        self.catalog.vault.has_password()
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.sources.paths
    }

    /// Every group that has hosts, with their names.
    pub fn groups(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        let name = |host: &HostId| self.catalog.hosts[*host].name.as_ref();
        let groups = self.catalog.groups.iter().filter(|(_, hosts)| !hosts.is_empty());
        groups.map(move |(group, hosts)| (group.as_ref(), hosts.iter().map(name).collect()))
    }

    fn listed(&self, host: &str) -> Result<HostId, Diagnostic> {
        let id = self.catalog.hosts.get_index_of(host);
        id.ok_or_else(|| Diagnostic::new(format!("the inventory has no host `{host}`")))
    }

    fn evaluator(&self, facts: &Gathered) -> Arc<Evaluator> {
        Evaluator::new(self.catalog.clone(), self.language.clone(), facts.clone(), None)
    }
}

fn abridge(mut errors: Vec<Diagnostic>) -> Vec<Diagnostic> {
    let more = errors.len().saturating_sub(limits::REPORTED_ERRORS);
    if more > 0 {
        errors.truncate(limits::REPORTED_ERRORS);
        errors.push(Diagnostic::new(format!("{more} more errors are not shown")));
    }
    errors
}
