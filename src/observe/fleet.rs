//! The open links, and the way through them to each member's API.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::squatted::Squatted;
use crate::etcd::{self, Client, Login, Peer, Tls, Url, http, settings};
use futures::TryFutureExt;
use indexmap::IndexSet;
use object_store::ObjectStore;

use super::{Facts, Keys};
use crate::diagnostic::Diagnostic;
use crate::etcd::users::ROOT;
use crate::host::paths::{self, Role};
use crate::host::shell::SNAPSHOTS;
use crate::pki::{Authority, Certificate, Credential, Demands, bundle};
use crate::script::{OUTDATED, Script, call};
use crate::secret::{Secret, Secrets};
use crate::spec::{Host, Identity, KINDS, KeyKind, Kind, Spec};
use crate::transport::{self, Link, Process};
use crate::units::Timestamp;
use crate::version::Version;

/// A client host is any Kubernetes worker, and must not be able to fill the workstation's memory.
pub(super) fn most_bytes_from(host: &Host) -> u64 {
    if host.is_member { 256 << 20 } else { 4 << 20 }
}

#[derive(Clone, Debug)]
pub struct FleetError {
    /// The link failed, so what the script did is unknown.
    pub link_lost: bool,
    pub diagnostic: Diagnostic,
}

impl From<transport::Error> for FleetError {
    fn from(error: transport::Error) -> Self {
        Self { link_lost: error.kind == transport::ErrorKind::Dropped, diagnostic: error.diagnostic }
    }
}

#[derive(Default)]
pub struct Fleet {
    links: BTreeMap<String, Result<Opened, transport::Error>>,
    access: Mutex<Access>,
    /// With `etcd_auth`, the user `root` stands in where the hosts' own certificates may have none.
    pub logs_in_as_root: bool,
    /// It then stands in too.
    pub(super) was_denied_by_etcd: AtomicBool,
    /// A signer is asked for such a certificate only once in a run.
    signed_to_log_in: Mutex<Option<Credential>>,
    /// What no error may quote from a host.
    secrets: Mutex<Secrets>,
    /// The hosts that took the login, but then would not run the latest script, as when sudo refuses.
    turned_away: Mutex<BTreeSet<String>>,
    /// The private keys that observing reads.
    pub keys: Keys,
    /// See `Transport::object_store`.
    pub object_store: Option<Arc<dyn ObjectStore>>,
    /// By when a look must be over, whatever it then lacks. No plan is made from such a look.
    pub cutoff: Option<tokio::time::Instant>,
}

struct Opened {
    link: Arc<dyn Link>,
    most_bytes: u64,
}

