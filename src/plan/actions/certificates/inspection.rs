//! `certs status`: every certificate on disk, the ones that members serve, and what is wrong with them.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;
use serde::Serialize;

use super::{ca_rotation, copies, leaves, trust};
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::host::issued::Issued;
use crate::host::paths::{self, Role};
use crate::host::record::{Operation, RotationStage};
use crate::kubernetes::API_SERVER_MANIFEST;
use crate::kubernetes::distribution::Job;
use crate::observe::HostFacts;
use crate::pki::{self, Certificate, Demands, LeafFault, Name};
use crate::plan::Given;
use crate::plan::actions::configure;
use crate::plan::draft::Draft;
use crate::site::{ClusterState, MemberState, TlsStage, accounts};
use crate::spec::{ClientCertificate, ClientTls, Host};
use crate::units::{Timestamp, list, rfc3339};

#[derive(Serialize)]
pub struct Inspection {
    pub healthy: bool,
    /// How far an unfinished CA rotation is.
    pub rotation: Option<RotationStage>,
    /// False where every member speaks plain HTTP, and so has no certificates.
    pub uses_tls: bool,
    pub hosts: Vec<HostReport>,
    pub issued: Vec<IssuedReport>,
    pub findings: Vec<Diagnostic>,
}

#[derive(Serialize)]
pub struct HostReport {
    pub host: String,
    pub files: Vec<FileReport>,
    pub served: Vec<ServedReport>,
}

