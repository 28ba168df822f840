//! What systemd would start a member with: the unit, its drop-ins, their env files, and the manager's environment.

use std::collections::{BTreeMap, BTreeSet};

use super::{Systemd, unit_file};
use crate::env_file::{self, Environment};
use crate::etcd::settings::{self, PROXIES};
use crate::host::paths;
use crate::runtime::{Definition, File, HostFiles, Isolation, Runtime, Source, releases};

/// Where systemd looks for drop-ins. Of two with one name, the first counts.
const UNIT_PATH: [&str; 6] = [
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
];
pub(super) const MANAGER_SETTINGS: &str = "/etc/systemd/system.conf";

/// The unit's own, those for every unit whose name starts alike, and those for every service.
pub(super) fn drop_in_dirs(runtime: &Systemd) -> Vec<String> {
    let prefix = runtime.cluster.split_once('-').map(|(prefix, _)| format!("{prefix}-.service"));
    let names = [Some(runtime.service()), prefix, Some("service".to_owned())].into_iter().flatten();
    // Where /lib is no link to /usr/lib, packages use it.
    let roots = || UNIT_PATH.into_iter().chain(["/lib/systemd/system"]);
    names.flat_map(|name| roots().map(move |root| format!("{root}/{name}.d"))).collect()
}

/// In the order in which they apply.
fn drop_ins<'a>(runtime: &Systemd, host: &'a dyn HostFiles) -> Vec<&'a str> {
    let mut by_name = BTreeMap::new();
    for path in drop_in_dirs(runtime).iter().flat_map(|folder| host.paths_in(folder)) {
        by_name.entry(paths::file_name(path)).or_insert(path);
    }
    by_name.into_values().filter(|path| path.ends_with(".conf")).collect()
}

/// What the manager has now, and what its next reload will add.
pub(super) fn inherited(host: &dyn HostFiles) -> Environment {
    let files = [MANAGER_SETTINGS].into_iter().chain(host.paths_in(&format!("{MANAGER_SETTINGS}.d")));
    let lines = files.flat_map(|path| unit_file::settings(host.text(path).unwrap_or_default(), "Manager"));
    let defaults = lines.filter(|(key, _)| key == "DefaultEnvironment");
    let defaults = defaults.flat_map(|(_, value)| unit_file::assignments(&value).collect::<Vec<_>>());
    host.inherited().clone().into_iter().chain(defaults).collect()
}

/// The `[Service]` settings of some files, each with the file that it is in.
pub(super) struct Service<'a>(Vec<(&'a str, String, String)>);

/// Each with the file that gives it, or none if it is inherited.
type Variables = BTreeMap<String, (String, Option<String>)>;

impl<'a> Service<'a> {
    pub fn read(unit: &str, host: &dyn HostFiles, files: impl IntoIterator<Item = &'a str>) -> Self {
        let stem = unit.trim_end_matches(".service");
        let (prefix, instance) = stem.split_once('@').unwrap_or((stem, ""));
        let expand = |value: String| {
            let expand =
                |part: &str| part.replace("%n", unit).replace("%N", stem).replace("%p", prefix).replace("%i", instance);
            value.split("%%").map(expand).collect::<Vec<_>>().join("%")
        };
        let lines = files.into_iter().flat_map(|path| {
            let settings = unit_file::settings(host.text(path).unwrap_or_default(), "Service");
            settings.into_iter().map(move |(key, value)| (path, key, value))
        });
        Self(
            lines
                .map(|(path, key, value)| (path, key, if value.contains('%') { expand(value) } else { value }))
                .collect(),
        )
    }

    pub fn on_host(mut self, hostname: &str) -> Self {
        let short = hostname.split('.').next().unwrap_or_default();
        for (specifier, text) in [("%H", hostname), ("%l", short), ("%S", "/var/lib"), ("%E", "/etc")] {
            self.0.iter_mut().for_each(|(.., value)| *value = value.replace(specifier, text));
        }
        self
    }

    /// The values of a setting that adds up. An empty one starts the list afresh.
    pub fn list(&self, wanted: &str) -> Vec<(&'a str, &str)> {
        let all = self.0.iter().filter(|(_, key, _)| key == wanted).map(|(path, _, value)| (*path, value.as_str()));
        all.collect::<Vec<_>>().rsplit(|(_, value)| value.is_empty()).next().unwrap_or_default().to_vec()
    }

    pub fn variables(&self, host: &dyn HostFiles, inherited: Environment) -> Variables {
        let mut all: BTreeMap<_, _> = inherited.into_iter().map(|(name, value)| (name, (value, None))).collect();
        let from = |path: &str| {
            let path = path.to_owned();
            move |(name, value): (String, String)| (name, (value, Some(path.clone())))
        };
        for (path, value) in self.list("Environment") {
            all.extend(unit_file::assignments(value).map(from(path)));
        }
        for (_, pattern) in self.list("EnvironmentFile") {
            for path in matching(host, pattern.trim_start_matches('-')) {
                all.extend(env_file::parse(host.text(path).unwrap_or_default()).into_iter().map(from(path)));
            }
        }
        for word in self.list("UnsetEnvironment").into_iter().flat_map(|(_, value)| unit_file::words(value)) {
            all.retain(|name, (value, _)| *name != word && format!("{name}={value}") != word);
        }
        all
    }

