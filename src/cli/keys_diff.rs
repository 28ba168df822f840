//! `keys diff`. It never prints a value.

use std::io::{self, Write};

use console::style;
use serde::{Serialize, Serializer};

use super::args::Common;
use super::keys::{Read, When, Which, read_cluster, read_snapshot, selection};
use super::look::Look;
use super::output;
use super::snapshot::{Reached, failed};
use crate::keyspace::difference::{Change, Difference, Summary, compare};
use crate::keyspace::{Selection, shown};
use crate::run::{Error, Exit};
use crate::snapshot::Wanted;
use crate::spec::KINDS;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("earlier").required(true).multiple(true).args(["from", "at", "at_revision"]))]
pub struct DiffArgs {
    #[command(flatten)]
    when: When,
    /// Compare with this snapshot, and not with the cluster as it is now
    #[arg(long, value_name = "SNAPSHOT")]
    to: Option<String>,
    #[command(flatten)]
    which: Which,
    /// Exit with 4 if any key differs
    #[arg(long)]
    exit_code: bool,
}

#[derive(Serialize)]
struct State {
    source: String,
    revision: i64,
}

pub async fn show(args: &DiffArgs, common: &Common) -> Result<Exit, Error> {
    let selection = selection(&args.when, &args.which);
    let ((source, earlier, old), (target, later, new)) = read_both(args, &selection, common).await?;
    let from = State { revision: selection.revision_in(&earlier.contents, &source).map_err(failed)?, source };
    let to = State { source: target, revision: later.contents.revision() };
    let (removed, mut written, unchanged) = compare(old, new);
    written.found = earlier.walk(removed).await.map_err(failed)?.found;
    let mut all = later.walk(written).await.map_err(failed)?.found;
    all.sort_unstable_by(|one, other| one.key.cmp(&other.key));
    let [added, removed, changed] = [Change::Added, Change::Removed, Change::Changed].map(|change| Those(&all, change));
    let report = Report { from, to, added, removed, changed, unchanged };
    let printed = output::stream(|stdout| match common.json {
        true => {
            serde_json::to_writer_pretty(&mut *stdout, &report).map_err(io::Error::from).and_then(|()| writeln!(stdout))
        }
        false => report.write(&all, stdout),
    });
    Ok(output::ending_with(if args.exit_code && !all.is_empty() { Exit::Attention } else { Exit::Done }, printed))
}

async fn read_both(
    args: &DiffArgs,
    selection: &Selection,
    common: &Common,
) -> Result<(Read<Summary>, Read<Summary>), Error> {
    let ((old, new), source) = (Summary::pair(selection), &args.when.source);
    if let Some(text) = &args.to {
        let earlier = source.read(old, common).await?;
        let reached = Reached::find(&Wanted::Named(text.clone()), &source.identity, false, common).await?;
        return Ok((earlier, reached.close(read_snapshot(&reached, new).await).await?));
    }
    let Some(wanted) = source.wanted() else {
        let (name, verified, old) = source.read(old, common).await?;
        let new = verified.walk(new).await.map_err(failed)?;
        return Ok(((name.clone(), verified.clone(), old), (name, verified, new)));
    };
    let reached = Reached::find(&wanted, &source.identity, true, common).await?;
    let earlier = read_snapshot(&reached, old).await;
    let mut look = match reached.site {
        Some((session, facts)) => Look::of(session, facts, common)?,
        None => Look::take(common).await?,
    };
    // A backup of the events is compared with the events.
    let made_by = reached.located.origin().and_then(|label| KINDS.iter().find(|kind| kind.name == label.cluster));
    look.scope.cluster = look.scope.cluster.or(made_by.map(|kind| kind.name));
    let both = async { Ok((earlier?, read_cluster(&look, new).await?)) };
    look.close(both.await).await
}

#[derive(Serialize)]
struct Report<'a> {
    from: State,
    to: State,
    added: Those<'a>,
    removed: Those<'a>,
    changed: Those<'a>,
    unchanged: usize,
}

impl Report<'_> {
    fn write(&self, all: &[Difference], to: &mut dyn Write) -> io::Result<()> {
        for Difference { key, change, is_leased, .. } in all {
            let sign = match change {
                Change::Added => style("+").green(),
                Change::Removed => style("-").red(),
                Change::Changed => style("~").yellow(),
            };
            writeln!(to, "{sign} {}{}", shown(key), if *is_leased { "  (leased)" } else { "" })?;
        }
        let [added, removed, changed] = [&self.added, &self.removed, &self.changed].map(|those| those.iter().count());
        let [earlier, later] = [&self.from, &self.to]
            .map(|State { source, revision }| format!("{} at revision {revision}", output::printable(source)));
        writeln!(to, "From {earlier} to {later}:")?;
        writeln!(to, "{added} added, {removed} removed, {changed} changed, {} unchanged", self.unchanged)
    }
}

/// The differences of one kind.
struct Those<'a>(&'a [Difference], Change);

impl Those<'_> {
    fn iter(&self) -> impl Iterator<Item = &Difference> {
        self.0.iter().filter(|one| one.change == self.1)
    }
}

impl Serialize for Those<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(|Difference { key, revision, size, is_leased, .. }| {
            serde_json::json!({"key": shown(key), "revision": revision, "size": size, "leased": is_leased})
        }))
    }
}
