//! The internals of the `etcdform` command.
//!
//! The supported interface is the command line and its files. Nothing in this library is stable.

// Laying out the nested futures of a whole command goes deeper than the default allows.
#![recursion_limit = "256"]

pub mod cli;
pub mod diagnose;
pub mod diagnostic;
pub mod digest;
pub mod doctor;
pub mod engine;
pub mod env_file;
pub mod etcd;
#[cfg(test)]
mod fuzz;
pub mod host;
pub mod inventory;
pub mod keyspace;
pub mod kubernetes;
pub mod logs;
pub mod moment;
pub mod monitoring;
pub mod observe;
pub mod pki;
pub mod plan;
pub mod playbook;
pub mod quote;
pub mod refusal;
pub mod release;
pub mod run;
pub mod runtime;
pub mod script;
pub mod secret;
pub mod site;
pub mod snapshot;
pub mod spec;
pub mod ssh;
pub mod templates;
pub mod transfer;
pub mod transport;
pub mod units;
pub mod version;
