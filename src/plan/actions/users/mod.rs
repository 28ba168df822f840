//! `etcd_auth`: the users first, and the switch last, so that nobody who is known is ever without one.

mod logins;
mod switch;

use std::collections::BTreeMap;

pub(super) use switch::authentication;

use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::etcd::access::Accounts;
use crate::etcd::users::ROOT;
use crate::host::edit::{Content, Permissions};
use crate::host::paths::{self, Role};
use crate::plan::draft::Draft;
use crate::plan::{AccessOp, ClusterOp, Consequence, Op};
use crate::refusal::{Reason, Refusal};
use crate::secret::Secret;
use crate::site::accounts::{self, WantedUser};
use crate::site::{ClusterState, Lifecycle, Liveness};
use crate::spec::{Auth, Host, Identity};

type Users = BTreeMap<String, WantedUser>;

pub(super) fn set(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let Some(auth) = &draft.given.spec.auth else { return Ok(()) };
    let identity = &draft.given.spec.certificates.identity;
    for state in clusters(draft)? {
        let Some(before) = accounts_of(draft, &state) else {
            report_unread(draft, &state);
            continue;
        };
        let (cluster, wanted) = (state.kind.name, wanted_users(draft, &state, auth));
        let (mut shut_out, mut narrowed) = (Vec::new(), Vec::new());
        // Its own first, since any other change may take away the login that it has used so far.
        let (own, others): (Vec<_>, Vec<_>) = wanted.iter().partition(|(user, _)| identity.user() == Some(user));
        for (user, one) in own.into_iter().chain(others) {
            let now = draft.accounts.get(cluster).unwrap_or(&before);
            let Some(difference) = one.difference(user, now, auth.enabled) else { continue };
            shut_out.extend(difference.ends_password.then(|| user.clone()));
            narrowed.extend(difference.withdraws_rights.then(|| user.clone()));
            queue_difference(draft, &state, user, difference);
        }
        if !shut_out.is_empty() {
            draft.foretell(Consequence::PasswordsEnd { cluster, users: shut_out });
        }
        if !narrowed.is_empty() {
            draft.foretell(Consequence::RightsWithdrawn { cluster, users: narrowed });
        }
        let unlisted: Vec<&String> = before.users.keys().filter(|user| !wanted.contains_key(*user)).collect();
        if draft.given.request.prune && !unlisted.is_empty() {
            remove(draft, &state, (&before, &wanted), &unlisted);
        } else {
            diagnose::unlisted_users(cluster, &unlisted).into_iter().for_each(|finding| draft.warn(finding));
        }
    }
    draft.flush();
    for state in clusters(draft)? {
        keep_login(draft, &state);
    }
    Ok(())
}

/// Gives a new host's certificates their users before anything logs in with them.
pub(super) fn admit_newcomers(draft: &mut Draft<'_>) {
    let Some(auth) = &draft.given.spec.auth else { return };
    draft.flush();
    for state in draft.selected() {
        let Some(before) = accounts_of(draft, &state).filter(|accounts| accounts.is_enabled) else { continue };
        for (user, one) in wanted_users(draft, &state, auth) {
            if one.purpose.is_some() && !before.users.contains_key(&user) {
                one.difference(&user, &before, false)
                    .into_iter()
                    .for_each(|new| queue_difference(draft, &state, &user, new));
            }
        }
    }
    draft.flush();
}

/// A timer must not be given a password that `apply` has yet to set.
pub(super) fn require_login_in_force(draft: &Draft<'_>, cluster: &str, user: &str) -> Result<(), Refusal> {
    let accounts = draft.accounts.get(cluster).filter(|accounts| accounts.is_enabled);
    if accounts.is_none_or(|own| own.has_role(user, ROOT) && !own.have_other_password.contains(user)) {
        return Ok(());
    }
    Err(Reason::MissingStep
        .refuse(format!("the timers would get a password that {user} does not have yet in {cluster}"))
        .hint("run `etcdform apply` without tags first"))
}

/// Users belong to a whole cluster, so a limit to any of its members will do.
fn clusters(draft: &Draft<'_>) -> Result<Vec<ClusterState>, Refusal> {
    let mut clusters = draft.clusters()?;
    clusters.retain(|state| {
        state.lifecycle == Lifecycle::Live && state.members.iter().any(|member| draft.allows(&member.host.name))
    });
    Ok(clusters)
}

/// As the plan so far leaves them.
fn accounts_of(draft: &Draft<'_>, state: &ClusterState) -> Option<Accounts> {
    let is_new =
        draft.observed.cluster(state.kind).is_some_and(|seen| matches!(seen.lifecycle, Lifecycle::Bootstrapping(_)));
    let known = draft.accounts.get(state.kind.name).cloned();
    carrier(state).and(known.or((is_new && state.lifecycle == Lifecycle::Live).then(Accounts::default)))
}