#[derive(Serialize)]
pub struct FileReport {
    pub path: String,
    /// `ca`, `member`, `peer`, `admin`, `node`, `client` for one of `etcd_client_certificates`, `copy` for a network plugin's, or `other`.
    pub role: &'static str,
    pub certificate: Option<Details>,
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct ServedReport {
    pub cluster: &'static str,
    pub certificate: Option<Details>,
    pub problems: Vec<String>,
}

/// A certificate on record that the inventory does not renew.
#[derive(Serialize)]
pub struct IssuedReport {
    pub name: String,
    pub revoked: bool,
    pub certificate: Details,
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct Details {
    pub subject: String,
    pub common_name: String,
    pub issuer: String,
    pub serial: String,
    pub sha256: String,
    pub names: Vec<String>,
    pub not_before: String,
    pub not_after: String,
    pub days_left: i64,
}

impl Details {
    pub fn of(certificate: &Certificate, now: Timestamp) -> Self {
        Self {
            subject: certificate.subject.clone(),
            common_name: certificate.common_name.clone(),
            issuer: certificate.issuer.clone(),
            serial: certificate.serial.clone(),
            sha256: certificate.fingerprint(),
            names: certificate.names.iter().map(Name::to_string).collect(),
            not_before: rfc3339(certificate.not_before),
            not_after: rfc3339(certificate.not_after),
            days_left: certificate.days_left(now),
        }
    }
}

/// Looks at the hosts that `wanted` picks. Whether the hosts agree about the CA is asked of all.
pub fn inspect(given: Given<'_>, wanted: impl Fn(&str) -> bool) -> Inspection {
    let draft = Draft::new(given);
    let rotation =
        if let Some(Operation::RotateCa(rotation)) = &draft.site.operation { Some(rotation.stage) } else { None };
    let mut findings: IndexSet<Diagnostic> = match rotation {
        Some(_) => draft.site.operation.iter().map(|operation| diagnose::unfinished(operation).into()).collect(),
        None => trust::agreed(&draft).err().map(|refusal| *refusal.diagnostic).into_iter().collect(),
    };
    let has_tls = |state: &ClusterState| {
        state.needs_certificates() || state.members.iter().any(|member| member.tls != TlsStage::NONE)
    };
    let (mut hosts, uses_tls) = (Vec::new(), draft.site.clusters.iter().any(has_tls));
    for host in given.spec.hosts.iter().filter(|host| wanted(&host.name)) {
        if let Some(facts) = given.facts.hosts.get(&host.name) {
            // Where its files are is not known, or etcd makes and keeps them itself.
            let members = || draft.site.clusters.iter().filter_map(|state| state.member(&host.name));
            let is_unread = members().any(|member| member.is_unadopted() && member.running_tls.is_none());
            let is_automatic =
                host.layout.pki.given().is_none() && !draft.site.clusters.iter().any(ClusterState::needs_certificates);
            hosts.extend(
                (uses_tls && !is_unread && !is_automatic)
                    .then(|| Inspector::new(&draft, host, facts).report(&mut findings)),
            );
        } else if let Some(problem) = given.facts.unknown.get(&host.name) {
            let message = format!("{} cannot be reached: {}", host.name, problem.message);
            findings.insert(Diagnostic { message, ..problem.clone() });
        }
        let observed = given.facts.hosts.get(&host.name).into_iter();
        let left = observed.flat_map(|facts| diagnose::left_to_kubeadm(given.spec, &host.name, facts, given.facts.now));
        findings.extend(left.filter(|one| one.code() == Code::KubernetesCertificateExpiry).map(Diagnostic::from));
    }
    let members =
        draft.site.clusters.iter().flat_map(|state| &state.members).filter(|member| wanted(&member.host.name));
    findings.extend(members.filter_map(|member| diagnose::revocation_fault(member, given.facts)).map(Diagnostic::from));
    let issued = issued(&draft);
    for report in issued.iter().filter(|report| !report.problems.is_empty()) {
        let message = format!("the certificate issued for {} {}", report.name, list(&report.problems));
        findings
            .insert(Diagnostic::new(message).hint("issue it again under that name, and give the client the new files"));
    }
    Inspection {
        healthy: findings.is_empty(),
        rotation,
        uses_tls,
        hosts,
        issued,
        findings: findings.into_iter().collect(),
    }
}

fn issued(draft: &Draft<'_>) -> Vec<IssuedReport> {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let (mut all, cas) = (draft.site.issued(spec, facts), ca_rotation::held_by(draft, spec.members()));
    let is_revoked = |leaf: &Certificate| draft.site.revoked.contains(&leaf.serial);
    let is_renewed = |one: &Issued| {
        let host = one.host.as_ref().and_then(|host| spec.host(host));
        host.is_some_and(|host| {
            let is_node = host.is_client && one.name == accounts::common_name(spec, facts, host, Role::Node);
            is_node || host.client_certificates.iter().any(|own| own.name == one.name)
        })
    };
    all.retain(|one| is_revoked(&one.leaf) || !is_renewed(one));
    let mut last_ends: BTreeMap<&String, Timestamp> = BTreeMap::new();
    for Issued { name, leaf, .. } in all.iter().filter(|one| one.host.is_none() && !is_revoked(&one.leaf)) {
        last_ends.entry(name).and_modify(|end| *end = leaf.not_after.max(*end)).or_insert(leaf.not_after);
    }
    let report = |Issued { name, leaf, host, .. }: &Issued| {
        // One that is meant to be short-lived is not due from its first day.
        let third = u32::try_from(leaf.days_left(leaf.not_before) / 3).unwrap_or_default();
        let fault = pki::expiry(leaf, facts.now, spec.certificates.renew_before_days.min(third));
        let is_last = host.is_none() && !is_revoked(leaf) && last_ends.get(name) == Some(&leaf.not_after);
        let problems = fault.filter(|_| is_last && !leaf.ends_with_its_ca(&cas)).iter().map(label).collect();
        IssuedReport {
            name: name.clone(),
            revoked: is_revoked(leaf),
            certificate: Details::of(leaf, facts.now),
            problems,
        }
    };
    all.iter().map(report).collect()
}

/// For a table's cell.
fn label(fault: &LeafFault) -> String {
    match fault {
        LeafFault::Untrusted => "not from a CA in ca.pem".to_owned(),
        _ => fault.to_string().trim_start_matches("is ").trim_start_matches("has ").to_owned(),
    }
}

struct Inspector<'a> {
    draft: &'a Draft<'a>,
    host: &'a Host,
    facts: &'a HostFacts,
    /// The host's `ca.pem`.
    trusted: Vec<Certificate>,
    now: Timestamp,
}

impl<'a> Inspector<'a> {
    fn new(draft: &'a Draft<'a>, host: &'a Host, facts: &'a HostFacts) -> Self {
        let trusted = facts.certificates(&host.layout.ca().certificate);
        Self { draft, host, facts, trusted, now: draft.given.facts.now }
    }

