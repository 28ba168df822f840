//! What keeps clients from using a cluster whose members are well.

use crate::diagnostic::finding::{Code, Finding};
use crate::observe::Facts;
use crate::observe::connections::{Connections, Listener};
use crate::site::ClusterState;
use crate::units::count;

/// etcd keeps so many files for itself, and each listener accepts connections up to the rest of the limit.
const RESERVED_FILES: usize = 150;

pub(super) fn used_up_connections(state: &ClusterState, facts: &Facts) -> Vec<Finding> {
    let Some(Connections { clients, listeners, .. }) = facts.clients.connections.get(state.kind.name) else {
        return Vec::new();
    };
    let holders =
        || clients.iter().take(3).map(|one| format!("{} holds {}", one.label(), count(one.connections, "connection")));
    let finding = |Listener { host, address, connections, file_limit }: &Listener| {
        let limit = file_limit.filter(|limit| *limit > RESERVED_FILES)?;
        let most = limit - RESERVED_FILES;
        if *connections < most - most / 10 {
            return None;
        }
        let how =
            if *connections >= most { "accepts no more connections" } else { "will soon accept no more connections" };
        let task = "restart or mend the client that holds the most; if they are all needed, raise LimitNOFILE in the member's unit";
        let finding =
            Code::ConnectionsUsedUp.for_person(format!("{} on {host} {how} at {address}", state.kind.name), task);
        Some(
            finding
                .detail(format!("it has {connections}, and its limit of {limit} open files allows {most}"))
                .details(holders()),
        )
    };
    listeners.iter().filter_map(finding).collect()
}

pub(super) fn unready_api_server(host: &str) -> Finding {
    let task =
        format!("see why with `kubectl get --raw '/readyz?verbose'` or in its log, under /var/log/pods on {host}");
    Code::ApiServerNotReady.for_person(format!("the API server on {host} is not ready"), task)
}