    /// The file that gives it, and its words with the variables put in.
    pub fn command(&self, variables: &Variables) -> Option<(&'a str, Vec<String>)> {
        let (path, command) = self.list("ExecStart").pop()?;
        let value = |name: &str| variables.get(name).map_or("", |(value, _)| value.as_str());
        let fill = |done: String, piece: &str| match piece.split_once('}') {
            Some((name, rest)) => done + value(name) + rest,
            None => done + "${" + piece,
        };
        let expand = |word: String| match word.strip_prefix('$').filter(|name| !name.starts_with(['{', '$'])) {
            Some(name) => unit_file::words(value(name)),
            None => {
                let mut pieces = word.split("${");
                let start = pieces.next().unwrap_or_default().to_owned();
                vec![pieces.fold(start, fill)]
            }
        };
        Some((path, unit_file::words(command).into_iter().flat_map(expand).collect()))
    }

    /// Its variables, with each flag under the name of its variable.
    fn settings(&self, host: &dyn HostFiles, inherited: Environment) -> Variables {
        let mut all = self.variables(host, inherited);
        if let Some((path, words)) = self.command(&all) {
            let flags = settings::from_command(&words).into_iter();
            all.extend(flags.map(|(name, value)| (name, (value, Some(path.to_owned())))));
        }
        all
    }
}

/// Whether a drop-in says what runs, as whom, or with which of etcd's settings.
pub(super) fn defines_member(runtime: &Systemd, host: &dyn HostFiles, drop_in: &str) -> bool {
    let service = Service::read(&runtime.service(), host, [drop_in]);
    service.0.iter().any(|(_, key, _)| ["ExecStart", "ExecStop", "Type", "User"].contains(&key.as_str()))
        || service.settings(host, Environment::new()).keys().any(|name| name.starts_with("ETCD_"))
}

/// A path, or those that match one `*` in its last part.
fn matching<'a>(host: &'a dyn HostFiles, pattern: &'a str) -> Vec<&'a str> {
    let Some((start, end)) = pattern.split_once('*') else { return vec![pattern] };
    let mut found = host.paths_in(paths::parent(pattern));
    found.retain(|path| path.starts_with(start) && path.ends_with(end));
    found
}

pub(super) fn read(runtime: &Systemd, host: &dyn HostFiles) -> Definition {
    let (unit, env) = (runtime.unit_file(), runtime.env_file());
    if !host.has(&unit) {
        let settings = env_file::parse(host.text(&env).unwrap_or_default());
        let sources = settings.keys().map(|name| (name.clone(), Source::Own(env.clone()))).collect();
        return Definition { own_settings: settings.clone(), settings, sources, ..Definition::default() };
    }
    let own = Service::read(&runtime.service(), host, [unit.as_str()]);
    let whole = Service::read(&runtime.service(), host, [unit.as_str()].into_iter().chain(drop_ins(runtime, host)));
    let mut definition = Definition {
        release: own.list("ExecStart").first().and_then(|(_, command)| releases::named_in(command)),
        program: own.list("ExecStart").first().and_then(|(_, command)| unit_file::words(command).into_iter().next()),
        groups: own.list("SupplementaryGroups").into_iter().flat_map(|(_, value)| unit_file::words(value)).collect(),
        own_settings: own.settings(host, Environment::new()).into_iter().map(|(name, (v, _))| (name, v)).collect(),
        ..Definition::default()
    };
    for (name, (value, path)) in whole.settings(host, inherited(host)) {
        let is_own = |path: &String| [&unit, &env, &runtime.initial_cluster_path()].contains(&path);
        let source = path.map(|path| if is_own(&path) { Source::Own(path) } else { Source::Other(path) });
        definition.sources.insert(name.clone(), source.unwrap_or(Source::Inherited));
        definition.settings.insert(name, value);
    }
    definition
}

