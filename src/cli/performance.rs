//! `doctor --performance`: a row for each member, and then the likely cause.

use std::time::Duration;

use console::{Style, style};
use futures::future::join_all;
use serde_json::json;

use super::args::Common;
use super::look::Look;
use super::output;
use crate::diagnose::performance::{self, Milliseconds, Sample};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::doctor::performance::sample;
use crate::run::{Error, Exit};
use crate::site::ClusterState;

pub async fn run(seconds: u64, common: &Common) -> Result<Exit, Error> {
    let look = Look::take(common).await?;
    output::say(&format!("Watching the members for {seconds} s ..."));
    let clusters = look.clusters();
    let watched = join_all(clusters.iter().map(|state| watch(&look, state, Duration::from_secs(seconds)))).await;
    let (samples, findings): (Vec<_>, Vec<_>) = look.close(watched).await.into_iter().unzip();
    let (findings, named) = (findings.concat(), clusters.iter().map(|state| state.kind.name).zip(&samples));
    let printed = if common.json {
        let clusters: Vec<_> = named.map(|(name, members)| json!({"name": name, "members": members})).collect();
        output::json(
            &json!({"healthy": findings.is_empty(), "seconds": seconds, "clusters": clusters, "findings": findings}),
        )
    } else {
        output::result(&(named.map(|(name, samples)| table(name, samples)).collect::<String>() + &verdict(&findings)))
    };
    Ok(output::ending_with(if findings.is_empty() { Exit::Done } else { Exit::Attention }, printed))
}

async fn watch(look: &Look<'_>, state: &ClusterState, time: Duration) -> (Vec<Sample>, Vec<Finding>) {
    let members: Vec<_> = state.members.iter().filter(|member| look.scope.covers(&member.host.name)).collect();
    let replies =
        join_all(members.iter().map(|member| sample(&look.session.fleet, &look.facts, member, &state.members, time)))
            .await;
    let silent = members.iter().zip(&replies).filter_map(|(member, reply)| {
        let message =
            format!("{} on {} could not be watched: {}", state.kind.name, member.host.name, reply.as_ref().err()?);
        Some(Code::MemberNotServing.finding(message, Remedy::command(["status"])))
    });
    let samples: Vec<Sample> = replies.iter().flatten().cloned().collect();
    if samples.iter().any(|sample| sample.write_ms.is_none() && sample.write_error.is_none()) {
        let denied = Diagnostic::new(format!("writes to {} were not timed, since etcd denied them", state.kind.name));
        output::warning(&denied.hint("set etcd_auth_user to an etcd user with the root role"));
    }
    let findings = silent.chain(performance::findings(state.kind.name, &samples)).collect();
    (samples, findings)
}

fn table(cluster: &str, samples: &[Sample]) -> String {
    let time = |ms: Option<f64>| ms.map_or("-".to_owned(), |ms| format!("{ms:.1}"));
    let pair = |ms: Option<Milliseconds>| ms.map_or("-".to_owned(), |ms| format!("{:.1} / {:.0}", ms.mean, ms.p99));
    let row = |sample: &Sample| {
        let peers: Vec<String> = sample.peer_ms.iter().map(|(peer, ms)| format!("{peer} {}", time(*ms))).collect();
        vec![
            format!("{}{}", sample.host, if sample.is_leader { " (leader)" } else { "" }),
            time(sample.write_ms),
            pair(sample.fsync_ms),
            pair(sample.commit_ms),
            peers.join(", "),
            format!("{} ({})", sample.leader_changes, sample.leader_changes_since_start),
            format!("{} ({})", sample.slow_requests, sample.slow_requests_since_start),
        ]
    };
    let heading = ["HOST", "WRITE", "FSYNC", "COMMIT", "ROUND TRIP TO", "LEADER CHANGES", "SLOW REQUESTS"];
    format!("{}\n{}\n", style(cluster).bold(), output::table(&heading, &samples.iter().map(row).collect::<Vec<_>>()))
}

fn verdict(findings: &[Finding]) -> String {
    const LEGEND: &str = "Times are in ms; a pair is the mean and the 99th percentile. Counts in brackets are since the member started.\n";
    let told = findings.iter().enumerate().map(|(index, finding)| {
        let label = if index == 0 { "likely cause" } else { "also" };
        format!("\n{}\n", output::labelled(label, &Style::new().yellow().bold(), finding.text()))
    });
    let calm = "\nNothing was slow. If the trouble comes and goes, watch for longer with --seconds, or read `etcdform logs --level warn`.\n";
    [LEGEND.to_owned()].into_iter().chain(told).chain(findings.is_empty().then(|| calm.to_owned())).collect()
}
