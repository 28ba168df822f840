//! Shows the engine's events: a live line for each busy host at a terminal, plain lines anywhere else.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use console::style;
use indicatif::{MultiProgress, ProgressBar};

use super::bars;
use super::output::{printable, say, warning_text};
use crate::engine::Event;
use crate::plan::{Change, Op};

pub struct Progress {
    shows_output: bool,
    tasks_begun: AtomicUsize,
    /// By host and cluster.
    spinners: Mutex<HashMap<(String, Option<&'static str>), ProgressBar>>,
}

fn title(change: &Change) -> String {
    let (action, target) = change.describe();
    printable(&format!("{}: {action} {target}", change.host))
}

/// Files are written by the batch, too quickly for each to deserve a beginning and an end.
fn is_instant(change: &Change) -> bool {
    matches!(change.op, Op::Edit(_) | Op::Issue(_))
}

impl Progress {
    pub fn new(verbose: bool) -> Self {
        Self { shows_output: verbose, tasks_begun: AtomicUsize::new(0), spinners: Mutex::default() }
    }

    /// `[3/8] Issue certificates`
    fn heading(&self, name: &str, following: usize) -> String {
        let number = self.tasks_begun.fetch_add(1, Ordering::Relaxed) + 1;
        printable(&format!("[{number}/{}] {name}", number + following))
    }

    pub fn show(&self, event: Event<'_>) {
        match (bars::live(), event) {
            (Some(live), event) => self.draw(live, event),
            (None, Event::Task { name, following }) => say(&format!("== {}", self.heading(name, following))),
            (None, Event::Output(change, text)) => {
                for line in printable(text).lines().filter(|_| self.shows_output) {
                    say(&format!("{} | {line}", change.host));
                }
            }
            (None, Event::Began(change) | Event::Failed(change)) if is_instant(change) => {}
            (None, Event::Began(change)) => say(&format!("{} ...", title(change))),
            (None, Event::Progress(change, step)) => say(&format!("{}: {}", title(change), printable(step))),
            (None, Event::Saved(change, place)) => say(&format!("{}: saved {}", title(change), printable(place))),
            (None, Event::Done(change)) => say(&format!("{} done", title(change))),
            (None, Event::Failed(change)) => say(&format!("{} did not finish", title(change))),
            (None, Event::Warning(warning)) => say(&warning_text(warning)),
        }
    }

    fn draw(&self, live: &MultiProgress, event: Event<'_>) {
        let mut spinners = self.spinners.lock().unwrap_or_else(PoisonError::into_inner);
        let key = |change: &Change| (change.host.clone(), change.cluster().map(|kind| kind.name));
        let print = |line: String| live.suspend(|| say(&line));
        match event {
            Event::Task { name, following } => {
                print(style(self.heading(name, following)).for_stderr().bold().to_string())
            }
            Event::Warning(warning) => {
                spinners.drain().for_each(|(_, spinner)| spinner.finish_and_clear());
                print(warning_text(warning));
            }
            Event::Saved(..) | Event::Output(..) => {}
            Event::Began(change) => {
                let spinner = spinners.entry(key(change)).or_insert_with(|| live.add(ProgressBar::new_spinner()));
                spinner.enable_steady_tick(Duration::from_millis(100));
                spinner.set_message(title(change));
            }
            Event::Progress(change, step) => {
                spinners
                    .get(&key(change))
                    .inspect(|spinner| spinner.set_message(format!("{}: {}", title(change), printable(step))));
            }
            Event::Done(change) | Event::Failed(change) => {
                let Some(spinner) = spinners.remove(&key(change)) else { return };
                spinner.finish_and_clear();
                live.remove(&spinner);
                let mark = if matches!(event, Event::Done(_)) { style("✓").green() } else { style("✗").red() };
                let what = if is_instant(change) { format!("{}: files", change.host) } else { title(change) };
                let took = style(format!("{:.1} s", spinner.elapsed().as_secs_f32())).for_stderr().dim();
                print(format!("  {} {what}  {took}", mark.for_stderr()));
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let spinners = self.spinners.get_mut().unwrap_or_else(PoisonError::into_inner);
        spinners.values().for_each(ProgressBar::finish_and_clear);
    }
}
