//! An inventory, and the links to its hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use indexmap::IndexMap;

use super::{Error, Exit};
use crate::diagnostic::Diagnostic;
use crate::host::record::MemberAddress;
use crate::inventory::{Gathered, Inventory, Resolved};
use crate::observe::{Facts, Fleet, KubeadmConfig, Wishes};
use crate::release::Store;
use crate::site::{Placement, Site, kubeadm_config};
use crate::spec::{Host, Network, Spec, SshTarget};
use crate::transport::{ErrorKind, Transport};
use crate::units::list;

pub struct Session {
    pub inventory: Inventory,
    /// As the inventory gives it.
    pub(super) wanted: Spec,
    /// As the latest look at the hosts completes it.
    pub spec: Placement,
    /// Hosts outside the group `etcd` that the members, or a person, name as having had a member.
    pub(super) former_members: BTreeSet<String>,
    pub fleet: Fleet,
    /// Hosts on their way out, for which even a changed host key only means that they cannot be reached.
    pub expendable: BTreeSet<String>,
    /// What the inventory needs to know of the hosts for its own templates.
    pub gathered: Gathered,
    pub(super) wishes: BTreeMap<String, Wishes>,
    needs_facts: bool,
    pub(super) transport: Box<dyn Transport>,
    pub store: Store,
}

impl Session {
    pub fn new(inventory: Inventory, resolved: Resolved, transport: Box<dyn Transport>, store: Store) -> Self {
        Self {
            inventory,
            spec: Placement::of(&resolved.spec),
            wanted: resolved.spec,
            former_members: BTreeSet::new(),
            fleet: Fleet::new(transport.as_ref()),
            expendable: BTreeSet::new(),
            gathered: Gathered::new(),
            wishes: BTreeMap::new(),
            needs_facts: resolved.needs_facts,
            transport,
            store,
        }
    }

    /// Fails only if no member at all can be observed, or a host is not who it should be.
    pub async fn observe(&mut self) -> Result<Facts, Error> {
        let facts = self.observe_what_answers().await?;
        if self.spec.members().any(|host| facts.hosts.contains_key(&host.name)) {
            return Ok(facts);
        }
        Err(Exit::Failed.because_of(by_cause(
            facts.unknown.iter().filter(|(host, _)| self.spec.host(host).is_some_and(|host| host.is_member)),
        )))
    }

    pub async fn read_kubeadm_config(&self, facts: &mut Facts, sets_endpoints: bool) {
        if kubeadm_config::matters(&self.spec, sets_endpoints) {
            let site = Site::observed(&self.spec, facts);
            let is_own = |host: &str| !site.is_foreign(host);
            facts.kubeadm_config = KubeadmConfig::observe(&self.fleet, &self.spec, facts, is_own).await;
        }
    }

    pub async fn observe_what_answers(&mut self) -> Result<Facts, Error> {
        self.connect().await?;
        let mut facts = self.gather().await?;
        if std::mem::take(&mut self.needs_facts) {
            let resolved =
                self.inventory.resolve(&self.gathered).map_err(|problems| Exit::Usage.because_of(problems))?;
            if resolved.needs_facts && self.depends_on_silent_hosts(&resolved.spec, &facts) {
                let silent = facts.unknown.keys().filter_map(|host| facts.why_unknown(host));
                let problem = Diagnostic::new(
                    "the inventory's values for other hosts need the facts of a host that does not answer",
                );
                return Err(Exit::Failed.because(
                    problem.details(silent).hint("bring it back, or write its addresses into the inventory"),
                ));
            }
            (self.spec, self.wanted) = (Placement::of(&resolved.spec), resolved.spec);
            facts = self.gather().await?;
        }
        Ok(facts)
    }

    /// Whether made-up facts for the hosts that did not answer would change what the others are given.
    fn depends_on_silent_hosts(&self, open: &Spec, facts: &Facts) -> bool {
        let Some(model) = self.gathered.values().next() else { return false };
        let mut gathered = self.gathered.clone();
        for (index, host) in (1..).zip(facts.unknown.keys()) {
            let (v4, v6) = (
                IpAddr::V4((0xc612_0000 + index).into()),
                IpAddr::V6(((0x2001_0db8 << 96) + u128::from(index)).into()),
            );
            let addresses = model
                .addresses
                .iter()
                .map(|(interface, address)| (interface.clone(), if address.is_ipv4() { v4 } else { v6 }));
            let network = Network {
                hostname: format!("silent{index}"),
                addresses: addresses.collect(),
                default_ipv4: Some(v4),
                default_ipv6: Some(v6),
            };
            gathered.insert(host.clone(), network);
        }
        let for_the_others = |mut spec: Spec| {
            spec.hosts.retain(|host| facts.hosts.contains_key(&host.name));
            spec.clusters
                .iter_mut()
                .for_each(|cluster| cluster.members.retain(|member| facts.hosts.contains_key(&member.host)));
            format!("{spec:?}")
        };
        !self
            .inventory
            .resolve(&gathered)
            .is_ok_and(|filled| !filled.needs_facts && for_the_others(filled.spec) == for_the_others(open.clone()))
    }

