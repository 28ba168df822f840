//! What supervises a member. Only this module knows units, env files, pods and the paths of programs.
//!
//! Everything here builds or reads text. Running it is the business of `facts` and `engine`.

pub mod batch;
mod config;
mod definition;
pub mod intake;
mod links;
pub mod logs;
pub mod releases;
pub mod staging;
pub mod static_pod;
pub mod systemd;

use std::fmt::Debug;
use std::sync::Arc;

pub use config::{File, MemberConfig};
pub use definition::{Definition, Guard, HostFiles, Isolation, Source};
pub use releases::Tool;

use self::static_pod::StaticPod;
use crate::diagnostic::Diagnostic;
use crate::host::edit::Edit;
use crate::script::Script;
use crate::spec::{Kind, Layout};
use crate::templates::Templates;
use crate::version::Version;

/// The way to run one cluster's member on a host.
pub trait Runtime: Debug + Send + Sync {
    /// What its supervisor calls the member, such as `etcd.service`.
    fn service(&self) -> String;

    /// The systemd unit under which it runs.
    fn unit(&self) -> String;

    /// Where `files` go.
    fn paths(&self) -> Vec<String>;

    /// The one of them that says what to run.
    fn main_path(&self) -> String;

    /// The files that define the member. A change to any of them takes a restart.
    fn files(
        &self,
        config: &MemberConfig<'_>,
        host: &dyn HostFiles,
        templates: &Templates,
    ) -> Result<Vec<File>, Diagnostic>;

    /// `etcdctl` with the host's certificate.
    fn wrapper(&self, config: &MemberConfig<'_>, templates: &Templates) -> Result<String, Diagnostic>;

    /// What the member would start with.
    fn definition(&self, host: &dyn HostFiles) -> Definition;

    /// What keeps the host's own environment from reaching the member.
    fn isolation(&self, host: &dyn HostFiles) -> Option<Isolation>;

    /// What keeps a member without its data from founding a cluster, where its own files do not.
    fn guard(&self) -> Option<Guard>;

    /// Has the member start at boot, or stay down.
    fn enabling(&self, enabled: bool) -> Edit;

    /// Where `give_initial_cluster` writes.
    fn initial_cluster_path(&self) -> String;

    /// A program of the member's release that can be run on the host.
    fn tool(&self, host: &dyn HostFiles, layout: &Layout, version: Version, tool: Tool) -> Option<String>;

    fn programs(&self) -> Programs<'_>;

    /// The file, if any, that its supervisor watches: the member runs while it is there, and restarts as it changes.
    fn watched_file(&self) -> Option<String>;

    /// Does not wait for the member to serve.
    fn start(&self) -> Script;

    /// Returns when the process is gone. `listeners` are where it accepts clients. With `drains`, requests that are
    /// under way get time to finish, for clients that do not repeat them.
    fn stop(&self, listeners: &[(String, u16)], drains: bool) -> Script;

    /// As `stop`, for members that all stop together and so must not wait for each other.
    fn kill(&self, listeners: &[(String, u16)]) -> Script;

    fn require_stopped(&self) -> Script;

    /// For the next start alone, so that a member which loses its data cannot bootstrap or rejoin by itself.
    fn give_initial_cluster(&self, initial: &InitialCluster<'_>) -> Script;

    fn forget_initial_cluster(&self) -> Script;

    /// Its output is for `is_down`.
    fn state(&self) -> Script;

    /// Whether the member is stopped, failed, or waiting to be started again after a crash.
    fn is_down(&self, state: &str) -> bool;

    /// Its output is for `intake::read`.
    fn intake(&self, peer_port: u16) -> Script;

    /// The end of the log of the member's latest start.
    fn logs(&self) -> Script;

    /// As `logs`, but a member that keeps crashing and has just been started again gets a moment to do so.
    fn last_words(&self) -> Script;

    /// Where the log of all its starts is.
    fn log_source(&self) -> logs::LogSource;

    /// What a person runs to read the log.
    fn logs_command(&self) -> String;
}

/// Where a member's etcd comes from.
pub enum Programs<'a> {
    /// A folder under `bin_dir`, which etcdform fills.
    Releases,
    Image(&'a StaticPod),
}

impl Programs<'_> {
    pub fn are_in_an_image(&self) -> bool {
        matches!(self, Self::Image(_))
    }
}

/// The runtime of the members that etcdform starts.
pub fn of(kind: &Kind) -> Arc<dyn Runtime> {
    Arc::new(systemd::Systemd::of(kind))
}

/// Picks out the sockets at these addresses, for `ss`.
fn socket_filter(listeners: &[(String, u16)]) -> String {
    let sockets = listeners.iter().map(|(address, port)| match address.as_str() {
        "0.0.0.0" | "::" => format!("sport = :{port}"),
        _ if address.contains(':') => format!("src [{address}]:{port}"),
        _ => format!("src {address}:{port}"),
    });
    if listeners.is_empty() { String::new() } else { format!("( {} )", sockets.collect::<Vec<_>>().join(" or ")) }
}

/// The settings that only a member without data reads.
pub struct InitialCluster<'a> {
    pub members: &'a str,
    /// Set for a bootstrap. A joiner learns the cluster's ID from its members.
    pub token: Option<&'a str>,
    /// The member's files, for a runtime that keeps these settings among them.
    pub files: &'a [File],
}
