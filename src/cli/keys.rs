//! `keys list` and `keys get`, and the options of the other `keys` commands.

use std::io::{IsTerminal, Write};

use base64::Engine as _;
use serde_json::json;

use super::args::Common;
use super::look::Look;
use super::output;
use super::snapshot::{IdentityArg, Reached, failed};
use crate::diagnostic::Diagnostic;
use crate::etcd::store::Visitor;
use crate::keyspace::{Collector, Selection, shown};
use crate::kubernetes::registry::USUAL_PREFIX;
use crate::moment::Moment;
use crate::plan::{KeysRequest, Request};
use crate::run::{Error, Exit};
use crate::site::Liveness;
use crate::snapshot::{self, Verified, Wanted};
use crate::units::{bytes, count};

#[derive(clap::Subcommand)]
pub enum KeysCommand {
    /// Show the keys in a backup, at an earlier revision, or now
    List {
        #[command(flatten)]
        when: When,
        #[command(flatten)]
        which: Which,
    },
    /// Print one key's value from a backup, at an earlier revision, or now
    Get {
        /// The whole key, such as /registry/configmaps/default/settings
        key: String,
        #[command(flatten)]
        when: When,
    },
    /// Show which keys were added, removed or changed since a backup or a revision
    Diff(super::keys_diff::DiffArgs),
    /// Put missing keys back from a backup or an earlier revision, while the cluster goes on serving
    Restore(RestoreKeysArgs),
}

#[derive(clap::Args)]
pub struct Source {
    /// Read this snapshot, and not the cluster: a local file, `latest`, a name from `backup list`, HOST:/PATH or
    /// s3://BUCKET/KEY
    #[arg(long, value_name = "SNAPSHOT")]
    from: Option<String>,
    /// Read the newest backup before this time: 2h, yesterday, or in UTC "2026-01-31 08:00"
    #[arg(long, value_name = "TIME", conflicts_with = "from")]
    at: Option<Moment>,
    #[command(flatten)]
    pub identity: IdentityArg,
}

#[derive(clap::Args)]
pub struct When {
    #[command(flatten)]
    pub source: Source,
    /// As they were at this revision, which must not have been compacted
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..))]
    at_revision: Option<i64>,
}

#[derive(clap::Args)]
pub struct Which {
    /// Only keys that begin with this
    #[arg(long, value_name = "P")]
    prefix: Option<String>,
    /// Only this Kubernetes namespace and the objects in it
    #[arg(short, long, value_name = "NS", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    namespace: Option<String>,
    /// Only this very key
    #[arg(long)]
    key: Option<String>,
    /// The API server's --etcd-prefix
    #[arg(long, value_name = "PREFIX", default_value = USUAL_PREFIX)]
    registry: String,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("earlier").required(true).multiple(true).args(["from", "at", "at_revision", "before_deletion"]))]
#[command(group = clap::ArgGroup::new("chosen").required(true).multiple(true).args(["prefix", "namespace", "key"]))]
pub struct RestoreKeysArgs {
    #[command(flatten)]
    when: When,
    #[command(flatten)]
    which: Which,
    /// Find the revision, or else the backup, in which the keys were last whole
    #[arg(long, conflicts_with = "at_revision")]
    before_deletion: bool,
    /// Also replace keys that exist with another value
    #[arg(long)]
    overwrite: bool,
    /// Accept a backup that another cluster made
    #[arg(long)]
    from_other_cluster: bool,
}

pub fn selection(when: &When, Which { prefix, namespace, key, registry }: &Which) -> Selection {
    let (key, prefix, namespace, registry) = (key.clone(), prefix.clone(), namespace.clone(), registry.clone());
    Selection { key, prefix, namespace, registry, revision: when.at_revision }
}

impl From<&RestoreKeysArgs> for Request {
    fn from(RestoreKeysArgs { when, which, before_deletion, overwrite, from_other_cluster }: &RestoreKeysArgs) -> Self {
        Self {
            keys: Some(KeysRequest {
                from: when.source.wanted(),
                before_deletion: *before_deletion,
                selection: selection(when, which),
                overwrite: *overwrite,
            }),
            identity: when.source.identity.path(),
            from_other_cluster: *from_other_cluster,
            ..Self::default()
        }
    }
}

/// What was read, for people; the snapshot; and the visitor that has seen its writes.
pub type Read<V> = (String, Verified, V);

impl Source {
    pub fn wanted(&self) -> Option<Wanted> {
        self.from.clone().map(Wanted::Named).or(self.at.clone().map(Wanted::At))
    }

