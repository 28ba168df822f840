//! The flags that each release of kubeadm gives etcd, and which of a ClusterConfiguration's go with them.
//!
//! kubeadm always sets two settings that etcd 3.6 renamed. etcd 3.5 knows only the old names and 3.7 only the new ones.
//! 3.6 knows both, but refuses to start with both.

use std::fmt;

use crate::env_file::Environment;
use crate::etcd::version_flags::respell;
use crate::version::Version;

const GATES: &str = "ETCD_FEATURE_GATES";
/// The settings that kubeadm gives every member, under their old names.
const OWN: [(&str, &str); 2] =
    [("ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK", "true"), ("ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL", "5s")];
const LAST_WITH_OLD_NAMES: Version = Version::v3(5, u32::MAX);
const FIRST_WITH_BOTH: Version = Version::v3(6, 0);
const FIRST_WITHOUT_OLD: Version = Version::v3(7, 0);

/// Reads tags such as `3.5.16-0`, `v3.5.16` and `v3.5.16@sha256:...`.
pub fn version_in(tag: &str) -> Option<Version> {
    tag.split(['-', '_', '+', '@']).next()?.parse().ok()
}

/// Those of the API server that are not for etcd. kubeadm renews its kubeconfigs with them.
pub fn control_plane_certificates() -> impl Iterator<Item = String> {
    let names = ["apiserver", "apiserver-kubelet-client", "front-proxy-client"];
    super::CERTIFICATE_DIRS.into_iter().flat_map(move |folder| names.map(|name| format!("{folder}/{name}.crt")))
}

/// A minor release of kubeadm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kubeadm(u32);

impl fmt::Display for Kubeadm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kubeadm 1.{}", self.0)
    }
}

impl Kubeadm {
    /// From a version such as `v1.33.4`.
    pub fn of(version: &str) -> Option<Self> {
        version_in(version).filter(|version| version.major == 1).map(|version| Self(version.minor))
    }

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// How it writes the manifest for an image tag. `None` if the tag names no version.
    pub fn with_tag(self, tag: &str) -> Option<Writer> {
        let version = version_in(tag)?;
        // kubeadm reads it as a semantic version, which has no digest, and by which 3.6.0-0 comes before 3.6.0.
        let is_misread = tag.contains(['@', '_']) || version == FIRST_WITH_BOTH && tag.contains('-');
        Some(self.writer(version, is_misread))
    }

    /// Without a tag it takes its own etcd, but leaves a newer one alone.
    pub fn without_tag(self, running: Version) -> Writer {
        let own = match self.0 {
            ..=33 => LAST_WITH_OLD_NAMES,
            34..=36 => FIRST_WITH_BOTH,
            _ => FIRST_WITHOUT_OLD,
        };
        self.writer(own.max(running), false)
    }

