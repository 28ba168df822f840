//! What needs attention in a surveyed cluster. `status` reports all of it, and a plan repeats some.

use std::collections::BTreeMap;

use super::survey::{Disk, Life, Pulse, Seat, Survey, View};
use crate::diagnostic::Diagnostic;
use crate::facts::{Data, Facts, HostFacts};
use crate::host::env_file;
use crate::host::record::Operation;
use crate::pki::Certificate;
use crate::spec::{CertificatePolicy, Spec};
use crate::units::{Timestamp, bytes, list};

/// Everything that makes `status` exit with 4.
pub fn findings(spec: &Spec, facts: &Facts, survey: &Survey, views: &[&View]) -> Vec<Diagnostic> {
    let mut findings: Vec<Diagnostic> = views.iter().flat_map(|view| cluster(facts, view)).collect();
    findings.extend(facts.unknown.iter().map(|(host, problem)| unreachable(host, problem)));
    findings.extend(facts.hosts.iter().filter_map(|(host, facts)| clock_skew(host, facts)));
    findings.extend(survey.operation.iter().map(unfinished));
    findings.extend(certificates(spec, facts));
    let findings: indexmap::IndexSet<Diagnostic> = findings.into_iter().collect();
    findings.into_iter().collect()
}

fn cluster(facts: &Facts, view: &View) -> Vec<Diagnostic> {
    let name = view.kind.name;
    let mut findings: Vec<Diagnostic> = split_brain(facts, view).into_iter().collect();
    if let Err(refusal) = view.check(None) {
        findings.push(*refusal.diagnostic);
    }
    match view.life {
        Life::Lost(_) => return findings,
        Life::Founding(_) => {
            return vec![
                Diagnostic::new(format!("{name} has not been founded"))
                    .hint("run `etcdform apply`, or `etcdform restore` to bring back a backup"),
            ];
        }
        Life::Live => {}
    }
    let quorum = view.quorum();
    if !quorum.holds() {
        findings.push(
            Diagnostic::new(format!("{name} has no quorum")).detail(quorum.summary()).hint(
                "`etcdform apply` starts stopped members; if a majority is gone for good, run `etcdform recover`",
            ),
        );
    }
    findings.extend(view.seats.iter().filter_map(|seat| member(facts, view, seat)));
    findings.extend(strays(view));
    findings.extend(alarms(view).into_iter().map(|alarm| {
        let hint =
            if alarm == "NOSPACE" { "run `etcdform defrag`" } else { "`etcdform doctor` shows which member differs" };
        Diagnostic::new(format!("{name} has raised the {alarm} alarm")).hint(hint)
    }));
    let quota = view.seats.iter().map(|seat| seat.member.settings.quota_backend_bytes).min().filter(|quota| *quota > 0);
    if let Some(quota) = quota.filter(|quota| view.db_size() > quota / 5 * 4) {
        let message = format!("{name} uses {} of its quota of {}", bytes(view.db_size()), bytes(quota));
        findings.push(Diagnostic::new(message).hint("run `etcdform defrag`, or raise etcd_quota_backend_bytes"));
    }
    findings.extend(mixed_versions(view));
    findings.extend(stale_endpoints(facts, view));
    findings
}

pub fn unreachable(host: &str, problem: &Diagnostic) -> Diagnostic {
    Diagnostic { message: format!("{host} cannot be reached: {}", problem.message), ..problem.clone() }
}

pub fn strays(view: &View) -> impl Iterator<Item = Diagnostic> {
    view.strays.iter().map(|stray| {
        Diagnostic::new(format!("{} is a member of {} but is not in the inventory", stray.label(), view.kind.name))
            .hint("add it, or run `etcdform apply --prune`")
    })
}

/// Why a member is not ready, in a few words.
pub fn condition(facts: &Facts, view: &View, seat: &Seat) -> &'static str {
    let crashing = facts.hosts.get(&seat.host.name).is_some_and(|facts| facts.service(seat.kind).crashing);
    match (seat.disk, seat.pulse) {
        (_, Pulse::Serving) => "ready",
        _ if seat.held => "held",
        (Disk::Unknown, _) => "unreachable",
        (Disk::Foreign, _) => "foreign data",
        (Disk::Superseded, _) => "superseded",
        _ if seat.is_learner() => "learner",
        (Disk::Blank, _) if seat.peer.is_some() => "no data",
        (Disk::Blank, _) => "not joined",
        (_, Pulse::Down) if crashing => "crashing",
        (_, Pulse::Down) => "stopped",
        _ if seat.id.is_some_and(|id| view.health.report(id).is_some()) => "no quorum",
        _ => "not answering",
    }
}

