//! The members' logs, read from wherever each is and merged by time.

mod entry;

use std::time::Duration;

use futures::future::join_all;
use futures::stream::{self, LocalBoxStream, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

pub use self::entry::{Entry, Level, redacted};
use crate::diagnostic::Diagnostic;
use crate::kubernetes::distribution::Distribution;
use crate::observe::{Facts, Fleet, Supervisor};
use crate::runtime::logs::LogSource;
use crate::runtime::static_pod;
use crate::script::Script;
use crate::site::MemberState;
use crate::units::Timestamp;

/// For each member.
pub const MOST_LINES: usize = 50_000;
/// In microseconds.
pub const SECOND: i64 = 1_000_000;
const LONGEST_LINE: u64 = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(120);

/// A file in its own settings comes first, and then whatever takes its standard error.
fn source(member: &MemberState, facts: &Facts) -> LogSource {
    match member.embedded().map(|embedded| embedded.distribution) {
        Some(Distribution::Rke2) => return LogSource::Files(static_pod::log_files("etcd", "etcd")),
        Some(_) => return LogSource::Unit(member.unit()),
        None => {}
    }
    let service = facts.hosts.get(&member.host.name).map(|facts| facts.service(member.kind)).unwrap_or_default();
    let usual = match &member.spec.other_unit {
        Some(former) if member.is_unadopted() => LogSource::Unit(former.clone()),
        _ => member.runtime.log_source(),
    };
    let (Some(process), LogSource::Unit(_)) = (service.process, &usual) else { return usual };
    let outputs = process.settings.get("ETCD_LOG_OUTPUTS").map_or("", String::as_str);
    let file = outputs.split(',').find(|output| output.starts_with('/') && !output.starts_with("/dev/"));
    let pid = process.pid;
    match (file, &process.container, &process.supervisor) {
        (Some(file), ..) => LogSource::Files(format!("/proc/{pid}/root{file}")),
        (_, Some(id), _) => LogSource::Docker(id.clone()),
        (.., Supervisor::Runtime) => usual,
        // A process that was started by hand counts as part of the login's own service.
        (.., Supervisor::OtherUnit(unit)) if !unit.starts_with("ssh") => LogSource::Unit(unit.clone()),
        _ => LogSource::Files(format!("/proc/{pid}/fd/2")),
    }
}

fn unread(member: &MemberState, why: &str) -> Diagnostic {
    Diagnostic::new(format!("cannot read the log of {} on {}: {why}", member.kind.name, member.host.name))
}

/// The script that prints a member's log, and the reader of its lines. `since` is in microseconds.
fn opening(member: &MemberState, facts: &Facts, since: i64, level: Level, follows: bool) -> (Script, entry::Reader) {
    let source = source(member, facts);
    let is_shared = member.embedded().is_some() && matches!(source, LogSource::Unit(_));
    let script = source.script(since / SECOND, (MOST_LINES, &level.pattern(is_shared)), follows);
    (script, entry::Reader::new(member.kind.name, &member.host.name, since, is_shared))
}

/// The lines of `level` and above, oldest first, with what could not be read or was cut short.
pub async fn read(
    fleet: &Fleet,
    facts: &Facts,
    members: &[&MemberState],
    (since, level): (Timestamp, Level),
) -> (Vec<Entry>, Vec<Diagnostic>) {
    let read = async |member: &&MemberState| {
        let (script, reader) = opening(member, facts, since.saturating_mul(SECOND), level, false);
        fleet.run_for_text(&member.host.name, &script, DEADLINE).await.map(|text| (text, reader))
    };
    let (mut entries, mut problems) = (Vec::new(), Vec::new());
    for (member, reply) in members.iter().zip(join_all(members.iter().map(read)).await) {
        let Ok((text, mut reader)) =
            reply.inspect_err(|error| problems.push(unread(member, &error.diagnostic.message)))
        else {
            continue;
        };
        let before = entries.len();
        entries.extend(text.lines().filter_map(|line| reader.read(line)));
        if entries.len() - before >= MOST_LINES {
            problems
                .push(Diagnostic::new(format!("only the last {MOST_LINES} lines from {} are shown", member.host.name)));
        }
    }
    entries.retain(|entry| entry.level >= level);
    entries.sort_by_key(|entry| entry.microseconds);
    (entries, problems)
}

/// One member's lines as they come, from a time in microseconds. It ends with one error.
pub async fn follow(
    fleet: &Fleet,
    facts: &Facts,
    member: &MemberState,
    (since, level): (i64, Level),
) -> LocalBoxStream<'static, Result<Entry, Diagnostic>> {
    let (script, reader) = opening(member, facts, since, level, true);
    let process = match fleet.spawn(&member.host.name, &script).await {
        Ok(process) => process,
        Err(error) => return stream::iter([Err(unread(member, &error.diagnostic.message))]).boxed_local(),
    };
    let entries = stream::unfold((BufReader::new(process.stdout), reader), async |(mut output, mut reader)| {
        let mut line = Vec::new();
        (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).await.ok().filter(|length| *length > 0)?;
        Some((reader.read(&String::from_utf8_lossy(&line)), (output, reader)))
    });
    let member = member.clone();
    let end = async move {
        let why =
            process.exit.await.map_or_else(|error| error.diagnostic.message, |exit| exit.stderr.replace('\0', ""));
        Err(unread(&member, Some(why.trim()).filter(|why| !why.is_empty()).unwrap_or("it has ended")))
    };
    let wanted = move |entry: Option<Entry>| std::future::ready(entry.filter(|entry| entry.level >= level).map(Ok));
    entries.filter_map(wanted).chain(stream::once(end)).boxed_local()
}
