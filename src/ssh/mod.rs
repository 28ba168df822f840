//! Reaches hosts: runs scripts there as root, and opens TCP connections from there.
//!
//! A [`Dialer`] turns the inventory's targets into [`Link`]s. It reads settings as `ssh` would, but speaks the
//! protocol itself, so that a host costs one login for a whole run.

mod arguments;
mod config_file;
mod connection;
mod dialer;
mod error;
mod keyring;
mod known_hosts;
mod link;
mod login;
mod pattern;
mod pipes;
mod pool;
mod questions;
mod settings;
mod shell;
mod transport;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use dialer::{Dialer, Fallbacks, Options, Patience};
pub use error::{Error, ErrorKind};
pub use link::Link;
pub use pipes::Tunnel;
pub use questions::{Prompter, UnknownKey};
pub use shell::{Exit, Output, Process};

/// What these locks guard is whole after every statement, so a panic elsewhere does not spoil it.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
