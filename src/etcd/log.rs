//! A member's log as journals and container runtimes keep it, and the lines of it that say why the member failed.

use std::borrow::Cow;

use serde::Deserialize;

/// One line as it is stored.
pub struct Stored<'a> {
    /// As RFC 3339, where a container runtime noted it.
    pub time: Option<String>,
    pub text: Cow<'a, str>,
    /// A container runtime splits a long line into parts.
    pub goes_on: bool,
}

impl<'a> Stored<'a> {
    /// Takes off what containerd, CRI-O, Docker or k0s put around etcd's own line.
    pub fn read(line: &'a str) -> Self {
        let plain = |text| Self { time: None, text, goes_on: false };
        let of_k0s = || {
            let quoted = line.split_once(" msg=")?.1.rsplit_once(" component=etcd")?.0;
            serde_json::from_str::<String>(quoted).ok().map(|text| plain(text.into()))
        };
        Self::of_docker(line).or_else(|| Self::of_cri(line)).or_else(of_k0s).unwrap_or_else(|| plain(line.into()))
    }

    fn of_docker(line: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Docker {
            log: String,
            time: String,
        }
        let Docker { log, time } = line.starts_with(r#"{"log":"#).then(|| serde_json::from_str(line).ok())??;
        let text = log.trim_end_matches('\n').to_owned();
        Some(Self { time: Some(time), goes_on: text.len() == log.len(), text: text.into() })
    }

    fn of_cri(line: &'a str) -> Option<Self> {
        let [time, "stdout" | "stderr", tag @ ("F" | "P"), text] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self { time: Some(time.to_owned()), text: text.into(), goes_on: tag == "P" })
    }
}

/// As etcd wrote it.
pub fn unwrapped(log: &str) -> String {
    let part = |line| {
        let Stored { text, goes_on, .. } = Stored::read(line);
        text.into_owned() + if goes_on { "" } else { "\n" }
    };
    log.lines().map(part).collect()
}

/// The message and the error of a line in JSON, or else the line.
pub(super) fn gist(line: &str) -> String {
    let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).ok();
    let fields = parse(line).or_else(|| parse(&format!("{line}}}"))).unwrap_or_default();
    let variable = fields.get("environment-variable").and_then(|value| value.as_str()?.split('=').next());
    let parts: Vec<&str> =
        ["msg", "error"].iter().filter_map(|name| fields.get(name)?.as_str()).chain(variable).collect();
    if parts.is_empty() { line.to_owned() } else { parts.join(": ") }.chars().take(300).collect()
}

pub(super) fn is_routine(line: &str) -> bool {
    line.starts_with(r#"{"level":"info""#) || line.starts_with(['\t', ' '])
}

/// The lines of a journal that are most likely to say what went wrong.
pub fn telling_lines(journal: &str) -> Vec<String> {
    const LINES: usize = 12;
    let mut lines: Vec<&str> = journal.lines().filter(|line| !is_routine(line)).collect();
    if lines.is_empty() {
        lines = journal.lines().collect();
    }
    // A panic's reason stands above its long stack trace, and a bad flag above the usage.
    let openings = ["panic:", r#"{"level":"panic""#, "unexpected fault address", "fatal error:", "invalid value "];
    let panic = lines.iter().position(|line| openings.iter().any(|opening| line.starts_with(opening)));
    let first = panic.unwrap_or(lines.len().saturating_sub(LINES));
    let shorten = |line: &str| line.split(r#","stacktrace""#).next().unwrap_or(line).chars().take(400).collect();
    lines.into_iter().skip(first).take(LINES).map(shorten).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_shown_from_the_log_line_that_gives_its_cause() {
        let cause = r#"{"level":"panic","msg":"failed to open database","error":"no space left on device""#;
        let journal = format!("earlier\n{cause},\"stacktrace\":\"x\"}}\npanic: failed\n{}", "frame\n".repeat(40));
        assert_eq!(telling_lines(&journal)[..2], [cause, "panic: failed"]);
    }

    #[test]
    fn a_line_is_the_same_from_every_runtime_even_in_parts() {
        let logs = [
            "2026-01-31T08:00:00Z stderr P {\"a\":\n2026-01-31T08:00:00Z stderr F \"b c\"}\n",
            concat!(
                r#"{"log":"{\"a\":","stream":"stderr","time":"2026-01-31T08:00:00Z"}"#,
                "\n",
                r#"{"log":"\"b c\"}\n","stream":"stderr","time":"2026-01-31T08:00:00Z"}"#
            ),
            r#"time="2026-01-31 08:00:00" level=info msg="{\"a\":\"b c\"}" component=etcd stream=stderr"#,
            r#"{"a":"b c"}"#,
        ];
        assert_eq!(logs.map(unwrapped), ["{\"a\":\"b c\"}\n"; 4]);
        crate::fuzz::text(&logs, |log| unwrapped(log).starts_with('{'));
    }
}