/// A drop-in, so that it also covers a site's own unit template, and takes no restart where nothing is inherited.
///
/// `UnsetEnvironment` takes no wildcard, so `ETCD*` variables are named as they are found. It also beats every other
/// setting, so a variable that a file gives on purpose is left out.
pub(super) fn isolation(runtime: &Systemd, host: &dyn HostFiles) -> Isolation {
    let (path, unit) = (runtime.isolation_file(), runtime.unit_file());
    let others = drop_ins(runtime, host).into_iter().filter(|other| *other != path);
    let open = Service::read(&runtime.service(), host, [unit.as_str()].into_iter().chain(others))
        .settings(host, inherited(host));
    let own = Service::read(&runtime.service(), host, [unit.as_str()]).settings(host, Environment::new());

    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    // These are given for a first start alone, and a member that has its data ignores them.
    let is_given = |name: &str| own.contains_key(name) || open.get(name).is_some_and(|(_, file)| file.is_some());
    let is_wanted = |name: &str| is_given(name) || name.starts_with("ETCD_INITIAL_CLUSTER");
    let handed_down = open.iter().filter(|(name, (_, file))| file.is_none() && name.starts_with("ETCD"));
    let names = handed_down.map(|(name, _)| name.as_str()).chain(PROXIES);
    let names: BTreeSet<&str> = names.filter(|name| is_name(name) && !is_wanted(name)).collect();
    let text = format!(
        "# Written by etcdform: variables that the member must not inherit from this host.\n\
         [Service]\nUnsetEnvironment={}\n",
        Vec::from_iter(names.iter().copied()).join(" ")
    );
    Isolation { is_urgent: names.iter().any(|name| open.contains_key(*name)), file: File { path, text, mode: 0o644 } }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::KINDS;

    #[derive(Default)]
    struct Host(BTreeMap<String, String>, Environment);

    impl HostFiles for Host {
        fn has(&self, path: &str) -> bool {
            self.0.contains_key(path)
        }

        fn text(&self, path: &str) -> Option<&str> {
            self.0.get(path).map(String::as_str)
        }

        fn paths_in(&self, folder: &str) -> Vec<&str> {
            self.0.keys().map(String::as_str).filter(|path| paths::parent(path) == folder).collect()
        }

        fn inherited(&self) -> &Environment {
            &self.1
        }
    }

    fn host(files: &[(&str, &str)]) -> Host {
        let unit = "[Service]\nEnvironmentFile=/etc/etcd-events.env\nExecStart=/bin/etcd-releases/3.6.1/etcd\n";
        let own = [("/etc/systemd/system/etcd-events.service", unit), ("/etc/etcd-events.env", "ETCD_A=own\n")];
        Host(own.iter().chain(files).map(|(path, text)| ((*path).into(), (*text).into())).collect(), Environment::new())
    }

    fn next(host: &Host, name: &str) -> String {
        let definition = read(&Systemd::of(&KINDS[1]), host);
        definition.settings.get(name).map(|value| format!("{value} {}", definition.sources[name])).unwrap_or_default()
    }

    #[test]
    fn a_flag_beats_an_env_file_which_beats_environment_which_beats_the_manager() {
        let mut host = host(&[
            ("/run/systemd/system/service.d/a.conf", "[Service]\nEnvironment=ETCD_A=lost ETCD_B=b ETCD_C=lost\n"),
            ("/etc/systemd/system/etcd-.service.d/b.conf", "[Service]\nEnvironmentFile=-/etc/%p.d/*.env\n"),
            ("/usr/lib/systemd/system/etcd-.service.d/b.conf", "[Service]\nEnvironment=ETCD_B=hidden\n"),
            ("/etc/systemd/system/etcd.service.d/c.conf", "[Service]\nEnvironment=ETCD_B=another-unit\n"),
            ("/etc/etcd-events.d/x.env", "ETCD_C=c\nMORE=--d-e 5\n"),
            (
                "/etc/systemd/system/etcd-events.service.d/z.conf",
                "[Service]\nExecStart=\nExecStart=nice -n 1 etcd $MORE",
            ),
        ]);
        host.1 = [("ETCD_B".into(), "lost".into()), ("ETCD_F".into(), "f".into())].into();
        assert_eq!(next(&host, "ETCD_A"), "own /etc/etcd-events.env");
        assert_eq!(next(&host, "ETCD_B"), "b /run/systemd/system/service.d/a.conf");
        assert_eq!(next(&host, "ETCD_C"), "c /etc/etcd-events.d/x.env");
        assert_eq!(next(&host, "ETCD_D_E"), "5 /etc/systemd/system/etcd-events.service.d/z.conf");
        assert_eq!(
            (next(&host, "ETCD_F").as_str(), next(&host, "ETCD_N").as_str()),
            ("f systemd's default environment", "")
        );
    }

    #[test]
    fn isolation_drops_what_is_inherited_and_keeps_what_the_inventory_gives() {
        let runtime = &Systemd::of(&KINDS[1]);
        assert!(!isolation(runtime, &host(&[])).is_urgent);
        let mut host = host(&[
            ("/etc/systemd/system.conf.d/p.conf", "[Manager]\nDefaultEnvironment=HTTPS_PROXY=p ETCD_A=lost ETCD_B=b\n"),
            ("/etc/etcd-events.env", "ETCD_A=own\nhttp_proxy=meant\n"),
            ("/etc/systemd/system/etcd-events.service.d/p.conf", "[Service]\nEnvironment=no_proxy=meant\n"),
        ]);
        let Isolation { file, is_urgent } = isolation(runtime, &host);
        host.0.insert(file.path, file.text.clone());
        assert_eq!(Vec::from_iter(read(runtime, &host).settings.into_keys()), ["ETCD_A", "http_proxy", "no_proxy"]);
        assert_eq!((is_urgent, isolation(runtime, &host).file.text), (true, file.text));
    }
}
