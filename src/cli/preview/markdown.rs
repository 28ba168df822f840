//! A plan for a pull request.

use console::strip_ansi_codes;

use super::{Depth, impact, settings, steps};
use crate::cli::output::printable;
use crate::diagnostic::Diagnostic;
use crate::plan::{Ending, Plan};
use crate::run::{Error, Exit};

/// All that comes from an inventory or a host stands in code blocks, where it cannot be taken for markup.
pub fn markdown(plan: &Plan, depth: Depth) -> String {
    let pause = match &plan.ending {
        Ending::Paused(pause) if plan.is_empty() => std::slice::from_ref(&**pause),
        _ => &[],
    };
    let told = [("error", &*plan.left_undone), ("paused", pause), ("warning", &plan.warnings), ("note", &plan.notes)];
    let told = told.into_iter().flat_map(|(label, all)| labelled(label, all));
    let sections = [
        (impact::TITLE, impact::lines(plan).join("\n")),
        (settings::TITLE, settings::lines(plan).join("\n")),
        ("Steps", strip_ansi_codes(&steps::text(plan, depth)).into_owned()),
        ("Errors, warnings and notes", told.collect::<Vec<_>>().join("\n")),
    ];
    let sections = sections.iter().filter(|(_, text)| !text.is_empty());
    let sections: String = sections.map(|(title, text)| format!("\n### {title}\n\n{}", fenced(text))).collect();
    let subject = impact::subject(plan).map(|line| format!("\n{line}\n")).unwrap_or_default();
    format!("## etcdform plan\n\n**{}**\n{subject}{sections}", impact::summary(plan))
}

/// Stands in for a plan that could not be made, so that a reviewer is not left with an empty page.
pub fn markdown_without_plan(error: &Error) -> String {
    let verdict = if error.exit == Exit::Refused { "Refused" } else { "No plan could be made" };
    let errors: Vec<String> = labelled("error", &error.diagnostics).collect();
    format!("## etcdform plan\n\n**{verdict}**\n\n{}", fenced(&errors.join("\n")))
}

fn labelled(label: &str, all: &[Diagnostic]) -> impl Iterator<Item = String> {
    all.iter().map(move |one| printable(&format!("{label}: {one}")))
}

fn fenced(text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}text\n{}\n{fence}\n", text.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_close_its_own_block() {
        assert_eq!(fenced("a `b`\n"), "```text\na `b`\n```\n");
        assert_eq!(fenced("````\n# x"), "`````text\n````\n# x\n`````\n");
    }
}