    fn report(&self, findings: &mut IndexSet<Diagnostic>) -> HostReport {
        let (name, policy) = (&self.host.name, &self.draft.given.spec.certificates);
        let mut files = self.authorities();
        files.extend(self.host.roles().filter_map(|role| self.own_leaf(role)));
        files.extend(self.host.client_certificates.iter().map(|one| self.client_leaf(one)));
        files.extend(self.other_files(&files));
        files.extend(self.plugin_copies());

        let expiring = self.trusted.iter().filter(|ca| self.relies_on(ca));
        let suited = |finding| diagnose::suited(finding, &Vec::from_iter(&self.draft.site.clusters));
        let expiring: Vec<Diagnostic> = expiring
            .filter_map(|ca| diagnose::ca_expiry(ca, policy, self.now))
            .map(suited)
            .map(Diagnostic::from)
            .collect();
        let embedded = self.draft.site.clusters.iter().find_map(ClusterState::embedded);
        let theirs = embedded.map(|embedded| embedded.way_to(Job::Certificates));
        let hint = match policy.managed {
            _ if let Some(theirs) = &theirs => theirs,
            false if policy.named.unmanaged => "with cert_management: none, replace the file yourself",
            false => "replace the file yourself, or set etcd_ca_dir and run `etcdform apply`",
            true if self.trusted.iter().any(|ca| self.relies_on(ca) && ca.has_expired(self.now)) => "replace the CA",
            true => "run `etcdform apply`",
        };
        findings.extend(expiring);
        for file in files.iter().filter(|file| !file.problems.is_empty()) {
            findings.insert(Diagnostic::new(format!("{} on {name}: {}", file.path, list(&file.problems))).hint(hint));
        }
        findings.extend(copies::stale_links(self.facts, self.host));

        let clusters = self.draft.selected();
        let members = clusters.iter().filter_map(|state| state.member(name));
        let running = members.filter(|member| self.facts.service(member.kind).process.is_some());
        let running = running.filter(|member| member.running_tls.is_none_or(|tls| tls.client != ClientTls::Plain));
        let served: Vec<ServedReport> = running.map(|member| self.served(member)).collect();
        for report in served.iter().filter(|report| !report.problems.is_empty()) {
            let message = format!("{} on {name}: {}", report.cluster, list(&report.problems));
            let hint = if report.certificate.is_some() { "run `etcdform apply`" } else { "see `etcdform status`" };
            findings.insert(
                Diagnostic::new(message)
                    .hint(theirs.as_deref().filter(|_| report.certificate.is_some()).unwrap_or(hint)),
            );
        }
        HostReport { host: name.clone(), files, served }
    }

    fn file(&self, path: &str, role: &'static str, problems: Vec<String>) -> FileReport {
        let certificate = self.facts.certificates(path).first().map(|leaf| Details::of(leaf, self.now));
        FileReport { path: path.to_owned(), role, certificate, problems }
    }

    fn absence(&self, path: &str) -> String {
        if self.facts.has(path) { "holds no readable certificate" } else { "missing" }.to_owned()
    }