    async fn gather(&mut self) -> Result<Facts, Error> {
        let facts = self.look().await.map_err(|problem| Exit::Usage.because(problem))?;
        self.gathered = facts.hosts.iter().map(|(host, facts)| (host.clone(), facts.network.clone())).collect();
        Ok(facts)
    }

    /// Dials the hosts that have no link yet, or whose link has dropped.
    async fn connect(&mut self) -> Result<(), Error> {
        let hosts: Vec<&Host> = self.spec.hosts.iter().filter(|host| self.fleet.needs_dialling(&host.name)).collect();
        if hosts.is_empty() {
            return Ok(());
        }
        let links = self.transport.connect(&hosts).await;
        for (kind, exit) in [(ErrorKind::Unsupported, Exit::Usage), (ErrorKind::HostKey, Exit::Refused)] {
            let errors = hosts.iter().zip(&links).filter_map(|(host, link)| Some((&host.name, link.as_ref().err()?)));
            let fatal = errors.filter(|(host, error)| error.kind == kind && !self.expendable.contains(*host));
            let fatal = by_cause(fatal.map(|(host, error)| (host, &error.diagnostic)));
            if !fatal.is_empty() {
                return Err(exit.because_of(fatal));
            }
        }
        hosts.iter().zip(links).for_each(|(host, link)| self.fleet.add(host, link));
        Ok(())
    }

    /// After a lost link, gives the hosts that had one a few chances to come back.
    pub(super) async fn reconnect(&mut self) -> Result<(), Error> {
        let dropped: BTreeSet<String> = self
            .spec
            .hosts
            .iter()
            .map(|host| host.name.clone())
            .filter(|host| self.fleet.needs_dialling(host))
            .collect();
        for _ in 0..self.spec.retries.count {
            self.connect().await?;
            self.fleet.forget_failures(|host, error| {
                dropped.contains(host)
                    && matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Dropped | ErrorKind::TimedOut)
            });
            if !dropped.iter().any(|host| self.fleet.needs_dialling(host)) {
                break;
            }
            tokio::time::sleep(self.spec.retries.delay).await;
        }
        self.connect().await
    }

    /// Adds a host that is no longer a member or client, so that it can be cleared up.
    /// One that the inventory does not list at all is logged in to like the members.
    pub(super) fn add_former_host(&mut self, name: &str, recorded: Option<&MemberAddress>) -> bool {
        let borrowed = || {
            let (model, recorded) = (self.spec.members().next()?, recorded?);
            let ssh = SshTarget {
                local: false,
                host: recorded.ssh_host.clone(),
                port: recorded.ssh_port,
                ..model.ssh.clone()
            };
            // The record comes from a host, so its text must not be able to pass for an option or a path.
            let is_plain = |text: &str| {
                !text.starts_with('-') && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
            };
            (is_plain(&ssh.host) && is_plain(name)).then(|| Host {
                name: name.to_owned(),
                ssh,
                addresses: Vec::new(),
                ..model.clone()
            })
        };
        if self.spec.host(name).is_some() {
            return false;
        }
        let Some(host) = self.inventory.host(name).and_then(Result::ok).or_else(borrowed) else { return false };
        self.expendable.insert(name.to_owned());
        self.former_members.insert(name.to_owned());
        self.spec.add_former_host(host);
        true
    }
}

/// One diagnostic for all the hosts that failed alike.
fn by_cause<'a>(problems: impl Iterator<Item = (&'a String, &'a Diagnostic)>) -> Vec<Diagnostic> {
    let mut hosts: IndexMap<&Diagnostic, Vec<&String>> = IndexMap::new();
    problems.for_each(|(host, problem)| hosts.entry(problem).or_default().push(host));
    hosts
        .into_iter()
        .map(|(problem, hosts)| Diagnostic {
            message: format!("{}: {}", list(hosts), problem.message),
            ..problem.clone()
        })
        .collect()
}
