//! The lines that are redrawn at a terminal, and the bars of transfers among them.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use console::Term;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use super::output::{printable, say};
use crate::transfer::{self, Gauge};
use crate::units::bytes;

static LIVE: OnceLock<MultiProgress> = OnceLock::new();

/// Logs and redrawn lines would garble each other.
pub fn start(is_logging: bool) {
    if Term::stderr().is_term() && !is_logging && std::env::var("TERM").is_ok_and(|term| term != "dumb") {
        let _ = LIVE.set(MultiProgress::new());
    }
    transfer::watch(|what, size| match live() {
        Some(live) => bar(live, &what, size),
        None => lines(&what, size),
    });
}

/// `None` where only plain lines can be shown.
pub fn live() -> Option<&'static MultiProgress> {
    LIVE.get()
}

fn bar(live: &MultiProgress, what: &str, size: Option<u64>) -> Gauge {
    let template = match size {
        Some(_) => "  {bar:24.green} {bytes}/{total_bytes}, {eta} left  {wide_msg}",
        None => "  {spinner} {bytes}  {wide_msg}",
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = live.add(ProgressBar::new(size.unwrap_or(0)).with_style(style).with_finish(ProgressFinish::AndClear));
    bar.set_message(printable(what));
    Box::new(move |length| {
        bar.inc(length);
        if size.is_some_and(|size| bar.position() >= size) {
            bar.finish_and_clear();
        }
    })
}

fn lines(what: &str, size: Option<u64>) -> Gauge {
    const INTERVAL: Duration = Duration::from_secs(5);
    let (what, state) = (printable(what), Mutex::new((0, Instant::now())));
    let whole = size.map(|size| format!(" of {}", bytes(size))).unwrap_or_default();
    Box::new(move |length| {
        let (copied, shown) = &mut *state.lock().unwrap_or_else(PoisonError::into_inner);
        *copied += length;
        if shown.elapsed() >= INTERVAL {
            *shown = Instant::now();
            say(&format!("{what}: copied {}{whole}", bytes(*copied)));
        }
    })
}
