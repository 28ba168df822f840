//! `etcd_auth` and `etcd_client_certificates`.

use std::collections::{BTreeMap, BTreeSet};

use super::backup::required;
use super::reader::{Field, Scope, agreed};
use super::values::{self, Parsed};
use crate::etcd::users::ROOT;
use crate::inventory::node::Data;
use crate::secret::Secret;
use crate::spec::{Auth, AuthUser, ClientCertificate, Identity, Layout};

pub const CLIENT_CERTIFICATES: &str = "etcd_client_certificates";

pub fn auth(members: &[Scope], identity: &Identity) -> Option<Auth> {
    agreed(members, &["etcd_auth"], |auth| {
        let [enabled, users] = auth.record_of(["enabled", "users"]);
        if enabled.is_none() && users.is_none() {
            return None;
        }
        let entries = users.iter().flat_map(Field::entries);
        let users: BTreeMap<_, _> =
            entries.map(|(name, field)| (name.clone(), user(&name, &field, identity))).collect();
        Some(Auth { enabled: enabled.and_then(|field| field.parse(values::boolean)).unwrap_or(true), users })
    })
}

fn user(name: &str, field: &Field, identity: &Identity) -> AuthUser {
    let reject = |fault: &str, hint: &str| {
        field.scope.error(field.node.origin.error(format!("`{}` {fault}", field.name.escape_debug())).hint(hint));
    };
    if name.is_empty() || name.trim() != name || name.contains(char::is_control) {
        reject("is not a name for a user", "write it on one line, with no space around it");
    }
    // The usual error would repeat the value, which may well be meant as the password.
    if !field.node.is_null() && field.node.as_map().is_none() {
        reject("is not a mapping", "write it like `{password: ..., readwrite: [/prefix/]}`");
        return AuthUser::default();
    }
    let keys = ["password", "read", "readwrite", "admin"];
    let [password, read, readwrite, admin] =
        if field.node.is_null() { Default::default() } else { field.record_of(keys) };
    // An unset variable must not quietly take a password away.
    if password.is_none() && field.node.as_map().is_some_and(|map| map.contains_key("password")) {
        reject("has an empty password", "give it one, or leave `password` out for a user who logs in by certificate");
    }
    // YAML reads 0123456 as 42798, and `no` as false.
    if password.as_ref().is_some_and(|own| matches!(own.node.data, Data::Bool(_) | Data::Int(_) | Data::Float(_))) {
        reject("has a password that is not read as text", "put it in quotes");
    }
    let mut password = password.and_then(|field| field.parse_verbatim(self::password)).map(Secret::new);
    let is_own = identity.user() == Some(name);
    if let Identity::Password { password: own, .. } = identity
        && is_own
        && password.replace(own.clone()).is_some_and(|given| given != *own)
    {
        reject("has another password than `etcd_auth_password`", "give that user's password in one place");
    }
    let is_admin = is_own || name == ROOT || admin.and_then(|field| field.parse(values::boolean)) == Some(true);
    let [read, readwrite] = [read, readwrite].map(|field| field.as_ref().map(prefixes).unwrap_or_default());
    if is_admin && !(read.is_empty() && readwrite.is_empty()) {
        reject("administers etcd, and so may use every key", "take `read` and `readwrite` out, or use another user");
    }
    AuthUser { password, is_admin, read, readwrite }
}

/// bcrypt reads no further, and etcd's newer releases refuse more.
fn password(text: &str) -> Parsed<String> {
    let text = values::line(text.trim_end_matches('\n'))?;
    if text.len() > 72 { Err("write a password of at most 72 bytes".into()) } else { Ok(text) }
}

/// An empty one would stand for every key, which a variable that is not set must not grant.
fn prefixes(field: &Field) -> BTreeSet<String> {
    let prefix = |item: Field| {
        if item.node.is_blank() {
            let error = item.node.origin.error(format!("`{}` has an empty prefix", item.name));
            item.scope.error(error.hint("name the keys' prefix; for every key, set `admin: true`"));
            return None;
        }
        item.parse_verbatim(values::line)
    };
    field.items().into_iter().filter_map(prefix).collect()
}

pub fn client_certificates(scope: Scope, layout: &Layout) -> Vec<ClientCertificate> {
    let mut all: Vec<ClientCertificate> = Vec::new();
    for item in scope.field(CLIENT_CERTIFICATES).iter().flat_map(Field::items) {
        let Some(one) = client_certificate(&item, layout) else { continue };
        let reject = |fault: String, hint| scope.error(item.node.origin.error(fault).hint(hint));
        if all.iter().any(|other| other.pair() == one.pair()) {
            reject(
                format!("`{}` names {} twice", item.name, one.pair().certificate),
                "give each its own name or `dir`",
            );
        } else if one.dir == layout.cert_dir {
            reject(
                format!("`{}` cannot use etcd_cert_dir", item.name),
                "give it a `dir` of its own, or leave that out",
            );
        }
        all.push(one);
    }
    all
}

fn client_certificate(item: &Field, layout: &Layout) -> Option<ClientCertificate> {
    let [name, dir, owner, group, common_name] = item.record_of(["name", "dir", "owner", "group", "common_name"]);
    let checked = |text: &str| ClientCertificate::check_name(text).map_err(str::to_owned);
    let name = required(item, "name", name)?.parse(checked)?;
    let named = |text: &str| match values::boolean(text) {
        Ok(is_named) => Ok(is_named.then(|| name.clone())),
        Err(_) => checked(text).map(Some),
    };
    let usual_dir = || format!("{}/clients/{name}", layout.config_dir);
    Some(ClientCertificate {
        dir: dir.and_then(|field| field.parse(values::own_folder)).unwrap_or_else(usual_dir),
        owner: owner.and_then(|field| field.parse(values::account)).unwrap_or_else(|| "root".into()),
        group: group.and_then(|field| field.parse(values::account)),
        common_name: common_name.and_then(|field| field.parse(named)).unwrap_or_else(|| Some(name.clone())),
        name,
    })
}
