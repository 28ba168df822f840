//! `doctor`: a line for each check, then each finding with what to do.

use console::{Style, style};
use serde_json::json;

use super::args::Common;
use super::{context, output};
use crate::doctor::{self, Check, Scope, Status};
use crate::playbook;
use crate::run::{Error, Exit, Session};

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// Find out why it is slow instead, by watching the members for a few seconds
    #[arg(long)]
    pub performance: bool,
    /// How long to watch them
    #[arg(long, requires = "performance", default_value = "5", value_parser = clap::value_parser!(u64).range(1..=600))]
    pub seconds: u64,
}

pub async fn run(common: &Common) -> Result<Exit, Error> {
    let mut session = context::open(common)?;
    let checks = examine(&mut session, common).await;
    session.fleet.close().await;
    let checks = checks?;
    let healthy = checks.iter().all(|check| check.status != Status::Failed);
    let printed = if common.json {
        output::json(&json!({"healthy": healthy, "checks": checks}))
    } else {
        output::result(&text(&checks))
    };
    Ok(output::ending_with(if healthy { Exit::Done } else { Exit::Attention }, printed))
}

async fn examine(session: &mut Session, common: &Common) -> Result<Vec<Check>, Error> {
    let limit = common.limit.as_ref().map(|pattern| playbook::select(pattern, &session.inventory, &session.spec));
    let scope = Scope { cluster: common.cluster.as_deref(), hosts: limit.transpose().map_err(context::usage)? };
    // A host whose key is refused is still not logged in to, but the others are examined.
    session.expendable.extend(session.spec.hosts.iter().map(|host| host.name.clone()));
    let mut facts = session.observe_what_answers().await?;
    session.read_kubeadm_config(&mut facts, false).await;
    Ok(doctor::examine(&session.fleet, &session.spec, facts, scope).await)
}

fn text(checks: &[Check]) -> String {
    let row = |check: &Check| {
        let status = match check.status {
            Status::Passed => style("ok").green(),
            Status::Skipped => style("skipped").dim(),
            Status::Warned => style("warning").yellow(),
            Status::Failed => style("FAILED").red().bold(),
        };
        vec![check.name.to_owned(), status.to_string(), check.summary.clone()]
    };
    let mut text = output::table(&["CHECK", "RESULT", ""], &checks.iter().map(row).collect::<Vec<_>>());
    for check in checks {
        for finding in &check.findings {
            text += &format!("\n{}\n", output::labelled(check.name, &Style::new().yellow().bold(), finding.text()));
        }
    }
    text
}
