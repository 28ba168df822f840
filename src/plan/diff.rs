//! How a file changes, without its secrets.

use std::collections::BTreeSet;

use crate::env_file;
use crate::etcd::settings;
use crate::host::edit::{Content, Edit};
use crate::secret::{HIDDEN, Secrets};

/// `None` for an edit that writes nothing which may be shown.
pub fn diff(edit: &Edit, secrets: &Secrets) -> Option<String> {
    let Edit::Write { path, content: Content::Text(after), before, .. } = edit else { return None };
    let lines = similar::TextDiff::from_lines(before.as_deref().unwrap_or_default(), after);
    let diff = lines
        .unified_diff()
        .context_radius(2)
        .header(if before.is_some() { path } else { "/dev/null" }, path)
        .to_string();
    let wanted = env_file::parse(after);
    let hidden: BTreeSet<&String> =
        wanted.iter().filter(|(name, value)| secrets.hide(name, value)).map(|(name, _)| name).collect();
    let mut entry_name = None;
    let masked = |line: &str| {
        let (sign, text) = line.split_at_checked(1).unwrap_or((line, ""));
        let is_gone = sign == "-" && !after.contains(text);
        // A manifest and the ConfigMap give a setting in two lines.
        match text.split_once(": ").map(|(key, value)| (key, key.trim_start_matches([' ', '-']), scalar(value))) {
            Some((_, "name", name)) => {
                entry_name = Some(if name.contains(char::is_lowercase) && !name.contains('_') {
                    settings::variable(&name)
                } else {
                    name
                })
            }
            Some((opening, "value", value)) => {
                let is_secret = entry_name.as_ref().is_none_or(|name| is_hidden(secrets, name, &value, is_gone));
                return if is_secret { format!("{sign}{opening}: {HIDDEN}") } else { line.to_owned() };
            }
            Some((opening, key, value)) if !key.contains('=') && secrets.hide("", &value) => {
                return if secrets.are_in(opening) {
                    format!("{sign}{HIDDEN}")
                } else {
                    format!("{sign}{opening}: {HIDDEN}")
                };
            }
            _ if sign == "@" => entry_name = None,
            _ => {}
        }
        let Some((name, value)) = env_file::parse(text).into_iter().next() else {
            return if secrets.are_in(text) { format!("{sign}{HIDDEN}") } else { line.to_owned() };
        };
        if let Some(flag) = name.rsplit_once("- --").map(|(_, flag)| flag) {
            let is_secret = is_hidden(secrets, &settings::variable(flag), &scalar(&value), is_gone);
            let opening = text.split('=').next().unwrap_or_default();
            return if is_secret { format!("{sign}{opening}={HIDDEN}") } else { line.to_owned() };
        }
        if name == "Environment" && (sign == "-" || secrets.hide(&value, &value)) {
            return format!("{sign}{name}={HIDDEN}");
        }
        let was_found = sign == "-" && path.ends_with(".env") && wanted.get(&name) != Some(&value);
        let is_secret = if was_found { secrets.hide_found(&name, &value) } else { secrets.hide(&name, &value) };
        match is_secret || hidden.contains(&name) {
            _ if secrets.are_in(&name) => format!("{sign}{HIDDEN}"),
            true => format!("{sign}{name}={HIDDEN}"),
            false => line.to_owned(),
        }
    };
    let (header, body) = (diff.lines().take(2).map(str::to_owned), diff.lines().skip(2).map(masked));
    Some(header.chain(body).map(|line| line + "\n").collect())
}

/// A value in a manifest, as the program gets it.
fn scalar(written: &str) -> String {
    let unquoted = serde_json::from_str(written).unwrap_or_else(|_| written.trim_matches(['"', '\'']).to_owned());
    unquoted.replace("$$", "$")
}

fn is_hidden(secrets: &Secrets, name: &str, value: &str, is_gone: bool) -> bool {
    secrets.hide(name, value) || is_gone && !value.starts_with("https://") && secrets.hide_found(name, value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::edit::Permissions;

    fn changed_lines(before: &str, after: &str, vault: &str) -> Vec<String> {
        let mut secrets = Secrets::default();
        secrets.add(vault);
        let (content, permissions) = (Content::Text(after.into()), Permissions::root(0o640));
        let edit = Edit::Write { path: "/etc/etcd.env".into(), content, permissions, before: Some(before.into()) };
        diff(&edit, &secrets).unwrap().lines().skip(3).map(str::to_owned).collect()
    }

    #[test]
    fn a_name_or_a_login_marks_a_secret_but_the_path_of_a_key_is_none() {
        assert_eq!(
            changed_lines(
                "HTTPS_PROXY=http://me:x@proxy\nETCDCTL_KEY=/k\n",
                "ETCD_DISCOVERY_PASSWORD=x\nETCDCTL_KEY=/k\n",
                ""
            ),
            ["-HTTPS_PROXY=<hidden>", "+ETCD_DISCOVERY_PASSWORD=<hidden>", " ETCDCTL_KEY=/k"]
        );
    }

    #[test]
    fn a_manifests_value_is_judged_by_the_name_above_it() {
        let entry = |name: &str, value: &str| format!("- name: {name}\n  value: {value}\n");
        let last = |name, value, vault| changed_lines("", &entry(name, value), vault).pop().unwrap();
        assert_eq!(last("max-wals", "\"7\"", ""), "+  value: \"7\"");
        assert_eq!(last("DB_PASSWORD", "x", ""), "+  value: <hidden>");
        assert_eq!(last("HTTPS_PROXY", "http://me:x@proxy", ""), "+  value: <hidden>");
        assert_eq!(last("A", "\"a$$b\"", "a$b"), "+  value: <hidden>");
        assert_eq!(changed_lines(&entry("A", "was-vault"), "", ""), ["-- name: A", "-  value: <hidden>"]);
        assert_eq!(changed_lines("", "- --a=x$$y\n", "x$y"), ["+- --a=<hidden>"]);
    }

    #[test]
    fn a_vault_value_is_hidden_as_it_comes_changes_and_goes() {
        assert_eq!(changed_lines("", "A=\"x \\\"y\"\n", "x \"y"), ["+A=<hidden>"]);
        assert_eq!(changed_lines("ETCDCTL_USER=root:x\n", "", ""), ["-ETCDCTL_USER=<hidden>"]);
        assert_eq!(changed_lines("Environment=A=b\n", "", ""), ["-Environment=<hidden>"]);
        assert_eq!(changed_lines("ETCD_A=1\n", "ETCD_A=2\n", "2"), ["-ETCD_A=<hidden>", "+ETCD_A=<hidden>"]);
        assert_eq!(changed_lines("ETCD_A=was-vault\nB=7\n", "B=8\n", ""), ["-ETCD_A=<hidden>", "-B=<hidden>", "+B=8"]);
        assert_eq!(
            changed_lines("ETCD_MAX_WALS=5\n", "ETCD_MAX_WALS=7\n", "75"),
            ["-ETCD_MAX_WALS=5", "+ETCD_MAX_WALS=7"]
        );
    }
}
