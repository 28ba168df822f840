//! The internals of the `etcdform` command.
//!
//! The supported interface is the command line and its files. Nothing in this library is stable.

pub mod cli;
pub mod diagnostic;
pub mod inventory;
pub mod release;
pub mod secret;
pub mod spec;
pub mod ssh;
pub mod version;
