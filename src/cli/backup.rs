//! `backup create`, `backup list` and `backup verify`.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::args::Common;
use super::context::{self, usage};
use super::output;
use crate::diagnostic::Diagnostic;
use crate::facts::Facts;
use crate::host::paths;
use crate::run::{Error, Exit, Session};
use crate::snapshot::{self, Catalog, Located, Occasion, Source, Verified};
use crate::spec::Spec;
use crate::units::{bytes, count, rfc3339};

#[derive(clap::Subcommand)]
pub enum BackupCommand {
    /// Take a verified snapshot of each cluster, and keep it on a member and in the policy's bucket
    Create {
        /// Save one cluster's snapshot in this file instead, and write nothing on the hosts
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Show the backups on the members and in S3
    List,
    /// Check a snapshot against its digest
    Verify {
        /// A local file, a name from `backup list`, HOST:/PATH or s3://BUCKET/KEY
        snapshot: String,
    },
}

/// One backup, with all its copies.
#[derive(Serialize)]
struct Listed {
    name: String,
    cluster: String,
    installation: String,
    /// Made by another installation than the one that the hosts belong to.
    foreign: bool,
    created: String,
    revision: i64,
    occasion: Occasion,
    size: u64,
    /// Each as `backup verify` and `restore` take it.
    locations: Vec<String>,
    #[serde(skip)]
    places: Vec<String>,
}

pub async fn list(common: &Common) -> Result<Exit, Error> {
    let mut session = context::open(common)?;
    let facts = observe(&mut session).await;
    let Catalog { mut backups, unread, places_read } = snapshot::list(&session.spec, &session.fleet, &facts).await;
    session.fleet.close().await;
    if places_read == 0 {
        return Err(Exit::Failed.because_of(unread));
    }
    let cluster_of = |copy: &Located| copy.label.as_ref().map(|label| label.cluster.clone());
    backups.retain(|copy| common.cluster.is_none() || common.cluster == cluster_of(copy));
    let total = backups.iter().fold(0, |total: u64, copy| total.saturating_add(copy.size));
    let listed = gather(&backups, &session.spec, &facts);
    unread.iter().for_each(output::warning);
    if common.json {
        return Ok(output::json(&json!({"backups": listed, "total_size": total, "unread": unread})));
    }
    if listed.is_empty() {
        return Ok(output::result("No backups were found.\n"));
    }
    let row = |backup: &Listed| {
        let remark = if backup.foreign { " (another installation's)" } else { "" };
        let places = format!("{}{remark}", backup.places.join(", "));
        vec![backup.name.clone(), backup.created.clone(), backup.revision.to_string(), bytes(backup.size), places]
    };
    let rows: Vec<Vec<String>> = listed.iter().map(row).collect();
    let table = output::table(&["NAME", "CREATED", "REVISION", "SIZE", "WHERE"], &rows);
    Ok(output::result(&format!("{table}{}, {} in all copies\n", count(listed.len(), "backup"), bytes(total))))
}

/// S3 must stay within reach when the hosts are gone, or have come back with new host keys.
async fn observe(session: &mut Session) -> Facts {
    session.expendable.extend(session.spec.hosts.iter().map(|host| host.name.clone()));
    session.observe_what_answers().await.unwrap_or_else(|error| {
        error.diagnostics.iter().for_each(output::warning);
        Facts::default()
    })
}

fn gather(copies: &[Located], spec: &Spec, facts: &Facts) -> Vec<Listed> {
    let own: Vec<&String> =
        spec.members().filter_map(|host| Some(&facts.hosts.get(&host.name)?.record.as_ref()?.installation)).collect();
    let mut listed: IndexMap<&str, Listed> = IndexMap::new();
    for (copy, label) in copies.iter().filter_map(|copy| Some((copy, copy.label.as_ref()?))) {
        let backup = listed.entry(copy.file_name()).or_insert_with(|| Listed {
            name: copy.file_name().to_owned(),
            cluster: label.cluster.clone(),
            installation: label.installation.clone(),
            foreign: !own.is_empty() && !own.contains(&&label.installation),
            created: rfc3339(label.created),
            revision: label.revision,
            occasion: label.occasion,
            size: copy.size,
            locations: Vec::new(),
            places: Vec::new(),
        });
        backup.locations.push(copy.name.clone());
        backup.places.push(match &copy.source {
            Source::Host { host, .. } => host.clone(),
            Source::S3 { bucket, key } => format!("s3://{bucket}/{}/", paths::parent(key)),
            Source::Local(_) => copy.name.clone(),
        });
    }
    listed.into_values().collect()
}

pub async fn verify(text: &str, common: &Common) -> Result<Exit, Error> {
    let flawed = |problem: Diagnostic| Exit::Failed.because(problem);
    let is_local = Path::new(text).exists() || (!text.contains(':') && snapshot::Label::parse(text).is_none());
    if is_local {
        let located = Located::local(Path::new(text)).map_err(usage)?;
        return Ok(report(&located, &located.verify_alone().await.map_err(flawed)?, common));
    }
    let mut session = context::open(common)?;
    let facts = if text.starts_with("s3://") { Facts::default() } else { observe(&mut session).await };
    let checked = async {
        let located = snapshot::locate(text, &session.spec, &session.fleet, &facts).await?;
        let verified = located.verify(&session.spec, &session.fleet).await?;
        Ok(report(&located, &verified, common))
    };
    let exit = checked.await.map_err(flawed);
    session.fleet.close().await;
    exit
}

fn report(located: &Located, verified: &Verified, common: &Common) -> Exit {
    let label = located.label.as_ref();
    let created = label.map(|label| rfc3339(label.created));
    if common.json {
        return output::json(&json!({
            "location": located.name,
            "size": verified.size,
            "sha256": verified.sha256,
            "revision": verified.revision,
            "created": created,
            "cluster": label.map(|label| &label.cluster),
            "installation": label.map(|label| &label.installation),
        }));
    }
    let facts = [
        ("cluster", label.map(|label| format!("{} of installation {}", label.cluster, label.installation))),
        ("created", created),
        ("revision", verified.revision.map(|revision| revision.to_string())),
        ("size", Some(bytes(verified.size))),
        ("sha256", Some(verified.sha256.clone())),
    ];
    let lines: String =
        facts.into_iter().filter_map(|(name, value)| Some(format!("  {name:<9} {}\n", value?))).collect();
    output::result(&format!("{} is intact\n{lines}", output::printable(&located.name)))
}
