//! Every host with its groups and its variables, in Ansible's order of precedence.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::node::{Map, Node, Origin};
use super::read::listing::{ALL, GroupId, HostId, Listing};
use super::read::vars::{self, VarFiles, VarsFolder};
use super::read::vault::Vault;
use super::{Sources, groups, read};
use crate::diagnostic::Diagnostic;

pub struct Catalog {
    pub hosts: IndexMap<Arc<str>, Entry>,
    pub groups: IndexMap<Arc<str>, IndexSet<HostId>>,
    pub vault: Vault,
    /// `-u`, or else `ansible.cfg`'s.
    pub default_user: Option<String>,
    pub warnings: Vec<Diagnostic>,
    extra: Vec<Arc<Map>>,
}

pub struct Entry {
    pub name: Arc<str>,
    pub origin: Origin,
    own: VarFiles,
    inherited: Arc<Inherited>,
}

/// What a host has from its groups. Hosts in the same groups share it.
struct Inherited {
    group_names: Vec<Arc<str>>,
    vars: VarFiles,
}

impl Entry {
    /// In name order, without `all`.
    pub fn group_names(&self) -> &[Arc<str>] {
        &self.inherited.group_names
    }

    /// Why some of this host's variable files could not be read.
    pub fn faults(&self) -> impl Iterator<Item = &Diagnostic> {
        self.inherited.vars.faults.iter().chain(&self.own.faults)
    }
}

impl VarFiles {
    fn append(&mut self, other: &Self) {
        self.layers.extend(other.layers.iter().filter(|layer| !layer.is_empty()).cloned());
        self.faults.extend(other.faults.iter().cloned());
    }
}

impl Catalog {
    pub fn load(sources: &Sources) -> Result<Self, Vec<Diagnostic>> {
        let vault = Vault::new(&sources.vault_password_files, sources.vault_password.as_ref());
        let vault = vault.map_err(|error| vec![error])?.or_from(sources.ansible.vault_password_file.clone());
        let mut listing = Listing::new();
        sources.paths.iter().for_each(|path| read::source(path, &vault, &mut listing));
        let (mut errors, mut warnings) = (std::mem::take(&mut listing.errors), std::mem::take(&mut listing.warnings));

        let extra = sources.extra_vars.iter().map(|argument| vars::extra(argument, &vault, &mut warnings));
        let extra = extra.filter_map(|vars| vars.map_err(|error| errors.push(error)).ok()).collect();
        let ranked = groups::complete(&mut listing).map_err(|error| errors.push(error)).unwrap_or_default();
        let mut open = |name: &str| -> Vec<VarsFolder> {
            let folders = base_folders(&sources.paths).into_iter().map(|base| VarsFolder::open(base.join(name)));
            folders.filter_map(|folder| folder.map_err(|error| errors.push(error)).ok()).collect()
        };
        let (group_folders, host_folders) = (open("group_vars"), open("host_vars"));

        let names = listing.groups.keys().cloned().enumerate();
        let groups = names.map(|(id, name)| (name, groups::hosts_of(&listing, id))).collect();
        let default_user = sources.user.clone().or_else(|| sources.ansible.remote_user.clone());
        let mut catalog = Self { hosts: IndexMap::new(), groups, vault, default_user, warnings, extra };
        let inherited = catalog.inherit(&mut listing, &ranked, &group_folders);
        for ((name, listed), inherited) in listing.hosts.into_iter().zip(inherited) {
            let mut own = VarFiles { layers: listed.vars, faults: Vec::new() };
            for folder in &host_folders {
                own.append(&folder.read(&name, &catalog.vault, &mut catalog.warnings));
            }
            catalog.hosts.insert(name.clone(), Entry { name, origin: listed.origin, own, inherited });
        }
        if errors.is_empty() {
            return Ok(catalog);
        }
        errors.extend(catalog.faults());
        Err(errors)
    }

    /// What each host has from its groups. Any `group_vars` file beats every group's `vars` in the inventory.
    fn inherit(&mut self, listing: &mut Listing, ranked: &[GroupId], folders: &[VarsFolder]) -> Vec<Arc<Inherited>> {
        let inline: Vec<VarFiles> = (listing.groups.values_mut())
            .map(|group| VarFiles { layers: vec![Arc::new(std::mem::take(&mut group.vars))], faults: Vec::new() })
            .collect();
        let files: Vec<Vec<VarFiles>> = (folders.iter())
            .map(|folder| self.groups.keys().map(|name| folder.read(name, &self.vault, &mut self.warnings)).collect())
            .collect();
        let mut memberships = vec![Vec::new(); listing.hosts.len()];
        for &group in ranked {
            self.groups[group].iter().for_each(|host| memberships[*host].push(group));
        }
        let combine = |groups: &Vec<GroupId>| {
            let mut vars = VarFiles::default();
            [ALL].iter().chain(groups).for_each(|group| vars.append(&inline[*group]));
            files.iter().for_each(|folder| vars.append(&folder[ALL]));
            files.iter().for_each(|folder| groups.iter().for_each(|group| vars.append(&folder[*group])));
            let names = groups.iter().filter_map(|group| self.groups.get_index(*group));
            let mut group_names: Vec<_> = names.map(|(name, _)| name.clone()).collect();
            group_names.sort();
            Arc::new(Inherited { group_names, vars })
        };
        let mut shared = HashMap::new();
        memberships.into_iter().map(|groups| shared.entry(groups).or_insert_with_key(combine).clone()).collect()
    }

    /// The sets of variables that apply to a host, strongest first.
    pub fn layers(&self, host: HostId) -> impl Iterator<Item = &Arc<Map>> {
        let entry = &self.hosts[host];
        entry.inherited.vars.layers.iter().chain(&entry.own.layers).chain(&self.extra).rev()
    }

    pub fn variable(&self, host: HostId, name: &str) -> Option<&Node> {
        self.layers(host).find_map(|layer| layer.get(name))
    }

    /// A missing group is empty.
    pub fn group(&self, name: &str) -> impl Iterator<Item = HostId> + use<'_> {
        self.groups.get(name).into_iter().flatten().copied()
    }

    pub fn is_in(&self, host: HostId, group: &str) -> bool {
        self.groups.get(group).is_some_and(|hosts| hosts.contains(&host))
    }

    /// Unreadable variable files of the hosts that etcdform has to do with.
    pub fn faults(&self) -> Vec<Diagnostic> {
        let hosts =
            [groups::MEMBERS, groups::KUBERNETES, groups::CLIENTS, groups::BASTION].map(|name| self.group(name));
        let faults: IndexSet<_> = hosts.into_iter().flatten().flat_map(|host| self.hosts[host].faults()).collect();
        faults.into_iter().cloned().collect()
    }
}

/// The folders that may hold `group_vars` and `host_vars`, each at its last mention.
fn base_folders(paths: &[PathBuf]) -> Vec<&Path> {
    let bases = paths.iter().filter_map(|path| if path.is_dir() { Some(path.as_path()) } else { path.parent() });
    bases.rev().collect::<IndexSet<_>>().into_iter().rev().collect()
}
