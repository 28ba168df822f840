//! What needs attention in a cluster. `status` reports all of it, and a plan repeats some.

use std::collections::BTreeMap;

use crate::diagnostic::Diagnostic;
use crate::etcd::NO_SPACE;
use crate::facts::{Data, Facts, HostFacts};
use crate::host::env_file;
use crate::host::record::Operation;
use crate::pki::Certificate;
use crate::spec::{CertificatePolicy, Spec};
use crate::state::settings;
use crate::state::{ClusterState, Disk, Lifecycle, Liveness, MemberState, SiteState};
use crate::units::{Timestamp, bytes, list};

/// Everything that makes `status` exit with 4.
pub fn findings(spec: &Spec, facts: &Facts, site: &SiteState, clusters: &[&ClusterState]) -> Vec<Diagnostic> {
    let mut findings: Vec<Diagnostic> = clusters.iter().flat_map(|state| cluster(facts, state)).collect();
    findings.extend(facts.unknown.iter().map(|(host, problem)| unreachable(host, problem)));
    findings.extend(facts.hosts.iter().filter_map(|(host, facts)| clock_skew(host, facts)));
    findings.extend(site.operation.iter().map(unfinished));
    findings.extend(site.disputes.iter().map(|dispute| dispute.diagnostic.clone()));
    findings.extend(certificates(spec, facts));
    let findings: indexmap::IndexSet<Diagnostic> = findings.into_iter().collect();
    findings.into_iter().collect()
}

fn cluster(facts: &Facts, state: &ClusterState) -> Vec<Diagnostic> {
    let name = state.kind.name;
    let mut findings: Vec<Diagnostic> = split_brain(facts, state).into_iter().collect();
    if let Err(refusal) = state.check(None) {
        findings.push(*refusal.diagnostic);
    }
    match state.lifecycle {
        Lifecycle::Blocked(_) => return findings,
        Lifecycle::Bootstrapping(_) => {
            return vec![
                Diagnostic::new(format!("{name} has not been founded"))
                    .hint("run `etcdform apply`, or `etcdform restore` to bring back a backup"),
            ];
        }
        Lifecycle::Live => {}
    }
    let quorum = state.quorum();
    if !quorum.holds() {
        findings.push(
            Diagnostic::new(format!("{name} has no quorum")).detail(quorum.summary()).hint(
                "`etcdform apply` starts stopped members; if a majority is gone for good, run `etcdform recover`",
            ),
        );
    }
    findings.extend(state.members.iter().filter_map(|member| unready(facts, state, member)));
    findings.extend(unlisted_members(state));
    findings.extend(state.health.alarms().iter().map(|raised| alarm(name, raised)));
    let quota = state.members.iter().filter_map(|member| member.quota).min();
    if let Some(quota) = quota.filter(|quota| state.db_size() > quota / 5 * 4) {
        let message = format!("{name} uses {} of its quota of {}", bytes(state.db_size()), bytes(quota));
        findings.push(Diagnostic::new(message).hint("run `etcdform defrag`, or raise etcd_quota_backend_bytes"));
    }
    findings.extend(state.members.iter().flat_map(|member| next_start(facts, member)));
    findings.extend(mixed_versions(state));
    findings.extend(stale_endpoints(facts, state));
    findings
}

/// What is wrong with the settings that a member would start with, after a crash or a reboot too.
fn next_start(facts: &Facts, member: &MemberState) -> Vec<Diagnostic> {
    let (host, cluster) = (&member.host.name, member.kind.name);
    let Some(facts) = facts.hosts.get(host).filter(|facts| facts.defines(member.kind) && member.problem.is_none())
    else {
        return Vec::new();
    };
    let next = facts.definition(member.kind);
    let isolated = settings::defined_by(member, facts, &[]);
    let inherited: Vec<&String> = next.settings.keys().filter(|name| !isolated.settings.contains_key(*name)).collect();
    let inheritance = (!inherited.is_empty()).then(|| {
        Diagnostic::new(format!("{cluster} on {host} would inherit {} at its next start", list(inherited)))
            .hint("run `etcdform apply`")
    });
    settings::hazard(member, &next).into_iter().chain(settings::overridden(member, &next)).chain(inheritance).collect()
}

pub fn alarm(cluster: &str, alarm: &str) -> Diagnostic {
    let hint = if alarm == NO_SPACE { "run `etcdform defrag`" } else { "`etcdform doctor` shows which member differs" };
    Diagnostic::new(format!("{cluster} has raised the {alarm} alarm")).detail("it refuses every write").hint(hint)
}

pub fn unreachable(host: &str, problem: &Diagnostic) -> Diagnostic {
    Diagnostic { message: format!("{host} cannot be reached: {}", problem.message), ..problem.clone() }
}

pub fn unlisted_members(state: &ClusterState) -> impl Iterator<Item = Diagnostic> {
    state.unlisted_members.iter().map(|unlisted| {
        Diagnostic::new(format!("{} is a member of {} but is not in the inventory", unlisted.label(), state.kind.name))
            .hint("add it, or run `etcdform apply --prune`")
    })
}

