//! Which CAs may be given to a member.

use std::collections::{BTreeMap, BTreeSet};

use super::Violation;
use crate::harness::model::{World, tls};

type PublicKey = Vec<u8>;

#[derive(Clone, Default)]
pub struct Trust {
    /// A person has asked for something that makes a CA, and it has not appeared yet.
    pub(super) may_make_ca: bool,
    asked_for: BTreeSet<PublicKey>,
    /// Every CA that any host has had, which includes the retired and the planted.
    seen: BTreeSet<PublicKey>,
    files: BTreeMap<String, String>,
}

impl Trust {
    pub(super) fn check(&mut self, world: &World, host: &str, is_member: bool) -> Result<(), Violation> {
        let had = self.files.get(host).map_or("", String::as_str);
        let Some(has) = world.hosts[host].disk.text(world.ca_file).filter(|has| *has != had) else { return Ok(()) };
        let had = tls::public_keys(had);
        for key in tls::public_keys(has).into_iter().filter(|key| !had.contains(key)) {
            if !self.seen.contains(&key) && std::mem::take(&mut self.may_make_ca) {
                self.asked_for.insert(key);
            } else if is_member && !self.asked_for.contains(&key) {
                return Err(Violation::UnaskedCa);
            }
        }
        Ok(())
    }

    pub(super) fn notice(&mut self, world: &World) {
        for (name, host) in &world.hosts {
            let has = host.disk.text(world.ca_file).unwrap_or_default();
            if self.files.get(name).is_none_or(|had| had != has) {
                self.seen.extend(tls::public_keys(has));
                self.files.insert(name.clone(), has.to_owned());
            }
        }
    }

    /// From now on every other CA is a retired one.
    pub(super) fn settle_on(&mut self, cas: &str) {
        (self.asked_for, self.may_make_ca) = (tls::public_keys(cas).into_iter().collect(), false);
    }
}
