//! A plan for programs. Released fields stay as they are.

use serde_json::{Value, json};

use super::steps::{diff_text, inner_edits};
use crate::plan::{Change, Ending, Plan};
use crate::secret::Secrets;

pub fn change_json(task: &str, change: &Change, diffs: Option<&Secrets>) -> Value {
    let (action, target) = change.describe();
    let cluster = change.cluster().map(|kind| kind.name);
    let mut value = json!({"task": task, "host": change.host, "cluster": cluster, "action": action, "target": target, "why": change.why});
    if let edits @ [_, ..] = inner_edits(change) {
        value["files"] =
            edits.iter().map(|edit| json!({"action": edit.describe().0, "target": edit.describe().1})).collect();
    }
    if let [_, ..] = change.settings() {
        let shown = change.settings().iter().map(|setting| {
            let (old, new) = setting.shown();
            json!({"name": setting.name, "old": old, "new": new})
        });
        value["settings"] = shown.collect();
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
        "installation": plan.subject.installation,
        "cluster_ids": plan.subject.clusters,
        "changes": changes.collect::<Vec<_>>(),
        "then": then,
        "upgrade_due": plan.upgrade_due,
        "notes": plan.notes,
        "warnings": plan.warnings,
        "errors": plan.left_undone,
    })
}
