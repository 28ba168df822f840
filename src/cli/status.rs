//! `status`: each cluster and member, and what needs attention.

use std::collections::BTreeMap;
use std::time::Duration;

use console::{Style, style};
use indexmap::IndexSet;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use super::args::Common;
use super::context::{self, usage};
use super::settings::SettingReport;
use super::{output, prometheus};
use crate::diagnose::{self, DefragStatus};
use crate::diagnostic::finding::{Code, Finding};
use crate::doctor::{self, Scope};
use crate::etcd::Id;
use crate::etcd::known_faults::{self, Advisory};
use crate::host::drill::{Drill, Drills};
use crate::host::paths::Role;
use crate::kubernetes::distribution::Embedded;
use crate::observe::Facts;
use crate::observe::connections;
use crate::plan::{Given, Request, Seed};
use crate::playbook::{self, Library};
use crate::refusal::Reason;
use crate::run::{Error, Exit, Session};
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState, PeerTls, Site, TlsStage};
use crate::snapshot::{self, BackupStatus};
use crate::spec::{ClientTls, Spec};
use crate::ssh::Patience;
use crate::units::{Timestamp, age, bytes, count, list};
use crate::version::Version;

/// A plain `status` answers within ten seconds, so a host gets less than that to start a command.
const START_DEADLINE: Duration = Duration::from_secs(8);
/// How long after its time `--wait` may still be looking.
const OVERTIME: Duration = Duration::from_millis(1700);

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Wait until every member is ready, for up to this many seconds
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "300")]
    wait: Option<u64>,
    /// How to print it; `prometheus` suits node_exporter's textfile collector
    #[arg(long, value_enum, conflicts_with = "json")]
    format: Option<Format>,
}

