//! `logs`

use std::io::Write;
use std::time::Duration;

use console::style;
use futures::StreamExt;

use super::args::Common;
use super::look::Look;
use super::output;
use crate::logs::{self, Entry, Level};
use crate::moment::Moment;
use crate::run::{Error, Exit};
use crate::units::{self, Timestamp};

#[derive(clap::Args)]
pub struct LogsArgs {
    /// How far back: a span such as 90s, 10m, 2h or 1d, or a time in UTC such as "2026-01-31 08:00" [default: 1h, or 1m
    /// with --follow]
    #[arg(long, value_name = "T", value_parser = since)]
    since: Option<Timestamp>,
    /// Go on printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Leave out lines below this level
    #[arg(long, value_enum, default_value = "debug")]
    level: Level,
}

pub fn since(text: &str) -> Result<Timestamp, &'static str> {
    text.parse().map(|moment: Moment| moment.time(units::now()))
}

/// `width` is that of the column which names the member.
pub fn line(entry: &Entry, width: usize) -> String {
    let level = match entry.level {
        Level::Debug => style("debug").dim(),
        Level::Info => style("info "),
        Level::Warn => style("warn ").yellow(),
        Level::Error => style("error").red().bold(),
    };
    let (member, fields) = (format!("{}/{}", entry.host, entry.cluster), output::printable(&entry.fields_text()));
    let text = format!("{} {member:width$} {level} {}", style(entry.time()).dim(), output::printable(&entry.message));
    if fields.is_empty() { text + "\n" } else { format!("{text}  {}\n", style(fields).dim()) }
}

pub async fn show(args: &LogsArgs, common: &Common) -> Result<Exit, Error> {
    let look = Look::take(common).await?;
    let (fleet, members) = (&look.session.fleet, look.members());
    let since = args.since.unwrap_or(look.facts.now - if args.follow { 60 } else { 3600 });
    let width = members.iter().map(|member| member.host.name.len() + member.kind.name.len() + 1).max().unwrap_or(0);
    let wanted = |entry: &Entry| entry.level >= args.level;
    if !args.follow {
        let (mut entries, problems) = look.close(logs::read(fleet, &look.facts, &members, since).await).await;
        if entries.is_empty() && problems.len() >= members.len().max(1) {
            return Err(Exit::Failed.because_of(problems));
        }
        entries.retain(wanted);
        let printed = match common.json {
            true => output::json(&serde_json::json!({"entries": entries, "unread": problems})),
            false => output::result(&entries.iter().map(|entry| line(entry, width)).collect::<String>()),
        };
        problems.iter().for_each(output::warning);
        if entries.is_empty() && !common.json {
            output::say(&format!("No member has logged such a line since {}.", units::rfc3339(since)));
        }
        return Ok(printed);
    }
    // Lines wait for a moment, so that those of several members come out in order. The first wait covers the backlog.
    let (mut arriving, mut waiting) = (logs::follow(fleet, &look.facts, &members, since), Vec::new());
    let (start, mut has_ended) = (tokio::time::Instant::now() + Duration::from_secs(1), false);
    let mut ticks = tokio::time::interval_at(start, Duration::from_millis(300));
    while !has_ended {
        let next = tokio::select! { next = arriving.next() => Some(next), _ = ticks.tick() => None };
        match next {
            Some(Some(Ok(entry))) => waiting.extend(Some(entry).filter(wanted)),
            Some(Some(Err(problem))) => {
                output::warning(&problem.hint("it is no longer followed; run the command again once it is back"))
            }
            Some(None) | None => {
                has_ended = next.is_some();
                waiting.sort_by_key(|entry| entry.microseconds);
                let show = |entry: Entry| {
                    if common.json { format!("{}\n", serde_json::json!(entry)) } else { line(&entry, width) }
                };
                if std::io::stdout().write_all(waiting.drain(..).map(show).collect::<String>().as_bytes()).is_err() {
                    return Ok(Exit::Done);
                }
            }
        }
    }
    Ok(Exit::Failed)
}