    /// Whether one of the host's own leaves hangs on this CA. Any other may lapse unnoticed.
    fn relies_on(&self, ca: &Certificate) -> bool {
        let files = self.host.roles().map(|role| self.host.layout.leaf(role, &self.host.name).certificate);
        let mut leaves = files.filter_map(|path| self.facts.certificates(&path).into_iter().next());
        self.trusted.len() == 1 || leaves.any(|leaf| leaf.leads_to(&self.trusted, std::slice::from_ref(ca)))
    }

    fn authorities(&self) -> Vec<FileReport> {
        let path = self.host.layout.ca().certificate;
        if self.host.layout.pki.given().is_some_and(|pki| pki.ca.is_none()) {
            return Vec::new();
        }
        if self.trusted.is_empty() {
            return vec![self.file(&path, "ca", vec![self.absence(&path)])];
        }
        let site = &self.draft.site;
        let report = |ca: &Certificate| {
            // A root that the members have dropped stays on client hosts, for OpenSSL.
            let is_kept =
                !self.host.is_member && self.trusted.iter().any(|own| own.superiors(&self.trusted).contains(ca));
            let missed = site.operation.is_none() && site.retired_cas.contains(&ca.fingerprint()) && !is_kept;
            let problems = missed.then(|| "a rotation has dropped this CA".to_owned()).into_iter().collect();
            FileReport { certificate: Some(Details::of(ca, self.now)), ..self.file(&path, "ca", problems) }
        };
        let for_peers = self.host.layout.pki.given().into_iter().filter_map(|pki| pki.peer_ca.as_ref());
        let for_peers = for_peers.map(|path| {
            let expiry = self
                .facts
                .certificates(path)
                .first()
                .and_then(|ca| pki::expiry(ca, self.now, self.demands().days_left));
            self.file(path, "ca", expiry.iter().map(label).collect())
        });
        self.trusted.iter().map(report).chain(for_peers).collect()
    }

    fn own_leaf(&self, role: Role) -> Option<FileReport> {
        let (spec, site) = (self.draft.given.spec, &self.draft.site);
        let pair = self.host.layout.leaf(role, &self.host.name);
        // A site that makes its own certificates needs no admin pair, and only the names that are dialled.
        let is_given = self.host.layout.pki.given().is_some();
        let required = match (spec.certificates.managed, role) {
            (_, Role::Admin | Role::Node) if is_given && !self.facts.has(&pair.certificate) => return None,
            // Its clients may check no name, or another than it advertises.
            (false, _) if is_given => BTreeSet::new(),
            (true, _) => {
                let local = self.draft.given.facts.local_ca.iter().flat_map(|local| &local.certificates);
                let cas: Vec<Certificate> = self.trusted.iter().chain(local).cloned().collect();
                leaves::required_names(spec, site, self.host, self.facts, role, &cas)
            }
            (false, Role::Member | Role::Peer) => leaves::dialled_names(site, self.host),
            (false, Role::Admin) if !self.facts.has(&pair.certificate) => return None,
            (false, _) => BTreeSet::new(),
        };
        let mut demands = Demands { names: required.into_iter().collect(), serves: role.serves(), ..self.demands() };
        // A member that serves with it shows that it will do. Its clients and peers may trust other CAs than it does.
        if is_given && !spec.certificates.managed && role.serves() {
            (demands.cas, demands.authenticates) = (None, false);
        }
        let mut problems = self.leaf_problems(&pair.certificate, &pair.key, &demands);
        problems.extend(super::shared_key::problem(self.draft.given, self.host, role));
        Some(self.file(&pair.certificate, role.name(), problems))
    }

    fn client_leaf(&self, wanted: &ClientCertificate) -> FileReport {
        let pair = wanted.pair();
        let mut problems = self.leaf_problems(&pair.certificate, &pair.key, &self.demands());
        let cas = self.facts.certificates(&wanted.ca_file());
        problems.extend(self.trusted.iter().all(|ca| !cas.contains(ca)).then(|| "its ca.pem lacks the CA".to_owned()));
        self.file(&pair.certificate, "client", problems)
    }

