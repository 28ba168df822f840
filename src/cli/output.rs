//! Results go to stdout, and everything else to stderr. A closed pipe is not an error.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use console::{Alignment, Style, measure_text_width, pad_str};
use serde_json::{Value, json};

use crate::diagnostic::Diagnostic;
use crate::run::{Error, Exit};

/// Only this program's own events are logged: a library's may hold what crosses the wire.
pub fn start_logging(verbosity: u8) {
    use tracing::Level;
    use tracing_subscriber::prelude::*;
    let level = match verbosity {
        0 => Level::WARN,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let own = tracing_subscriber::filter::Targets::new().with_target("etcdform", level);
    let _ = tracing_subscriber::registry()
        .with(lines.with_timer(tracing_subscriber::fmt::time::uptime()))
        .with(own)
        .try_init();
}

static STDOUT_IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// For a command that writes a file to stdout.
pub fn send_results_to_stderr() {
    STDOUT_IS_TAKEN.store(true, Ordering::Relaxed);
}

pub fn result(text: &str) -> Exit {
    stream(|stdout| stdout.write_all(text.as_bytes()))
}

/// For a result that is too long to be put together first.
pub fn stream(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Exit {
    let stdout: Box<dyn Write> = match STDOUT_IS_TAKEN.load(Ordering::Relaxed) {
        true => Box::new(std::io::stderr().lock()),
        false => Box::new(std::io::stdout().lock()),
    };
    let mut stdout = std::io::BufWriter::new(stdout);
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            say(&format!("error: cannot write the result: {error}"));
            Exit::Failed
        }
        _ => Exit::Done,
    }
}

pub fn json(value: &Value) -> Exit {
    result(&format!("{value:#}\n"))
}

/// Prints a report, and ends with `exit` unless it could not be printed.
pub fn ending_with(exit: Exit, printed: Exit) -> Exit {
    if printed == Exit::Done { exit } else { printed }
}

pub fn say(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Text from a host may hold anything, and must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

pub fn labelled(label: &str, style: &Style, diagnostic: &Diagnostic) -> String {
    format!("{} {}", style.apply_to(format!("{label}:")), printable(&diagnostic.to_string()))
}

pub fn warning_text(diagnostic: &Diagnostic) -> String {
    labelled("warning", &Style::new().for_stderr().yellow().bold(), diagnostic)
}

pub fn warning(diagnostic: &Diagnostic) {
    say(&warning_text(diagnostic));
}

pub fn errors(error: &Error) {
    for (index, diagnostic) in error.diagnostics.iter().enumerate() {
        let is_last = index + 1 == error.diagnostics.len();
        let diagnostic = if error.exit == Exit::Refused && is_last {
            diagnostic.clone().detail("nothing was changed")
        } else {
            diagnostic.clone()
        };
        say(&labelled("error", &Style::new().for_stderr().red().bold(), &diagnostic));
    }
}

pub fn fail(error: &Error, as_json: bool) -> Exit {
    errors(error);
    if as_json {
        json(&json!({"exit": error.exit as u8, "reason": error.reason, "errors": error.diagnostics}));
    }
    error.exit
}

/// Aligned columns under a dim heading, each line indented by two spaces.
pub fn table(heading: &[&str], rows: &[Vec<String>]) -> String {
    let heading: Vec<String> = heading.iter().map(|title| console::style(title).dim().to_string()).collect();
    let all = || std::iter::once(&heading).chain(rows);
    let width =
        |column: usize| all().filter_map(|row| row.get(column)).map(|cell| measure_text_width(cell)).max().unwrap_or(0);
    let widths: Vec<usize> = (0..heading.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, width)| pad_str(cell, *width, Alignment::Left, None)).collect();
        format!("  {}\n", cells.join("  ").trim_end())
    };
    all().map(line).collect()
}
