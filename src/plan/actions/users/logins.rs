//! Which connected clients are known to have a user. etcd does not say who a connection is, so a client goes by what
//! its host had as the run began.

use std::collections::BTreeSet;

use super::Users;
use crate::host::paths::Role;
use crate::observe::connections::Connected;
use crate::plan::draft::Draft;
use crate::plan::patroni;
use crate::runtime::static_pod::ApiServer;
use crate::site::ClusterState;
use crate::site::accounts::Password;
use crate::spec::ClientCertificate;

/// Each with why. Empty once a person has vouched for them.
pub(super) fn in_doubt(draft: &Draft<'_>, state: &ClusterState, wanted: &Users) -> BTreeSet<String> {
    let connections = draft.given.facts.clients.connections.get(state.kind.name);
    let Some(connections) = connections.filter(|_| !draft.given.request.clients_have_logins) else {
        return BTreeSet::new();
    };
    let doubted = |client: &Connected| Some(format!("{}: {}", client.label(), doubt(draft, state, wanted, client)?));
    let unseen =
        connections.unseen.iter().map(|host| format!("any client of {host}, whose connections could not be listed"));
    connections.clients.iter().filter_map(doubted).chain(unseen).collect()
}

fn doubt(draft: &Draft<'_>, state: &ClusterState, wanted: &Users, client: &Connected) -> Option<&'static str> {
    let (spec, first_seen) = (draft.given.spec, draft.given.baseline);
    let Some((host, facts)) = client.host.as_ref().and_then(|host| spec.host(host).zip(first_seen.hosts.get(host)))
    else {
        return Some("it is not on a host of the inventory");
    };
    if let Some(fault) = client.patroni_version.as_ref().and_then(|version| patroni::fault(state.version, version)) {
        return Some(fault);
    }
    // etcd's HTTP gateway, which Patroni uses, takes only passwords.
    let by_certificate = state.knows_users_by_certificate() && client.patroni_version.is_none();
    let name_in = |path: &str| facts.certificates(path).into_iter().next().map(|leaf| leaf.common_name);
    let has_user = |path: &str| by_certificate && name_in(path).is_some_and(|user| wanted.contains_key(&user));
    let has_password = |user: &String| {
        let accounts = first_seen.accounts.get(state.kind.name).and_then(|seen| seen.as_ref().ok());
        accounts.is_some_and(|own| own.users.contains_key(user))
            && wanted.get(user).is_some_and(|user| matches!(user.password, Password::Given(_)))
    };
    let logs_in = |own: &ClientCertificate| {
        let path = own.pair().certificate;
        has_user(&path) || name_in(&path).is_some_and(|name| name.is_empty()) && has_password(&own.name)
    };
    let is_known = match client.program.as_deref() {
        Some("etcdctl") if host.is_member => true,
        Some("kube-apiserver") => ApiServer::manifest(facts).is_some_and(|manifest| {
            manifest.flag("etcd-certfile").is_some_and(|path| has_user(&manifest.host_path(&path).unwrap_or(path)))
        }),
        _ if host.client_certificates.is_empty() => {
            host.is_client && !host.is_control_plane && has_user(&host.layout.leaf(Role::Node, &host.name).certificate)
        }
        _ => host.client_certificates.iter().all(logs_in),
    };
    (!is_known).then_some("it is not known to have the certificate or the password of a user in etcd_auth")
}
