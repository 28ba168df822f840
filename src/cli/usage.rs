//! `usage`: what fills the database, as bars.

use console::style;

use super::args::Common;
use super::keys::Source;
use super::output;
use crate::keyspace::shortened;
use crate::keyspace::usage::{Named, Tally, Usage};
use crate::kubernetes::registry::USUAL_PREFIX;
use crate::run::{Error, Exit};
use crate::units::bytes;

const BAR: u64 = 24;

#[derive(clap::Args)]
pub struct UsageArgs {
    #[command(flatten)]
    source: Source,
    /// How many rows each list has
    #[arg(long, value_name = "N", default_value = "10")]
    top: usize,
    /// The API server's --etcd-prefix
    #[arg(long, value_name = "PREFIX", default_value = USUAL_PREFIX)]
    registry: String,
}

pub async fn show(args: &UsageArgs, common: &Common) -> Result<Exit, Error> {
    let (source, verified, tally) = args.source.read(Tally::default(), common).await?;
    let size = verified.file.size() - verified.digest.as_ref().map_or(0, |digest| digest.len() as u64 / 2);
    let usage = tally.usage(&verified.contents, size, &args.registry, args.top);
    if common.json {
        let mut value = serde_json::json!(usage);
        value["source"] = source.into();
        return Ok(output::json(&value));
    }
    Ok(output::result(&text(&output::printable(&source), &usage)))
}

/// Solid for `solid` bytes and then shaded for `shaded`, where `whole` fills it.
fn bar(solid: u64, shaded: u64, whole: u64) -> String {
    let cells = |size: u64| (size.saturating_mul(BAR) + whole / 2).checked_div(whole).unwrap_or(0) as usize;
    format!("{}{}", style("█".repeat(cells(solid))).cyan(), "░".repeat(cells(solid + shaded) - cells(solid)))
}

fn text(source: &str, usage: &Usage) -> String {
    let Usage { size, all, revision, compacted, .. } = usage;
    let parts =
        [("live data", all.live), ("history", all.history), ("free space", usage.free), ("overhead", usage.overhead)];
    let share = |part: u64| format!("{}%", part.saturating_mul(100).checked_div(*size).unwrap_or(0));
    let rows = parts.map(|(name, part)| vec![name.to_owned(), bytes(part), share(part), bar(part, 0, *size)]);
    let mut text = format!("{}: {} in {} keys, at revision {revision}\n", style(source).bold(), bytes(*size), all.keys);
    text += &output::table(&["PART", "SIZE", "SHARE", ""], &rows);
    for (title, list) in [
        ("RESOURCE", &usage.resources),
        ("NAMESPACE", &usage.namespaces),
        ("PREFIX", &usage.prefixes),
        ("KEY WITH THE MOST HISTORY", &usage.most_history),
    ] {
        let Some(largest) = list.iter().map(|row| row.share.size()).max() else { continue };
        let row = |Named { name, share }: &Named| {
            let figures =
                [share.keys.to_string(), share.revisions.to_string(), bytes(share.live), bytes(share.history)];
            [shortened(name)].into_iter().chain(figures).chain([bar(share.live, share.history, largest)]).collect()
        };
        let heading = [title, "KEYS", "REVISIONS", "LIVE", "HISTORY", "█ live ░ history"];
        text += &format!("\n{}", output::table(&heading, &list.iter().map(row).collect::<Vec<_>>()));
    }
    let since =
        if *compacted > 0 { format!("goes back to revision {compacted}") } else { "has never been compacted".into() };
    text + &format!(
        "\n`etcdform defrag` would give back {}.\nThe history {since}. Compacting all of it first would make that about {}:\n  etcdform etcdctl -- compact {revision}\nThat ends `keys restore --at-revision` for all before it.\n",
        bytes(usage.defrag_would_free),
        bytes(usage.compaction_and_defrag_would_free)
    )
}