/// Why a member is not ready, in a few words.
pub fn condition(facts: &Facts, state: &ClusterState, member: &MemberState) -> &'static str {
    let crashing = facts.hosts.get(&member.host.name).is_some_and(|facts| facts.service(member.kind).crashing);
    match (member.disk, member.liveness) {
        (_, Liveness::Serving) => "ready",
        _ if member.held => "held",
        (Disk::Unknown, _) => "unreachable",
        (Disk::Foreign, _) => "foreign data",
        (Disk::Superseded, _) => "superseded",
        _ if member.is_learner() => "learner",
        (Disk::Blank, _) if member.peer.is_some() => "no data",
        (Disk::Blank, _) => "not joined",
        (_, Liveness::Down) if crashing => "crashing",
        (_, Liveness::Down) => "stopped",
        _ if member.id.is_some_and(|id| state.health.report(id).is_some()) => "no quorum",
        _ => "not answering",
    }
}

fn unready(facts: &Facts, state: &ClusterState, member: &MemberState) -> Option<Diagnostic> {
    let (host, name) = (&member.host.name, state.kind.name);
    if member.liveness == Liveness::Serving {
        let lost = facts.hosts.get(host).is_some_and(|facts| facts.service(state.kind).data == Data::None);
        let message =
            format!("{name} runs on {host}, but {} holds no data, so it cannot start again", member.spec.data_dir);
        return lost.then(|| Diagnostic::new(message).hint(format!("run `etcdform member replace {host}`")));
    }
    let hint = match (member.disk, member.liveness) {
        _ if member.held => format!("run `etcdform member start {host}` when it is ready"),
        (Disk::Unknown, _) if !state.quorum().holds() => {
            "bring the host back, or name it in `etcdform recover --lost`".to_owned()
        }
        (Disk::Unknown, _) => format!("bring the host back, or run `etcdform member remove {host}`"),
        (Disk::Current, Liveness::Silent) => {
            format!("see `{}` on {host}, and `etcdform doctor`", member.runtime.logs_command())
        }
        _ => "run `etcdform apply`".to_owned(),
    };
    let probe =
        facts.clusters.get(name).and_then(|cluster| cluster.on(host)).filter(|_| member.liveness == Liveness::Silent);
    let answer = probe.and_then(|probe| probe.answer.as_ref().err()).map(ToString::to_string);
    Some(
        Diagnostic::new(format!("{name} on {host} is not ready: {}", condition(facts, state, member)))
            .details(answer)
            .hint(hint),
    )
}

/// A superseded cluster that has a quorum again takes writes that the real one never sees.
fn split_brain(facts: &Facts, state: &ClusterState) -> Option<Diagnostic> {
    let probes = facts.clusters.get(state.kind.name)?.probes.iter().filter(|probe| probe.remote.is_none());
    let revived = probes.filter(|probe| {
        let superseded = state.member(&probe.from).is_some_and(|member| member.disk == Disk::Superseded);
        superseded && probe.report().is_some_and(|report| report.serving)
    });
    let hosts: Vec<&String> = revived.map(|probe| &probe.from).collect();
    (!hosts.is_empty()).then(|| {
        Diagnostic::new(format!(
            "EMERGENCY: an old {} cluster is serving on {}, beside the current one",
            state.kind.name,
            list(hosts)
        ))
        .detail("clients that list both are splitting their writes between the two")
        .hint("run `etcdform apply` now: it stops those members, sets their data aside and rejoins them")
    })
}

fn mixed_versions(state: &ClusterState) -> Option<Diagnostic> {
    let versions: std::collections::BTreeSet<_> =
        state.members.iter().filter(|member| member.disk == Disk::Current).map(|member| member.version).collect();
    let (oldest, newest) = versions.first().zip(versions.last()).filter(|_| versions.len() > 1)?;
    let message = format!(
        "{} runs mixed versions, so an upgrade or downgrade is unfinished: {}",
        state.kind.name,
        list(versions.iter().map(ToString::to_string))
    );
    let hint = format!("run `etcdform upgrade --to {newest}`, or `etcdform downgrade --to {oldest}`");
    Some(Diagnostic::new(message).hint(hint))
}

pub fn upgrade_due(state: &ClusterState) -> Option<Diagnostic> {
    let wanted = state.spec.version.filter(|wanted| *wanted > state.version);
    let due = wanted.map(|wanted| {
        let message = format!(
            "{} runs {}, and the inventory asks for {wanted}; apply never changes a running version",
            state.kind.name, state.version
        );
        Diagnostic::new(message).hint("run `etcdform upgrade`")
    });
    due.or_else(|| mixed_versions(state))
}

/// Whether an API server's endpoint is one of a member's URLs. Loopback reaches a member on the same host.
pub fn leads_to(endpoint: &str, urls: &[String], same_host: bool) -> bool {
    let Some((host, port)) = env_file::address(endpoint) else { return false };
    let local = same_host && ["127.0.0.1", "localhost", "::1"].contains(&host.as_str());
    urls.iter().filter_map(|url| env_file::address(url)).any(|own| own.1 == port && (local || own.0 == host))
}

