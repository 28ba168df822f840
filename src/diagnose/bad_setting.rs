//! Finds the line that gives a setting which etcd refused, and what it should say.

use crate::etcd::settings::{flag, variable};
use crate::etcd::version_flags::respell;
use crate::inventory::values;
use crate::observe::HostFacts;
use crate::site::{Management, MemberState};

/// What a person does about these last words. The line itself is not quoted, since it may hold a secret.
pub(super) fn correction(member: &MemberState, facts: Option<&HostFacts>, words: &str) -> String {
    let host = &member.host.name;
    let files = match (facts.and_then(|facts| facts.setup(member.kind)), &member.management) {
        (_, Management::Kubeadm(_)) => vec![member.runtime.main_path()],
        (Some(setup), _) => setup.files.clone(),
        (None, _) if facts.is_some_and(|facts| facts.has_foreign_unit(member.kind)) => Vec::new(),
        (None, _) => {
            return "correct it in the inventory, or in the drop-in that gives it, and run `etcdform apply`".into();
        }
    };
    let name = named_in(words);
    let in_file = |path: &String| Some(format!("line {} of {path}", line_with(name.as_ref()?, facts?.text(path)?)?));
    let mut places: Vec<String> = files.iter().filter_map(in_file).collect();
    if places.is_empty() {
        places.extend(files.last().cloned().or_else(|| Some("its unit or configuration".into())));
    }
    let change = name.and_then(|name| change(member, &name, words)).unwrap_or_else(|| "correct it".into());
    let then = match member.is_kubeadms() {
        true => "if the inventory gives it, correct it there too".to_owned(),
        false => format!("then run `systemctl daemon-reload` and {} there", member.start_command()),
    };
    format!("{change} in {} on {host}; {then}", places.join(" or "))
}

/// As a flag without its dashes.
fn named_in(words: &str) -> Option<String> {
    let is_part = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let mut all = words.split(|c| !is_part(c));
    all.find_map(|word| match word.strip_prefix('-').map(|name| name.trim_start_matches('-')) {
        Some(name) => name.starts_with(char::is_alphabetic).then(|| name.to_owned()),
        None => flag(word),
    })
}

fn line_with(flag: &str, text: &str) -> Option<usize> {
    let names = [flag.to_owned(), variable(flag)];
    let gives = |line: &str| {
        let mut words = line.split([' ', '\t', '=', ':', '"', '\'']);
        !line.trim_start().starts_with('#')
            && words.any(|word| names.iter().any(|name| word.trim_start_matches('-') == name))
    };
    text.lines().position(gives).map(|index| index + 1)
}

fn change(member: &MemberState, name: &str, words: &str) -> Option<String> {
    if words.contains("conflicting environment variable") {
        return Some(format!("keep only one of --{name} and {}", variable(name)));
    }
    if words.contains("flag provided but not defined") {
        let spelled = respell(member.version, [(variable(name), "true".to_owned())]);
        let other = spelled.keys().filter_map(|name| flag(name)).find(|other| other != name);
        return Some(match other {
            Some(other) => format!("etcd {} has --{other} for that, so replace --{name}", member.version),
            None => format!("etcd {} has no --{name}, so correct or delete it", member.version),
        });
    }
    let given = words.split('"').nth(1).filter(|_| name.ends_with("-bytes"))?;
    Some(format!("{name} takes a number of bytes, so write {} for {given}", values::size(given).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_is_found_however_etcd_names_it_and_a_file_gives_it() {
        for words in [
            r#"invalid value "8G" for flag -quota-backend-bytes: parse error"#,
            r#"failed to verify flags: invalid value "-8G" for ETCD_QUOTA_BACKEND_BYTES: parse error"#,
        ] {
            assert_eq!(named_in(words).as_deref(), Some("quota-backend-bytes"), "{words}");
        }
        for line in
            ["    - --name=a", "ETCD_NAME=a", "name: a", "Environment=\"ETCD_NAME=a\"", "ExecStart=etcd -name a"]
        {
            assert_eq!(line_with("name", &format!("# name: old\n- --hostname=b\n{line}")), Some(3), "{line}");
        }
    }
}
