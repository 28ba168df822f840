//! The users and roles of etcd's own authentication, as its database holds them.

use std::collections::BTreeMap;

use prost::Message;

use super::Value;
use crate::secret::Secret;

/// With authentication on, a user of this name exists and has the role of this name, which may do everything.
pub const ROOT: &str = "root";

#[derive(Message)]
#[prost(skip_debug)]
struct Stored {
    #[prost(bytes = "vec", tag = "2")]
    password: Vec<u8>,
    #[prost(string, repeated, tag = "3")]
    roles: Vec<String>,
}

impl std::fmt::Debug for Stored {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stored").field("roles", &self.roles).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// bcrypt's. It is empty for a user who logs in by certificate alone.
    hash: Value,
    roles: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Users {
    users: BTreeMap<String, User>,
    /// The permissions of each, which are only ever compared.
    roles: BTreeMap<String, Value>,
}

impl Users {
    pub(super) fn add_user(&mut self, name: &[u8], stored: &[u8]) {
        let Stored { password, roles } = Stored::decode(stored).unwrap_or_default();
        self.users.insert(String::from_utf8_lossy(name).into_owned(), User { hash: Value(password.into()), roles });
    }

    pub(super) fn add_role(&mut self, name: &[u8], stored: &[u8]) {
        self.roles.insert(String::from_utf8_lossy(name).into_owned(), Value(stored.into()));
    }

    pub fn get(&self, name: &str) -> Option<&User> {
        self.users.get(name)
    }

    /// Each of these users that `earlier` lacks, or has with another password or other rights, and which of those it is.
    pub fn changed_since<'a>(&'a self, earlier: &Self) -> Vec<(&'a String, Difference)> {
        let difference = |name: &String, user: &User| {
            let Some(before) = earlier.get(name) else { return Some(Difference::Missing) };
            let is_as_before =
                |role: &String| before.roles.contains(role) && self.roles.get(role) == earlier.roles.get(role);
            if !before.is_administrator() && !user.roles.iter().all(is_as_before) {
                return Some(Difference::Rights);
            }
            (user.hash != before.hash).then_some(Difference::Password)
        };
        self.users.iter().filter_map(|(name, user)| Some((name, difference(name, user)?))).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    Missing,
    Rights,
    /// Setting the same one again gives another hash too.
    Password,
}

impl User {
    pub fn is_administrator(&self) -> bool {
        self.roles.iter().any(|role| role == ROOT)
    }

    pub fn has_password(&self, password: &Secret) -> bool {
        // Each step doubles the work. At this one a login takes etcd minutes, so no cluster uses it.
        const HOPELESS_COST: u32 = 20;
        let hash = String::from_utf8_lossy(&self.hash.0);
        let is_usable = hash.parse::<bcrypt::HashParts>().is_ok_and(|parts| parts.get_cost() < HOPELESS_COST);
        is_usable && bcrypt::verify(password.expose(), &hash).unwrap_or(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn users(all: &[(&str, &str, &str)], permission: &[u8]) -> Users {
        let mut users = Users::default();
        for (name, password, role) in all {
            let hash = bcrypt::hash_with_salt(password, 4, [7; 16]).unwrap().to_string();
            let stored = Stored { password: hash.into_bytes(), roles: vec![(*role).to_owned()] };
            users.add_user(name.as_bytes(), &stored.encode_to_vec());
        }
        users.add_role(b"app", permission);
        users
    }

    #[test]
    fn only_the_stored_password_logs_in() {
        let users = users(&[("root", "first", "root")], b"");
        let root = users.get("root").unwrap();
        assert_eq!(["first", "second", ""].map(|word| root.has_password(&Secret::new(word))), [true, false, false]);
        let slow = User { hash: Value(format!("$2a$31${}", "a".repeat(53)).into_bytes().into()), roles: Vec::new() };
        assert!(!slow.has_password(&Secret::new("first")));
    }

    #[test]
    fn a_user_differs_by_what_the_earlier_data_would_take_from_it() {
        let earlier =
            users(&[("a", "1", "root"), ("b", "1", "root"), ("c", "1", "app"), ("gone", "1", "app")], b"read");
        let now = users(&[("a", "1", "app"), ("b", "2", "root"), ("c", "1", "app"), ("d", "1", "app")], b"write");
        let changed: Vec<_> = now.changed_since(&earlier).into_iter().map(|(name, how)| (name.as_str(), how)).collect();
        assert_eq!(changed, [("b", Difference::Password), ("c", Difference::Rights), ("d", Difference::Missing)]);
    }
}