    /// Shows `visitor` every write.
    pub async fn read<V: Visitor>(&self, visitor: V, common: &Common) -> Result<Read<V>, Error> {
        if let Some(wanted) = self.wanted() {
            let reached = Reached::find(&wanted, &self.identity, false, common).await?;
            return reached.close(read_snapshot(&reached, visitor).await).await;
        }
        let look = Look::take(common).await?;
        look.close(read_cluster(&look, visitor).await).await
    }
}

pub async fn read_snapshot<V: Visitor>(reached: &Reached, visitor: V) -> Result<Read<V>, Error> {
    // Reading does no harm, so a member's own database file will do.
    let (located, opener) = (&reached.located, reached.opener().allowing_raw(true));
    let read = async { opener.read(located, opener.stored(located).await?, visitor).await };
    let (verified, visitor) = read.await.map_err(failed)?;
    Ok((located.name.clone(), verified, visitor))
}

/// It takes a snapshot, which costs the cluster no range scan.
pub async fn read_cluster<V: Visitor>(look: &Look<'_>, visitor: V) -> Result<Read<V>, Error> {
    let member = look.readable()?.swap_remove(0);
    let (kind, host) = (member.kind, &member.host.name);
    if member.liveness != Liveness::Serving {
        output::warning(&Diagnostic::new(format!("{host} is in no quorum, so its data may lack the latest writes")));
    }
    let (verified, visitor) = snapshot::read_live(&look.session.fleet, kind, host, visitor).await.map_err(failed)?;
    Ok((format!("{} on {host}", kind.name), verified, visitor))
}

pub async fn list(when: &When, which: &Which, common: &Common) -> Result<Exit, Error> {
    let (source, verified, found) = when.source.read(Collector::new(&selection(when, which), false), common).await?;
    let (revision, earlier) =
        (found.revision(&verified.contents, &source).map_err(failed)?, found.revision_before_loss(&verified.contents));
    if common.json {
        let keys = found.keys.iter().map(|(key, held)| json!({"key": shown(key), "revision": held.revision, "size": held.size, "leased": held.is_leased}));
        let deleted = found.deleted().iter().map(|(key, revision)| json!({"key": shown(key), "revision": revision}));
        return Ok(output::json(&json!({
            "source": source,
            "revision": revision,
            "compacted": verified.contents.compacted,
            "keys": keys.collect::<Vec<_>>(),
            "deleted": deleted.collect::<Vec<_>>(),
            "revision_before_deletion": earlier,
        })));
    }
    let rows = found.keys.iter().map(|(key, held)| {
        vec![held.revision.to_string(), bytes(held.size), shown(key) + if held.is_leased { "  (leased)" } else { "" }]
    });
    let rows: Vec<Vec<String>> = rows.collect();
    let table = if rows.is_empty() { String::new() } else { output::table(&["REVISION", "SIZE", "KEY"], &rows) };
    let mut ending = format!("{} in {source} at revision {revision}\n", count(rows.len(), "key"));
    if let Some(earlier) = earlier {
        let loss = match found.deleted().len() {
            0 => "Kubernetes is deleting some of them".to_owned(),
            gone => format!("Its history also holds {}", count(gone, "deleted key")),
        };
        ending += &format!(
            "{loss}. The last revision before the deletion is {earlier}; see `keys restore --before-deletion`.\n"
        );
    }
    Ok(output::result(&(table + &output::printable(&ending))))
}

pub async fn get(key: &str, when: &When, common: &Common) -> Result<Exit, Error> {
    let selection = Selection { key: Some(key.to_owned()), revision: when.at_revision, ..Selection::default() };
    let (source, verified, found) = when.source.read(Collector::new(&selection, true), common).await?;
    let revision = found.revision(&verified.contents, &source).map_err(failed)?;
    let held = found.keys.values().next().ok_or_else(|| {
        let hint = match found.revision_before_loss(&verified.contents) {
            Some(earlier) => format!("it was deleted; pass --at-revision {earlier}"),
            None => "`etcdform keys list` shows the keys".to_owned(),
        };
        failed(Diagnostic::new(format!("{source} has no key {key} at revision {revision}")).hint(hint))
    })?;
    let value = &held.value.0[..];
    if common.json {
        let (text, encoded) =
            (std::str::from_utf8(value).ok(), base64::engine::general_purpose::STANDARD.encode(value));
        let about = json!({"key": key, "revision": held.revision, "leased": held.is_leased, "value": text, "value_base64": encoded});
        return Ok(output::json(&about));
    }
    if std::io::stdout().is_terminal() {
        return Ok(output::result(&(output::printable(&String::from_utf8_lossy(value)) + "\n")));
    }
    match std::io::stdout().write_all(value).and_then(|()| std::io::stdout().flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(failed(Diagnostic::new(format!("cannot write the result: {error}"))))
        }
        _ => Ok(Exit::Done),
    }
}
