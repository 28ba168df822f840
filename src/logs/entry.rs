//! One line of a member's log, from the journal, a container runtime or a plain file.

use serde::Serialize;
use serde_json::{Map, Value};
use time::format_description::well_known::{Iso8601, Rfc3339};
use time::macros::format_description;
use time::{OffsetDateTime, PrimitiveDateTime};

use crate::etcd::log::Stored;
use crate::secret::{HIDDEN, Secrets};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

impl Level {
    /// For a host, which then sends only lines that may be of this level or above. Empty for any line.
    pub(super) fn pattern(self, is_shared: bool) -> String {
        let (words, letters) = match self {
            Self::Debug | Self::Info if !is_shared => return String::new(),
            Self::Debug | Self::Info => ("[a-z]", "EC"),
            Self::Warn => ("warn|error|fatal|d?panic", "WEC"),
            Self::Error => ("error|fatal|d?panic", "EC"),
        };
        // Docker and k0s escape the quotes.
        format!(r#"level\\?":\\?"({words})| [{letters}] \| |panic:|fatal error:|Failed with result| level=fatal "#)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    #[serde(rename = "time", serialize_with = "as_time")]
    pub microseconds: i64,
    pub cluster: &'static str,
    pub host: String,
    pub level: Level,
    pub message: String,
    pub fields: Map<String, Value>,
}

fn as_time<S: serde::Serializer>(microseconds: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&time_of(*microseconds))
}

fn time_of(microseconds: i64) -> String {
    let time = OffsetDateTime::from_unix_timestamp_nanos(i128::from(microseconds) * 1000);
    let format = format_description!("[year]-[month]-[day]T[hour]:[minute]:[second].[subsecond digits:3]Z");
    time.ok().and_then(|time| time.format(format).ok()).unwrap_or_default()
}

fn microseconds(time: OffsetDateTime) -> Option<i64> {
    i64::try_from(time.unix_timestamp_nanos() / 1000).ok()
}

impl Entry {
    pub fn time(&self) -> String {
        time_of(self.microseconds)
    }

    /// `name=value`, with spaces between them.
    pub fn fields_text(&self) -> String {
        let field = |(name, value): (&String, &Value)| match value.as_str() {
            Some(text) if !text.is_empty() && !text.contains(char::is_whitespace) => format!("{name}={text}"),
            _ => format!("{name}={value}"),
        };
        self.fields.iter().map(field).collect::<Vec<_>>().join(" ")
    }

    /// Takes out what may quote a request, and so a stored value or a password.
    pub fn redact(&mut self, secrets: &Secrets) {
        const QUOTING: [&str; 7] = ["request", "response", "value", "password", "token", "data:", "entry"];
        let is_figure = |value: &Value| value.is_number() || value.is_boolean();
        for (name, value) in &mut self.fields {
            let (name, text) = (name.to_lowercase(), value.to_string());
            let quotes =
                QUOTING.iter().any(|word| name.contains(word) || text.to_lowercase().contains(&format!("{word}:")));
            if quotes && !is_figure(value) || redacted(&text, secrets) != text {
                *value = HIDDEN.into();
            }
        }
        self.message = redacted(&self.message, secrets);
    }
}

/// Cut off where it begins to quote a request, or a setting that is secret.
pub fn redacted(text: &str, secrets: &Secrets) -> String {
    const MARKS: [&str; 7] =
        ["request \"", "value:", "password:", "Password:", "request content", "token \"", "token: "];
    if secrets.are_in(text) {
        return HIDDEN.to_owned();
    }
    let is_secret = |word: &&str| {
        let (name, value) = word.split_once('=').unwrap_or(("", word));
        secrets.hide(&name.replace('-', "_"), value) || word.starts_with("--") && secrets.hide(word, "")
    };
    let secret = text.split([' ', '"', ',', '[']).filter(|word| !word.is_empty()).find(is_secret);
    match MARKS.into_iter().chain(secret).filter_map(|mark| text.split_once(mark)).map(|(before, _)| before).min() {
        Some(before) => format!("{before}{HIDDEN}"),
        None => text.to_owned(),
    }
}

/// Reads one member's lines in order. A line without a time, as in a stack trace, has that of the one before.
pub(super) struct Reader {
    cluster: &'static str,
    host: String,
    since: i64,
    latest: i64,
    /// A container runtime splits a long line into parts.
    begun: String,
    /// Another program writes to the same log.
    is_shared: bool,
}

impl Reader {
    /// `since` is in microseconds.
    pub fn new(cluster: &'static str, host: &str, since: i64, is_shared: bool) -> Self {
        Self { cluster, host: host.to_owned(), since, latest: 0, begun: String::new(), is_shared }
    }

