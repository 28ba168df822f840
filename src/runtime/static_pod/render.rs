//! A member's manifest as the inventory wants it. What the inventory does not name stays as kubeadm has it.

use super::image;
use crate::env_file::{self, Environment};
use crate::etcd::settings::{self, FORCE_NEW_CLUSTER};
use crate::etcd::version_flags::respell;
use crate::kubernetes::Manifest;
use crate::secret::Secrets;
use crate::version::Version;

const METRICS_URLS: &str = "ETCD_LISTEN_METRICS_URLS";
/// With one dash, and last, so that it overrides kubeadm's flag and can be told from it.
const PASSING_SNAPSHOT_COUNT: &str = "-snapshot-count=";

pub(super) struct Wanted<'a> {
    pub version: Version,
    /// What the manifest's image holds.
    pub current_version: Version,
    pub image_tag: Option<&'a str>,
    /// An empty value removes the setting.
    pub named: &'a Environment,
    pub secrets: &'a Secrets,
    /// For as long as an upgrade cleans the log of v2 requests.
    pub cleaning_snapshot_count: Option<u64>,
}

/// Its variables, with each flag under the name of its variable. Paths are those in the container.
pub(super) fn settings_in(manifest: &Manifest) -> Environment {
    manifest.variables().into_iter().chain(settings::from_command(&manifest.command_line())).collect()
}

pub(super) fn render(original: &Manifest, wanted: &Wanted<'_>) -> Manifest {
    let mut manifest = original.clone();
    manifest.remove_words(PASSING_SNAPSHOT_COUNT);
    let current = settings_in(&manifest);
    let mut named = wanted.named.clone();
    named.entry(METRICS_URLS.into()).and_modify(|urls| keep_probed_listener(original, &current, urls));
    let dropped = [FORCE_NEW_CLUSTER].into_iter().chain(wanted.cleaning_snapshot_count.map(|_| "ETCD_ENABLE_V2"));
    named.extend(dropped.map(|name| (name.to_owned(), String::new())));

    let mut spelled = respell(wanted.version, current.clone().into_iter().chain(named.clone()));
    let unset = respell(wanted.version, named.into_iter().filter(|(_, value)| value.is_empty()));
    spelled.retain(|name, _| !unset.get(name).is_some_and(String::is_empty));
    // A spelling that this version still accepts is no reason for a restart.
    let is_same_series = wanted.version.series() == wanted.current_version.series();
    if !is_same_series || spelled != respell(wanted.version, current.clone()) {
        current.keys().filter(|name| !spelled.contains_key(*name)).for_each(|name| set(&mut manifest, name, None));
        let changed = spelled.iter().filter(|(name, value)| current.get(*name) != Some(value));
        for (name, value) in changed {
            // Every user of the host can read a flag. One that is already there stays, as kubeadm may put it back.
            if wanted.secrets.is_confidential(name, value) && !current.contains_key(name) {
                manifest.set_variable(name, Some(value));
            } else {
                set(&mut manifest, name, Some(value));
            }
        }
    }
    if wanted.version != wanted.current_version {
        manifest.set_image(&image::for_version(original, wanted.version, wanted.image_tag));
    }
    let is_cleaning = original.command_line().iter().any(|word| word.starts_with(PASSING_SNAPSHOT_COUNT));
    if manifest != *original || wanted.cleaning_snapshot_count.is_some() != is_cleaning {
        // It restarts anyway, and can then never found a cluster of its own.
        set(&mut manifest, "ETCD_INITIAL_CLUSTER_STATE", Some("existing"));
    }
    if let Some(count) = wanted.cleaning_snapshot_count {
        manifest.add_word(&format!("{PASSING_SNAPSHOT_COUNT}{count}"));
    }
    manifest
}

/// etcd refuses a setting that comes as both a flag and a variable, so one that is a variable stays one.
pub(super) fn set(manifest: &mut Manifest, name: &str, value: Option<&str>) {
    match settings::flag(name).filter(|_| !manifest.variables().contains_key(name)) {
        Some(flag) if value.is_none() || manifest.flag(&flag).as_deref() != value => manifest.set_flag(&flag, value),
        Some(_) => {}
        None => manifest.set_variable(name, value),
    }
}

