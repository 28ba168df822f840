//! A plan as text, as Markdown or as JSON.

mod impact;
mod json;
mod markdown;
mod settings;
mod steps;

use console::{Style, style};

pub use self::json::{change_json, json};
pub use self::markdown::{markdown, markdown_without_plan};
use super::output::labelled;
use crate::plan::Plan;

/// How much of the file work a plan shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// One line for each task.
    Folded,
    Operations,
    Diffs,
}

pub fn text(plan: &Plan, depth: Depth) -> String {
    let section = |title: &str, lines: Vec<String>, colour: Style| match lines.is_empty() {
        true => String::new(),
        false => {
            let lines: String = lines.iter().map(|line| format!("  {}\n", colour.apply_to(line))).collect();
            format!("{}\n{lines}\n", style(title).bold())
        }
    };
    let mut text = section(impact::TITLE, impact::lines(plan), Style::new().yellow());
    text += &section(settings::TITLE, settings::lines(plan), Style::new());
    let steps = steps::text(plan, depth);
    if !steps.is_empty() {
        text += &format!("{steps}\n");
    }
    for note in &plan.notes {
        text += &format!("{}\n", labelled("note", &Style::new().cyan().bold(), note));
    }
    text.extend(impact::subject(plan).map(|line| line + "\n"));
    format!("{text}{}\n", style(impact::summary(plan)).bold())
}
