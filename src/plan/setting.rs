//! The settings that a restart changes.

use std::collections::BTreeSet;

use crate::env_file::Environment;
use crate::secret::{HIDDEN, Secret, Secrets};
use crate::site::settings::{is_for_etcd, matters};

/// `None` is not set.
#[derive(Clone, Debug)]
pub struct SettingChange {
    pub name: String,
    old: Option<Secret>,
    new: Option<Secret>,
    hides_old: bool,
    hides_new: bool,
}

impl SettingChange {
    pub(super) fn between(running: &Environment, next: &Environment, secrets: &Secrets) -> Vec<Self> {
        let names: BTreeSet<&String> =
            running.keys().chain(next.keys()).filter(|name| is_for_etcd(name) && matters(name)).collect();
        let change = |name: &String| {
            let (old, new) = (running.get(name), next.get(name));
            let hides_new = new.is_some_and(|value| secrets.hide(name, value));
            let hides_old = hides_new || old.is_some_and(|value| secrets.hide_found(name, value));
            Self { name: name.clone(), old: old.map(Secret::new), new: new.map(Secret::new), hides_old, hides_new }
        };
        names.into_iter().filter(|name| running.get(*name) != next.get(*name)).map(change).collect()
    }

    /// The old and the new value, without secrets.
    pub fn shown(&self) -> (Option<&str>, Option<&str>) {
        fn show(value: Option<&Secret>, hides: bool) -> Option<&str> {
            value.map(|value| if hides { HIDDEN } else { value.expose() })
        }
        (show(self.old.as_ref(), self.hides_old), show(self.new.as_ref(), self.hides_new))
    }

    /// For the digest, which a secret's value must change too.
    pub(super) fn exposed(&self) -> (&str, Option<&str>, Option<&str>) {
        (&self.name, self.old.as_ref().map(Secret::expose), self.new.as_ref().map(Secret::expose))
    }
}
