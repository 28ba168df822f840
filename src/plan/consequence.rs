//! What a plan costs that no single change shows, because it follows from the cluster's state or comes after a pause.

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Consequence {
    /// `--allow-downtime` lets a member stop that the quorum needs.
    NoQuorum {
        cluster: &'static str,
    },
    /// These hosts' API servers list no other member than the one on `member_host`.
    ApiServersDown {
        hosts: Vec<String>,
        cluster: &'static str,
        member_host: String,
        until: &'static str,
    },
    /// `--lost`
    LeftOut {
        cluster: &'static str,
        hosts: Vec<String>,
    },
    PlainListenersClose {
        cluster: &'static str,
    },
    CertificatesDeleted,
    RestartsAfterPause {
        cluster: &'static str,
        purpose: &'static str,
    },
    ApiServersRestartAfterPause {
        hosts: Vec<String>,
    },
    OldCaEndsAfterPause,
}
