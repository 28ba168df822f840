//! The `backup` commands, and `backup list`.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::args::Common;
use super::snapshot::{SnapshotArgs, observe};
use super::{context, output};
use crate::host::backup::is_in_future;
use crate::host::backup_info::BackupOrigin;
use crate::host::paths;
use crate::observe::Facts;
use crate::run::{Error, Exit, Session};
use crate::site::Site;
use crate::snapshot::copies::{self, Flaw, Judged, Verdict};
use crate::snapshot::{self, Catalog, Located, Occasion, Out, Source};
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
        /// For a snapshot of k3s or RKE2: check this token, and not the servers'
        #[arg(long, value_name = "FILE")]
        token_file: Option<std::path::PathBuf>,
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
    /// Absent for a backup of an earlier release, and for one that is not among the newest.
    origin: Option<BackupOrigin>,
    /// What is wrong with a copy, by its location.
    damaged: IndexMap<String, String>,
    /// It is whole in the place that would survive, and is not dated in the future.
    good: bool,
    future_dated: bool,
    #[serde(skip)]
    failed_drill: bool,
    /// The bucket was read, and has no copy.
    #[serde(skip)]
    lacks_upload: bool,
    #[serde(skip)]
    places: Vec<String>,
}

/// So many of the newest backups, and the newest of each installation, are judged by more than their sizes.
const MOST_JUDGED: usize = 32;

pub async fn list(common: &Common) -> Result<Exit, Error> {
    let mut session = context::open(common)?;
    let facts = observe(&mut session).await;
    let mut catalog = snapshot::list(&session.spec, &session.fleet, &facts).await;
    let cluster_of = |copy: &Located| copy.label.as_ref().map(|label| label.cluster.clone());
    catalog.backups.retain(|copy| common.cluster.is_none() || common.cluster == cluster_of(copy));
    let judged = copies::judge(&worth_judging(&catalog), &session.spec, &session.fleet).await;
    let (theirs, unread) = snapshot::distribution::list(&session.fleet, &facts).await.unwrap_or_default();
    catalog.unread.extend(unread);
    session.fleet.close().await;
    if catalog.places_read == 0 {
        return Err(Exit::Failed.because_of(catalog.unread));
    }
    let total = catalog.backups.iter().fold(0, |total: u64, copy| total.saturating_add(copy.size));
    let (listed, unread) = (gather(&catalog, &judged, &session, &facts), &catalog.unread);
    unread.iter().for_each(output::warning);
    if common.json {
        let theirs =
            theirs.iter().map(|(time, one)| json!({"location": one.name, "created": rfc3339(*time), "size": one.size}));
        let theirs: Vec<_> = theirs.collect();
        return Ok(output::json(
            &json!({"backups": listed, "total_size": total, "unread": unread, "distribution": theirs}),
        ));
    }
    let rows = theirs.iter().map(|(time, one)| vec![output::printable(&one.name), rfc3339(*time), bytes(one.size)]);
    let theirs =
        (!theirs.is_empty()).then(|| output::table(&["SNAPSHOT", "CREATED", "SIZE"], &rows.collect::<Vec<_>>()));
    if listed.is_empty() {
        return Ok(output::result(theirs.as_deref().unwrap_or("No backups were found.\n")));
    }
    let row = |backup: &Listed| {
        let remark = match backup {
            Listed { foreign: true, .. } => " (another installation's)",
            Listed { inherited: true, .. } => " (an earlier installation's)",
            _ => "",
        };
        let before = backup.taken_before.map(|change| format!(" (before a {change})")).unwrap_or_default();
        let unsafe_because = match backup {
            Listed { future_dated: true, .. } => " (dated in the future)",
            Listed { lacks_upload: true, occasion: Occasion::Scheduled | Occasion::Manual, .. } => {
                " (not in the bucket)"
            }
            Listed { failed_drill: true, .. } => " (failed a restore drill)",
            _ => "",
        };
        let places = format!("{}{remark}{before}{unsafe_because}", backup.places.join(", "));
        vec![backup.name.clone(), backup.created.clone(), backup.revision.to_string(), bytes(backup.size), places]
    };
    let rows: Vec<Vec<String>> = listed.iter().map(row).collect();
    let table = output::table(&["NAME", "CREATED", "REVISION", "SIZE", "WHERE"], &rows);
    let origins: IndexMap<&str, &BackupOrigin> =
        listed.iter().filter_map(|backup| Some((backup.installation.as_str(), backup.origin.as_ref()?))).collect();
    let origins = origins.iter().map(|(id, origin)| format!("Installation {id} is {origin}"));
    let damage = listed.iter().flat_map(|backup| &backup.damaged).map(|(location, flaw)| format!("{location} {flaw}"));
    let notes: String = origins.chain(damage).map(|line| output::printable(&line.replace('\n', " ")) + "\n").collect();
    let theirs = theirs.unwrap_or_default();
    Ok(output::result(&format!(
        "{theirs}{table}{}, {} in all copies\n{notes}",
        count(listed.len(), "backup"),
        bytes(total)
    )))
}

