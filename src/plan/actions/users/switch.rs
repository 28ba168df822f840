//! Turns etcd's own authentication on or off. On takes effect at once, for open connections too.

use std::collections::{BTreeMap, BTreeSet};

use super::{accounts_of, clusters, common_name, queue, unseen_holders, wanted_users};
use crate::diagnostic::Diagnostic;
use crate::env_file;
use crate::etcd::access::Accounts;
use crate::host::paths::Role;
use crate::observe::connections::Connected;
use crate::plan::draft::Draft;
use crate::plan::{AccessOp, Consequence, patroni};
use crate::refusal::{Reason, Refusal};
use crate::runtime::systemd::job::ScheduledJob;
use crate::site::ClusterState;
use crate::site::accounts::{Password, WantedUser};
use crate::spec::{ClientCertificate, Identity};
use crate::units::list;

type Users = BTreeMap<String, WantedUser>;

pub fn authentication(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let Some(auth) = &draft.given.spec.auth else { return Ok(()) };
    for state in clusters(draft)? {
        let Some(accounts) = accounts_of(draft, &state) else { continue };
        let (cluster, wanted) = (state.kind.name, wanted_users(draft, &state, auth));
        if auth.enabled {
            require_timers_log_in(draft, &state, &accounts)?;
        }
        if accounts.is_enabled == auth.enabled {
            continue;
        }
        if auth.enabled {
            require_etcdform_logs_in(draft, &state, &accounts, &wanted)?;
            require_no_client_shut_out(draft, &state, &wanted)?;
            warn_of_issued(draft, &state, &wanted);
        }
        if draft.observed.cluster(state.kind).is_some_and(|seen| seen.has_member_list) {
            draft.foretell(Consequence::Authentication { cluster, is_on: auth.enabled });
        }
        let why = if auth.enabled { "off -> on" } else { "on -> off" };
        queue(draft, &state, why.into(), AccessOp::Enable(auth.enabled));
    }
    Ok(())
}

fn require_etcdform_logs_in(
    draft: &Draft<'_>,
    state: &ClusterState,
    accounts: &Accounts,
    wanted: &Users,
) -> Result<(), Refusal> {
    let (spec, cluster) = (draft.given.spec, state.kind.name);
    if let Some((user, _)) = wanted.iter().find(|(user, one)| one.difference(user, accounts, false).is_some()) {
        return Err(Reason::MissingStep
            .refuse(format!("authentication cannot be turned on in {cluster} before its user {user} is set"))
            .hint("the action set_users must come first, and not be left out by a tag"));
    }
    // Not by what the members are to run with, since a limit or a tag may leave their restarts out.
    let has_cert_auth = |host: &String| {
        let running = draft.hosts.get(host).map(|facts| facts.settings(state.kind));
        running.is_none_or(|own| own.get("ETCD_CLIENT_CERT_AUTH").is_none_or(|on| crate::etcd::settings::is_true(on)))
    };
    let by_certificate = state.knows_users_by_certificate()
        && spec.members().all(|host| has_cert_auth(&host.name) && !common_name(draft, host, Role::Admin).is_empty());
    if !by_certificate && !matches!(spec.certificates.identity, Identity::Password { .. }) {
        return Err(Reason::Denied
            .refuse(format!("with authentication on, etcdform could not log in to {cluster}"))
            .detail("a certificate logs in only by its common name, and only where every client must show one")
            .hint("set etcd_auth_user and etcd_auth_password"));
    }
    let unseen = unseen_holders(draft, state);
    if unseen.is_empty() {
        return Ok(());
    }
    Err(Reason::Unreachable
        .refuse(format!("turning authentication on in {cluster} needs every member and control-plane host"))
        .details(unseen)
        .hint("bring them back, or correct the inventory"))
}

