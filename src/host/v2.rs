//! Looks for what etcd's v2 API left on a member's disk, which stops 3.6 from starting.

use super::paths::{RUN_DIR, Storage};
use super::shell::DATA;
use crate::script::{Script, call};
use crate::version::Version;

/// The first release whose `etcdutl` checks the log as well as the store. 3.6 has no such check.
pub const FIRST_CHECKER: Version = Version::v3(5, 32);
/// The first release without the v2 API.
pub const GONE_IN: Version = Version::v3(6, 0);

/// Where v2 content was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traces {
    /// Keys, as of the member's last raft snapshot.
    pub in_store: bool,
    /// Requests since then: writes, deletions, or mere health checks.
    pub in_log: bool,
}

impl Traces {
    /// Whether there are keys, and no later request that may have deleted them.
    pub fn prove_data(self) -> bool {
        self.in_store && !self.in_log
    }
}

/// Safe beside a running member.
pub fn check(etcdutl: &str, storage: &Storage) -> Script {
    call!(DATA, "check_v2", etcdutl, storage.member_dir(), storage.wal_dir(), format!("{RUN_DIR}-v2"))
}

/// The error is etcdutl's last line, when that is no verdict.
pub fn read(output: &str) -> Result<Traces, String> {
    let last = output.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("etcdutl printed nothing");
    let (in_store, in_log) = match last.trim().trim_start_matches("Error: ").trim_end_matches('.') {
        "No custom content found in both v2store and WAL records" => (false, false),
        "detected custom content in v2store" => (true, false),
        "detected custom v2 content in WAL records" => (false, true),
        "detected custom v2 content in both v2store and WAL records" => (true, true),
        _ => return Err(last.to_owned()),
    };
    Ok(Traces { in_store, in_log })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_verdict_on_both_the_store_and_the_log_counts() {
        let clean = "{\"level\":\"info\"}\nNo custom content found in both v2store and WAL records.\n";
        assert_eq!(read(clean), Ok(Traces { in_store: false, in_log: false }));
        assert!(read("Error: detected custom content in v2store\n").unwrap().prove_data());
        assert!(!read("Error: detected custom v2 content in both v2store and WAL records\n").unwrap().prove_data());
        for no_verdict in ["", "No custom content found in v2store.", "Error: failed to read WAL: crc mismatch"] {
            assert!(read(no_verdict).is_err(), "{no_verdict}");
        }
    }
}