/// The kubelet kills a member whose probes find no listener.
fn keep_probed_listener(manifest: &Manifest, current: &Environment, urls: &mut String) {
    let Some((host, port)) = manifest.probe_address() else { return };
    let answers = |url: &&str| {
        let covers = |own: &str| [host.as_str(), "0.0.0.0", "::"].contains(&own);
        url.starts_with("http://") && env_file::address(url).is_some_and(|own| own.1 == port && covers(&own.0))
    };
    if !urls.split(',').any(|url| answers(&url))
        && current.get(METRICS_URLS).is_some_and(|old| old.split(',').any(|url| answers(&url)))
    {
        let probed = crate::spec::https_url(&host, port).replacen("https", "http", 1);
        *urls = [urls.as_str(), &probed].into_iter().filter(|url| !url.is_empty()).collect::<Vec<_>>().join(",");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "\
kind: Pod
metadata: {name: etcd}
spec:
  containers:
  - command:
    - etcd
    - --experimental-initial-corrupt-check=true
    - --experimental-watch-progress-notify-interval=5s
    - --listen-metrics-urls=http://127.0.0.1:2381
    - --snapshot-count=10000
    env: [{name: ETCD_LOG_LEVEL, value: info}]
    image: r.invalid/etcd:3.5.33-0
    livenessProbe: {httpGet: {host: 127.0.0.1, port: 2381}}
";
    const OLD: Version = Version::v3(5, 33);

    fn rendered(from: &Manifest, version: Version, named: &[(&str, &str)], cleaning: Option<u64>) -> Manifest {
        let named = &named.iter().map(|(name, value)| (format!("ETCD_{name}"), (*value).to_owned())).collect();
        let current_version = crate::kubernetes::kubeadm::version_in(from.image_tag().unwrap()).unwrap();
        let secrets = &Secrets::default();
        let wanted =
            Wanted { version, current_version, image_tag: None, named, secrets, cleaning_snapshot_count: cleaning };
        let once = render(from, &wanted);
        assert_eq!(render(&once, &Wanted { current_version: version, ..wanted }).text(), once.text());
        once
    }

    fn pod() -> Manifest {
        Manifest::parse(POD).unwrap()
    }

    #[test]
    fn what_is_not_named_or_is_so_already_changes_nothing() {
        let named =
            [("SNAPSHOT_COUNT", "10000"), ("INITIAL_CORRUPT_CHECK", "true"), ("LOG_LEVEL", "info"), ("METRICS", "")];
        assert_eq!(rendered(&pod(), OLD, &named, None).text(), POD);
    }

    #[test]
    fn named_settings_become_flags_and_the_probes_keep_their_listener() {
        let named = [
            ("MAX_WALS", "7"),
            ("LOG_LEVEL", "warn"),
            ("SNAPSHOT_COUNT", ""),
            ("LISTEN_METRICS_URLS", "http://0.0.0.0:9"),
        ];
        let manifest = rendered(&pod(), OLD, &named, None);
        assert_eq!(manifest.flag("max-wals").as_deref(), Some("7"));
        assert_eq!((manifest.flag("log-level"), &*manifest.variables()["ETCD_LOG_LEVEL"]), (None, "warn"));
        assert_eq!(manifest.flag("snapshot-count"), None);
        assert_eq!(manifest.flag("listen-metrics-urls").as_deref(), Some("http://0.0.0.0:9,http://127.0.0.1:2381"));
        assert_eq!(manifest.flag("initial-cluster-state").as_deref(), Some("existing"));
    }

    #[test]
    fn a_secret_becomes_a_variable_and_stays_one() {
        let first = rendered(&pod(), OLD, &[("DISCOVERY_PASSWORD", "one"), ("AUTH_TOKEN_TTL", "9")], None);
        let next = rendered(&first, OLD, &[("DISCOVERY_PASSWORD", "two")], None);
        assert_eq!((next.flag("discovery-password"), &*next.variables()["ETCD_DISCOVERY_PASSWORD"]), (None, "two"));
        assert_eq!(next.flag("auth-token-ttl").as_deref(), Some("9"));
    }

    #[test]
    fn an_upgrade_respells_the_flags_and_gives_the_snapshot_count_back() {
        let cleaning = rendered(&pod(), OLD, &[], Some(100));
        assert_eq!(settings_in(&cleaning)["ETCD_SNAPSHOT_COUNT"], "100");
        let new = rendered(&cleaning, Version::v3(6, 5), &[], None);
        assert_eq!(new.image(), "r.invalid/etcd:3.6.5-0");
        assert_eq!(settings_in(&new)["ETCD_SNAPSHOT_COUNT"], "10000");
        assert_eq!(new.flag("feature-gates").as_deref(), Some("InitialCorruptCheck=true"));
        assert!(!new.text().contains("experimental"), "{}", new.text());
        let mut back = settings_in(&rendered(&new, OLD, &[], None));
        back.remove("ETCD_INITIAL_CLUSTER_STATE");
        assert_eq!(back, settings_in(&pod()));
    }
}
