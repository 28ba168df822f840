//! How a file changes, without its secrets.

use std::collections::BTreeSet;

use crate::etcd::settings;
use crate::host::edit::{Content, Edit};
use crate::host::env_file;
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
    let masked = |line: &str| {
        let (sign, text) = line.split_at_checked(1).unwrap_or((line, ""));
        let Some((name, value)) = env_file::parse(text).into_iter().next() else {
            return if secrets.are_in(text) { format!("{sign}{HIDDEN}") } else { line.to_owned() };
        };
        if let Some(flag) = name.rsplit_once("- --").map(|(_, flag)| flag) {
            let variable = settings::variable(flag);
            let is_gone = sign == "-" && !after.contains(text);
            let is_secret =
                if is_gone { secrets.hide_found(&variable, &value) } else { secrets.hide(&variable, &value) };
            let is_address = value.starts_with("https://") && !secrets.hide(&variable, &value);
            let opening = text.split('=').next().unwrap_or_default();
            return if is_secret && !is_address { format!("{sign}{opening}={HIDDEN}") } else { line.to_owned() };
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
