//! A plan's tasks in order, with the changes of each.

use console::{Style, style};
use indexmap::{IndexMap, IndexSet};

use super::Depth;
use super::impact::is_felt;
use crate::cli::output::printable;
use crate::host::edit::Edit;
use crate::plan::{self, Change, Ending, Op, Plan, Step, Work};
use crate::secret::Secrets;
use crate::units::{count, list};

pub fn text(plan: &Plan, depth: Depth) -> String {
    let tasks = |steps: &[Step]| -> String {
        steps.chunk_by(|one, next| one.task == next.task).map(|steps| task_text(steps, depth, &plan.secrets)).collect()
    };
    let section = |title: &str, text: &str| {
        let lines: String = printable(text).lines().map(|line| format!("  {line}\n")).collect();
        format!("{}\n{lines}", style(title).bold())
    };
    let ending = match &plan.ending {
        Ending::Replan(why) => section("Then observe and plan again", why),
        Ending::Paused(pause) if !plan.is_empty() => section("Then pause", &pause.to_string()),
        Ending::Paused(_) | Ending::Complete => String::new(),
    };
    tasks(&plan.steps) + &ending + &tasks(&plan.forecast)
}

fn task_text(steps: &[Step], depth: Depth, secrets: &Secrets) -> String {
    let diffs = (depth == Depth::Diffs).then_some(secrets);
    let routine: Vec<&Change> =
        steps.iter().flat_map(Step::changes).filter(|change| routine(change).is_some()).collect();
    let distinct: IndexSet<_> = routine.iter().map(|change| (change.describe(), &change.why)).collect();
    // A single operation takes no more room than its tally, and says why.
    let folds = depth == Depth::Folded && distinct.len() > 1;
    let title = style(printable(steps.first().map_or("", |step| &step.task))).bold();
    let tally = if folds { format!("  {}\n", tally(&routine)) } else { String::new() };
    let told = |change: &Change| change_text(change, depth, diffs);
    let rest = steps.iter().map(|step| step_text(step, |change| !folds || self::routine(change).is_none(), told));
    format!("{title}\n{tally}{}", rest.collect::<String>())
}

/// For file work that stops nothing and loses nothing: the verb and the noun under which it is counted.
fn routine(change: &Change) -> Option<(&'static str, &'static str)> {
    let edit = match &change.op {
        Op::Issue(_) => return Some(("issue", "certificate")),
        Op::Edit(edit) => edit,
        _ => return None,
    };
    Some(match edit {
        Edit::User(_) => ("add", "user"),
        Edit::Group(_) => ("add", "group"),
        Edit::Dir { .. } => ("prepare", "directory"),
        Edit::Permissions { .. } => ("correct the permissions of", "file"),
        Edit::Write { .. } => ("write", "file"),
        Edit::Record(_) => ("update", "host record"),
        Edit::Link { .. } | Edit::HardLink { .. } | Edit::Pin { .. } => ("make", "link"),
        Edit::Enable(_) | Edit::Arm(_) => ("enable", "unit"),
        Edit::Delete(_)
        | Edit::DeleteTree(_)
        | Edit::HandOver { .. }
        | Edit::Disable(_)
        | Edit::StopJob(_)
        | Edit::ForgetFailure(_)
        | Edit::RebuildSystemTrust => return None,
    })
}

fn tally(changes: &[&Change]) -> String {
    let mut kinds: IndexMap<(&str, &str), IndexSet<(&String, String)>> = IndexMap::new();
    for change in changes {
        if let Some(kind) = routine(change) {
            kinds.entry(kind).or_default().insert((&change.host, change.describe().1));
        }
    }
    let hosts: IndexSet<&String> = changes.iter().map(|change| &change.host).collect();
    let told =
        kinds.iter().map(|((verb, noun), targets)| format!("{} {}", style(verb).green(), count(targets.len(), noun)));
    format!("{}: {}", list(hosts), told.collect::<Vec<_>>().join(", "))
}

fn step_text(step: &Step, is_shown: impl Fn(&Change) -> bool, told: impl Fn(&Change) -> String) -> String {
    if let Work::Roll { changes, throttle, .. } = &step.work {
        let numbered = changes
            .iter()
            .enumerate()
            .map(|(index, change)| format!("  {}. {}: {}", index + 1, change.host, told(change)));
        let pace = (*throttle > 1 && changes.len() > 2)
            .then(|| format!("  after the first, up to {throttle} at a time as quorum allows; the leader alone\n"));
        return numbered.chain(pace).collect();
    }
    let mut by_host: IndexMap<&str, Vec<String>> = IndexMap::new();
    for change in step.changes().into_iter().filter(|change| is_shown(change)) {
        by_host.entry(&change.host).or_default().push(told(change));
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

fn change_text(change: &Change, depth: Depth, diffs: Option<&Secrets>) -> String {
    let (action, target) = change.describe();
    let disrupts = change.effects().disruptions().into_iter().any(is_felt);
    let colour = if disrupts || action == "delete" { Style::new().yellow().bold() } else { Style::new().green() };
    let mut text = format!(
        "{} {}  {}\n",
        colour.apply_to(action),
        printable(&target),
        style(printable(&format!("({})", change.why))).dim()
    );
    for edit in inner_edits(change).iter().filter(|edit| depth != Depth::Folded || edit.describe().0 == "delete") {
        let (action, target) = edit.describe();
        text += &format!("        {action} {}\n", printable(target));
    }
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

/// The file work that is part of a restart or a stop.
pub fn inner_edits(change: &Change) -> &[Edit] {
    if matches!(change.op, Op::Cluster(..) | Op::RestartApiServer(_)) { change.edits() } else { &[] }
}

pub fn diff_text(change: &Change, diffs: Option<&Secrets>) -> String {
    change.edits().iter().filter_map(|edit| plan::diff(edit, diffs?)).collect()
}
