//! A member's three sets of settings: those that are wanted, those that it runs with, and those of its next start.

use std::collections::BTreeSet;

use super::MemberState;
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::env_file::Environment;
use crate::etcd::settings::{self, FORCE_NEW_CLUSTER, PROXIES};
use crate::observe::HostFacts;
use crate::runtime::static_pod;
use crate::runtime::{Definition, File, HostFiles, Source};

/// One setting on which the three do not agree. `None` is not set.
#[derive(Clone, PartialEq, Eq)]
pub struct Difference {
    pub name: String,
    pub wanted: Option<String>,
    pub running: Option<String>,
    pub next: Option<String>,
    /// Where `next` comes from.
    pub source: Option<Source>,
}

/// A host with some of its files replaced.
struct Overlay<'a> {
    host: &'a HostFacts,
    files: Vec<File>,
}

impl HostFiles for Overlay<'_> {
    fn has(&self, path: &str) -> bool {
        self.files.iter().any(|file| file.path == path) || self.host.has(path)
    }

    fn text(&self, path: &str) -> Option<&str> {
        self.files.iter().find(|file| file.path == path).map(|file| file.text.as_str()).or_else(|| self.host.text(path))
    }

    fn paths_in(&self, folder: &str) -> Vec<&str> {
        let own = self.files.iter().map(|file| file.path.as_str());
        let own = own.filter(|path| crate::host::paths::parent(path) == folder);
        own.chain(self.host.paths_in(folder)).collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn inherited(&self) -> &Environment {
        &self.host.inherited
    }
}

/// What the member would start with, once it has these files and is kept from inheriting the host's environment.
pub fn defined_by(member: &MemberState, host: &HostFacts, files: &[File]) -> Definition {
    let mut overlay = Overlay { host, files: files.to_vec() };
    overlay.files.extend(member.runtime.isolation(&overlay).map(|isolation| isolation.file));
    member.runtime.definition(&overlay)
}

/// The drop-in that goes with these files.
pub fn isolation_for(member: &MemberState, host: &HostFacts, files: &[File]) -> Option<File> {
    Some(member.runtime.isolation(&Overlay { host, files: files.to_vec() })?.file)
}

/// `next` is what a restart would give. For a member that is stopped, that also stands for what it runs with.
pub fn differences(member: &MemberState, host: &HostFacts, wanted: &Environment, next: &Definition) -> Vec<Difference> {
    let running = host.service(member.kind).process.map_or_else(|| next.settings.clone(), |process| process.settings);
    let written = host.definition(member.kind).own_settings;
    let names = running
        .keys()
        .chain(next.settings.keys())
        .filter(|name| is_for_etcd(name))
        .chain(written.keys())
        .chain(wanted.keys());
    let compare = |name: &String| Difference {
        name: name.clone(),
        wanted: wanted.get(name).cloned(),
        running: running.get(name).cloned(),
        next: next.settings.get(name).cloned(),
        source: next.sources.get(name).cloned(),
    };
    let all = names.filter(|name| matters(name)).collect::<BTreeSet<_>>().into_iter().map(compare);
    all.filter(|setting| setting.wanted != setting.running || setting.running != setting.next).collect()
}

/// A member that has its data ignores the first kind, and the others are for people and for etcdform.
pub fn matters(name: &str) -> bool {
    !["ETCD_INITIAL_", "ETCDCTL_", "ETCDFORM_"].iter().any(|start| name.starts_with(start))
}

/// The rest of a process's environment is systemd's own.
pub fn is_for_etcd(name: &str) -> bool {
    name.starts_with("ETCD_") || PROXIES.contains(&name)
}

impl Difference {
    pub fn is_mended_by_restart(&self) -> bool {
        self.running != self.wanted && self.next == self.wanted
    }
}

/// The settings that the member's own files give in vain, because another file overrides them.
pub fn overridden(member: &MemberState, next: &Definition) -> Vec<Finding> {
    let lost = next.own_settings.iter().filter(|(name, value)| next.settings.get(*name) != Some(value));
    let finding = |(name, _): (&String, _)| {
        let by = next.sources.get(name).map_or_else(|| "a drop-in".to_owned(), Source::to_string);
        Code::SettingOverridden.for_person(
            format!("{by} on {} overrides the inventory's {name} for {}", member.host.name, member.kind.name),
            "take the setting out of that file, and give it in the inventory",
        )
    };
    lost.map(finding).collect()
}

/// The one hazard that another tool's unit can have, since a rescue by hand leaves it there. While the member runs,
/// only its process tells what it would start with.
pub fn forced_by_its_unit(member: &MemberState, facts: &HostFacts) -> Option<Finding> {
    let is_forced = || facts.settings(member.kind).get(FORCE_NEW_CLUSTER).is_some_and(|value| settings::is_true(value));
    (member.is_adoptable() && is_forced()).then(|| {
        let (host, unit) = (&member.host.name, member.unit());
        let message = format!("{unit} on {host} starts {} with --force-new-cluster", member.kind.name);
        let task = format!(
            "take that flag, or {FORCE_NEW_CLUSTER}, out of its settings; then run `systemctl daemon-reload` and `systemctl restart {unit}` there"
        );
        Code::UnsafeSetting.for_person(message, task).detail("at its next start it would evict every other member")
    })
}

/// Why starting the member would harm the cluster or its data, if it would.
pub fn hazard(member: &MemberState, next: &Definition) -> Option<Finding> {
    let is_foreign = |name: &str| next.sources.get(name).is_some_and(|source| !matches!(source, Source::Own(_)));
    let is_changed = |name: &str| is_foreign(name) && next.settings.get(name) != next.own_settings.get(name);
    let folder = |name: &str| next.settings.get(name).map(|folder| folder.trim_end_matches('/'));
    let storage = member.storage();
    let hazards = [
        (
            FORCE_NEW_CLUSTER,
            next.settings.get(FORCE_NEW_CLUSTER).is_some_and(|value| settings::is_true(value)),
            "it would evict every other member",
        ),
        (
            "ETCD_DATA_DIR",
            folder("ETCD_DATA_DIR").is_some_and(|folder| folder != storage.data_dir),
            "it would start without its data",
        ),
        (
            "ETCD_WAL_DIR",
            folder("ETCD_WAL_DIR").is_some_and(|folder| !folder.is_empty() && folder != storage.wal_dir()),
            "it would start without its log",
        ),
        (settings::CONFIG_FILE, is_changed(settings::CONFIG_FILE), "it would ignore every setting from the inventory"),
        (
            "ETCD_INITIAL_CLUSTER_STATE",
            is_changed("ETCD_INITIAL_CLUSTER_STATE"),
            "without its data it would make a cluster of its own",
        ),
    ];
    let (name, _, harm) = hazards.into_iter().find(|(_, applies, _)| *applies)?;
    let (source, host) = (next.sources.get(name)?, &member.host.name);
    let remedy = match source {
        Source::Other(path) => {
            Remedy::person(format!("take {name} out of {path} on {host}, and run `systemctl daemon-reload` there"))
        }
        // etcdform leaves a pod's volumes as they are.
        Source::Own(path) if member.is_kubeadms() && name.ends_with("_DIR") => Remedy::person(format!(
            "change the hostPath in {path} on {host} to the inventory's directory; while the member is stopped, that file is {}",
            static_pod::parked(path)
        )),
        Source::Own(_) | Source::Inherited => Remedy::apply(),
    };
    let message = format!("{source} on {host} sets {name}, so {} must not be started there", member.kind.name);
    Some(Code::UnsafeSetting.finding(message, remedy).detail(harm))
}
