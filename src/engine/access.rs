//! Changes who may use a cluster: its users, and the connections that are open.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::{Failure, SCRIPT_DEADLINE, Worker};
use crate::etcd::access::AccessCall;
use crate::etcd::{self, Api};
use crate::host::shell::SOCKETS;
use crate::plan::{AccessOp, Change, ClusterRef};
use crate::script::call;

impl Worker<'_> {
    pub(super) async fn change_access(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        op: &AccessOp,
    ) -> Result<(), Failure> {
        self.expect_member(change, cluster, |report| report.serving).await?;
        let (action, target) = change.describe();
        let failed = |error: etcd::Error| {
            Failure::new(format!("{action} {target} failed: {error}"))
                .hint("run the command again; it writes only what still differs")
        };
        // These were made before the change, and may have no token or a stale one.
        self.fleet().hang_up();
        let client = self.fleet().client(cluster.kind, &change.host).await.map_err(failed)?;
        let calls = op.calls();
        make(&*client, &calls).await.map_err(failed)?;
        let (Some(AccessCall::SetPassword { user, password: Some(password) }), AccessOp::SetUser { afresh, .. }) =
            (calls.last(), op)
        else {
            return Ok(());
        };
        // The first connection's token has just ended, if that is etcdform's own user.
        let client = self.fleet().client(cluster.kind, &change.host).await.map_err(failed)?;
        match client.refuses(&(user.clone(), password.clone())).await.map_err(failed)? {
            false => Ok(()),
            true if afresh.is_empty() => {
                Err(Failure::new(format!("etcd gives {user} no password, since it was made without one"))
                    .hint("set `enabled: false` in etcd_auth and apply; then set it back, and apply again"))
            }
            true => make(&*client, afresh).await.map_err(failed),
        }
    }

    pub(super) async fn disconnect(
        &self,
        host: &str,
        ports: &BTreeSet<u16>,
        spared: &BTreeSet<IpAddr>,
    ) -> Result<(), Failure> {
        let ports: Vec<String> = ports.iter().map(u16::to_string).collect();
        let for_ss = |address: &IpAddr| if address.is_ipv6() { format!("[{address}]") } else { address.to_string() };
        self.fleet().hang_up();
        let script = call!(SOCKETS, "cut_clients", ports.join(" ")).with(spared.iter().map(for_ss));
        self.run(host, script, SCRIPT_DEADLINE).await.map(drop)
    }
}

async fn make(client: &dyn Api, calls: &[AccessCall]) -> Result<(), etcd::Error> {
    for call in calls {
        client.change_access(call).await?;
    }
    Ok(())
}
