//! Turns etcd's own authentication on or off. On takes effect at once, for open connections too.

use std::collections::BTreeSet;

use super::{Users, accounts_of, clusters, common_name, logins, queue, unseen_holders, wanted_users};
use crate::diagnostic::Diagnostic;
use crate::env_file;
use crate::etcd::access::Accounts;
use crate::host::paths::Role;
use crate::plan::draft::Draft;
use crate::plan::{AccessOp, Consequence};
use crate::refusal::{Reason, Refusal};
use crate::runtime::systemd::job::ScheduledJob;
use crate::site::ClusterState;
use crate::spec::Identity;
use crate::units::list;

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

/// The timers' own login must outlast what this run does to the users.
fn require_timers_log_in(draft: &Draft<'_>, state: &ClusterState, accounts: &Accounts) -> Result<(), Refusal> {
    let seen = draft.given.facts.accounts.get(state.kind.name).and_then(|seen| seen.as_ref().ok());
    if accounts.is_enabled && seen == Some(accounts) {
        return Ok(());
    }
    let wanted = match &draft.given.spec.certificates.identity {
        Identity::Password { user, password } => [Some(user.as_str()), Some(password.expose())],
        Identity::AdminCertificate | Identity::CommonName(_) => [None, None],
    };
    let has_old_one = |host: &&String| {
        let jobs = ScheduledJob::all(state.kind).into_iter();
        let mut files =
            jobs.filter_map(|job| draft.hosts.get(*host)?.text(&job.credentials_file())).map(env_file::parse);
        files
            .any(|given| ["ETCDCTL_USER", "ETCDCTL_PASSWORD"].map(|name| given.get(name).map(String::as_str)) != wanted)
    };
    let hosts: Vec<&String> = state.members.iter().map(|member| &member.host.name).filter(has_old_one).collect();
    if hosts.is_empty() {
        return Ok(());
    }
    Err(Reason::MissingStep
        .refuse(format!("the timers on {} would be left with an earlier login", list(hosts)))
        .hint("run `etcdform apply` without --limit and without tags"))
}

fn require_no_client_shut_out(draft: &Draft<'_>, state: &ClusterState, wanted: &Users) -> Result<(), Refusal> {
    let cluster = state.kind.name;
    // A restore may have brought back a time when it was off.
    let was_on =
        draft.given.baseline.accounts.get(cluster).is_some_and(|seen| seen.as_ref().is_ok_and(|seen| seen.is_enabled));
    let at_risk = logins::in_doubt(draft, state, wanted);
    if at_risk.is_empty() || was_on {
        return Ok(());
    }
    Err(Reason::Stranded
        .refuse(format!("turning authentication on in {cluster} may shut out clients that are connected"))
        .details(at_risk)
        .hint("give each its login, for which `enabled: false` makes the users; then pass --clients-have-logins"))
}

fn warn_of_issued(draft: &mut Draft<'_>, state: &ClusterState, wanted: &Users) {
    let issued = draft.site.issued_outside(draft.given.spec, draft.given.facts).into_iter();
    let names: BTreeSet<String> = issued.map(|one| one.name).filter(|name| !wanted.contains_key(name)).collect();
    if !names.is_empty() && state.kind.api_resource.is_none() {
        let message = format!("these issued certificates have no user, and will read no key: {}", list(names));
        draft.warn(Diagnostic::new(message).hint("name those that need one in etcd_auth"));
    }
}
