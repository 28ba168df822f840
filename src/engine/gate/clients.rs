//! The gate's look at the clients that it can ask: an API server that was ready before a run is ready after it.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;

use super::Gate;
use crate::engine::wait::{Try, poll};
use crate::engine::{Failure, all_of, api_server};
use crate::runtime::static_pod::ApiServer;

/// An API server that has lost every member tries them again at growing intervals.
const RECONNECTING: Duration = Duration::from_secs(120);

impl Gate<'_> {
    pub(in crate::engine) async fn working_clients(&self) -> Vec<String> {
        let ask = async |(host, server): &(String, ApiServer)| {
            api_server::is_ready(self.fleet, host, server).await.then(|| host.clone())
        };
        join_all(self.api_servers.iter().map(ask)).await.into_iter().flatten().collect()
    }

    pub(in crate::engine) async fn require_clients_work(&self, working: &BTreeSet<String>) -> Result<(), Vec<Failure>> {
        let wait = async |(host, server): &(String, ApiServer)| {
            poll(RECONNECTING, async || {
                if api_server::is_ready(self.fleet, host, server).await {
                    return Ok(Try::Done(()));
                }
                let failure = Failure::new(format!("etcd serves, but the API server on {host} is no longer ready"));
                Ok(Try::Again(failure.hint("see `etcdform status`")))
            })
            .await
        };
        all_of(join_all(self.api_servers.iter().filter(|(host, _)| working.contains(host)).map(wait)).await)
    }
}
