//! Reads a member's database and log where they lie. Except for marking its log, it must not be taking writes.

use std::ops::Range;
use std::time::Duration;

use tokio::io::BufReader;

use super::{Fleet, HOST_DEADLINE};
use crate::diagnostic::Diagnostic;
use crate::etcd::bolt::{self, Header};
use crate::etcd::{Id, Peer};
use crate::host::member_list;
use crate::host::paths::Storage;
use crate::host::shell::DATA;
use crate::host::wal::{End, Log};
use crate::script::{Script, call};

const DAMAGED: &str = "its database is damaged";

/// An error says why the data cannot be read.
pub struct DataFiles<'a> {
    pub fleet: &'a Fleet,
    pub host: &'a str,
    pub storage: &'a Storage,
}

/// What a member's database says of its cluster.
#[derive(Clone, Debug, Default)]
pub struct StoredMembers {
    /// Before 3.6 it misses some promotions, and in 3.4 it keeps the members from before a restore.
    pub list: Vec<Peer>,
    /// The last entry that the database holds.
    pub applied: u64,
}

/// Where a log ended at some moment.
#[derive(Clone, Debug)]
pub struct LogMark {
    file: String,
    nonzero_bytes: u64,
}

impl DataFiles<'_> {
    async fn run(&self, script: &Script) -> Result<Vec<u8>, String> {
        self.fleet.run(self.host, script, HOST_DEADLINE).await.map_err(|error| error.diagnostic.message)
    }

    async fn part(&self, range: Range<u64>) -> Result<Vec<u8>, Diagnostic> {
        let script = call!(DATA, "read_database", self.storage.member_dir(), range.start, range.end - range.start);
        self.run(&script).await.map_err(Diagnostic::new)
    }

    async fn header(&self) -> Result<Header, String> {
        let head = self.part(0..Header::BYTES_OF_BOTH).await.map_err(|problem| problem.message)?;
        Ok(Header::newer(&head).ok_or(DAMAGED)?)
    }

    pub(super) async fn revision(&self) -> Option<i64> {
        bolt::revision(&self.header().await.ok()?, &|range| Box::pin(self.part(range))).await.ok()?
    }

    pub async fn members(&self) -> Result<StoredMembers, String> {
        let read = bolt::members(&self.header().await?, &|range| Box::pin(self.part(range))).await;
        let (values, applied) = read.map_err(|problem| problem.message)?.ok_or(DAMAGED)?;
        let list = values.iter().map(|value| Peer::from_stored(value)).collect::<Option<_>>().ok_or(DAMAGED)?;
        Ok(StoredMembers { list, applied })
    }

    pub async fn removed_members(&self) -> Option<Vec<Id>> {
        let read = bolt::removed_members(&self.header().await.ok()?, &|range| Box::pin(self.part(range))).await;
        let id = |name: &Vec<u8>| u64::from_str_radix(std::str::from_utf8(name).ok()?, 16).ok().map(Id);
        read.ok()??.iter().map(id).collect()
    }

    /// The members in its last raft snapshot, which is where 3.4 keeps those of a restore.
    pub(super) async fn members_in_raft_snapshot(&self) -> Result<Vec<Id>, String> {
        Ok(member_list::in_raft_snapshot(&self.raft_snapshot().await?))
    }

    pub async fn raft_snapshot(&self) -> Result<Vec<u8>, String> {
        self.run(&call!(DATA, "read_raft_snapshot", self.storage.member_dir())).await
    }

    pub async fn place_of_applied(&self) -> Result<u64, String> {
        let place = bolt::place_of_applied(&self.header().await?, &|range| Box::pin(self.part(range))).await;
        Ok(place.map_err(|problem| problem.message)?.ok_or(DAMAGED)?)
    }

    pub async fn mark_log(&self) -> Result<LogMark, String> {
        let reply = self.run(&call!(DATA, "mark_log", self.storage.wal_dir())).await?;
        let read = |(file, count): (&str, &str)| {
            Some(LogMark { file: file.to_owned(), nonzero_bytes: count.trim().parse().ok()? })
        };
        Ok(String::from_utf8_lossy(&reply).split_once(' ').and_then(read).ok_or("its log cannot be read")?)
    }

    /// Without its zero bytes.
    pub async fn logged_since(&self, LogMark { file, nonzero_bytes }: &LogMark) -> Result<Vec<u8>, String> {
        const MOST: usize = 16 << 20;
        let logged =
            self.run(&call!(DATA, "read_log_since", self.storage.wal_dir(), file, nonzero_bytes, MOST)).await?;
        if logged.len() < MOST { Ok(logged) } else { Err("too much was written meanwhile".into()) }
    }

    pub(super) async fn size(&self) -> Result<u64, String> {
        let used = self.run(&call!(DATA, "used_bytes", self.storage.member_dir(), self.storage.wal_dir())).await?;
        Ok(String::from_utf8_lossy(&used).split('\t').next().and_then(|size| size.parse().ok()).unwrap_or(0))
    }

    /// Each file opens with the state so far, so the last is enough unless it has only just been begun.
    pub async fn log(&self) -> Result<Log, String> {
        let last = self.log_files(&[1]).await?;
        if last.has_entries() { Ok(last) } else { self.log_files(&[2, 1]).await }
    }

    /// The files are counted from the end.
    async fn log_files(&self, numbers: &[usize]) -> Result<Log, String> {
        const DEADLINE: Duration = Duration::from_secs(600);
        let mut log = Log::default();
        for number in numbers {
            let script = call!(DATA, "read_log", self.storage.wal_dir(), number);
            let mut process = self.fleet.spawn(self.host, &script).await.map_err(|error| error.diagnostic.message)?;
            let read = tokio::time::timeout(DEADLINE, log.read(BufReader::new(&mut process.stdout))).await;
            // A reply that was cut short must not pass for a log that ends there.
            if read.map_err(|_| "its log took too long to read")?.map_err(|flaw| flaw.to_string())? == End::OfInput {
                let exit = tokio::time::timeout(HOST_DEADLINE, process.exit).await;
                let exit = exit
                    .map_err(|_| "the reading of its log did not end")?
                    .map_err(|error| error.diagnostic.message)?;
                if exit.status != 0 {
                    return Err(format!("its log cannot be read: {}", exit.stderr.trim()));
                }
            }
        }
        Ok(log)
    }
}
