//! Asks a member of a new cluster to stand for election now, as a leader asks its successor.

use prost::Message;

use super::Id;
use crate::version::Version;

/// A member that has seen any election is in a later term, and ignores the call. So it can unseat no leader.
const FIRST_TERM: u64 = 1;
/// `MsgTimeoutNow`
const TIMEOUT_NOW: i32 = 14;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// A member of any other cluster refuses the call.
    pub cluster: Id,
    pub member: Id,
    pub version: Version,
}

/// The fields of `raftpb.Message` that are needed.
#[derive(Message)]
struct RaftMessage {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(uint64, tag = "2")]
    to: u64,
    #[prost(uint64, tag = "4")]
    term: u64,
}

impl Candidate {
    /// The HTTP request for its peer URL.
    pub(super) fn request(&self) -> Vec<u8> {
        let Self { cluster, member, version } = self;
        let body = RaftMessage { kind: TIMEOUT_NOW, to: member.0, term: FIRST_TERM }.encode_to_vec();
        let head = format!(
            "POST /raft HTTP/1.0\r\nHost: localhost\r\nX-Etcd-Cluster-ID: {cluster}\r\nX-Server-Version: {version}\r\n\
             Content-Length: {}\r\n\r\n",
            body.len()
        );
        [head.into_bytes(), body].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_call_names_the_cluster_the_member_and_the_first_term() {
        let request = Candidate { cluster: Id(0xabc), member: Id(5), version: Version::v3(6, 1) }.request();
        let end =
            b"X-Etcd-Cluster-ID: abc\r\nX-Server-Version: 3.6.1\r\nContent-Length: 6\r\n\r\n\x08\x0e\x10\x05\x20\x01";
        assert!(request.ends_with(end), "{}", request.escape_ascii());
    }
}
