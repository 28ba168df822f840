//! The keys that show which token a snapshot of k3s or RKE2 needs.

use std::collections::BTreeSet;

use crate::etcd::store::{Visitor, Write};
use crate::kubernetes::distribution::{BOOTSTRAP_PREFIX, bootstrap_keys};

/// Those that exist at the last revision. A rotation of the token deletes the one before.
#[derive(Default)]
pub struct BootstrapKeys(pub BTreeSet<String>);

impl Visitor for BootstrapKeys {
    fn visit(&mut self, write: &Write<'_>) {
        let hash = write.key.strip_prefix(BOOTSTRAP_PREFIX.as_bytes());
        if hash.is_some_and(|hash| hash.len() == 12 && hash.iter().all(u8::is_ascii_hexdigit)) {
            let key = String::from_utf8_lossy(write.key).into_owned();
            _ = if write.is_deletion { self.0.remove(&key) } else { self.0.insert(key) };
        }
    }
}

impl BootstrapKeys {
    pub fn fit(&self, token: &str) -> bool {
        bootstrap_keys(token).iter().any(|key| self.0.contains(key))
    }
}