fn stale_endpoints(facts: &Facts, state: &ClusterState) -> Vec<Diagnostic> {
    let members = state.members.iter().filter(|member| member.votes).map(|member| {
        let urls =
            member.peer.iter().flat_map(|peer| peer.client_urls.clone()).chain([member.addresses.client_url.clone()]);
        (Some(&member.host.name), urls.collect::<Vec<_>>())
    });
    let members: Vec<_> = members
        .chain(
            state.unlisted_members.iter().map(|unlisted| (unlisted.host.as_ref(), unlisted.peer.client_urls.clone())),
        )
        .collect();
    let report = |(client, facts): (&String, &HostFacts)| {
        let mut stale = facts.api_server_endpoints(state.kind)?;
        stale.retain(|endpoint| !members.iter().any(|(host, urls)| leads_to(endpoint, urls, *host == Some(client))));
        let message = format!(
            "the API server on {client} lists endpoints that are not members of {}: {}",
            state.kind.name,
            list(&stale)
        );
        (!stale.is_empty()).then(|| {
            Diagnostic::new(message).hint("update kube-apiserver.yaml from `etcdform endpoints --format apiserver`")
        })
    };
    facts.hosts.iter().filter_map(report).collect()
}

pub fn clock_skew(host: &str, facts: &HostFacts) -> Option<Diagnostic> {
    const TOLERATED_SECONDS: u64 = 2;
    let (seconds, side) = (facts.clock_skew.unsigned_abs(), if facts.clock_skew < 0 { "behind" } else { "ahead of" });
    let message = format!("the clock on {host} is {seconds} s {side} this workstation's");
    (seconds > TOLERATED_SECONDS)
        .then(|| Diagnostic::new(message).hint("run NTP on both; certificates and leases depend on the time"))
}

/// The zones whose loss would cost the cluster its quorum.
pub fn zone_risks(state: &ClusterState) -> Vec<Diagnostic> {
    let mut zones: BTreeMap<&String, usize> = BTreeMap::new();
    for zone in state.members.iter().filter_map(|member| member.host.labels.get("zone")) {
        *zones.entry(zone).or_default() += 1;
    }
    let size = state.members.len();
    let risky = zones.into_iter().filter(|(_, members)| size > 1 && (size - members) * 2 <= size);
    let risk = |(zone, members)| {
        format!("losing zone {zone} would cost {} its quorum: {members} of {size} members are there", state.kind.name)
    };
    risky.map(|zone| Diagnostic::new(risk(zone)).hint("spread the members over three zones")).collect()
}

pub fn unfinished(operation: &Operation) -> Diagnostic {
    let what = match operation {
        Operation::RotateCa(_) => "a rotation of the CA",
        Operation::ChangeVersion(_) => "a change of version",
    };
    Diagnostic::new(format!("{what} was begun and is not finished"))
        .hint(format!("finish it with `{}`", operation.command()))
}

fn expiry(certificate: &Certificate, now: Timestamp) -> String {
    match certificate.days_left(now) {
        ..0 => "has expired".to_owned(),
        days => format!("expires in {days} days"),
    }
}

pub fn ca_expiry(ca: &Certificate, policy: &CertificatePolicy, now: Timestamp) -> Option<Diagnostic> {
    let hint = match (policy.managed, ca.has_expired(now)) {
        (false, _) => "replace it, then run `etcdform apply`",
        (true, false) => "run `etcdform certs rotate --ca`",
        (true, true) => "run `etcdform certs rotate --ca --allow-downtime`",
    };
    let due = ca.days_left(now) < i64::from(policy.renew_before_days);
    due.then(|| Diagnostic::new(format!("the CA {} {}", ca.label(), expiry(ca, now))).hint(hint))
}

fn certificates(spec: &Spec, facts: &Facts) -> Vec<Diagnostic> {
    let policy = &spec.certificates;
    let mut findings = Vec::new();
    for (host, observed) in spec.hosts.iter().filter_map(|host| Some((host, facts.hosts.get(&host.name)?))) {
        // In a bundle the host's own issuer counts, such as an intermediate that its root outlasts.
        let own = host.roles().flat_map(|role| observed.certificates(&host.layout.leaf(role, &host.name).certificate));
        let own = own.take(1).collect::<Vec<_>>();
        let rank = |ca: &Certificate| (own.iter().any(|leaf| leaf.is_signed_by(ca)), ca.not_after);
        let ca = observed.certificates(&host.layout.ca().certificate).into_iter().max_by_key(rank);
        findings.extend(ca.and_then(|ca| ca_expiry(&ca, policy, facts.now)));
        for path in host.roles().map(|role| host.layout.leaf(role, &host.name).certificate) {
            let leaf = observed.certificates(&path).into_iter().next();
            findings.extend(leaf.filter(|leaf| leaf.days_left(facts.now) < i64::from(policy.renew_before_days)).map(
                |leaf| {
                    let hint =
                        if policy.managed { "`etcdform apply` renews it" } else { "replace it; etcd needs no restart" };
                    Diagnostic::new(format!("{path} on {} {}", host.name, expiry(&leaf, facts.now))).hint(hint)
                },
            ));
        }
    }
    findings
}
