//! A plan as text, or as JSON.

use console::{Style, style};
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::output::{labelled, printable};
use crate::host::edit::{Content, Edit};
use crate::plan::{Change, Ending, Op, Plan, Step, Work};
use crate::units::{count, list};

pub fn text(plan: &Plan, with_diffs: bool) -> String {
    let mut text = String::new();
    let mut task = "";
    for step in &plan.steps {
        if std::mem::replace(&mut task, &step.task) != step.task {
            text += &format!("{}\n", style(task).bold());
        }
        text += &step_text(step, with_diffs);
    }
    match &plan.ending {
        Ending::Complete => {}
        Ending::Replan(why) => text += &format!("{}\n  {why}\n", style("Then observe and plan again").bold()),
        Ending::Paused(pause) if !plan.is_empty() => {
            text += &format!("{}\n  {}\n", style("Then pause").bold(), pause.message)
        }
        Ending::Paused(_) => {}
    }
    if !text.is_empty() {
        text.push('\n');
    }
    for note in &plan.notes {
        text += &format!("{}\n", labelled("note", &Style::new().cyan().bold(), note));
    }
    text + &summary(plan)
}

fn summary(plan: &Plan) -> String {
    let hosts: indexmap::IndexSet<&String> = plan.changes().map(|change| &change.host).collect();
    if hosts.is_empty() {
        return format!("No changes. Digest {}\n", plan.digest());
    }
    let restarts = plan.changes().filter(|change| change.describe().0 == "restart").count();
    let restarts = if restarts == 0 { "no restarts".to_owned() } else { count(restarts, "restart") };
    let changes = count(plan.changes().count(), "change");
    format!(
        "{} {changes} on {}, {restarts}. Digest {}\n",
        style("Plan:").bold(),
        count(hosts.len(), "host"),
        plan.digest()
    )
}

fn step_text(step: &Step, with_diffs: bool) -> String {
    if let Work::Roll { changes, throttle, .. } = &step.work {
        let numbered = changes
            .iter()
            .enumerate()
            .map(|(index, change)| format!("  {}. {}: {}", index + 1, change.host, change_text(change, with_diffs)));
        let pace = (*throttle > 1 && changes.len() > 2)
            .then(|| format!("  after the first, up to {throttle} at a time as quorum allows; the leader alone\n"));
        return numbered.chain(pace).collect();
    }
    let mut by_host: IndexMap<&str, Vec<String>> = IndexMap::new();
    for change in step.changes() {
        by_host.entry(&change.host).or_default().push(change_text(change, with_diffs));
    }
    // Hosts that get the same changes, but for their own name in a certificate's path, are shown once.
    let mut alike: IndexMap<Vec<String>, Vec<(&str, Vec<String>)>> = IndexMap::new();
    for (host, lines) in by_host {
        let general = |line: &String| {
            line.replace(&format!("-{host}.pem"), "-HOST.pem").replace(&format!("-{host}-key.pem"), "-HOST-key.pem")
        };
        alike.entry(lines.iter().map(general).collect()).or_default().push((host, lines));
    }
    let group = |(general, hosts): (Vec<String>, Vec<(&str, Vec<String>)>)| {
        let lines = if let [(_, exact)] = &hosts[..] { exact } else { &general };
        let hosts = list(hosts.iter().map(|(host, _)| host));
        match &lines[..] {
            [line] => format!("  {hosts}: {line}"),
            lines => format!("  {hosts}:\n{}", lines.iter().map(|line| format!("    {line}")).collect::<String>()),
        }
    };
    alike.into_iter().map(group).collect()
}

fn change_text(change: &Change, with_diffs: bool) -> String {
    let (action, target) = change.describe();
    let colour =
        if change.is_disruptive() || action == "delete" { Style::new().yellow().bold() } else { Style::new().green() };
    let mut text = format!(
        "{} {}  {}\n",
        colour.apply_to(action),
        printable(&target),
        style(printable(&format!("({})", change.why))).dim()
    );
    for line in change
        .edits()
        .iter()
        .filter(|_| with_diffs)
        .filter_map(diff)
        .flat_map(|diff| printable(&diff).lines().map(str::to_owned).collect::<Vec<_>>())
    {
        let colour = match line.chars().next() {
            Some('+') => Style::new().green(),
            Some('-') => Style::new().red(),
            _ => Style::new().dim(),
        };
        text += &format!("        {}\n", colour.apply_to(line));
    }
    text
}

fn diff(edit: &Edit) -> Option<String> {
    let Edit::Write { path, content: Content::Text(after), before, .. } = edit else { return None };
    let lines = similar::TextDiff::from_lines(before.as_deref().unwrap_or_default(), after);
    let diff = lines
        .unified_diff()
        .context_radius(2)
        .header(if before.is_some() { path } else { "/dev/null" }, path)
        .to_string();
    Some(diff.lines().map(|line| masked(line) + "\n").collect())
}

/// Hides the value of a setting whose name says that it is a secret, and a password in a URL.
fn masked(line: &str) -> String {
    let Some((name, value)) = line.split_once('=') else { return line.to_owned() };
    let upper = name.to_uppercase();
    let is_secret = ["PASSWORD", "PASSWD", "SECRET", "TOKEN", "CREDENTIAL"].iter().any(|word| upper.contains(word))
        || upper.ends_with("_KEY") && !value.starts_with('/');
    let has_login = value.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
    if is_secret || has_login { format!("{name}=<hidden>") } else { line.to_owned() }
}

pub fn change_json(task: &str, change: &Change, with_diffs: bool) -> Value {
    let (action, target) = change.describe();
    let cluster = change.cluster().map(|kind| kind.name);
    let mut value = json!({"task": task, "host": change.host, "cluster": cluster, "action": action, "target": target, "why": change.why});
    if let (Op::Cluster(..), [_, ..]) = (&change.op, change.edits()) {
        value["files"] = change
            .edits()
            .iter()
            .map(|edit| json!({"action": edit.describe().0, "target": edit.describe().1}))
            .collect();
    }
    let diffs: String = change.edits().iter().filter(|_| with_diffs).filter_map(diff).collect();
    if !diffs.is_empty() {
        value["diff"] = diffs.into();
    }
    value
}

pub fn json(plan: &Plan, with_diffs: bool) -> Value {
    let changes = plan
        .steps
        .iter()
        .flat_map(|step| step.changes().into_iter().map(|change| change_json(&step.task, change, with_diffs)));
    let then = match &plan.ending {
        Ending::Complete => Value::Null,
        Ending::Replan(why) => json!({"action": "replan", "why": why}),
        Ending::Paused(pause) => json!({"action": "pause", "why": pause.message}),
    };
    json!({
        "digest": plan.digest(),
        "changes": changes.collect::<Vec<_>>(),
        "then": then,
        "upgrade_due": plan.upgrade_due,
        "notes": plan.notes,
        "warnings": plan.warnings,
        "errors": plan.left_undone,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diff_hides_secrets_but_not_the_paths_of_keys() {
        assert_eq!(masked("+ETCD_DISCOVERY_PASSWORD=x"), "+ETCD_DISCOVERY_PASSWORD=<hidden>");
        assert_eq!(masked("-HTTPS_PROXY=http://me:x@proxy"), "-HTTPS_PROXY=<hidden>");
        assert_eq!(masked(" ETCDCTL_KEY=/etc/key.pem"), " ETCDCTL_KEY=/etc/key.pem");
    }
}
