//! A command's JSON as text that is the same on every run, and short enough to review.

use std::sync::OnceLock;

use indexmap::IndexMap;
use regex::Regex;
use serde_json::Value;

/// The actions that only put files, users and links in place.
const PLAIN: [&str; 9] = ["user", "group", "mkdir", "permissions", "write", "link", "issue", "record", "delete"];

pub fn text<'a>(value: &'a Value, field: &str) -> &'a str {
    value[field].as_str().unwrap_or_default()
}

pub fn items<'a>(value: &'a Value, field: &str) -> &'a [Value] {
    value[field].as_array().map_or(&[], Vec::as_slice)
}

fn is_plain(change: &Value) -> bool {
    PLAIN.contains(&text(change, "action"))
}

pub fn outline(command: &str, result: &Value) -> String {
    let mut lines = vec![format!("$ etcdform {command}")];
    let changes = items(result, "changes");
    for task in changes.chunk_by(|one, next| one["task"] == next["task"]) {
        lines.push(text(&task[0], "task").to_owned());
        for run in task.chunk_by(|one, next| one["cluster"].is_null() && next["cluster"].is_null()) {
            lines.extend(by_host(run));
        }
    }
    match result["reason"].as_str() {
        Some(reason) => lines.push(format!("Refused: {reason}")),
        None if changes.is_empty() => lines.push("No changes".to_owned()),
        None => {}
    }
    if let then @ Value::Object(_) = &result["then"] {
        lines.push(format!("Then {}: {}", text(then, "action"), text(then, "why")));
    }
    for label in ["note", "warning", "error"] {
        for diagnostic in items(result, &format!("{label}s")) {
            lines.push(format!("{label}: {}", text(diagnostic, "message")));
            lines.extend(items(diagnostic, "details").iter().map(|detail| format!("  {}", detail.as_str().unwrap())));
            lines.extend(diagnostic["hint"].as_str().map(|hint| format!("  hint: {hint}")));
        }
    }
    without_chance(&lines.join("\n"))
}

/// Each host's share of changes that need no order between hosts. Hosts whose shares are alike are shown once.
fn by_host(changes: &[Value]) -> Vec<String> {
    let mut shares: IndexMap<&str, Vec<&Value>> = IndexMap::new();
    changes.iter().for_each(|change| shares.entry(text(change, "host")).or_default().push(change));
    let mut alike: IndexMap<Vec<String>, Vec<&str>> = IndexMap::new();
    for (host, share) in shares {
        let runs = share.chunk_by(|one, next| is_plain(one) && is_plain(next));
        alike.entry(runs.flat_map(folded).collect()).or_default().push(host);
    }
    let shown =
        alike.iter().flat_map(|(lines, hosts)| lines.iter().map(|line| format!("  {}: {line}", hosts.join(", "))));
    shown.collect()
}

fn folded(run: &[&Value]) -> Vec<String> {
    if run.len() <= 2 {
        let whole = |change| format!("{} {} ({})", text(change, "action"), text(change, "target"), text(change, "why"));
        return run.iter().copied().map(whole).collect();
    }
    let mut counts: IndexMap<&str, usize> = IndexMap::new();
    run.iter().for_each(|change| *counts.entry(text(change, "action")).or_default() += 1);
    vec![counts.iter().map(|(action, count)| format!("{action} x{count}")).collect::<Vec<_>>().join(", ")]
}

pub fn without_chance(text: &str) -> String {
    let patterns = [
        (r"\S+_manual\.db", "$$SNAPSHOT"),
        (r"file://\S+/", "file://<mirror>/"),
        (r"\b(entry|revision) \d+", "$1 <n>"),
        (r"[\d.]+ KiB, into", "<size>, into"),
        (r"\b\d{4}-\d\d-\d\d(T[\d:]+Z)?", "<date>"),
        (r"\b[0-9a-f]{12,}\b", "<id>"),
    ];
    static COMPILED: OnceLock<[(Regex, &str); 6]> = OnceLock::new();
    let compiled = COMPILED.get_or_init(|| patterns.map(|(pattern, name)| (Regex::new(pattern).unwrap(), name)));
    compiled.iter().fold(text.to_owned(), |text, (pattern, name)| pattern.replace_all(&text, *name).into_owned())
}