/// For a password that this run puts in force.
fn require_timers_log_in(draft: &Draft<'_>, state: &ClusterState, accounts: &Accounts) -> Result<(), Refusal> {
    let Identity::Password { user, password } = &draft.given.spec.certificates.identity else { return Ok(()) };
    let seen = draft.given.facts.accounts.get(state.kind.name).and_then(|seen| seen.as_ref().ok());
    if accounts.is_enabled && seen.is_none_or(|seen| !seen.have_other_password.contains(user)) {
        return Ok(());
    }
    let has_old_one = |host: &&String| {
        let files = ScheduledJob::all(state.kind)
            .into_iter()
            .filter_map(|job| draft.hosts.get(*host)?.text(&job.credentials_file()));
        files
            .map(env_file::parse)
            .any(|given| given.get("ETCDCTL_PASSWORD").map(String::as_str) != Some(password.expose()))
    };
    let hosts: Vec<&String> = state.members.iter().map(|member| &member.host.name).filter(has_old_one).collect();
    if hosts.is_empty() {
        return Ok(());
    }
    Err(Reason::MissingStep
        .refuse(format!("the timers on {} would be left without {user}'s password", list(hosts)))
        .hint("run `etcdform apply` without --limit and without tags"))
}

fn require_no_client_shut_out(draft: &Draft<'_>, state: &ClusterState, wanted: &Users) -> Result<(), Refusal> {
    let cluster = state.kind.name;
    // A restore may have brought back a time when it was off.
    let was_on =
        draft.given.baseline.accounts.get(cluster).is_some_and(|seen| seen.as_ref().is_ok_and(|seen| seen.is_enabled));
    let Some(connections) = draft.given.facts.clients.connections.get(cluster) else { return Ok(()) };
    let at_risk = connections
        .clients
        .iter()
        .filter_map(|client| Some(format!("{}: {}", client.label(), doubt(draft, state, wanted, client)?)));
    let unseen =
        connections.unseen.iter().map(|host| format!("any client of {host}, whose connections could not be listed"));
    let at_risk: BTreeSet<String> = at_risk.chain(unseen).collect();
    if at_risk.is_empty() || was_on || draft.given.request.clients_have_logins {
        return Ok(());
    }
    Err(Reason::Stranded
        .refuse(format!("turning authentication on in {cluster} may shut out clients that are connected"))
        .details(at_risk)
        .hint("give each its login, for which `enabled: false` makes the users; then pass --clients-have-logins"))
}

/// etcd does not say who a connection is, so a client goes by what the inventory gives its host.
fn doubt(draft: &Draft<'_>, state: &ClusterState, wanted: &Users, client: &Connected) -> Option<&'static str> {
    let Some(host) = client.host.as_ref().and_then(|host| draft.given.spec.host(host)) else {
        return Some("it is not on a host of the inventory");
    };
    if let Some(fault) = client.patroni_version.as_ref().and_then(|version| patroni::fault(state.version, version)) {
        return Some(fault);
    }
    // etcd's HTTP gateway, which Patroni uses, takes only passwords.
    let by_certificate = state.knows_users_by_certificate() && client.patroni_version.is_none();
    let logs_in = |own: &ClientCertificate| match &own.common_name {
        Some(user) => by_certificate && wanted.contains_key(user),
        None => wanted.get(&own.name).is_some_and(|user| matches!(user.password, Password::Given(_))),
    };
    let has_node_user =
        || host.is_client && by_certificate && wanted.contains_key(&common_name(draft, host, Role::Node));
    let is_known = match client.program.as_deref() {
        Some("etcdctl") if host.is_member => true,
        Some("kube-apiserver") => has_node_user(),
        _ if host.client_certificates.is_empty() => has_node_user() && !host.is_control_plane,
        _ => host.client_certificates.iter().all(logs_in),
    };
    (!is_known).then_some("etcd_auth has no user that it is known to log in as")
}

fn warn_of_issued(draft: &mut Draft<'_>, state: &ClusterState, wanted: &Users) {
    let issued = draft.site.issued_outside(draft.given.spec, draft.given.facts).into_iter();
    let names: BTreeSet<String> = issued.map(|one| one.name).filter(|name| !wanted.contains_key(name)).collect();
    if !names.is_empty() && state.kind.api_resource.is_none() {
        let message = format!("these issued certificates have no user, and will read no key: {}", list(names));
        draft.warn(Diagnostic::new(message).hint("name those that need one in etcd_auth"));
    }
}