impl StatusArgs {
    pub fn wants_json(&self) -> bool {
        matches!(self.format, Some(Format::Json))
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Prometheus,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub healthy: bool,
    /// `cluster_name`
    pub site: String,
    pub observed_at: Timestamp,
    pub clusters: Vec<ClusterReport>,
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
pub(super) struct ClusterReport {
    pub name: &'static str,
    pub id: Option<Id>,
    /// Absent where etcdform was not let in to look.
    pub has_quorum: Option<bool>,
    /// Whether every member's host was observed, so that a backup or a drill that none records was never made.
    #[serde(skip)]
    pub is_all_seen: bool,
    /// etcd's authentication keeps etcdform out.
    #[serde(skip)]
    is_denied: bool,
    /// A restore or a recovery was begun and is not finished.
    #[serde(skip)]
    is_being_rebuilt: bool,
    #[serde(skip)]
    is_split: bool,
    pub leader: Option<String>,
    pub failures_tolerated: Option<usize>,
    pub alarms: Vec<String>,
    /// Whether every member's peers use TLS. Absent if no member's settings are known.
    pub peer_tls: Option<bool>,
    /// The least that any member asks of its clients.
    pub client_tls: Option<ClientTls>,
    pub members: Vec<MemberReport>,
    /// Members that the inventory does not list.
    pub unlisted: Vec<crate::etcd::Peer>,
    /// Whether each of them serves. Empty under a limit, which leaves them out like any other host.
    #[serde(skip)]
    unlisted_ready: Vec<bool>,
    /// The known faults of the oldest release that a member runs.
    pub advisories: Vec<Advisory>,
    /// The day on which that release's minor version ended, if it has.
    pub end_of_life: Option<&'static str>,
    #[serde(skip)]
    oldest: Option<Version>,
    #[serde(skip)]
    embedded: Option<Embedded>,
    /// Absent without a backup policy.
    pub backups: Option<BackupStatus>,
    pub drills: Drills,
    /// Absent without a defrag policy.
    pub defrag: Option<DefragStatus>,
}

#[derive(Serialize)]
pub(super) struct MemberReport {
    pub host: String,
    pub name: String,
    pub id: Option<Id>,
    /// Absent where etcdform was not let in to look.
    pub ready: Option<bool>,
    pub state: &'static str,
    pub is_leader: bool,
    /// What runs it, unless that is etcdform's unit or kubeadm's pod.
    pub run_by: Option<String>,
    pub version: Option<Version>,
    pub client_url: String,
    pub peer_url: String,
    /// Entries that it has yet to apply, of those that the furthest member has.
    pub lag: Option<u64>,
    pub revision: Option<i64>,
    pub db_size: Option<u64>,
    pub db_size_in_use: Option<u64>,
    /// The one that it runs with, whatever the inventory says.
    pub quota: u64,
    /// Those on which the inventory, the process and its next start do not agree.
    pub settings: Vec<SettingReport>,
    pub certificate_days_left: Option<i64>,
    pub certificate_expires_at: Option<Timestamp>,
    pub labels: BTreeMap<String, String>,
}

pub async fn show(args: &StatusArgs, common: &Common) -> Result<Exit, Error> {
    let wait = args.wait.map(|seconds| Duration::from_secs(seconds.min(u32::MAX.into())));
    let patience = match wait {
        Some(wait) => Patience { login: Some((wait + OVERTIME) / 2), ..Patience::default() },
        None => Patience { start: START_DEADLINE, ..Patience::default() },
    };
    let mut session = context::open_with(common, patience)?;
    let report = watch(&mut session, wait, common).await;
    session.fleet.close().await;
    let report = report?;
    let printed = match args.format.unwrap_or(if common.json { Format::Json } else { Format::Text }) {
        Format::Text => output::result(&report.text()),
        Format::Json => output::json(&serde_json::json!(report)),
        Format::Prometheus => output::result(&prometheus::text(&report)),
    };
    Ok(output::ending_with(if report.healthy { Exit::Done } else { Exit::Attention }, printed))
}

pub(super) async fn watch(session: &mut Session, wait: Option<Duration>, common: &Common) -> Result<Report, Error> {
    let limit = common
        .limit
        .as_ref()
        .map(|pattern| playbook::select(pattern, &session.inventory, &session.spec))
        .transpose()
        .map_err(usage)?;
    let templates = Library::new(common.playbook_dir.clone()).and_then(|library| library.templates()).map_err(usage)?;
    let (request, seed) = (Request::default(), Seed::new(String::new()));
    let scope = Scope { cluster: common.cluster.as_deref(), hosts: limit };
    let (mut facts, waiting) = match wait {
        Some(wait) => until_ready(session, &scope, Instant::now() + wait).await?,
        None => (session.observe_what_answers().await?, Vec::new()),
    };
    let look_closer = async {
        session.read_kubeadm_config(&mut facts, false).await;
        doctor::try_telling_paths(&session.fleet, &session.spec, &mut facts, &scope).await;
    };
    match session.fleet.cutoff {
        Some(cutoff) => _ = timeout_at(cutoff, look_closer).await,
        None => look_closer.await,
    }
    let (spec, facts) = (&session.spec, &facts);
    let given = Given { spec, facts, baseline: facts, request: &request, templates: &templates, seed: &seed };
    let mut report = Report::new(given, &scope);
    report.healthy &= waiting.is_empty();
    report.findings.extend(wait.filter(|_| !waiting.is_empty()).map(|wait| {
        let message = format!("not every member was ready after {} s", wait.as_secs());
        Code::NotReadyInTime.for_person(message, "deal with the findings above, or wait longer").details(waiting)
    }));
    Ok(report)
}

/// The last whole look, and what was not ready in it. Only the first is hurried, since any other can be given up.
async fn until_ready(session: &mut Session, scope: &Scope<'_>, end: Instant) -> Result<(Facts, Vec<String>), Error> {
    session.fleet.cutoff = Some(end + OVERTIME);
    let mut seen = look_for_unready(session, scope).await?;
    session.fleet.cutoff = None;
    while !seen.1.is_empty() && Instant::now() < end {
        let again = async {
            tokio::time::sleep(Duration::from_millis(500)).await;
            session.fleet.forget_passing_failures();
            look_for_unready(session, scope).await
        };
        seen = timeout_at(end, again).await.unwrap_or(Ok(seen))?;
    }
    session.fleet.cutoff = Some(end + OVERTIME);
    Ok(seen)
}

async fn look_for_unready(session: &mut Session, scope: &Scope<'_>) -> Result<(Facts, Vec<String>), Error> {
    let facts = Box::pin(session.observe_what_answers()).await?;
    let mut waiting = awaited(&session.spec, &facts, scope);
    if waiting.is_empty() {
        let unready = connections::readiness(&session.fleet, &facts).await.into_iter();
        let unready = unready.filter(|(host, is_ready)| !is_ready && scope.covers(host));
        waiting.extend(unready.map(|(host, _)| format!("the API server on {host}: not ready")));
    }
    Ok((facts, waiting))
}

/// What `--wait` is still waiting for.
fn awaited(spec: &Spec, facts: &Facts, scope: &Scope<'_>) -> Vec<String> {
    let (site, mut waiting) = (Site::observed(spec, facts), Vec::new());
    for cluster in scope.clusters(&site) {
        let unready = cluster.members.iter().filter(|member| member.liveness != Liveness::Serving);
        waiting.extend(unready.filter(|member| scope.covers(&member.host.name)).map(|member| {
            format!("{} on {}: {}", cluster.kind.name, member.host.name, diagnose::condition(facts, cluster, member))
        }));
    }
    // After a reboot a member may serve before its host takes logins.
    let silent = spec.members().filter(|host| facts.unknown.contains_key(&host.name) && scope.covers(&host.name));
    waiting.extend(silent.map(|host| format!("{}: no answer over SSH", host.name)));
    waiting
}

impl Report {
    fn new(given: Given<'_>, scope: &Scope<'_>) -> Self {
        let Given { spec, facts, .. } = given;
        let site = Site::observed(spec, facts);
        let clusters = scope.clusters(&site);
        let findings = diagnose::findings(spec, facts, &site, &clusters);
        let cluster = |cluster: &&ClusterState| {
            let (quorum, is_live) = (cluster.quorum(), cluster.lifecycle == Lifecycle::Live);
            let members = cluster.members.iter().filter(|member| scope.covers(&member.host.name));
            let (tls, oldest) =
                (TlsStage::least(&cluster.members), diagnose::running_versions(cluster, facts).pop_first());
            let unlisted = cluster.unlisted_members.iter().filter(|_| scope.hosts.is_none());
            ClusterReport {
                name: cluster.kind.name,
                id: is_live.then_some(cluster.lineage.id),
                has_quorum: cluster.has_quorum(),
                is_all_seen: cluster.members.iter().all(|member| member.disk != Disk::Unknown),
                is_denied: cluster.check(None).is_err_and(|refusal| refusal.reason == Reason::Denied),
                is_being_rebuilt: cluster.records.rebuild.is_some(),
                is_split: cluster.is_split(),
                leader: cluster.leader(),
                failures_tolerated: cluster.has_quorum().map(|_| quorum.slack()),
                alarms: cluster.health.alarms().into_iter().collect(),
                peer_tls: tls.map(|tls| tls.peer == PeerTls::Tls),
                client_tls: tls.map(|tls| tls.client),
                members: members.map(|member| MemberReport::new(given, cluster, member)).collect(),
                unlisted: cluster.unlisted_members.iter().map(|unlisted| unlisted.peer.clone()).collect(),
                unlisted_ready: unlisted.map(|unlisted| unlisted.serving).collect(),
                advisories: oldest.map(known_faults::of).unwrap_or_default(),
                end_of_life: oldest.and_then(|oldest| known_faults::ended(oldest, facts.now)),
                oldest,
                embedded: cluster.embedded().cloned(),
                backups: BackupStatus::of(&cluster.spec, facts),
                drills: snapshot::drills(&cluster.spec, facts),
                defrag: DefragStatus::of(&cluster.spec, facts),
            }
        };
        Self {
            healthy: findings.is_empty(),
            site: spec.site.clone(),
            observed_at: facts.now,
            clusters: clusters.iter().map(cluster).collect(),
            findings,
        }
    }

    fn text(&self) -> String {
        let findings = self
            .findings
            .iter()
            .map(|finding| output::labelled("attention", &Style::new().yellow().bold(), finding.text()) + "\n");
        let findings = Some(findings.collect::<String>()).filter(|text| !text.is_empty());
        self.clusters
            .iter()
            .map(|cluster| cluster.text(self.observed_at))
            .chain(findings)
            .collect::<Vec<_>>()
            .join("\n")
    }
}

impl ClusterReport {
    fn text(&self, now: Timestamp) -> String {
        let listed = self.members.iter().map(|member| member.ready == Some(true));
        let all: Vec<bool> = listed.chain(self.unlisted_ready.iter().copied()).collect();
        let ready = all.iter().filter(|is_ready| **is_ready).count();
        let verdict = match (self.has_quorum, ready == all.len() && self.alarms.is_empty()) {
            _ if self.is_split => style("split brain").red(),
            (Some(true), true) => style("healthy").green(),
            (Some(true), false) => style("degraded").yellow(),
            _ if self.is_denied => style("access denied").red(),
            (None, _) => style("unknown").yellow(),
            _ if self.is_being_rebuilt => style("being rebuilt").red(),
            _ if self.id.is_none() => style("not found").red(),
            _ => style("no quorum").red(),
        };
        let mut line = format!("{}: {}", style(self.name).bold(), verdict.bold());
        if self.has_quorum.is_some() {
            line += &format!(", {ready} of {} ready", all.len());
        }
        if let (Some(id), Some(slack), Some(true), false) =
            (self.id, self.failures_tolerated, self.has_quorum, self.is_split)
        {
            line += &format!(", tolerates {} (cluster {id})", count(slack, "failure"));
        }
        let mut heading = vec!["HOST", "NAME", "STATE", "VERSION", "LAG", "SIZE", "OF QUOTA", "CERTIFICATE"];
        heading.extend(self.members.iter().any(|member| !member.labels.is_empty()).then_some("LABELS"));
        let members = output::table(&heading, &self.members.iter().map(MemberReport::row).collect::<Vec<_>>());
        let backups = match &self.backups {
            Some(backups) if backups.last_good.is_none() && !self.is_all_seen => {
                format!("backups ({}): unknown", backups.schedule)
            }
            Some(backups @ BackupStatus { unconfirmed: Some(why), .. }) => {
                let why = output::printable(why);
                format!("backups ({}): {}, by the members' word alone ({why})", backups.schedule, backups.summary())
            }
            Some(backups) => format!("backups ({}): {}", backups.schedule, backups.summary()),
            None if let Some(embedded) = &self.embedded => format!("backups: left to {}", embedded.distribution),
            None => "backups: none scheduled".to_owned(),
        };
        let settings =
            super::settings::text(self.members.iter().map(|member| (member.host.as_str(), &member.settings[..])));
        let supervisors: IndexSet<&String> = self.members.iter().filter_map(|member| member.run_by.as_ref()).collect();
        let run_by = (!supervisors.is_empty()).then(|| format!("not adopted: run by {}", list(supervisors)));
        let lines = self.exposure().into_iter().chain(run_by.as_deref().map(output::printable)).chain([backups]);
        let defrag =
            self.defrag.iter().map(|policy| format!("defrag ({}): from {}% free", policy.schedule, policy.threshold));
        let lines = lines.chain(self.drills(now)).chain(defrag).chain(self.advisory());
        format!("{line}\n{members}{settings}{}", lines.map(|line| format!("  {line}\n")).collect::<String>())
    }

    fn advisory(&self) -> Option<String> {
        let version = self.oldest?;
        let safe = known_faults::first_safe(version, |_| true);
        let faults =
            diagnose::known_faults_of(version).map(|faults| format!("{faults}; {safe} is the first safe release"));
        let ended = self.end_of_life.map(|day| format!("{} ended on {day}", version.short()));
        let parts: Vec<String> = faults.into_iter().chain(ended).collect();
        (!parts.is_empty())
            .then(|| format!("{}: {} (see `etcdform doctor`)", style("advisory").yellow(), parts.join("; ")))
    }

    fn drills(&self, now: Timestamp) -> Option<String> {
        let tell = |drill: &Drill| {
            format!("{} ago, of {}", age(now.saturating_sub(drill.time)), output::printable(&drill.name))
        };
        let good = self.drills.last_good.as_ref().map(|drill| format!("the last good one was {}", tell(drill)));
        let failed = self
            .drills
            .last_failed
            .as_ref()
            .map(|drill| format!("one {} {}", style("failed").red().bold(), tell(drill)));
        let parts: Vec<String> = failed.into_iter().chain(good).collect();
        if parts.is_empty() {
            return (self.backups.is_some() && self.is_all_seen).then(|| "restore drills: none yet".to_owned());
        }
        Some(format!("restore drills: {}", parts.join("; ")))
    }

    fn exposure(&self) -> Option<String> {
        let clients = match self.client_tls {
            Some(ClientTls::Plain) => Some("clients use plain HTTP"),
            Some(ClientTls::Both) => Some("clients may use plain HTTP"),
            Some(ClientTls::Tls) | None => None,
        };
        let parts: Vec<&str> =
            (self.peer_tls == Some(false)).then_some("peers use plain HTTP").into_iter().chain(clients).collect();
        (!parts.is_empty()).then(|| format!("{}: {}", style("unencrypted").yellow().bold(), parts.join(", and ")))
    }
}

impl MemberReport {
    fn new(given: Given<'_>, cluster: &ClusterState, member: &MemberState) -> Self {
        let facts = given.facts;
        let is_apart = cluster.other_side(&member.host.name).is_some();
        let report = match is_apart {
            true => facts.clusters.get(cluster.kind.name).and_then(|asked| asked.on(&member.host.name)?.report()),
            false => member.id.and_then(|id| cluster.health.report(id)),
        };
        let status = report.map(|report| &report.status);
        let furthest = cluster.health.reports().map(|report| report.status.applied_index).max().unwrap_or(0);
        let served =
            facts.clusters.get(cluster.kind.name).and_then(|cluster| cluster.on(&member.host.name)?.served.clone());
        let on_disk = || {
            facts
                .hosts
                .get(&member.host.name)?
                .certificates(&member.host.layout.leaf(Role::Member, &member.host.name).certificate)
                .into_iter()
                .next()
        };
        let certificate = served.or_else(on_disk);
        Self {
            host: member.host.name.clone(),
            name: member.name.clone(),
            id: member.id,
            ready: (member.liveness != Liveness::Unknown).then_some(member.liveness == Liveness::Serving),
            state: diagnose::condition(facts, cluster, member),
            is_leader: !is_apart && member.id.is_some() && member.id == cluster.health.leader(),
            run_by: facts.hosts.get(&member.host.name).filter(|_| member.is_unadopted()).map(|facts| {
                match facts.other_supervisor(member.kind) {
                    _ if let Some(embedded) = member.embedded() => embedded.distribution.to_string(),
                    Some(supervisor) => supervisor.to_string(),
                    None => format!("another tool's {}", member.runtime.service()),
                }
            }),
            version: status.and_then(|status| status.version).or_else(|| {
                let facts = facts.hosts.get(&member.host.name).filter(|_| member.disk == Disk::Current)?;
                // For another tool's member, that would be only the inventory's wish.
                let on_disk = || facts.setup(member.kind).and_then(|setup| setup.version).or(facts.loose_version);
                if member.is_unadopted() { on_disk() } else { Some(member.version) }
            }),
            client_url: member.addresses.client_url.clone(),
            peer_url: member.addresses.peer_url.clone(),
            lag: status.filter(|_| !is_apart).map(|status| furthest.saturating_sub(status.applied_index)),
            revision: status.map(|status| status.revision),
            db_size: status.map(|status| status.db_size),
            db_size_in_use: status.map(|status| status.db_size_in_use),
            quota: member.quota.unwrap_or(member.spec.settings.quota_backend_bytes),
            settings: SettingReport::all(given, member),
            certificate_days_left: certificate.as_ref().map(|certificate| certificate.days_left(facts.now)),
            certificate_expires_at: certificate.map(|certificate| certificate.not_after),
            labels: member.host.labels.clone(),
        }
    }

    fn row(&self) -> Vec<String> {
        let cell = |value: Option<String>| value.unwrap_or_else(|| "-".to_owned());
        let state = match self.ready {
            Some(true) => style(if self.is_leader { "leader" } else { self.state }).green(),
            Some(false) => style(self.state).red(),
            None => style(self.state).yellow(),
        };
        vec![
            self.host.clone(),
            output::printable(&self.name),
            state.to_string(),
            cell(self.version.map(|version| version.to_string())),
            cell(self.lag.map(|lag| lag.to_string())),
            cell(self.db_size.map(bytes)),
            cell(
                self.db_size
                    .and_then(|size| size.saturating_mul(100).checked_div(self.quota))
                    .map(|percent| format!("{percent}%")),
            ),
            cell(
                self.certificate_days_left
                    .map(|days| if days < 0 { "expired".to_owned() } else { format!("{days} days") }),
            ),
            self.labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" "),
        ]
    }
}
