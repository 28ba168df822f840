//! The users and roles of etcd's own authentication, as its API shows and changes them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::secret::Secret;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Accounts {
    pub is_enabled: bool,
    /// Each with its roles.
    pub users: BTreeMap<String, BTreeSet<String>>,
    pub roles: BTreeMap<String, BTreeSet<Right>>,
    /// Those whom the inventory's password does not log in. That can be tried only while authentication is on.
    pub have_other_password: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Right {
    pub key: Vec<u8>,
    /// The first key after its range. Empty for a single key.
    pub end: Vec<u8>,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Read,
    Write,
    ReadWrite,
}

/// A password of `None` is drawn as the call is made, and kept nowhere. etcd's own "no password" cannot be undone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AccessCall {
    AddUser {
        user: String,
        password: Option<Secret>,
    },
    SetPassword {
        user: String,
        password: Option<Secret>,
    },
    DeleteUser(String),
    AddRole(String),
    DeleteRole(String),
    GrantRole {
        user: String,
        role: String,
    },
    RevokeRole {
        user: String,
        role: String,
    },
    /// Replaces any right that the role has on the same range.
    Grant {
        role: String,
        right: Right,
    },
    Revoke {
        role: String,
        right: Right,
    },
    Enable(bool),
}

impl Right {
    pub fn on_prefix(prefix: &[u8], mode: Mode) -> Self {
        let mut end = prefix.to_vec();
        while end.pop_if(|last| *last == u8::MAX).is_some() {}
        match end.last_mut() {
            Some(last) => *last += 1,
            None => end.push(0),
        }
        Self { key: prefix.to_vec(), end, mode }
    }

    pub fn has_range_of(&self, other: &Self) -> bool {
        self.key == other.key && self.end == other.end
    }

    /// Whether it allows all that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        let is_within = self.key <= other.key && !other.end.is_empty() && other.end != [0] && other.end <= self.end;
        (self.has_range_of(other) || is_within) && (self.mode == other.mode || self.mode == Mode::ReadWrite)
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = match self.mode {
            Mode::Read => "read",
            Mode::Write => "write",
            Mode::ReadWrite => "readwrite",
        };
        let (key, end) = (self.key.escape_ascii(), self.end.escape_ascii());
        match &self.end[..] {
            [] => write!(f, "{mode} the key {key}"),
            _ if *self == Self::on_prefix(&self.key, self.mode) => write!(f, "{mode} {key}"),
            _ => write!(f, "{mode} from {key} to {end}"),
        }
    }
}

impl Accounts {
    /// As etcd leaves them after the call.
    pub fn follow(&mut self, call: &AccessCall) {
        match call.clone() {
            AccessCall::AddUser { user, .. } | AccessCall::SetPassword { user, .. } => {
                self.have_other_password.remove(&user);
                self.users.entry(user).or_default();
            }
            AccessCall::DeleteUser(user) => drop(self.users.remove(&user)),
            AccessCall::AddRole(role) => _ = self.roles.entry(role).or_default(),
            AccessCall::DeleteRole(role) => {
                self.users.values_mut().for_each(|roles| _ = roles.remove(&role));
                self.roles.remove(&role);
            }
            AccessCall::GrantRole { user, role } => _ = self.users.entry(user).or_default().insert(role),
            AccessCall::RevokeRole { user, role } => _ = self.users.entry(user).or_default().remove(&role),
            AccessCall::Grant { role, right } => {
                let rights = self.roles.entry(role).or_default();
                rights.retain(|held| !held.has_range_of(&right));
                rights.insert(right);
            }
            AccessCall::Revoke { role, right } => {
                self.roles.entry(role).or_default().retain(|held| !held.has_range_of(&right));
            }
            AccessCall::Enable(is_on) => self.is_enabled = is_on,
        }
    }

    pub fn has_role(&self, user: &str, role: &str) -> bool {
        self.users.get(user).is_some_and(|roles| roles.contains(role))
    }

    /// Through all its roles, apart from `root`.
    pub fn rights_of(&self, user: &str) -> BTreeSet<Right> {
        let roles = self.users.get(user).into_iter().flatten().filter(|role| *role != super::users::ROOT);
        roles.filter_map(|role| self.roles.get(role)).flatten().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_ends_at_the_first_key_without_it() {
        let end = |prefix: &[u8]| Right::on_prefix(prefix, Mode::Read).end;
        assert_eq!([end(b"/a/"), end(b"a\xff"), end(b"\xff")], [b"/a0".to_vec(), b"b".to_vec(), vec![0]]);
        let [all, part] =
            [("/a/", Mode::ReadWrite), ("/a/b", Mode::Read)].map(|(key, mode)| Right::on_prefix(key.as_bytes(), mode));
        assert!(all.includes(&part) && !part.includes(&all));
        assert_eq!(
            [all.to_string(), Right { end: Vec::new(), ..part }.to_string()],
            ["readwrite /a/", "read the key /a/b"]
        );
    }
}
