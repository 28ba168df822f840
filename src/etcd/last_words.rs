//! What etcd 3.4 to 3.7, or systemd on its behalf, says as it dies.

use super::Id;
use super::log::{gist, is_routine};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fatal {
    DiskFull,
    ReadOnly,
    DiskError,
    /// Its log ends before entries that it once acknowledged.
    OlderData,
    DamagedDatabase,
    /// Its database may be whole, but its log no longer goes back that far.
    OlderDatabase,
    DamagedLog,
    /// Its peers take it for a member that was removed.
    Removed,
    /// 3.6 found what the v2 API left.
    V2Data,
    /// Its first check found another hash on some other member.
    Inconsistent,
    PortInUse,
    AddressMissing,
    PermissionDenied,
    FileMissing,
    /// Go reports its own faults, so a death by such a signal means that the program itself is damaged.
    DamagedProgram,
    BadSetting,
    VersionTooOld,
    OutOfMemory,
    /// It served, and systemd ended it for never having said so.
    NeverNotified,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LastWords {
    pub fatal: Fatal,
    pub line: String,
    /// The members whose hash it found to be another than its own.
    pub differs_from: Vec<Id>,
}

/// In lower case. What the system says comes first, since etcd wraps that in words such as "failed to open database".
const PHRASES: &[(Fatal, &[&str])] = &[
    (Fatal::DiskFull, &["no space left on device", "disk quota exceeded"]),
    (Fatal::ReadOnly, &["read-only file system"]),
    (Fatal::DiskError, &["input/output error", "structure needs cleaning"]),
    (Fatal::PortInUse, &["address already in use"]),
    (Fatal::AddressMissing, &["cannot assign requested address"]),
    (Fatal::PermissionDenied, &["permission denied"]),
    (Fatal::OutOfMemory, &["oom-kill", "out of memory", "cannot allocate memory"]),
    (Fatal::OlderData, &["was the raft log corrupted, truncated, or lost"]),
    (Fatal::Inconsistent, &["found data inconsistency with peers"]),
    (Fatal::Removed, &["permanently removed from the cluster"]),
    (Fatal::V2Data, &["disallowed v2", "illegal v2store content", "disallowed custom content in v2store"]),
    (Fatal::OlderDatabase, &["failed to find database snapshot file"]),
    (Fatal::VersionTooOld, &["invalid downgrade", "cluster cannot be downgraded"]),
    (
        Fatal::DamagedLog,
        &[
            "crc mismatch",
            "wal: ",
            "walpb: ",
            "failed to read wal",
            "read wal error",
            "failed to open wal",
            "failed to repair wal",
            "failed to validate snapshot",
        ],
    ),
    (
        Fatal::DamagedDatabase,
        &[
            "freepages: ",
            "invalid page type",
            "invalid freelist page",
            "page expected to be",
            "has unexpected type/flags",
            "already freed",
            "invalid database",
            "checksum error",
            "file size too small",
            "unexpected fault address",
            "failed to unmarshal mvccpb",
            "cannot unmarshal event",
            "failed to find revision pair",
            "range cannot find rev",
            "failed to recover v3 backend from snapshot",
            "recovering backend from snapshot error",
            "database file (",
        ],
    ),
    (
        Fatal::BadSetting,
        &[
            "flag provided but not defined",
            "invalid value",
            "failed to verify flags",
            "error verifying flags",
            "conflicting environment variable",
            "unsupported compaction mode",
            "invalid boolean value",
            "flag needs an argument",
            "--initial-cluster has",
            "in the initial cluster configuration",
            "expected ip in url for binding",
            "should be at least as",
        ],
    ),
    (Fatal::DamagedProgram, &["status=11/segv", "exec format error"]),
    (Fatal::FileMissing, &["no such file or directory", "failed to find any pem data", "private key does not match"]),
];

/// Warnings do not count: a member that runs may log any of the phrases about another.
fn is_fatal(line: &str) -> bool {
    const OPENINGS: [&str; 9] = [
        r#"{"level":"fatal""#,
        r#"{"level":"panic""#,
        "panic: ",
        "fatal error: ",
        "unexpected fault address",
        "flag provided but not defined",
        "flag needs an argument",
        "invalid value ",
        "invalid boolean value ",
    ];
    const PARTS: [&str; 8] = [
        "the member has been permanently removed",
        "status=11/SEGV",
        " C | ",
        "failed to verify flags",
        "error verifying flags",
        ": Failed at step ",
        ": Failed to load environment files",
        "Failed with result 'oom-kill'",
    ];
    OPENINGS.iter().any(|opening| line.starts_with(opening))
        || PARTS.iter().any(|part| line.contains(part) && (*part != " C | " || !line.starts_with('{')))
}

impl LastWords {
    /// `log` is that of one start. `None` if the member did not die in it.
    pub fn of(log: &str) -> Option<Self> {
        let lines = log.lines().filter(|line| is_fatal(line));
        let lines: Vec<&str> = lines.filter_map(|line| line.split(r#","stacktrace""#).next()).collect();
        let lines = if lines.is_empty() { Vec::from_iter(last_before_exit(log)) } else { lines };
        if lines.is_empty() && log.contains("ready to serve client requests") {
            let line = log.lines().find(|line| line.contains(": start operation timed out"))?.to_owned();
            return Some(Self { fatal: Fatal::NeverNotified, line, differs_from: Vec::new() });
        }
        let named = |(fatal, phrases): &(Fatal, &[&str])| {
            let says = |line: &&&str| phrases.iter().any(|phrase| line.to_lowercase().contains(phrase));
            Some((*fatal, *lines.iter().find(says)?))
        };
        // Pages of random bytes make bbolt fail in any number of ways.
        let in_bbolt = log.contains("runtime error") && log.contains("bbolt.(*");
        let unnamed = if in_bbolt { Fatal::DamagedDatabase } else { Fatal::Other };
        let (fatal, line) = PHRASES.iter().find_map(named).or(Some((unnamed, *lines.first()?)))?;
        Some(Self { fatal, line: gist(line), differs_from: log.lines().filter_map(differing_peer).collect() })
    }

    /// Whether the member can never start on this data.
    pub fn blames_data(&self) -> bool {
        self.is_damage() || matches!(self.fatal, Fatal::OlderData | Fatal::Inconsistent | Fatal::Removed)
    }

    /// Whether it could not even start alone.
    pub fn is_damage(&self) -> bool {
        matches!(self.fatal, Fatal::DamagedDatabase | Fatal::OlderDatabase | Fatal::DamagedLog)
    }
}

/// Where systemd saw it exit with an error: its last line of any weight, or else that of systemd.
fn last_before_exit(log: &str) -> Option<&str> {
    let is_exit =
        |line: &&str| line.contains(": Main process exited, code=exited, status=") && !line.contains("status=0/");
    let mut earlier = log.lines().rev().skip_while(|line| !is_exit(line));
    let exit = earlier.next()?;
    let is_systemds = |line: &str| line.starts_with("Start") || line.contains(".service: ");
    Some(earlier.find(|line| !line.is_empty() && !is_routine(line) && !is_systemds(line)).unwrap_or(exit))
}

fn differing_peer(line: &str) -> Option<Id> {
    let (_, rest) = line.split_once("found different hash values from remote peer")?;
    let id = rest.split_once(r#""remote-peer-id":""#)?.1.split('"').next()?;
    u64::from_str_radix(id, 16).ok().map(Id)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fatal(log: &str) -> Option<Fatal> {
        LastWords::of(log).map(|words| words.fatal)
    }

    #[test]
    fn the_cause_is_read_in_each_releases_format_and_the_systems_word_wins() {
        let zap = |level: &str, error: &str| {
            format!(r#"{{"level":"{level}","msg":"failed to open database","error":"{error}","stacktrace":"wal: x"}}"#)
        };
        let cases = [
            (zap("panic", "write db: no space left on device"), Some(Fatal::DiskFull)),
            (zap("panic", "invalid database"), Some(Fatal::DamagedDatabase)),
            (zap("fatal", "something new"), Some(Fatal::Other)),
            (zap("warn", "no space left on device"), None),
            ("2026-01-01 C | etcdserver: read wal error (walpb: crc mismatch)".into(), Some(Fatal::DamagedLog)),
            (
                "panic: tocommit(9) is out of range [lastIndex(4)]. Was the raft log corrupted, truncated, or lost?"
                    .into(),
                Some(Fatal::OlderData),
            ),
            (
                "panic: runtime error: index out of range\ngo.etcd.io/bbolt.(*Cursor).search()".into(),
                Some(Fatal::DamagedDatabase),
            ),
            (
                "etcd.service: Failed at step EXEC spawning e: No such file or directory".into(),
                Some(Fatal::FileMissing),
            ),
            ("etcd.service: Failed with result 'oom-kill'.".into(), Some(Fatal::OutOfMemory)),
            ("etcd.service: Main process exited, code=killed, status=11/SEGV".into(), Some(Fatal::DamagedProgram)),
            (zap("fatal", "tls: failed to find any PEM data in key input"), Some(Fatal::FileMissing)),
            ("Stopped etcd.".into(), None),
            ("invalid value \"8G\" for flag -quota-backend-bytes: parse error\nUsage:".into(), Some(Fatal::BadSetting)),
            (zap("panic", "failed to find database snapshot file"), Some(Fatal::OlderDatabase)),
            (zap("warn", "the member has been permanently removed from the cluster"), Some(Fatal::Removed)),
            ("panic: detected disallowed v2 WAL for stage".into(), Some(Fatal::V2Data)),
            (
                "ready to serve client requests\netcd.service: start operation timed out. Terminating.".into(),
                Some(Fatal::NeverNotified),
            ),
            // Without a quorum it waits, and systemd gives up through no fault of the member's.
            ("etcd.service: start operation timed out. Terminating.".into(), None),
            ("odd\netcd.service: Main process exited, code=killed, status=9/KILL".into(), None),
        ];
        for (log, expected) in cases {
            assert_eq!(fatal(&log), expected, "{log}");
        }
        assert_eq!(LastWords::of(&zap("panic", "x")).unwrap().line, "failed to open database: x");
    }

    #[test]
    fn an_exit_without_a_fatal_line_is_told_by_the_last_line_before_it() {
        let log = "early\nsomething new\n  detail\nkv.service: Main process exited, code=exited, status=2/INVALIDARGUMENT\nFailed";
        assert_eq!(
            LastWords::of(log).map(|words| (words.fatal, words.line)),
            Some((Fatal::Other, "something new".into()))
        );
    }

    const INCONSISTENT: &str = concat!(
        r#"{"level":"warn","msg":"found different hash values from remote peer","remote-peer-id":"1f"}"#,
        "\n",
        r#"{"level":"fatal","msg":"discovery failed","error":"2a found data inconsistency with peers"}"#
    );

    #[test]
    fn a_failed_first_check_names_the_members_that_differ() {
        let words = LastWords::of(INCONSISTENT).unwrap();
        assert_eq!((words.fatal, words.differs_from), (Fatal::Inconsistent, vec![Id(0x1f)]));
    }

    #[test]
    fn fuzzed_logs() {
        crate::fuzz::bytes(&[INCONSISTENT.as_bytes()], |log| fatal(&String::from_utf8_lossy(log)).is_some());
    }
}