fn member(facts: &Facts, view: &View, seat: &Seat) -> Option<Diagnostic> {
    let (host, name) = (&seat.host.name, view.kind.name);
    if seat.pulse == Pulse::Serving {
        let lost = facts.hosts.get(host).is_some_and(|facts| facts.service(view.kind).data == Data::None);
        let message =
            format!("{name} runs on {host}, but {} holds no data, so it cannot start again", seat.member.data_dir);
        return lost.then(|| Diagnostic::new(message).hint(format!("run `etcdform member replace {host}`")));
    }
    let hint = match (seat.disk, seat.pulse) {
        _ if seat.held => format!("run `etcdform member start {host}` when it is ready"),
        (Disk::Unknown, _) if !view.quorum().holds() => {
            "bring the host back, or name it in `etcdform recover --lost`".to_owned()
        }
        (Disk::Unknown, _) => format!("bring the host back, or run `etcdform member remove {host}`"),
        (Disk::Current, Pulse::Silent) => format!("see `journalctl -u {name}` on {host}, and `etcdform doctor`"),
        _ => "run `etcdform apply`".to_owned(),
    };
    let sighting =
        facts.clusters.get(name).and_then(|cluster| cluster.on(host)).filter(|_| seat.pulse == Pulse::Silent);
    let answer = sighting.and_then(|sighting| sighting.answer.as_ref().err()).map(ToString::to_string);
    Some(
        Diagnostic::new(format!("{name} on {host} is not ready: {}", condition(facts, view, seat)))
            .details(answer)
            .hint(hint),
    )
}

/// The names of the alarms that are raised.
pub fn alarms(view: &View) -> Vec<String> {
    let errors = view.health.reports().flat_map(|report| &report.status.errors);
    let alarms: std::collections::BTreeSet<&str> =
        errors.filter_map(|error| Some(error.split_once("alarm:")?.1.trim())).collect();
    alarms.into_iter().map(str::to_owned).collect()
}

/// A superseded cluster that has a quorum again takes writes that the real one never sees.
fn split_brain(facts: &Facts, view: &View) -> Option<Diagnostic> {
    let sightings = facts.clusters.get(view.kind.name)?.sightings.iter().filter(|sighting| sighting.remote.is_none());
    let revived = sightings.filter(|sighting| {
        let superseded = view.seat(&sighting.from).is_some_and(|seat| seat.disk == Disk::Superseded);
        superseded && sighting.report().is_some_and(|report| report.serving)
    });
    let hosts: Vec<&String> = revived.map(|sighting| &sighting.from).collect();
    (!hosts.is_empty()).then(|| {
        Diagnostic::new(format!(
            "EMERGENCY: an old {} cluster is serving on {}, beside the current one",
            view.kind.name,
            list(hosts)
        ))
        .detail("clients that list both are splitting their writes between the two")
        .hint("run `etcdform apply` now: it stops those members, sets their data aside and rejoins them")
    })
}

fn mixed_versions(view: &View) -> Option<Diagnostic> {
    let versions: std::collections::BTreeSet<_> =
        view.seats.iter().filter(|seat| seat.disk == Disk::Current).map(|seat| seat.version).collect();
    let (oldest, newest) = versions.first().zip(versions.last()).filter(|_| versions.len() > 1)?;
    let message = format!(
        "{} runs mixed versions, so an upgrade or downgrade is unfinished: {}",
        view.kind.name,
        list(versions.iter().map(ToString::to_string))
    );
    let hint = format!("run `etcdform upgrade --to {newest}`, or `etcdform downgrade --to {oldest}`");
    Some(Diagnostic::new(message).hint(hint))
}

pub fn upgrade_due(view: &View) -> Option<Diagnostic> {
    let wanted = view.spec.version.filter(|wanted| *wanted > view.version);
    let due = wanted.map(|wanted| {
        let message = format!(
            "{} runs {}, and the inventory asks for {wanted}; apply never changes a running version",
            view.kind.name, view.version
        );
        Diagnostic::new(message).hint("run `etcdform upgrade`")
    });
    due.or_else(|| mixed_versions(view))
}

/// Whether an API server's endpoint is one of a member's URLs. Loopback reaches a member on the same host.
pub fn leads_to(endpoint: &str, urls: &[String], same_host: bool) -> bool {
    let Some((host, port)) = env_file::address(endpoint) else { return false };
    let local = same_host && ["127.0.0.1", "localhost", "::1"].contains(&host.as_str());
    urls.iter().filter_map(|url| env_file::address(url)).any(|own| own.1 == port && (local || own.0 == host))
}

fn stale_endpoints(facts: &Facts, view: &View) -> Vec<Diagnostic> {
    let seats = view.seats.iter().filter(|seat| seat.votes).map(|seat| {
        let urls =
            seat.peer.iter().flat_map(|peer| peer.client_urls.clone()).chain([seat.addresses.client_url.clone()]);
        (Some(&seat.host.name), urls.collect::<Vec<_>>())
    });
    let members: Vec<_> =
        seats.chain(view.strays.iter().map(|stray| (stray.host.as_ref(), stray.peer.client_urls.clone()))).collect();
    let report = |(client, facts): (&String, &HostFacts)| {
        let mut stale = facts.api_server_endpoints(view.kind)?;
        stale.retain(|endpoint| !members.iter().any(|(host, urls)| leads_to(endpoint, urls, *host == Some(client))));
        let message = format!(
            "the API server on {client} lists endpoints that are not members of {}: {}",
            view.kind.name,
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
pub fn zone_risks(view: &View) -> Vec<Diagnostic> {
    let mut zones: BTreeMap<&String, usize> = BTreeMap::new();
    for zone in view.seats.iter().filter_map(|seat| seat.host.labels.get("zone")) {
        *zones.entry(zone).or_default() += 1;
    }
    let size = view.seats.len();
    let risky = zones.into_iter().filter(|(_, members)| size > 1 && (size - members) * 2 <= size);
    let risk = |(zone, members)| {
        format!("losing zone {zone} would cost {} its quorum: {members} of {size} members are there", view.kind.name)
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
