//! Reports the bytes of a long copy to whoever shows progress. As with logging, the command line decides who that is.

use std::sync::OnceLock;

/// Is told of each part's length, and dropped at the end.
pub type Gauge = Box<dyn Fn(u64) + Send + Sync>;

/// Makes a gauge from what is copied, and from its size if that is known.
pub type Watcher = fn(String, Option<u64>) -> Gauge;

static WATCHER: OnceLock<Watcher> = OnceLock::new();

pub fn watch(watcher: Watcher) {
    let _ = WATCHER.set(watcher);
}

pub struct Transfer(Option<Gauge>);

impl Transfer {
    pub fn begin(what: impl Into<String>, size: Option<u64>) -> Self {
        Self(WATCHER.get().map(|watcher| watcher(what.into(), size)))
    }

    pub fn advance(&self, length: usize) {
        self.0.iter().for_each(|gauge| gauge(length as u64));
    }
}
