//! The seam between etcdform and the hosts. A real run goes over SSH, and the simulation puts its own hosts here.

mod over_ssh;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use object_store::ObjectStore;

pub use self::over_ssh::OverSsh;
use crate::etcd::{self, Client, Login, Tls};
use crate::script::Script;
use crate::spec::Host;
pub use crate::ssh::{Error, ErrorKind, Exit, Output, Process};
use crate::units::Timestamp;

/// A host name or address, and a port.
pub type Address = (String, u16);

#[async_trait(?Send)]
pub trait Transport {
    /// One result for each host, in order.
    async fn connect(&self, hosts: &[&Host]) -> Vec<Result<Arc<dyn Link>, Error>>;

    /// The workstation's time.
    fn now(&self) -> Timestamp;

    /// What holds the objects of every bucket, if that is not the bucket's own endpoint.
    fn object_store(&self) -> Option<Arc<dyn ObjectStore>> {
        None
    }
}

/// One host. Scripts run there as root, and connections start from there.
#[async_trait]
pub trait Link: Send + Sync {
    /// The script is ended at the deadline. Fails if the script prints more than `most_bytes`.
    async fn run(&self, script: &Script, deadline: Duration, most_bytes: u64) -> Result<Output, Error>;

    async fn spawn(&self, script: &Script) -> Result<Process, Error>;

    /// Whether a TCP port accepts a connection.
    async fn reach(&self, address: &Address) -> Result<(), Error>;

    /// Without `tls`, it speaks plain HTTP.
    async fn etcd(&self, address: &Address, tls: Option<&Tls>, login: Option<&Login>) -> Result<Client, etcd::Error>;

    /// The body of a member's reply over plain HTTP.
    async fn etcd_page(&self, address: &Address, tls: Option<&Tls>, path: &str) -> Result<String, etcd::Error>;

    fn is_closed(&self) -> bool;

    async fn close(&self);
}
