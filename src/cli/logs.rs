//! `logs`

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::pin::pin;
use std::time::Duration;

use console::style;
use futures::future::{FutureExt, join_all};
use futures::stream::{self, LocalBoxStream, SelectAll, Stream, StreamExt};

use super::args::Common;
use super::look::Look;
use super::output;
use crate::diagnostic::Diagnostic;
use crate::logs::{self, Entry, Level};
use crate::moment::Moment;
use crate::observe::Facts;
use crate::run::{Error, Exit, Session};
use crate::site::Site;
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
    // A line break would let the rest pass for a line of its own.
    let [message, fields] =
        [&entry.message, &entry.fields_text()].map(|text| output::printable(&text.replace('\n', "\\n")));
    let member = format!("{}/{}", entry.host, entry.cluster);
    let text = format!("{} {member:width$} {level} {message}", style(entry.time()).dim());
    if fields.is_empty() { text + "\n" } else { format!("{text}  {}\n", style(fields).dim()) }
}

pub async fn show(args: &LogsArgs, common: &Common) -> Result<Exit, Error> {
    let look = Look::take(common).await?;
    let (fleet, members) = (&look.session.fleet, look.members());
    let since = args.since.unwrap_or(look.facts.now - if args.follow { 60 } else { 3600 });
    let width = members.iter().map(|member| member.host.name.len() + member.kind.name.len() + 1).max().unwrap_or(0);
    if args.follow {
        let show =
            |entry: Entry| if common.json { format!("{}\n", serde_json::json!(entry)) } else { line(&entry, width) };
        return Ok(follow(look, since, args.level, show).await);
    }
    let (entries, problems) = look.close(logs::read(fleet, &look.facts, &members, (since, args.level)).await).await;
    if entries.is_empty() && problems.len() >= members.len().max(1) {
        return Err(Exit::Failed.because_of(problems));
    }
    let printed = match common.json {
        true => output::json(&serde_json::json!({"entries": entries, "unread": problems})),
        false => output::result(&entries.iter().map(|entry| line(entry, width)).collect::<String>()),
    };
    problems.iter().for_each(output::warning);
    if entries.is_empty() && !common.json {
        output::say(&format!("No member has logged such a line since {}.", units::rfc3339(since)));
    }
    Ok(printed)
}

/// A cluster and a host.
type Place = (&'static str, String);
type Lines = LocalBoxStream<'static, (Place, Result<Entry, Diagnostic>)>;

/// The members whose logs are not being read, each with the time in microseconds from which to go on.
type Lost = RefCell<BTreeMap<Place, i64>>;

/// Ends only when nobody reads its output any more.
async fn follow(look: Look<'_>, since: Timestamp, level: Level, show: impl Fn(Entry) -> String) -> Exit {
    let start = since.saturating_mul(logs::SECOND);
    let mut next_from: BTreeMap<Place, i64> =
        look.members().iter().map(|member| ((member.kind.name, member.host.name.clone()), start)).collect();
    let lost = Lost::new(next_from.clone());
    let mut opened = pin!(openings(look.session, look.facts, &lost, level));
    let (mut arriving, mut waiting, mut told) = (SelectAll::<Lines>::new(), Vec::new(), BTreeSet::new());
    // Lines wait for a moment, so that those of several members come out in order. The first wait covers the backlog.
    let first_tick = tokio::time::Instant::now() + Duration::from_secs(1);
    let mut ticks = tokio::time::interval_at(first_tick, Duration::from_millis(300));
    loop {
        tokio::select! {
            Some(more) = opened.next() => arriving.extend(more),
            Some((place, next)) = arriving.next() => match next {
                Ok(entry) => {
                    told.remove(&place);
                    next_from.insert(place, entry.microseconds.saturating_add(1));
                    waiting.push(entry);
                }
                Err(problem) => {
                    if told.insert(place.clone()) {
                        output::warning(&problem.hint("it is followed again once it is back"));
                    }
                    lost.borrow_mut().extend(next_from.get(&place).map(|from| (place.clone(), *from)));
                }
            },
            _ = ticks.tick() => {
                waiting.sort_by_key(|entry| entry.microseconds);
                if std::io::stdout().write_all(waiting.drain(..).map(&show).collect::<String>().as_bytes()).is_err() {
                    return Exit::Done;
                }
            }
        }
    }
}

/// Opens the logs of the lost members, again and again. After a reboot a log may be in another place.
fn openings(session: Session, facts: Facts, lost: &Lost, level: Level) -> impl Stream<Item = Vec<Lines>> {
    const PAUSE: Duration = Duration::from_secs(2);
    stream::unfold((session, Some(facts)), move |(mut session, mut seen)| async move {
        let facts = loop {
            if let Some(facts) = seen {
                break facts;
            }
            tokio::time::sleep(PAUSE).await;
            if !lost.borrow().is_empty() {
                session.fleet.forget_passing_failures();
                seen = session.observe_what_answers().await.ok();
            }
        };
        let site = Site::observed(&session.spec, &facts);
        let due = site.clusters.iter().flat_map(|state| &state.members).filter_map(|member| {
            let (place, from) = lost.borrow_mut().remove_entry(&(member.kind.name, member.host.name.clone()))?;
            let opening = logs::follow(&session.fleet, &facts, member, (from, level));
            Some(opening.map(|lines| lines.map(move |line| (place.clone(), line)).boxed_local()))
        });
        let opened = join_all(due).await;
        Some((opened, (session, None)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_one_line() {
        let (message, fields) = ("a\nnode2/etcd error b".into(), [("c\nd".into(), "e".into())].into_iter().collect());
        let entry =
            Entry { microseconds: 0, cluster: "etcd", host: "node1".into(), level: Level::Info, message, fields };
        assert_eq!(line(&entry, 0).lines().count(), 1);
    }
}
