//! For `status`: the settings on which the inventory, a member's process and its next start do not agree.

use indexmap::IndexMap;
use serde::Serialize;

use super::output;
use crate::etcd::version_flags;
use crate::plan::{self, Given};
use crate::secret::HIDDEN;
use crate::site::MemberState;
use crate::site::kept;
use crate::site::settings::{self, Difference};
use crate::units::list;

/// `None` is not set.
#[derive(Serialize, PartialEq, Eq, Hash)]
pub(super) struct SettingReport {
    name: String,
    wanted: Option<String>,
    running: Option<String>,
    next: Option<String>,
    /// The file that gives `next`.
    next_from: Option<String>,
}

impl SettingReport {
    pub fn all(given: Given<'_>, member: &MemberState) -> Vec<Self> {
        let is_managed = given.spec.cluster(member.kind.name).is_some_and(|cluster| cluster.managed);
        let facts = given.facts.hosts.get(&member.host.name);
        let Some(facts) = facts.filter(|facts| is_managed && member.is_established() && facts.defines(member.kind))
        else {
            return Vec::new();
        };
        let Ok(files) = plan::member_files(given, member, facts) else { return Vec::new() };
        let wanted = settings::defined_by(member, facts, &files).own_settings;
        let secrets = &given.spec.secrets;
        let report = |Difference { name, wanted, running, next, source }| {
            let is_secret = wanted.as_ref().is_some_and(|value| secrets.hide(&name, value));
            let show = |value: &Option<String>| {
                let is_hidden =
                    |value: &String| is_secret || Some(value) != wanted.as_ref() && secrets.hide_found(&name, value);
                value.as_ref().map(|value| if is_hidden(value) { HIDDEN.to_owned() } else { value.clone() })
            };
            let next_from = source.map(|source| source.to_string());
            Self { wanted: show(&wanted), running: show(&running), next: show(&next), next_from, name: name.clone() }
        };
        let mut differences = settings::differences(member, facts, &wanted, &facts.definition(member.kind));
        // Until it is adopted, a member is held only to what the inventory names.
        let named = version_flags::respell(member.version, member.named_settings());
        let is_met = |Difference { name, wanted, running, .. }: &Difference| {
            wanted == running || running.is_none() && wanted.as_ref().is_some_and(|value| kept::is_default(name, value))
        };
        differences.retain(|setting| !member.is_unadopted() || named.contains_key(&setting.name) && !is_met(setting));
        differences.into_iter().map(report).collect()
    }
}

/// A table with one row for all the hosts on which a setting differs alike, or nothing.
pub(super) fn text<'a>(members: impl Iterator<Item = (&'a str, &'a [SettingReport])>) -> String {
    let mut hosts: IndexMap<&SettingReport, Vec<&str>> = IndexMap::new();
    for (host, settings) in members {
        settings.iter().for_each(|setting| hosts.entry(setting).or_default().push(host));
    }
    let row = |(setting, hosts): (&&SettingReport, &Vec<&str>)| {
        let cell = |value: &Option<String>| output::printable(value.as_deref().unwrap_or("-"));
        vec![
            output::printable(&setting.name),
            cell(&setting.wanted),
            cell(&setting.running),
            cell(&setting.next),
            list(hosts),
        ]
    };
    let rows: Vec<Vec<String>> = hosts.iter().map(row).collect();
    if rows.is_empty() {
        String::new()
    } else {
        output::table(&["SETTING", "WANTED", "RUNNING", "NEXT START", "ON"], &rows)
    }
}