#[derive(Default)]
struct Access {
    trusted: Vec<Certificate>,
    /// The leaves of adopted members, which may be from a CA that no host has.
    pinned: BTreeMap<String, Certificate>,
    credentials: BTreeMap<String, Credential>,
    /// Those that the members show to their peers. A peer port admits no other.
    of_members: BTreeMap<String, Credential>,
    /// In the order in which to try them. `None` leaves it to the certificate.
    logins: Vec<Option<Login>>,
    /// Which of those last worked from each host at each address.
    working: BTreeMap<(String, Url), usize>,
    /// The connection of the latest probe from each host to each address, which saves the next call a handshake.
    kept: BTreeMap<(String, Url), Client>,
    /// Where each member listens for clients, by cluster and host.
    listeners: BTreeMap<(&'static str, String), Vec<Url>>,
    /// The same for HTTP, where that has listeners of its own.
    http_listeners: BTreeMap<(&'static str, String), Vec<Url>>,
    /// By cluster, the members that answer although no listed one does, each with a host that reaches it.
    outsiders: BTreeMap<&'static str, Vec<(String, Peer)>>,
    squatted: Vec<Squatted>,
}

impl Fleet {
    pub fn new(transport: &dyn transport::Transport) -> Self {
        Self { object_store: transport.object_store(), ..Self::default() }
    }

    pub fn add(&mut self, host: &Host, link: Result<Arc<dyn Link>, transport::Error>) {
        self.links.insert(host.name.clone(), link.map(|link| Opened { link, most_bytes: most_bytes_from(host) }));
    }

    /// Whether a host was never dialled, or had a link that has since dropped.
    pub fn needs_dialling(&self, host: &str) -> bool {
        self.links.get(host).is_none_or(|link| link.as_ref().is_ok_and(|opened| opened.link.is_closed()))
    }

    /// Has these hosts dialled afresh, although they failed before.
    pub fn forget_failures(&mut self, wanted: impl Fn(&str, &transport::Error) -> bool) {
        self.links.retain(|host, link| !link.as_ref().is_err_and(|error| wanted(host, error)));
    }

    /// A refused login is not tried again, which could lock the account.
    pub fn forget_passing_failures(&mut self) {
        self.forget_failures(|_, error| {
            !matches!(error.kind, transport::ErrorKind::Login | transport::ErrorKind::Sudo)
        });
    }

    /// Whether what kept etcdform out is a host key, a login, sudo or an SSH setting, and so no sign of a dead host.
    pub fn was_denied(&self, host: &str) -> bool {
        use transport::ErrorKind::{HostKey, Login, Sudo, Unsupported};
        matches!(self.links.get(host), Some(Err(transport::Error { kind: HostKey | Login | Sudo | Unsupported, .. })))
            || self.turned_away.lock().unwrap_or_else(PoisonError::into_inner).contains(host)
    }

    fn opened(&self, host: &str) -> Result<&Opened, FleetError> {
        let absent = || FleetError { link_lost: false, diagnostic: Diagnostic::new(format!("no link to {host}")) };
        self.links.get(host).ok_or_else(absent)?.as_ref().map_err(|error| error.clone().into())
    }

    pub fn link(&self, host: &str) -> Result<&dyn Link, FleetError> {
        Ok(self.opened(host)?.link.as_ref())
    }

    pub async fn close(&self) {
        self.hang_up();
        futures::future::join_all(self.links.values().flatten().map(|opened| opened.link.close())).await;
    }

    /// What one wait may take: half of the time until the cutoff, so that those after it still get some.
    pub fn allowance(&self) -> Option<Duration> {
        self.cutoff.map(|cutoff| cutoff.saturating_duration_since(tokio::time::Instant::now()) / 2)
    }

    /// The error is the allowance that it overran.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T, Duration> {
        let (work, allowance) = (Box::pin(work), self.allowance());
        let Some(allowance) = allowance else { return Ok(work.await) };
        tokio::time::timeout(allowance, work).await.map_err(|_| allowance)
    }

    /// Returns the script's output.
    pub async fn run(&self, host: &str, script: &Script, deadline: Duration) -> Result<Vec<u8>, FleetError> {
        let Opened { link, most_bytes } = self.opened(host)?;
        let began = Instant::now();
        // A little less, so that the link is the first to say what hangs.
        let deadline = self.allowance().map_or(deadline, |allowance| deadline.min(allowance * 9 / 10));
        let output = self.in_time(link.run(script, deadline, *most_bytes)).await.unwrap_or_else(|allowance| {
            let message = format!("a command did not finish in {allowance:.1?}");
            Err(transport::Error::new(transport::ErrorKind::Stuck, message)
                .detail(format!("it was to {}", script.purpose())))
        });
        self.note_admission(host, output.as_ref().err());
        let output = output.map_err(|mut error| {
            error.diagnostic.details.iter_mut().for_each(|line| *line = self.secrets().mask(line));
            error
        })?;
        tracing::trace!("{host}: {script:?} took {:.0?}", began.elapsed());
        if output.status != 0 {
            return Err(FleetError::exited(output.status, &masked(&output.stderr, &self.secrets())));
        }
        Ok(output.stdout)
    }

    fn note_admission(&self, host: &str, error: Option<&transport::Error>) {
        use transport::ErrorKind::{Dropped, TimedOut, Unreachable};
        let mut hosts = self.turned_away.lock().unwrap_or_else(PoisonError::into_inner);
        let is_turned_away = error.is_some_and(|error| !matches!(error.kind, Dropped | TimedOut | Unreachable));
        _ = if is_turned_away { hosts.insert(host.to_owned()) } else { hosts.remove(host) };
    }

    pub async fn run_for_text(&self, host: &str, script: &Script, deadline: Duration) -> Result<String, FleetError> {
        Ok(String::from_utf8_lossy(&self.run(host, script, deadline).await?).into_owned())
    }

    pub async fn spawn(&self, host: &str, script: &Script) -> Result<Process, FleetError> {
        let (process, secrets) = (self.link(host)?.spawn(script).await?, self.secrets().clone());
        let exit = process.exit.map_ok(move |exit| transport::Exit { stderr: masked(&exit.stderr, &secrets), ..exit });
        Ok(Process { exit: Box::pin(exit), ..process })
    }

    pub fn secrets(&self) -> MutexGuard<'_, Secrets> {
        self.secrets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn access(&self) -> MutexGuard<'_, Access> {
        self.access.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the CAs, a client certificate for each host, and the members' addresses from the hosts' own files.
    /// False if a host is left without a good certificate, for want of the CA's key.
    pub(super) fn learn_access(&self, spec: &Spec, facts: &Facts) -> bool {
        let mut access = Access::default();
        self.secrets().extend(&spec.secrets);
        let user = match &spec.certificates.identity {
            Identity::AdminCertificate => None,
            Identity::CommonName(name) => Some(name),
            Identity::Password { user, password } => {
                access.logins.push(Some((user.clone(), password.clone())));
                // The inventory's password may be the next one, which `apply` has yet to set.
                access.logins.extend(
                    spec.auth
                        .iter()
                        .flat_map(|_| earlier_logins(spec, facts))
                        .filter(|earlier| earlier.as_ref().is_none_or(|own| own.0 != *user || own.1 != *password)),
                );
                None
            }
        };
        let passwords = spec.auth.iter().flat_map(|auth| auth.users.values()).filter_map(|user| user.password.as_ref());
        for password in passwords.chain(access.logins.iter().flatten().map(|(_, password)| password)) {
            self.secrets().add(password.expose());
        }
        let mut lacking = Vec::new();
        // A member on any other host is asked through these, so that a client host cannot pose as one.
        for host in spec.members() {
            let Some(observed) = facts.hosts.get(&host.name) else { continue };
            for certificate in observed.certificates(&host.layout.ca().certificate) {
                access.trust(certificate);
            }
            let shown = observed.certificates(&host.layout.leaf(Role::Member, &host.name).certificate);
            if host.layout.pki.given().is_some() {
                access.pinned.extend(shown.into_iter().next().map(|leaf| (host.name.clone(), leaf)));
            }
            for kind in &KINDS {
                let is_isolated = observed.service(kind).process.is_some_and(|process| process.has_own_network);
                let name = if is_isolated { settings::ADVERTISE_CLIENT_URLS } else { settings::LISTEN_CLIENT_URLS };
                if let Some(urls) = observed.settings(kind).get(name) {
                    access.listeners.insert((kind.name, host.name.clone()), Url::list(urls));
                }
                // Those that the inventory names are there after the member's next restart.
                let member = spec.cluster(kind.name).and_then(|cluster| cluster.member(&host.name));
                let named = member.and_then(|own| own.settings.extra.get(settings::LISTEN_CLIENT_HTTP_URLS).cloned());
                let for_http =
                    observed.settings(kind).remove(settings::LISTEN_CLIENT_HTTP_URLS).into_iter().chain(named);
                let nearest = for_http.filter_map(|urls| Url::nearest(&Url::list(&urls))).collect();
                access.http_listeners.insert((kind.name, host.name.clone()), nearest);
                access.squatted.extend(Squatted::on(&host.name, observed, kind));
            }
            let cas = observed.certificates(&host.layout.ca().certificate);
            // An adopted member's own pairs may be made for a server alone, or come from another CA than its clients'.
            let will_do = |own: &Credential| {
                let demands = Demands { cas: Some(&cas), authenticates: true, ..Demands::default() };
                host.layout.pki.given().is_none() || demands.faults(&own.leaf, &own.chain).is_empty()
            };
            let held = |role| observed.credential(&host.layout.leaf(role, &host.name));
            access.of_members.extend(held(Role::Peer).map(|own| (host.name.clone(), own)));
            let own = [Role::Admin, Role::Member, Role::Peer].into_iter().filter_map(held);
            // Even an expired one gets far enough to see the member's certificate.
            let own = own.filter(will_do).min_by_key(|own| own.leaf.has_expired(facts.now));
            let is_other_user = |own: &Credential| user.is_some_and(|user| *user != own.leaf.common_name);
            // etcd_auth gives a user to the admin certificate alone.
            let has_no_user = spec.auth.is_some()
                && spec.certificates.managed
                && (self.is_root() || held(Role::Admin).is_none_or(|admin| admin.leaf.has_expired(facts.now)));
            if has_no_user || own.as_ref().is_none_or(|own| own.leaf.has_expired(facts.now) || is_other_user(own)) {
                let serves_tls = |kind| {
                    observed.service(kind).process.is_some_and(|own| own.settings.contains_key("ETCD_CERT_FILE"))
                };
                lacking.push((host.name.clone(), cas, KINDS.iter().any(serves_tls)));
            }
            access.credentials.extend(own.map(|own| (host.name.clone(), own)));
        }
        let mut is_complete = true;
        let name = user
            .filter(|_| !self.is_root())
            .map_or(if spec.auth.is_some() { ROOT } else { "etcdform" }, String::as_str);
        for (host, own_cas, has_member) in lacking {
            let authority = facts.authority(spec, if own_cas.is_empty() { &access.trusted } else { &own_cas });
            is_complete &= authority.is_some();
            let passing =
                authority.and_then(|authority| self.passing_credential(&authority, name, has_member, facts.now));
            access.credentials.extend(passing.map(|passing| (host, passing)));
        }
        *self.access() = access;
        is_complete
    }

    fn is_root(&self) -> bool {
        self.logs_in_as_root || self.was_denied_by_etcd.load(Ordering::Relaxed)
    }

    /// A certificate that lasts a day and is not stored, for hosts whose own will not do.
    fn passing_credential(
        &self,
        authority: &Authority,
        name: &str,
        has_member: bool,
        now: Timestamp,
    ) -> Option<Credential> {
        let issue = || authority.issue_client(name, KeyKind::EcdsaP256, 1, now).ok();
        if authority.key().is_some() {
            return issue();
        }
        let mut signed = self.signed_to_log_in.lock().unwrap_or_else(PoisonError::into_inner);
        if has_member && signed.as_ref().is_none_or(|own| own.leaf.common_name != name) {
            *signed = issue();
        }
        signed.clone()
    }

    /// Called when one of a host's certificates has been replaced.
    pub fn adopt_credential(
        &self,
        host: &str,
        role: Role,
        credential: Credential,
        authority: &Authority,
        now: Timestamp,
    ) {
        let as_root =
            (role == Role::Admin && self.is_root()).then(|| self.passing_credential(authority, ROOT, true, now));
        let (credential, ca) = (as_root.flatten().unwrap_or(credential), authority.certificate.clone());
        let mut access = self.access();
        if role == Role::Admin {
            access.trust(ca);
            access.credentials.insert(host.to_owned(), credential);
        } else if role.serves() {
            access.trust(ca);
            access.of_members.insert(host.to_owned(), credential);
        }
    }

    pub fn set_listeners(&self, kind: &'static Kind, host: &str, urls: Vec<Url>) {
        self.access().listeners.insert((kind.name, host.to_owned()), urls);
    }

    pub fn listeners(&self, kind: &'static Kind, host: &str) -> Vec<Url> {
        self.access().listeners.get(&(kind.name, host.to_owned())).cloned().unwrap_or_default()
    }

    pub(super) fn outsiders(&self, kind: &Kind) -> Vec<(String, Peer)> {
        self.access().outsiders.get(kind.name).cloned().unwrap_or_default()
    }

    pub(super) fn set_outsiders(&self, kind: &'static Kind, outsiders: Vec<(String, Peer)>) {
        self.access().outsiders.insert(kind.name, outsiders);
    }

    /// The hosts that have settings for a member of this cluster.
    pub(super) fn hosts_of(&self, kind: &Kind) -> Vec<String> {
        self.access().listeners.keys().filter(|(name, _)| *name == kind.name).map(|(_, host)| host.clone()).collect()
    }

    /// Where a host reaches its own member.
    pub fn local_url(&self, kind: &'static Kind, host: &str) -> Result<Url, etcd::Error> {
        let mut listeners = self.listeners(kind, host);
        let access = self.access();
        if !access.credentials.contains_key(host) && listeners.iter().any(|url| !url.is_tls) {
            listeners.retain(|url| !url.is_tls);
        }
        let url = Url::nearest(&listeners);
        url.ok_or_else(|| {
            let unreached = self.link(host).err().map(|error| error.diagnostic.message);
            etcd::Error::Unavailable(unreached.unwrap_or_else(|| format!("{host} has no settings for {}", kind.name)))
        })
    }

    /// Gives `etcdctl` on that host the identity that etcdform itself uses, in a folder under `run_dir` that lasts as
    /// long as the script.
    pub fn lend_identity(&self, kind: &'static Kind, host: &str, run_dir: &str) -> Result<Script, etcd::Error> {
        let url = self.local_url(kind, host)?;
        let mut logins = self.logins_for(host, &url)?.into_iter();
        let login =
            logins.nth(self.access().working.get(&(host.to_owned(), url.clone())).copied().unwrap_or(0)).flatten();
        let credential = self.access().credentials.get(host).cloned();
        let pair = credential.map(|credential| [credential.certificates_pem(), credential.key.pem().expose().into()]);
        let script = call!(SNAPSHOTS, "lend_identity", run_dir).with(pair.unwrap_or_default());
        let script = script.with([self.trusted_pem(host), url.to_string()]);
        Ok(script.with(login.iter().flat_map(|(user, password)| [user, password.expose()])))
    }

    /// The CAs of all members, since one host's own file may be wrong. Empty for a member that is known by its leaf,
    /// which need not name the address that its own host dials.
    pub fn trusted_pem(&self, host: &str) -> String {
        let access = self.access();
        if access.pinned.contains_key(host) { String::new() } else { bundle(&access.trusted) }
    }

    /// The settings for a connection from this host, or `None` for a plain one.
    pub fn tls(&self, host: &str, is_tls: bool) -> Result<Option<Tls>, etcd::Error> {
        let access = self.access();
        let credential = access.credentials.get(host).cloned();
        if is_tls && credential.is_none() && !access.pinned.contains_key(host) {
            return Err(etcd::Error::Unavailable(format!("{host} has no valid client certificate")));
        }
        let pinned: Vec<Certificate> = access.pinned.values().cloned().collect();
        Ok(is_tls.then(|| Tls::new(&access.trusted, &pinned, credential)))
    }

    /// As `tls`, with the certificate that the host's member shows to its peers.
    pub fn tls_as_member(&self, host: &str, is_tls: bool) -> Result<Option<Tls>, etcd::Error> {
        let access = self.access();
        let Some(own) = access.of_members.get(host).cloned().filter(|_| is_tls) else {
            drop(access);
            return self.tls(host, is_tls);
        };
        Ok(Some(Tls::new(&access.trusted, &Vec::from_iter(access.pinned.values().cloned()), Some(own))))
    }

    fn link_to_etcd(&self, from: &str) -> Result<&dyn Link, etcd::Error> {
        self.link(from).map_err(|error| etcd::Error::Unavailable(error.diagnostic.message))
    }

    /// Fails for a port that another program has taken.
    fn logins_for(&self, from: &str, url: &Url) -> Result<Vec<Option<Login>>, etcd::Error> {
        let access = self.access();
        if access.squatted.iter().any(|port| port.forbids(from, url, !access.logins.is_empty())) {
            return Err(etcd::Error::Unavailable(format!("another program than the member listens at {url}")));
        }
        Ok(access.logins.iter().filter(|login| login.is_some() || url.is_tls).cloned().collect())
    }

    /// Connects to any member from the host `from`.
    pub async fn dial(&self, from: &str, url: &Url, tls: Option<&Tls>) -> Result<Client, etcd::Error> {
        let (logins, link) = (self.logins_for(from, url)?, self.link_to_etcd(from)?);
        let is_picky = self.was_denied_by_etcd.load(Ordering::Relaxed);
        let mut tried = 0;
        loop {
            let outcome = link.etcd(&url.address(), tls, logins.get(tried).and_then(Option::as_ref)).await;
            let has_other = tried + 1 < logins.len();
            let is_denied = match &outcome {
                // The inventory's user may log in, and not be an administrator yet.
                Ok(client) => has_other && is_picky && matches!(client.read_through_quorum().await, Ok(Some(_))),
                Err(error) => has_other && matches!(error, etcd::Error::Denied(_)),
            };
            if !is_denied {
                self.access().working.insert((from.to_owned(), url.clone()), tried);
                return outcome;
            }
            tried += 1;
        }
    }

    pub(super) fn keep(&self, from: &str, url: &Url, client: Client) {
        self.access().kept.insert((from.to_owned(), url.clone()), client);
    }

    pub(super) fn take_kept(&self, from: &str, url: &Url) -> Option<Client> {
        self.access().kept.remove(&(from.to_owned(), url.clone()))
    }

    /// A member that is told to stop waits for its clients, and etcdform must not be one of them.
    pub fn hang_up(&self) {
        self.access().kept.clear();
    }

    pub async fn page(&self, kind: &'static Kind, host: &str, path: &str) -> Result<String, etcd::Error> {
        let get = async |url: &Url| {
            self.link_to_etcd(host)?.etcd_page(&url.address(), self.tls(host, url.is_tls)?.as_ref(), path).await
        };
        // A restart in this very run may have opened such a listener, or closed it.
        let apart = self.access().http_listeners.get(&(kind.name, host.to_owned())).cloned().unwrap_or_default();
        let mut failure = None;
        for url in apart.iter().chain([&self.local_url(kind, host)?]) {
            match get(url).await {
                Ok(page) => return Ok(page),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Err(failure.unwrap_or_else(|| etcd::Error::Unavailable(format!("{host} has no listener"))))
    }

    /// Connects to a host's own member.
    pub async fn client(&self, kind: &'static Kind, host: &str) -> Result<Client, etcd::Error> {
        let url = self.local_url(kind, host)?;
        self.dial(host, &url, self.tls(host, url.is_tls)?.as_ref()).await
    }

    pub async fn cluster_version(&self, kind: &'static Kind, host: &str) -> Result<Version, etcd::Error> {
        http::cluster_version(&self.page(kind, host, http::VERSION_PAGE).await?)
    }
}

impl FleetError {
    pub fn exited(status: u32, stderr: &str) -> Self {
        let mut lines = stderr.lines().filter(|line| !line.trim().is_empty()).take(30);
        let first = lines.next().map_or_else(|| format!("a command exited with status {status}"), str::to_owned);
        Self { link_lost: false, diagnostic: Diagnostic::new(first).details(lines) }
    }
}

/// The mark of an outdated script stays, because the engine acts on it.
fn masked(stderr: &str, secrets: &Secrets) -> String {
    stderr.split(OUTDATED).map(|part| secrets.mask(part)).collect::<Vec<_>>().join(OUTDATED)
}

impl Access {
    fn trust(&mut self, ca: Certificate) {
        if !self.trusted.contains(&ca) {
            self.trusted.push(ca);
        }
    }
}

/// Those that the members' hosts have kept, and then the certificate alone.
fn earlier_logins(spec: &Spec, facts: &Facts) -> IndexSet<Option<Login>> {
    let hosts = spec.members().filter_map(|host| facts.hosts.get(&host.name));
    let texts = hosts.flat_map(|own| KINDS.iter().filter_map(|kind| own.text(&paths::login(kind))));
    let logins = texts.filter_map(|text| serde_json::from_str::<(String, String)>(text).ok());
    logins.map(|(user, password)| Some((user, Secret::new(password)))).chain([None]).collect()
}