    /// Of any client's certificate.
    fn demands(&self) -> Demands<'_> {
        let (cas, days_left) = (Some(&self.trusted[..]), self.draft.given.spec.certificates.renew_before_days);
        Demands { cas, valid_at: Some(self.now), days_left, authenticates: true, ..Demands::default() }
    }

    fn leaf_problems(&self, certificate: &str, key: &str, demands: &Demands<'_>) -> Vec<String> {
        let certificates = self.facts.certificates(certificate);
        let Some((leaf, chain)) = certificates.split_first() else { return vec![self.absence(certificate)] };
        let key = match self.facts.key(key) {
            Some(key) => (!leaf.matches(&key)).then_some("does not match its key"),
            None => Some("its key is missing or unreadable"),
        };
        let revoked = self.draft.site.revoked.contains(&leaf.serial).then_some("revoked");
        demands.faults(leaf, chain).iter().map(label).chain(key.into_iter().chain(revoked).map(str::to_owned)).collect()
    }

    /// The rest of the certificate folder. Only a pair that the API server names has to be good.
    fn other_files(&self, listed: &[FileReport]) -> Vec<FileReport> {
        let manifest = self.facts.text(API_SERVER_MANIFEST).unwrap_or_default();
        let mut reports = Vec::new();
        for (path, entry) in self.facts.entries_in(&self.host.layout.cert_dir) {
            let Some(stem) = path.strip_suffix(".pem").filter(|stem| !stem.ends_with("-key")) else { continue };
            if listed.iter().any(|file| file.path == *path) {
                continue;
            }
            if manifest.contains(path.as_str()) {
                reports.push(self.file(
                    path,
                    "other",
                    self.leaf_problems(path, &format!("{stem}-key.pem"), &self.demands()),
                ));
            } else if entry.is_plain_file() && !self.facts.certificates(path).is_empty() {
                reports.push(self.file(path, "other", Vec::new()));
            }
        }
        reports
    }

    /// A network plugin's certificate, where the plugin is a client of these clusters.
    fn plugin_copies(&self) -> Vec<FileReport> {
        let is_ours =
            |ca: &Certificate| self.trusted.contains(ca) || self.draft.site.retired_cas.contains(&ca.fingerprint());
        let folders = paths::PLUGIN_DIRS.map(|folder| paths::PLUGIN_FILES.map(|name| format!("{folder}/{name}")));
        let ours = folders.iter().filter(|[ca, ..]| self.facts.certificates(ca).iter().any(is_ours));
        ours.map(|[_, certificate, key]| {
            self.file(certificate, "copy", self.leaf_problems(certificate, key, &self.demands()))
        })
        .collect()
    }

    fn served(&self, member: &MemberState) -> ServedReport {
        let cluster = member.kind.name;
        let probe = self.draft.given.facts.clusters.get(cluster).and_then(|facts| facts.on(&self.host.name));
        let served = probe.and_then(|probe| probe.served.as_ref());
        let on_disk = self.facts.certificates(&self.host.layout.leaf(Role::Member, &self.host.name).certificate);
        let mut problems = Vec::new();
        match (served, probe.and_then(|probe| probe.answer.as_ref().err())) {
            (Some(served), _) if Some(served) == on_disk.first() => {}
            (Some(_), _) => problems.push("serves another certificate than its file holds".to_owned()),
            (None, Some(error)) => problems.push(format!("shows no certificate ({error})")),
            (None, None) => problems.push("shows no certificate".to_owned()),
        }
        if !self.draft.site.is_rotating_ca() && configure::trusts_outdated_ca(member, self.facts) {
            problems.push("started with an earlier ca.pem".to_owned());
        }
        ServedReport { cluster, certificate: served.map(|served| Details::of(served, self.now)), problems }
    }
}
