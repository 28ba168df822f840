//! What a snapshot's keys say: which there were at some revision, and what takes the room.

pub mod bootstrap;
pub mod deletion;
pub mod difference;
mod emptying;
pub mod encryption;
mod relatives;
mod selection;
pub mod usage;

pub use relatives::Relatives;
pub use selection::{Collector, Held, Selection};

/// A key for people. What is not printable text is written as escapes.
pub fn shown(key: &[u8]) -> String {
    match std::str::from_utf8(key) {
        Ok(text) if !text.contains(char::is_control) => text.to_owned(),
        _ => key.escape_ascii().to_string(),
    }
}

/// For a table or a plan, where one very long key would drown the rest.
pub fn shortened(shown: &str) -> String {
    console::truncate_str(shown, 120, "...").into_owned()
}
