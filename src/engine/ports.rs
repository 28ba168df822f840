//! Proves that members can reach each other's peer ports, before one is bootstrapped or joined.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::{Cause, Failure, Worker};
use crate::diagnostic::Diagnostic;
use crate::host::shell::PORTS;
use crate::observe::paths::{NetworkPath, socket};
use crate::observe::{Address, Fleet};
use crate::plan::CheckPorts;
use crate::script::call;
use crate::transport::Process;
use crate::units::list;

const LISTEN_DEADLINE: Duration = Duration::from_secs(20);

impl Worker<'_> {
    pub(super) async fn check_ports(&self, host: &str, check: &CheckPorts) -> Result<(), Failure> {
        let probe = PortProbe { fleet: self.fleet() };
        let listener = if check.listen.is_empty() { None } else { probe.listen(host, &check.listen).await? };
        // Where nothing could be made to listen, a refusal would look like a firewall.
        let paths = check.paths.iter().filter(|path| listener.is_some() || path.to != host);
        let fault = async |path: &NetworkPath| Some(path.blocked(&path.connect(self.fleet()).await?.err()?));
        let blocked: Vec<String> = join_all(paths.map(fault)).await.into_iter().flatten().collect();
        PortProbe::stop_listening(listener).await;
        if blocked.is_empty() {
            return Ok(());
        }
        let ports: BTreeSet<String> = check.paths.iter().map(|path| path.address.1.to_string()).collect();
        Err(Cause::Refused.because(
            Diagnostic::new(format!("a firewall or route blocks etcd's peer traffic for {host}"))
                .details(blocked)
                .hint(format!("open TCP {} between all members, in both directions", list(ports))),
        ))
    }
}

/// Opens ports on which etcd does not listen yet. It writes nothing, and so needs no lock.
pub struct PortProbe<'a> {
    pub fleet: &'a Fleet,
}

impl PortProbe<'_> {
    /// Holds the ports open until its input ends. `None` if the host has no means to.
    pub async fn listen(&self, host: &str, addresses: &[Address]) -> Result<Option<Process>, Failure> {
        let script = call!(PORTS, "listen_on").with(addresses.iter().map(socket)).running_to_its_end();
        let mut process = self.fleet.spawn(host, &script).await.map_err(|error| Failure::on(host, error))?;
        let mut lines = BufReader::new(&mut process.stdout).lines();
        for _ in addresses {
            match tokio::time::timeout(LISTEN_DEADLINE, lines.next_line()).await {
                Ok(Ok(Some(line))) if line.starts_with("Listening on") => {}
                Ok(Ok(Some(line))) if line.contains("already in use") => {
                    let problem = Diagnostic::new(format!("a peer port is already in use on {host}")).detail(line);
                    return Err(Cause::Refused.because(problem.hint("`ss -ltnp` on the host shows what uses it")));
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(process))
    }

    pub async fn stop_listening(listener: Option<Process>) {
        if let Some(mut listener) = listener {
            let _ = listener.stdin.shutdown().await;
            let _ = tokio::time::timeout(LISTEN_DEADLINE, listener.exit).await;
        }
    }
}
