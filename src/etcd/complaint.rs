//! What the log of a member that does not serve says, short of a fatal line.

use super::log::{gist, is_routine};

/// Each but the last two keeps a member from its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    /// One side speaks TLS and the other does not.
    Scheme,
    Certificate,
    UnknownName,
    OtherCluster,
    /// It ended because it was told to.
    Signalled,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Complaint {
    pub trouble: Trouble,
    pub line: String,
}

/// The side that refuses a certificate says why. The other only hears that it was bad, but logs that far more often.
const PHRASES: [(Trouble, &[&str]); 5] = [
    (
        Trouble::Scheme,
        &["does not look like a TLS handshake", "HTTP response to HTTPS client", "malformed HTTP response"],
    ),
    (Trouble::Certificate, &["x509: ", "does not match any of DNSNames"]),
    (Trouble::Certificate, &["tls: bad certificate", "certificate required"]),
    (Trouble::UnknownName, &["no such host", "dial tcp: lookup "]),
    (Trouble::OtherCluster, &["cluster ID mismatch"]),
];

impl Complaint {
    /// `log` is that of one start. Only its end counts, since older trouble may be over.
    pub fn of(log: &str) -> Option<Self> {
        const RECENT: usize = 1000;
        let recent = || log.lines().rev().take(RECENT);
        // A client's failed handshake says nothing of the member. Text in 3.4's format may quote a request.
        let is_own = |line: &&str| {
            let is_about_peers = ["rafthttp: ", "embed: rejected"].iter().any(|part| line.contains(part));
            !is_routine(line) && (line.starts_with('{') || is_about_peers) && !line.contains("on client endpoint")
        };
        let found = |trouble, line: &str| Self { trouble, line: gist(line) };
        let named = PHRASES.iter().find_map(|(trouble, phrases)| {
            let says = |line: &&str| phrases.iter().any(|phrase| line.contains(phrase));
            Some(found(*trouble, recent().filter(is_own).find(says)?))
        });
        let signal = recent().find(|line| line.contains("received signal; shutting down"));
        let latest = || Some(found(Trouble::Other, recent().find(is_own)?));
        signal.map(|line| found(Trouble::Signalled, line)).or(named).or_else(latest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_trouble_comes_before_later_noise_and_a_clients_does_not_count() {
        let warn = |message: &str, error: &str| format!(r#"{{"level":"warn","msg":"{message}","error":"{error}"}}"#);
        let client =
            warn("rejected connection on client endpoint", "tls: first record does not look like a TLS handshake");
        let (peer, noise) = (warn("prober detected unhealthy status", "x509: no IP SANs"), warn("slow", "timed out"));
        let of = |lines: &[&str]| Complaint::of(&lines.join("\n")).map(|found| (found.trouble, found.line));
        let echo = warn("rejected connection on peer endpoint", "remote error: tls: bad certificate");
        assert_eq!(
            of(&[&peer, &echo, &noise, &client]),
            Some((Trouble::Certificate, "prober detected unhealthy status: x509: no IP SANs".into()))
        );
        assert_eq!(of(&[&noise, &client]), Some((Trouble::Other, "slow: timed out".into())));
        assert_eq!(of(&[&client, r#"{"level":"info","msg":"x509: "}"#]), None);
    }
}
