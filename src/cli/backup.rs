//! The `backup` commands, and `backup list`.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::args::Common;
use super::snapshot::{SnapshotArgs, observe};
use super::{context, output};
use crate::host::paths;
use crate::observe::Facts;
use crate::run::{Error, Exit};
use crate::site::Site;
use crate::snapshot::{self, Catalog, Located, Occasion, Out, Source};
use crate::spec::Spec;
use crate::units::{bytes, count, rfc3339};

#[derive(clap::Subcommand)]
pub enum BackupCommand {
    /// Take a verified snapshot of each cluster, and keep it on a member and in the policy's bucket
    Create {
        /// Save one cluster's snapshot in this file instead, or `-` for standard output, and write nothing on the hosts
        #[arg(long, value_name = "FILE")]
        out: Option<Out>,
    },
    /// Show the backups on the members and in S3
    List,
    /// Download a backup, decrypted if an identity is given
    Get {
        #[command(flatten)]
        snapshot: SnapshotArgs,
        /// The file to write, or `-` for standard output
        #[arg(long, value_name = "FILE")]
        out: Out,
    },
    /// Check a snapshot's digest and every page of its database
    Verify {
        #[command(flatten)]
        snapshot: SnapshotArgs,
        /// Also start a scratch etcd on it, beside a member, and record the result
        #[arg(long)]
        restore: bool,
    },
}

/// One backup, with all its copies.
#[derive(Serialize)]
struct Listed {
    name: String,
    cluster: String,
    installation: String,
    /// Made by an installation that the hosts neither belong to nor were restored from.
    foreign: bool,
    /// Made by one that they were restored from.
    inherited: bool,
    created: String,
    revision: i64,
    occasion: Occasion,
    /// `version change` or `restore`, if it is the way back from one.
    taken_before: Option<&'static str>,
    encrypted: bool,
    size: u64,
    /// Each as `backup verify` and `restore` take it.
    locations: Vec<String>,
    #[serde(skip)]
    places: Vec<String>,
}

pub async fn list(common: &Common) -> Result<Exit, Error> {
    let mut session = context::open(common)?;
    let facts = observe(&mut session).await;
    let mut catalog = snapshot::list(&session.spec, &session.fleet, &facts).await;
    session.fleet.close().await;
    if catalog.places_read == 0 {
        return Err(Exit::Failed.because_of(catalog.unread));
    }
    let cluster_of = |copy: &Located| copy.label.as_ref().map(|label| label.cluster.clone());
    catalog.backups.retain(|copy| common.cluster.is_none() || common.cluster == cluster_of(copy));
    let total = catalog.backups.iter().fold(0, |total: u64, copy| total.saturating_add(copy.size));
    let (listed, unread) = (gather(&catalog, &session.spec, &facts), &catalog.unread);
    unread.iter().for_each(output::warning);
    if common.json {
        return Ok(output::json(&json!({"backups": listed, "total_size": total, "unread": unread})));
    }
    if listed.is_empty() {
        return Ok(output::result("No backups were found.\n"));
    }
    let row = |backup: &Listed| {
        let remark = match backup {
            Listed { foreign: true, .. } => " (another installation's)",
            Listed { inherited: true, .. } => " (an earlier installation's)",
            _ => "",
        };
        let before = backup.taken_before.map(|change| format!(" (before a {change})")).unwrap_or_default();
        let places = format!("{}{remark}{before}", backup.places.join(", "));
        vec![backup.name.clone(), backup.created.clone(), backup.revision.to_string(), bytes(backup.size), places]
    };
    let rows: Vec<Vec<String>> = listed.iter().map(row).collect();
    let table = output::table(&["NAME", "CREATED", "REVISION", "SIZE", "WHERE"], &rows);
    Ok(output::result(&format!("{table}{}, {} in all copies\n", count(listed.len(), "backup"), bytes(total))))
}

fn gather(catalog: &Catalog, spec: &Spec, facts: &Facts) -> Vec<Listed> {
    let own = Site::observed(spec, facts).recorded;
    let mut listed: IndexMap<&str, Listed> = IndexMap::new();
    let changes = [("version change", &catalog.before_upgrade), ("restore", &catalog.undoing)];
    for (copy, label) in catalog.backups.iter().filter_map(|copy| Some((copy, copy.label.as_ref()?))) {
        let backup = listed.entry(copy.file_name()).or_insert_with(|| Listed {
            name: copy.file_name().to_owned(),
            cluster: label.cluster.clone(),
            installation: label.installation.clone(),
            foreign: own.as_ref().is_some_and(|own| !own.reads(&label.installation)),
            inherited: own.as_ref().is_some_and(|own| own.descent.parents.contains(&label.installation)),
            created: rfc3339(label.created),
            revision: label.revision,
            occasion: label.occasion,
            taken_before: changes.iter().find(|(_, names)| names.contains(copy.file_name())).map(|(change, _)| *change),
            encrypted: label.is_encrypted,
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