    fn writer(self, etcd: Version, is_misread: bool) -> Writer {
        let names = match self.0 {
            ..=33 => Names::Old,
            34 | 35 if is_misread || etcd < FIRST_WITH_BOTH => Names::Old,
            _ => Names::New,
        };
        Writer { kubeadm: self, etcd, names }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Names {
    Old,
    New,
}

/// A release of kubeadm, with the etcd for which it writes a manifest.
#[derive(Clone, Copy, Debug)]
pub struct Writer {
    pub kubeadm: Kubeadm,
    etcd: Version,
    names: Names,
}

/// A variable and its value. Of the feature gates it holds only one.
type Setting = (String, String);

impl Writer {
    /// Whether etcd knows the flags that kubeadm itself gives it.
    pub fn starts(&self) -> bool {
        match self.names {
            Names::Old => self.etcd < FIRST_WITHOUT_OLD,
            Names::New => self.etcd >= FIRST_WITH_BOTH,
        }
    }

    /// The names of those settings with which etcd would not start.
    pub fn clashes(&self, settings: &Environment) -> Vec<String> {
        split(settings).into_iter().filter(|setting| !self.accepts(setting)).map(|(name, _)| name).collect()
    }

    fn accepts(&self, setting: &Setting) -> bool {
        let is_spelled_for = |version| spelled(version, setting).is_some_and(|(name, _)| name == setting.0);
        let is_old = is_spelled_for(LAST_WITH_OLD_NAMES);
        let is_tolerated =
            is_old && self.etcd.series() == FIRST_WITH_BOTH && spelled(FIRST_WITH_BOTH, setting).is_some();
        let is_doubled = own_value(setting).is_some() && is_old != (self.names == Names::Old);
        (is_spelled_for(self.etcd) || is_tolerated) && !is_doubled
    }
}

fn spelled(version: Version, setting: &Setting) -> Option<Setting> {
    respell(version, [setting.clone()]).into_iter().next()
}

/// For a setting that kubeadm sets too, whether it has kubeadm's value.
fn own_value(setting: &Setting) -> Option<bool> {
    let (name, value) = spelled(LAST_WITH_OLD_NAMES, setting)?;
    OWN.iter().find(|(own, _)| *own == name).map(|(_, own)| *own == value)
}

fn split(settings: &Environment) -> Vec<Setting> {
    let mut all = Vec::new();
    for (name, value) in settings {
        if name == GATES {
            all.extend(value.split(',').filter(|gate| gate.contains('=')).map(|gate| (name.clone(), gate.to_owned())));
        } else {
            all.push((name.clone(), value.clone()));
        }
    }
    all
}

/// `wanted` under the names that every writer accepts, and the settings for which there is no such name.
/// What kubeadm sets anyway is not added to `stated`, since that would only tie it to one release.
pub fn suit(writers: &[Writer], wanted: &Environment, stated: &Environment) -> (Environment, Vec<String>) {
    let is_accepted = |setting: &Setting| writers.iter().all(|writer| writer.accepts(setting));
    let (settings, already) = (split(wanted), split(stated));
    if wanted == stated && settings.iter().all(is_accepted) {
        return (stated.clone(), Vec::new());
    }
    // A flag for other gates replaces kubeadm's, and must then repeat its gate.
    let has_other_gates = settings.iter().any(|setting| setting.0 == GATES && own_value(setting).is_none());
    let (mut suited, mut unfit) = (Environment::new(), Vec::new());
    for setting in settings {
        let others = [FIRST_WITH_BOTH, LAST_WITH_OLD_NAMES].into_iter().filter_map(|to| spelled(to, &setting));
        let fitting = [setting.clone()].into_iter().chain(others).find(is_accepted);
        let is_needed = |fitting: &Setting| already.contains(fitting) || fitting.0 == GATES && has_other_gates;
        if own_value(&setting) == Some(true) && !fitting.as_ref().is_some_and(is_needed) {
            continue;
        }
        match fitting {
            Some((name, value)) => {
                let earlier = suited.remove(&name).filter(|_| name == GATES);
                suited.insert(name, earlier.map_or(value.clone(), |gates| format!("{gates},{value}")));
            }
            None => unfit.push(setting.0),
        }
    }
    (suited, unfit)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIGEST: &str = "@sha256:00";
    const CHECK: &str = "ETCD_FEATURE_GATES=InitialCorruptCheck=true";
    const OLD_9S: &str = "ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL=9s";
    const NEW_9S: &str = "ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL=9s";

    fn settings(lines: &[&str]) -> Environment {
        lines.iter().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn each_release_starts_only_some_versions() {
        for (minor, digest, expected) in [
            (33, "", [true, true, false]),
            (34, "", [true, true, true]),
            (35, DIGEST, [true, true, false]),
            (36, DIGEST, [false, true, true]),
        ] {
            let starts = |tag| Kubeadm(minor).with_tag(&format!("{tag}{digest}")).unwrap().starts();
            assert_eq!(["3.5.33-0", "v3.6.14", "3.7.1-0"].map(starts), expected, "1.{minor}");
        }
        assert_eq!(Kubeadm(34).with_tag("3.6.0-0").unwrap().names, Names::Old);
        assert_eq!(Kubeadm::of("v1.33.4+vendor.1"), Some(Kubeadm(33)));
    }

    #[test]
    fn settings_get_the_names_that_go_with_kubeadms_own() {
        let gates = "ETCD_FEATURE_GATES=InitialCorruptCheck=true,LeaseCheckpoint=true";
        type Lines<'a> = &'a [&'a str];
        let cases: [(&[u32], &str, Lines<'_>, Lines<'_>); 9] = [
            (&[33], "3.6.14-0", &[CHECK, NEW_9S], &[OLD_9S]),
            (&[34], "3.6.14-0", &[CHECK, OLD_9S], &[NEW_9S]),
            (&[34], "3.6.14-0@sha256:00", &[NEW_9S], &[OLD_9S]),
            (&[34], "3.5.33-0", &[OLD_9S, "ETCD_MAX_WALS=7"], &[OLD_9S, "ETCD_MAX_WALS=7"]),
            (&[33], "3.6.14-0", &[gates], &["ETCD_FEATURE_GATES=LeaseCheckpoint=true"]),
            (&[34], "3.6.14-0", &[gates], &[gates]),
            (&[33], "3.6.14-0", &["ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL=5s"], &[]),
            (
                &[33],
                "3.6.14-0",
                &["ETCD_FEATURE_GATES=InitialCorruptCheck=false"],
                &["ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=false"],
            ),
            (&[33, 34], "3.6.14-0", &[NEW_9S], &[]),
        ];
        for (minors, tag, wanted, expected) in cases {
            let writers: Vec<Writer> = minors.iter().map(|minor| Kubeadm(*minor).with_tag(tag).unwrap()).collect();
            let (suited, unfit) = suit(&writers, &settings(wanted), &Environment::new());
            assert_eq!((&suited, unfit.len()), (&settings(expected), minors.len() - 1), "{minors:?} {tag}");
            assert_eq!(suit(&writers, &settings(wanted), &suited).0, suited);
        }
    }

    #[test]
    fn without_a_tag_the_flags_suit_kubeadms_own_etcd() {
        let writer = Kubeadm(34).without_tag(Version::v3(5, 33));
        let stated = settings(&[OLD_9S]);
        assert_eq!(suit(&[writer], &stated, &stated).0, settings(&[NEW_9S]));
    }
}