    /// `None` for one that is empty or too old.
    pub fn read(&mut self, line: &str) -> Option<Entry> {
        let (received, stored) = unwrap(line.trim_end_matches(['\r', '\n']));
        self.begun += &stored.text;
        if stored.goes_on && self.begun.len() < super::LONGEST_LINE as usize {
            return None;
        }
        let whole = std::mem::take(&mut self.begun);
        let text = whole.trim_end();
        let is_own = |(_, level, ..): &Parts| !self.is_shared || *level == Level::Error;
        let (written, level, message, fields) = structured(text).or_else(|| Some(plain(text)).filter(is_own))?;
        self.latest = received.or(written).unwrap_or(self.latest);
        let (cluster, host) = (self.cluster, self.host.clone());
        (self.latest >= self.since && !text.is_empty()).then_some(Entry {
            microseconds: self.latest,
            cluster,
            host,
            level,
            message,
            fields,
        })
    }
}

/// Takes off what the journal or a container runtime put in front.
fn unwrap(line: &str) -> (Option<i64>, Stored<'_>) {
    let parse = |time: &str| microseconds(OffsetDateTime::parse(time, &Rfc3339).ok()?);
    let (stored, (first, rest)) = (Stored::read(line), line.split_once(' ').unwrap_or_default());
    let of_journal = first.split_once('.').filter(|(_, fraction)| fraction.len() == 6);
    if let Some(time) = stored.time.as_deref() {
        (parse(time), stored)
    } else if let Some(time) = parse(first) {
        (Some(time), Stored::read(rest))
    } else if let Some(time) = of_journal.and_then(|_| first.replace('.', "").parse().ok()) {
        (Some(time), Stored::read(rest.split_once(": ").map_or(rest, |(_, text)| text)))
    } else {
        (None, stored)
    }
}

type Parts = (Option<i64>, Level, String, Map<String, Value>);

fn structured(text: &str) -> Option<Parts> {
    let mut fields: Map<String, Value> = serde_json::from_str(text).ok()?;
    let mut take = |name: &str| fields.shift_remove(name).and_then(|value| Some(value.as_str()?.to_owned()));
    let level = match take("level").as_deref() {
        Some("debug") => Level::Debug,
        Some("info") | None => Level::Info,
        Some("warn") => Level::Warn,
        Some(_) => Level::Error,
    };
    let time = take("ts").and_then(|time| microseconds(OffsetDateTime::parse(&time, &Iso8601::DEFAULT).ok()?));
    let (message, _, _) = (take("msg").unwrap_or_default(), take("caller"), take("stacktrace"));
    Some((time, level, message, fields))
}

/// etcd 3.4 writes `2026-01-31 08:00:00.000000 W | etcdserver: ...`, in the host's time, which is taken to be UTC.
fn plain(text: &str) -> Parts {
    let old = text.split_once(" | ").and_then(|(head, message)| {
        let (time, letter) = head.rsplit_once(' ')?;
        let format = format_description!("[year]-[month]-[day] [hour]:[minute]:[second].[subsecond]");
        let level = match letter {
            "D" | "T" => Level::Debug,
            "I" | "N" => Level::Info,
            "W" => Level::Warn,
            _ => Level::Error,
        };
        Some((
            microseconds(PrimitiveDateTime::parse(time, format).ok()?.assume_utc()),
            level,
            message.to_owned(),
            Map::new(),
        ))
    });
    let is_fatal = ["panic:", "fatal error:"].iter().any(|start| text.starts_with(start))
        || ["Failed with result", " level=fatal "].iter().any(|part| text.contains(part));
    old.unwrap_or_else(|| (None, if is_fatal { Level::Error } else { Level::Info }, text.to_owned(), Map::new()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str =
        r#"{"level":"warn","ts":"2026-01-31T09:00:00.5+0100","caller":"a.go:1","msg":"slow","took":"2s"}"#;

    fn read(line: &str) -> Option<Entry> {
        Reader::new("etcd", "a", 0, false).read(line)
    }

    #[test]
    fn a_line_reads_alike_from_every_source() {
        for line in [
            format!("1769846400.500000 node1 etcd[7]: {JSON}"),
            format!("2026-01-31T08:00:00.500000001Z stderr F {JSON}"),
            format!("2026-01-31T08:00:00.5Z {JSON}\r\n"),
            JSON.to_owned(),
            serde_json::json!({"log": format!("{JSON}\n"), "stream": "stderr", "time": "2026-01-31T08:00:00.5Z"})
                .to_string(),
            format!("1769846400.500000 node1 k0s[7]: time=\"x\" level=info msg={} component=etcd", Value::from(JSON)),
        ] {
            let entry = read(&line).unwrap();
            assert_eq!((entry.time(), entry.level), ("2026-01-31T08:00:00.500Z".to_owned(), Level::Warn), "{line}");
            assert_eq!((entry.message.as_str(), entry.fields_text().as_str()), ("slow", "took=2s"));
        }
        let (mut reader, (head, tail)) = (Reader::new("etcd", "a", 0, false), JSON.split_at(20));
        assert!(reader.read(&format!("2026-01-31T08:00:00Z stderr P {head}\n")).is_none());
        assert_eq!(reader.read(&format!("2026-01-31T08:00:00Z stderr F {tail}\n")).unwrap().message, "slow");
        let old = read("2026-01-31 08:00:00.500000 E | rafthttp: lost").unwrap();
        assert_eq!(
            (old.microseconds, old.level, old.message.as_str()),
            (1_769_846_400_500_000, Level::Error, "rafthttp: lost")
        );
        assert!(Reader::new("etcd", "a", 1_769_846_401_000_000, false).read(JSON).is_none());
        crate::fuzz::text(&[JSON, "1769846400.500000 a b: 2026-01-31 08:00:00.5 W | c"], |line| {
            read(line).is_some_and(|entry| entry.microseconds > 0)
        });
    }

    #[test]
    fn what_quotes_a_request_is_taken_out() {
        for line in [
            r#"{"msg":"apply request took too long","request":"put:<key:\"a\" value:\"hunter2\">","took":"1s"}"#,
            r#"{"msg":"failed","error":"bad name:\"root\" password:\"hunter2\""}"#,
            r#"{"msg":"unrecognized environment variable","environment-variable":"ETCD_ROOT_PASSWORD=a hunter2"}"#,
            r#"{"msg":"Running: ","args":["etcd","--discovery-password","hunter2"]}"#,
            r#"{"msg":"starting an etcd server","discovery-proxy":"http://me:hunter2@proxy"}"#,
            "2026-01-31 08:00:00.5 I | pkg/flags: recognized and used environment variable ETCD_AUTH_TOKEN=jwt,hunter2",
            "2026-01-31 08:00:00.5 W | auth: invalid auth token: hunter2",
            r#"2026-01-31 08:00:00.5 W | etcdserver: request "compare:<value:\"hunter2\">" took too long"#,
        ] {
            let mut entry = read(line).unwrap();
            entry.redact(&Secrets::default());
            let shown = serde_json::to_string(&entry).unwrap();
            assert!(!shown.contains("hunter2") && shown.contains(HIDDEN) && entry.message.len() > 5, "{shown}");
        }
    }
}