fn report_unread(draft: &mut Draft<'_>, state: &ClusterState) {
    let cluster = state.kind.name;
    match draft.given.facts.accounts.get(cluster) {
        None if state.quorum().holds() && !draft.plan.is_empty() => {
            draft.replan(format!("the users of {cluster} can be read once it serves"));
        }
        seen => draft.leave_undone(
            Diagnostic::new(format!("the users of {cluster} could not be read"))
                .details(seen.and_then(|seen| seen.as_ref().err()).map(ToString::to_string))
                .hint("see `etcdform status`"),
        ),
    }
}

fn wanted_users(draft: &Draft<'_>, state: &ClusterState, auth: &Auth) -> Users {
    state.wanted_users(draft.given.spec, auth, |host, role| common_name(draft, host, role))
}

/// As the plan so far leaves it.
fn common_name(draft: &Draft<'_>, host: &Host, role: Role) -> String {
    let pair = host.layout.leaf(role, &host.name);
    let planned = draft.plan.changes().find_map(|change| match &change.op {
        Op::Issue(issue) if change.host == host.name && issue.pair == pair => Some(issue.request.name.clone()),
        _ => None,
    });
    planned.unwrap_or_else(|| accounts::common_name(draft.given.spec, draft.given.facts, host, role))
}

/// The same whoever leads, or the plan's digest would change with an election.
fn carrier(state: &ClusterState) -> Option<&String> {
    let serving = state.members.iter().find(|member| member.liveness == Liveness::Serving && member.is_established());
    serving.map(|member| &member.host.name)
}

fn queue_difference(draft: &mut Draft<'_>, state: &ClusterState, user: &str, difference: accounts::Difference) {
    let op = AccessOp::SetUser { user: user.to_owned(), calls: difference.calls, afresh: difference.afresh };
    let why = if difference.parts.is_empty() {
        "an earlier run left it unfinished".into()
    } else {
        difference.parts.join("; ")
    };
    queue(draft, state, why, op);
}

fn queue(draft: &mut Draft<'_>, state: &ClusterState, why: String, op: AccessOp) {
    let Some(host) = carrier(state) else { return };
    let accounts = draft.accounts.entry(state.kind.name).or_default();
    op.calls().iter().for_each(|call| accounts.follow(call));
    draft.queue(state.kind.name, state.change(host, why, ClusterOp::Access(op)));
}

/// The user of a host that does not answer, or of a member that is not listed, could pass for nobody's.
fn remove(draft: &mut Draft<'_>, state: &ClusterState, (before, wanted): (&Accounts, &Users), users: &[&String]) {
    let unseen = unseen_holders(draft, state);
    if !unseen.is_empty() {
        let message =
            format!("no user of {} is removed, since the certificates of some hosts are not known", state.kind.name);
        return draft
            .leave_undone(Diagnostic::new(message).details(unseen).hint("run the command again once they answer"));
    }
    let strangers = logins::in_doubt(draft, state, wanted);
    for user in users {
        // An inventory without its control plane would otherwise cost the API servers their users.
        if before.is_enabled && before.has_role(user, ROOT) && !strangers.is_empty() {
            let message = format!(
                "the administrator {user} stays in {}, since a client that is connected may be that user",
                state.kind.name
            );
            let hint = "list that client's host or name its user in etcd_auth; otherwise pass --clients-have-logins";
            draft.leave_undone(Diagnostic::new(message).details(&strangers).hint(hint));
            continue;
        }
        let op = AccessOp::RemoveUser { user: (*user).clone(), calls: accounts::removal(user, before) };
        queue(draft, state, format!("etcd_auth does not name it; it has: {}", accounts::described(user, before)), op);
    }
}

/// The hosts that have, or may have, a certificate which needs a user, and whose files were not read.
fn unseen_holders(draft: &Draft<'_>, state: &ClusterState) -> Vec<String> {
    let holders = draft.given.spec.hosts.iter().filter(|host| host.is_member || accounts::has_api_servers_pair(host));
    let unlisted =
        state.unlisted_members.iter().map(|unlisted| format!("{} is a member outside the inventory", unlisted.label()));
    holders.filter_map(|host| draft.given.facts.why_unknown(&host.name)).chain(unlisted).collect()
}

/// Where no certificate logs in, the password in force is the only way to set the next one.
fn keep_login(draft: &mut Draft<'_>, state: &ClusterState) {
    let path = paths::login(state.kind);
    let login = match &draft.given.spec.certificates.identity {
        Identity::Password { user, password } if !state.knows_users_by_certificate() => {
            Some(Secret::new(serde_json::json!([user, password.expose()]).to_string()))
        }
        _ => None,
    };
    if !draft.accounts.contains_key(state.kind.name) {
        return;
    }
    for member in state
        .members
        .iter()
        .filter(|member| member.is_established() && draft.allows(&member.host.name))
        .collect::<Vec<_>>()
    {
        draft.edit(&member.host.name, |files| match &login {
            Some(login) => files.file(&path, Content::Generated(login.clone()), Permissions::root(0o600)),
            None => files.delete(&path, "certificates log in"),
        });
    }
}
