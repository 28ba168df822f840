//! A snapshot brings back the users and passwords of its time.

use crate::diagnostic::Diagnostic;
use crate::etcd::users::{Difference, User, Users};
use crate::host::paths::Role;
use crate::observe::Offered;
use crate::plan::draft::Draft;
use crate::plan::{Consequence, certificates};
use crate::refusal::{Reason, Refusal};
use crate::site::accounts::common_name;
use crate::site::{ClusterState, MemberState};
use crate::spec::{Host, Identity};
use crate::units::list;

/// Otherwise the restore could neither be confirmed nor be repeated.
pub(super) fn require_own_works(draft: &Draft<'_>, state: &ClusterState, offered: &Offered) -> Result<(), Refusal> {
    if !offered.contents.has_authentication {
        return Ok(());
    }
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let has_ca = |host: &Host| facts.hosts.get(&host.name).is_some_and(|own| own.has(&host.layout.ca().certificate));
    let can_sign = || !spec.members().any(has_ca) || certificates::issuer(draft.given).is_ok();
    // It then logs in as root, by certificate.
    if spec.auth.is_some() && spec.certificates.managed && state.knows_users_by_certificate() && can_sign() {
        return Ok(());
    }
    let users = &offered.contents.users;
    let is_administrator = |name: &str| users.get(name).is_some_and(User::is_administrator);
    let has_root_leaves = || state.members.iter().all(|member| has_root_leaf(draft, member, users));
    let (why, hint) = match &draft.given.spec.certificates.identity {
        Identity::CommonName(user) | Identity::Password { user, .. } if !is_administrator(user) => (
            format!("it has no user {user} with the role root"),
            "pass `-e etcd_auth_user=root`, with the password of then or with `-e etcd_auth_password=`",
        ),
        Identity::Password { user, password } if !users.get(user).is_some_and(|own| own.has_password(password)) => (
            format!("{user} has another password in it"),
            "pass `-e etcd_auth_password=` to log in by certificate; without TLS, give the user and the inventory the password of then",
        ),
        Identity::AdminCertificate if !has_root_leaves() => (
            "authentication is on in it, and no user with the role root is named like the members' certificates"
                .to_owned(),
            "pass `-e etcd_auth_user=root`",
        ),
        _ => return Ok(()),
    };
    Err(Reason::Mismatch
        .refuse(format!("etcdform could not log in to {} once it holds {}", state.kind.name, offered.name))
        .detail(why)
        .hint(hint))
}

/// A host that has no certificate yet gets one under the usual name.
fn has_root_leaf(draft: &Draft<'_>, member: &MemberState, users: &Users) -> bool {
    let host = &member.host;
    let Some(facts) = draft.hosts.get(&host.name) else { return true };
    let paths = [Role::Admin, Role::Member, Role::Peer].map(|role| host.layout.leaf(role, &host.name).certificate);
    let leaves = paths.iter().filter_map(|path| facts.certificates(path).into_iter().next());
    let mut names = leaves.map(|leaf| leaf.common_name).chain([Role::Admin.usual_name(&host.name)]);
    names.any(|name| users.get(&name).is_some_and(User::is_administrator))
}

/// Only a person has their passwords, so the run ends in a pause.
pub(super) fn mind_other_users(draft: &mut Draft<'_>, state: &ClusterState, offered: &Offered) {
    let Some(present) = offered.present.as_ref().filter(|_| offered.contents.has_authentication) else { return };
    let cluster = state.kind.name;
    let is_proven = |name: &String| matches!(&draft.given.spec.certificates.identity, Identity::Password { user, .. } if user == name);
    let mut changed = present.users.changed_since(&offered.contents.users);
    changed.retain(|(name, difference)| *difference != Difference::Password || !is_proven(name));
    // The tasks of `apply` bring these back.
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let wanted = spec
        .auth
        .as_ref()
        .map(|auth| state.wanted_users(spec, auth, |host, role| common_name(spec, facts, host, role)));
    changed.retain(|(name, _)| wanted.as_ref().is_none_or(|wanted| !wanted.contains_key(*name)));
    let (who, details) = if spec.auth.as_ref().is_some_and(|auth| !auth.enabled) {
        return;
    } else if !present.has_authentication {
        (
            "every client without a login".to_owned(),
            vec![format!("authentication is off now, and on in {}", offered.name)],
        )
    } else if changed.is_empty() {
        return;
    } else {
        let detail = |(name, difference): &(&String, Difference)| match difference {
            Difference::Missing => format!("{name} did not exist then"),
            Difference::Rights => format!("{name} had other rights then"),
            Difference::Password => format!("{name} may have had another password then"),
        };
        (list(changed.iter().map(|(name, _)| name)), changed.iter().map(detail).collect())
    };
    let pause = Diagnostic::new(format!(
        "{cluster} is restored, but its users are those of the snapshot, which may shut out {who}"
    ))
    .details(details)
    .hint("mend that with `etcdform etcdctl -- user`, `role` or `auth`; the restore itself needs no second run");
    draft.foretell(Consequence::UsersShutOut { cluster, who });
    draft.pause_at_end(pause);
}
