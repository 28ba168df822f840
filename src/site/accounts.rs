//! The users that a cluster is to have, and the fewest calls that take it there.

use std::collections::{BTreeMap, BTreeSet};

use super::{ClusterState, MemberState};
use crate::etcd::access::{AccessCall, Accounts, Mode, Right};
use crate::etcd::users::ROOT;
use crate::host::paths::Role;
use crate::observe::Facts;
use crate::secret::Secret;
use crate::spec::{Auth, AuthUser, ClientTls, Host, Identity, Spec};

/// etcd does not say whether a user has a password, so this empty role marks those whose password etcdform has ended.
const NO_PASSWORD: &str = "etcdform-no-password";
/// The one with which `kubeadm join` adds a member, on a host that the inventory may not list yet.
const KUBEADM: &str = "kube-etcd-healthcheck-client";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WantedUser {
    pub password: Password,
    pub is_admin: bool,
    pub rights: BTreeSet<Right>,
    /// Why it is needed, if `etcd_auth` does not name it.
    pub purpose: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Password {
    Given(Secret),
    None,
    /// The inventory does not name the user, so it keeps any that it has.
    Kept,
}

/// How one user differs from what is wanted.
#[derive(Debug, Default)]
pub struct Difference {
    /// Each as `old -> new`, without any password.
    pub parts: Vec<String>,
    pub calls: Vec<AccessCall>,
    /// Makes it anew, for a user that etcd will give no password.
    pub afresh: Vec<AccessCall>,
    pub ends_password: bool,
    pub withdraws_rights: bool,
}

impl From<&AuthUser> for WantedUser {
    fn from(user: &AuthUser) -> Self {
        let read = user.read.difference(&user.readwrite).map(|prefix| (prefix, Mode::Read));
        let all = read.chain(user.readwrite.iter().map(|prefix| (prefix, Mode::ReadWrite)));
        Self {
            password: user.password.clone().map_or(Password::None, Password::Given),
            is_admin: user.is_admin,
            rights: all.map(|(prefix, mode)| Right::on_prefix(prefix.as_bytes(), mode)).collect(),
            purpose: None,
        }
    }
}

/// The common name of a host's certificate, if it is a genuine one, and otherwise the name that a new one gets.
pub fn common_name(spec: &Spec, facts: &Facts, host: &Host, role: Role) -> String {
    let members = spec.members().filter_map(|member| Some((member, facts.hosts.get(&member.name)?)));
    let cas: Vec<_> = members.flat_map(|(member, own)| own.certificates(&member.layout.ca().certificate)).collect();
    // A site that makes its own certificates need not have made an admin's.
    let stand_ins =
        if role == Role::Admin && !spec.certificates.managed { &[Role::Member, Role::Peer][..] } else { &[] };
    let genuine = |role: &Role| {
        let file = facts.hosts.get(&host.name)?.certificates(&host.layout.leaf(*role, &host.name).certificate);
        let (leaf, chain) = file.split_first()?;
        (leaf.authenticates && leaf.leads_to(chain, &cas)).then(|| leaf.common_name.clone())
    };
    [&role].into_iter().chain(stand_ins).find_map(genuine).unwrap_or_else(|| role.usual_name(&host.name))
}

/// Whether its client certificate is the API servers'.
pub fn has_api_servers_pair(host: &Host) -> bool {
    host.is_control_plane || host.is_client && host.layout.pki.is_among_kubernetes_files()
}

impl ClusterState {
    /// Whether every member takes a certificate's common name for a user. Otherwise only passwords log in.
    pub fn knows_users_by_certificate(&self) -> bool {
        self.members.iter().all(|member| member.tls.client == ClientTls::Tls && member.spec.settings.secure_client)
    }

    /// Those that `auth` names, and those without whom etcdform, its timers or the API servers would be shut out.
    pub fn wanted_users(
        &self,
        spec: &Spec,
        auth: &Auth,
        common_name: impl Fn(&Host, Role) -> String,
    ) -> BTreeMap<String, WantedUser> {
        let admin = |purpose| WantedUser {
            password: Password::Kept,
            is_admin: true,
            rights: BTreeSet::new(),
            purpose: Some(purpose),
        };
        let mut users: BTreeMap<String, WantedUser> =
            auth.users.iter().map(|(name, user)| (name.clone(), user.into())).collect();
        let mut needed = vec![(ROOT.to_owned(), "etcd needs it")];
        needed.extend(spec.certificates.identity.user().map(|user| (user.to_owned(), "etcd_auth_user")));
        if self.knows_users_by_certificate() {
            needed.extend(spec.members().map(|host| (common_name(host, Role::Admin), "a member's admin certificate")));
            needed.extend(self.members.iter().any(MemberState::is_kubeadms).then(|| (KUBEADM.to_owned(), "kubeadm")));
            for host in spec.hosts.iter().filter(|host| has_api_servers_pair(host)) {
                users.entry(common_name(host, Role::Node)).or_insert_with(|| admin("an API server"));
            }
        }
        for (name, purpose) in needed {
            users.entry(name).or_insert_with(|| admin(purpose)).is_admin = true;
        }
        if let Identity::Password { user, password } = &spec.certificates.identity {
            users.entry(user.clone()).and_modify(|own| own.password = Password::Given(password.clone()));
        }
        users.remove("");
        users
    }
}

fn own_role(user: &str) -> String {
    format!("etcdform:{user}")
}

fn rights_text(is_admin: bool, rights: &BTreeSet<Right>) -> String {
    match rights.iter().map(Right::to_string).collect::<Vec<_>>() {
        _ if is_admin => "admin".to_owned(),
        texts if texts.is_empty() => "no rights".to_owned(),
        texts => texts.join(", "),
    }
}

pub fn removal(user: &str, accounts: &Accounts) -> Vec<AccessCall> {
    let role = own_role(user);
    let is_shared = accounts.users.iter().any(|(other, roles)| other != user && roles.contains(&role));
    // The role first, so that an interrupted run still finds the user.
    let role = (accounts.roles.contains_key(&role) && !is_shared).then_some(AccessCall::DeleteRole(role));
    role.into_iter().chain([AccessCall::DeleteUser(user.to_owned())]).collect()
}

pub fn described(user: &str, accounts: &Accounts) -> String {
    rights_text(accounts.has_role(user, ROOT), &accounts.rights_of(user))
}

impl WantedUser {
    /// With `is_being_enabled`, a password is set although it cannot be compared.
    pub fn difference(&self, user: &str, accounts: &Accounts, is_being_enabled: bool) -> Option<Difference> {
        let mut difference = Difference::default();
        let given = if let Password::Given(password) = &self.password { Some(password.clone()) } else { None };
        let (is_new, was_marked) = (!accounts.users.contains_key(user), accounts.has_role(user, NO_PASSWORD));
        let add = AccessCall::AddUser { user: user.to_owned(), password: given.clone() };
        let set = AccessCall::SetPassword { user: user.to_owned(), password: given.clone() };
        let grant = |role: &str| AccessCall::GrantRole { user: user.to_owned(), role: role.to_owned() };
        if is_new {
            let login = if given.is_some() { "with a password" } else { "by certificate" };
            let purpose = self.purpose.map(|purpose| format!("; {purpose}")).unwrap_or_default();
            difference.parts.push(format!("new, {login}: {}{purpose}", rights_text(self.is_admin, &self.rights)));
            difference.calls.push(add.clone());
        }
        self.compare_rights(user, accounts, &mut difference);

        // The password comes last, since a new one ends the session in which etcdform sets its own.
        let is_untried = is_being_enabled && !accounts.is_enabled;
        match &self.password {
            Password::None if !was_marked => {
                difference.ends_password = !is_new;
                difference.parts.extend((!is_new).then(|| "any password -> by certificate".to_owned()));
                difference.calls.extend((!is_new).then_some(set));
                difference.calls.extend(
                    (!accounts.roles.contains_key(NO_PASSWORD)).then(|| AccessCall::AddRole(NO_PASSWORD.into())),
                );
                difference.calls.push(grant(NO_PASSWORD));
            }
            Password::Given(_)
                if !is_new && (was_marked || is_untried || accounts.have_other_password.contains(user)) =>
            {
                difference.ends_password = !was_marked && accounts.is_enabled;
                difference.parts.push(match () {
                    () if was_marked => "by certificate -> with a password".to_owned(),
                    () if is_untried => "its password is set, since it cannot be compared yet".to_owned(),
                    () => "its password -> the inventory's".to_owned(),
                });
                difference.calls.extend(
                    was_marked.then(|| AccessCall::RevokeRole { user: user.to_owned(), role: NO_PASSWORD.into() }),
                );
                let mut after = accounts.clone();
                difference.calls.iter().for_each(|call| after.follow(call));
                let grants = after.users.get(user).into_iter().flatten().map(|role| grant(role));
                let afresh = [AccessCall::DeleteUser(user.to_owned()), add].into_iter().chain(grants);
                // While authentication is off nobody is logged in, and nothing could show whether the password took.
                if accounts.is_enabled {
                    difference.calls.push(set);
                    difference.afresh.extend(afresh.filter(|_| !self.is_admin));
                } else {
                    difference.calls.extend(afresh);
                }
            }
            Password::Given(_) | Password::None | Password::Kept => {}
        }
        (!difference.calls.is_empty()).then_some(difference)
    }

    /// A user's other roles may be shared, so they are never changed. What it gains is granted before it loses anything.
    fn compare_rights(&self, user: &str, accounts: &Accounts, difference: &mut Difference) {
        let (was_admin, held) = (accounts.has_role(user, ROOT), accounts.rights_of(user));
        if self.is_admin == was_admin && (was_admin || held == self.rights) {
            return;
        }
        if accounts.users.contains_key(user) {
            difference.parts.push(format!(
                "{} -> {}",
                described(user, accounts),
                rights_text(self.is_admin, &self.rights)
            ));
        }
        let (user, calls) = (user.to_owned(), &mut difference.calls);
        if self.is_admin {
            return calls.push(AccessCall::GrantRole { user, role: ROOT.into() });
        }
        let is_kept = |right: &Right| self.rights.iter().any(|wanted| wanted.includes(right));
        difference.withdraws_rights = was_admin || !held.iter().all(is_kept);
        let role = own_role(&user);
        let of_role = accounts.roles.get(&role).cloned();
        calls.extend(of_role.is_none().then(|| AccessCall::AddRole(role.clone())));
        let of_role = of_role.unwrap_or_default();
        calls.extend(
            self.rights
                .difference(&of_role)
                .map(|right| AccessCall::Grant { role: role.clone(), right: right.clone() }),
        );
        let stale = of_role.into_iter().filter(|right| self.rights.iter().all(|wanted| !wanted.has_range_of(right)));
        calls.extend(stale.map(|right| AccessCall::Revoke { role: role.clone(), right }));
        calls.extend(
            (!accounts.has_role(&user, &role))
                .then(|| AccessCall::GrantRole { user: user.clone(), role: role.clone() }),
        );
        let others =
            accounts.users.get(&user).into_iter().flatten().filter(|other| **other != role && *other != NO_PASSWORD);
        calls.extend(others.map(|other| AccessCall::RevokeRole { user: user.clone(), role: other.clone() }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn some_user(dice: &mut fastrand::Rng) -> WantedUser {
        let mut prefixes = || ["/a/", "/a/b", "/c"].into_iter().filter(|_| dice.bool()).map(String::from).collect();
        let (read, readwrite) = (prefixes(), prefixes());
        (&AuthUser { password: dice.bool().then(|| Secret::new("word")), is_admin: dice.u8(..5) == 0, read, readwrite })
            .into()
    }

    #[test]
    fn any_user_converges_after_any_interruption_and_leaves_a_shared_role_alone() {
        let mut dice = fastrand::Rng::with_seed(27);
        for _ in 0..500 {
            let shared = BTreeSet::from([Right::on_prefix(b"/a/", Mode::ReadWrite)]);
            let mut accounts = Accounts { is_enabled: dice.bool(), ..Accounts::default() };
            accounts.roles.insert("team".into(), shared.clone());
            accounts.users.extend(dice.bool().then(|| ("app".to_owned(), ["team".to_owned()].into())));
            for wanted in [(); 3].map(|()| some_user(&mut dice)) {
                let calls = |accounts: &Accounts| wanted.difference("app", accounts, false).unwrap_or_default().calls;
                let first = calls(&accounts);
                first.iter().take(dice.usize(..=first.len())).for_each(|call| accounts.follow(call));
                calls(&accounts).iter().for_each(|call| accounts.follow(call));
                assert_eq!(calls(&accounts), []);
                assert_eq!(accounts.has_role("app", ROOT), wanted.is_admin);
                assert!(wanted.is_admin || accounts.rights_of("app") == wanted.rights);
                assert_eq!(accounts.roles["team"], shared);
            }
        }
    }

    #[test]
    fn a_difference_shows_old_and_new_and_what_is_lost() {
        let wanted = |password: Option<&str>, read: &[&str]| {
            let read = read.iter().map(|prefix| (*prefix).to_owned()).collect();
            WantedUser::from(&AuthUser { password: password.map(Secret::new), read, ..AuthUser::default() })
        };
        let mut accounts = Accounts { is_enabled: true, ..Accounts::default() };
        let mut step = |wanted: WantedUser| {
            let difference = wanted.difference("app", &accounts, true).unwrap();
            difference.calls.iter().for_each(|call| accounts.follow(call));
            (difference.parts.join("; "), difference.withdraws_rights, difference.ends_password)
        };
        assert_eq!(step(wanted(Some("word"), &["/a/b"])), ("new, with a password: read /a/b".into(), false, false));
        assert_eq!(step(wanted(Some("word"), &["/a/"])), ("read /a/b -> read /a/".into(), false, false));
        assert_eq!(
            step(wanted(None, &[])),
            ("read /a/ -> no rights; any password -> by certificate".into(), true, true)
        );
        assert_eq!(step(wanted(Some("word"), &[])), ("by certificate -> with a password".into(), false, false));
    }
}