fn worth_judging(catalog: &Catalog) -> Vec<&Located> {
    let (mut names, mut series) = (BTreeSet::new(), BTreeSet::new());
    for (copy, label) in catalog.backups.iter().rev().filter_map(|copy| Some((copy, copy.label.as_ref()?))) {
        if series.insert((&label.cluster, &label.installation)) || names.len() < MOST_JUDGED {
            names.insert(copy.file_name());
        }
    }
    catalog.backups.iter().filter(|copy| names.contains(copy.file_name())).collect()
}

fn gather(catalog: &Catalog, judged: &[Judged], session: &Session, facts: &Facts) -> Vec<Listed> {
    let (own, now) = (Site::observed(&session.spec, facts).recorded, crate::units::now());
    let judged: BTreeMap<&str, &Judged> = judged.iter().map(|one| (one.copy.name.as_str(), one)).collect();
    let mut backups: IndexMap<&str, Vec<&Located>> = IndexMap::new();
    catalog.backups.iter().for_each(|copy| backups.entry(copy.file_name()).or_default().push(copy));
    let changes = [("version change", &catalog.before_upgrade), ("restore", &catalog.undoing)];
    let describe = |(name, copies): (&str, Vec<&Located>)| {
        let label = copies.first()?.label.as_ref()?;
        let size = copies.iter().map(|copy| copy.size).max()?;
        let flaw = |copy: &Located| match judged.get(copy.name.as_str()).map(|one| &one.verdict) {
            Some(Verdict::Whole) => None,
            Some(Verdict::Flawed(flaw)) => Some(flaw.clone()),
            _ => Flaw::by_size(copy, size),
        };
        let place = |copy: &&Located| {
            let place = match &copy.source {
                Source::Host { host, .. } => host.clone(),
                Source::S3 { bucket, key } => format!("s3://{bucket}/{}/", paths::parent(key)),
                Source::Local(_) => copy.name.clone(),
            };
            if flaw(copy).is_some() { format!("{place} (damaged)") } else { place }
        };
        let has_bucket = session.spec.cluster(&label.cluster).is_some_and(|cluster| cluster.bucket().is_some());
        let drills = session.spec.cluster(&label.cluster).map(|cluster| snapshot::drills(cluster, facts));
        let failed_drill = drills.and_then(|drills| drills.last_failed).is_some_and(|drill| drill.name == name);
        let survives = |copy: &Located| !has_bucket || matches!(copy.source, Source::S3 { .. });
        let future_dated = is_in_future(label.created, now);
        Some(Listed {
            name: name.to_owned(),
            cluster: label.cluster.clone(),
            installation: label.installation.clone(),
            foreign: own.as_ref().is_some_and(|own| !own.reads(&label.installation)),
            inherited: own.as_ref().is_some_and(|own| own.descent.parents.contains(&label.installation)),
            created: rfc3339(label.created),
            revision: label.revision,
            occasion: label.occasion,
            taken_before: changes.iter().find(|(_, names)| names.contains(name)).map(|(change, _)| *change),
            encrypted: label.is_encrypted,
            size,
            locations: copies.iter().map(|copy| copy.name.clone()).collect(),
            origin: copies.iter().find_map(|copy| judged.get(copy.name.as_str())?.info.as_ref()?.origin.clone()),
            damaged: copies.iter().filter_map(|copy| Some((copy.name.clone(), flaw(copy)?.to_string()))).collect(),
            good: !future_dated && !failed_drill && copies.iter().any(|copy| survives(copy) && flaw(copy).is_none()),
            future_dated,
            failed_drill,
            lacks_upload: !catalog.unread_buckets.contains(label.cluster.as_str())
                && !copies.iter().any(|copy| survives(copy)),
            places: copies.iter().map(place).collect(),
        })
    };
    backups.into_iter().filter_map(describe).collect()
}
