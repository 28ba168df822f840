//! A plan as text, or as JSON.

use std::collections::BTreeMap;

use console::{Style, style};
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::output::{labelled, printable};
use crate::plan::effects::{Disruption, Loss};
use crate::plan::{self, Change, Ending, Op, Plan, Step, Work};
use crate::secret::Secrets;
use crate::units::{count, list};

pub fn text(plan: &Plan, with_diffs: bool) -> String {
    let diffs = with_diffs.then_some(&plan.secrets);
    let mut text = steps_text(&plan.steps, diffs);
    match &plan.ending {
        Ending::Complete => {}
        Ending::Replan(why) => text += &format!("{}\n  {why}\n", style("Then observe and plan again").bold()),
        Ending::Paused(pause) if !plan.is_empty() => {
            text += &format!("{}\n  {}\n", style("Then pause").bold(), pause.message)
        }
        Ending::Paused(_) => {}
    }
    text += &steps_text(&plan.forecast, diffs);
    if !text.is_empty() {
        text.push('\n');
    }
    for note in &plan.notes {
        text += &format!("{}\n", labelled("note", &Style::new().cyan().bold(), note));
    }
    text + &summary(plan)
}

fn summary(plan: &Plan) -> String {
    let hosts: IndexSet<&String> = plan.shown_changes().map(|change| &change.host).collect();
    if hosts.is_empty() {
        return format!("No changes. Digest {}\n", plan.digest());
    }
    let mut disrupted: BTreeMap<Disruption, Vec<(&String, Option<&str>)>> = BTreeMap::new();
    for change in plan.shown_changes() {
        for disruption in change.effects().disruptions() {
            disrupted.entry(disruption).or_default().push((&change.host, change.cluster().map(|kind| kind.name)));
        }
    }
    let stops =
        [Disruption::Restart, Disruption::Stop, Disruption::ApiServer].iter().any(|stop| disrupted.contains_key(stop));
    let told = disrupted.iter().filter_map(|(disruption, places)| tell(*disruption, places));
    let told: Vec<String> = (!stops).then(|| "no restarts".to_owned()).into_iter().chain(told).collect();
    let (changes, hosts) = (count(plan.shown_changes().count(), "change"), count(hosts.len(), "host"));
    format!("{} {changes} on {hosts}, {}. Digest {}\n", style("Plan:").bold(), told.join(", "), plan.digest())
}

/// What stops or is lost, given the host and cluster of each such change.
fn tell(disruption: Disruption, places: &[(&String, Option<&str>)]) -> Option<String> {
    let members = count(places.iter().collect::<IndexSet<_>>().len(), "member");
    Some(match disruption {
        Disruption::Restart => count(places.len(), "restart"),
        Disruption::Stop => format!("{members} stopped"),
        Disruption::Pause => format!("{members} paused"),
        Disruption::Remove => format!("{members} removed"),
        Disruption::Discard(Loss::History) => "history dropped".to_owned(),
        Disruption::Discard(Loss::Values) => "live keys overwritten".to_owned(),
        Disruption::Discard(Loss::NewerFormat) => "storage downgraded".to_owned(),
        Disruption::Discard(Loss::SetAside) => format!("the data of {members} set aside"),
        Disruption::Discard(Loss::Purge) => format!("the data of {members} deleted"),
        Disruption::ApiServer => count(places.len(), "API server restart"),
        Disruption::Trust => "the trusted CAs changed".to_owned(),
        Disruption::Bootstrap | Disruption::Add | Disruption::Command => return None,
    })
}

/// `diffs` is what they must hide, if they are wanted.
fn steps_text(steps: &[Step], diffs: Option<&Secrets>) -> String {
    let (mut text, mut task) = (String::new(), "");
    for step in steps {
        if std::mem::replace(&mut task, &step.task) != step.task {
            text += &format!("{}\n", style(task).bold());
        }
        text += &step_text(step, diffs);
    }
    text
}

fn step_text(step: &Step, diffs: Option<&Secrets>) -> String {
    if let Work::Roll { changes, throttle, .. } = &step.work {
        let numbered = changes
            .iter()
            .enumerate()
            .map(|(index, change)| format!("  {}. {}: {}", index + 1, change.host, change_text(change, diffs)));
        let pace = (*throttle > 1 && changes.len() > 2)
            .then(|| format!("  after the first, up to {throttle} at a time as quorum allows; the leader alone\n"));
        return numbered.chain(pace).collect();
    }
    let mut by_host: IndexMap<&str, Vec<String>> = IndexMap::new();
    for change in step.changes() {
        by_host.entry(&change.host).or_default().push(change_text(change, diffs));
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

fn change_text(change: &Change, diffs: Option<&Secrets>) -> String {
    let (action, target) = change.describe();
    let disrupts = change.effects().disruptions().into_iter().any(|disruption| tell(disruption, &[]).is_some());
    let colour = if disrupts || action == "delete" { Style::new().yellow().bold() } else { Style::new().green() };
    let mut text = format!(
        "{} {}  {}\n",
        colour.apply_to(action),
        printable(&target),
        style(printable(&format!("({})", change.why))).dim()
    );
    for line in printable(&diff_text(change, diffs)).lines() {
        let colour = match line.chars().next() {
            Some('+') => Style::new().green(),
            Some('-') => Style::new().red(),
            _ => Style::new().dim(),
        };
        text += &format!("        {}\n", colour.apply_to(line));
    }
    text
}

fn diff_text(change: &Change, diffs: Option<&Secrets>) -> String {
    change.edits().iter().filter_map(|edit| plan::diff(edit, diffs?)).collect()
}

pub fn change_json(task: &str, change: &Change, diffs: Option<&Secrets>) -> Value {
    let (action, target) = change.describe();
    let cluster = change.cluster().map(|kind| kind.name);
    let mut value = json!({"task": task, "host": change.host, "cluster": cluster, "action": action, "target": target, "why": change.why});
    if let (Op::Cluster(..) | Op::RestartApiServer(_), [_, ..]) = (&change.op, change.edits()) {
        value["files"] = change
            .edits()
            .iter()
            .map(|edit| json!({"action": edit.describe().0, "target": edit.describe().1}))
            .collect();
    }
    let diffs = diff_text(change, diffs);
    if !diffs.is_empty() {
        value["diff"] = diffs.into();
    }
    value
}

pub fn json(plan: &Plan, with_diffs: bool) -> Value {
    let (steps, diffs) = (plan.steps.iter().chain(&plan.forecast), with_diffs.then_some(&plan.secrets));
    let changes =
        steps.flat_map(|step| step.changes().into_iter().map(move |change| change_json(&step.task, change, diffs)));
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
