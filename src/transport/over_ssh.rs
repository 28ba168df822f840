//! Scripts as shell on an SSH channel, and etcd's API through a tunnel on the same connection.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::TryFutureExt;

use super::{Address, Error, Exit, Link, Output, Process, Transport, watchdog};
use crate::etcd::{self, Client, Login, Tls};
use crate::script::Script;
use crate::spec::Host;
use crate::ssh::{self, Dialer, Tunnel};
use crate::units::{self, Timestamp};

const TUNNEL_DEADLINE: Duration = Duration::from_secs(3);
/// For the watchdog to end a late script, and say what that waited for.
const TIME_TO_END: Duration = Duration::from_secs(4);

pub struct OverSsh(pub Dialer);

#[async_trait(?Send)]
impl Transport for OverSsh {
    async fn connect(&self, hosts: &[&Host]) -> Vec<Result<Arc<dyn Link>, Error>> {
        let links = self.0.connect_all(&hosts.iter().map(|host| &host.ssh).collect::<Vec<_>>()).await;
        links.into_iter().map(|link| Ok(Arc::new(SshLink(link?)) as Arc<dyn Link>)).collect()
    }

    fn now(&self) -> Timestamp {
        units::now()
    }
}

struct SshLink(ssh::Link);

impl SshLink {
    async fn tunnel(&self, (address, port): &Address) -> Result<Tunnel, etcd::Error> {
        let opened = tokio::time::timeout(TUNNEL_DEADLINE, self.0.tunnel(address, *port)).await;
        opened
            .map_err(|_| etcd::Error::silence(TUNNEL_DEADLINE))?
            .map_err(|error| etcd::Error::Unavailable(error.diagnostic.message))
    }
}

#[async_trait]
impl Link for SshLink {
    async fn run(&self, script: &Script, deadline: Duration, most_bytes: u64) -> Result<Output, Error> {
        let text = script.watched(Some(deadline));
        watchdog::judged(script, self.0.run_bounded(&text, &[], (deadline, TIME_TO_END), most_bytes).await)
    }

    async fn spawn(&self, script: &Script) -> Result<Process, Error> {
        let process = self.0.spawn(&script.watched(None)).await?;
        let exit = process.exit.map_ok(|exit| Exit { stderr: watchdog::told(&exit.stderr), ..exit });
        Ok(Process { exit: Box::pin(exit), ..process })
    }

    async fn reach(&self, (address, port): &Address) -> Result<(), Error> {
        self.0.tunnel(address, *port).await.map(drop)
    }

    async fn etcd(&self, address: &Address, tls: Option<&Tls>, login: Option<&Login>) -> Result<Client, etcd::Error> {
        etcd::connect(self.tunnel(address).await?, tls, login).await
    }

    async fn etcd_page(&self, address: &Address, tls: Option<&Tls>, path: &str) -> Result<String, etcd::Error> {
        etcd::http::get(self.tunnel(address).await?, tls, path).await
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    async fn close(&self) {
        self.0.close().await;
    }
}
