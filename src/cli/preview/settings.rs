//! The settings that a plan's restarts change, as `old -> new`.

use indexmap::{IndexMap, IndexSet};

use crate::cli::output::printable;
use crate::plan::Plan;
use crate::units::list;

pub const TITLE: &str = "Settings that change";

/// Members whose setting changes alike share a line.
pub fn lines(plan: &Plan) -> Vec<String> {
    let mut alike: IndexMap<(String, &str), IndexSet<&String>> = IndexMap::new();
    for change in plan.shown_changes() {
        for setting in change.settings() {
            let (old, new) = setting.shown();
            let text = format!("{}: {} -> {}", setting.name, value(old), value(new));
            alike.entry((text, change.cluster().map_or("", |kind| kind.name))).or_default().insert(&change.host);
        }
    }
    let line = |((text, cluster), mut hosts): ((String, &str), IndexSet<&String>)| {
        hosts.sort();
        printable(&format!("{text}  ({cluster} on {})", list(hosts)))
    };
    alike.into_iter().map(line).collect()
}

fn value(value: Option<&str>) -> String {
    match value {
        None => "(not set)".to_owned(),
        Some(text) if text.is_empty() || text.contains(char::is_whitespace) => format!("{text:?}"),
        Some(text) => text.to_owned(),
    }
}
