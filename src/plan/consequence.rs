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
    /// Those that are connected now.
    ClientsCutOff {
        cluster: &'static str,
        clients: Vec<String>,
        has_outage: bool,
    },
    /// The snapshot's keys under short leases.
    LocksLeftOut {
        cluster: &'static str,
        keys: String,
        keeps_present: bool,
    },
    LocksHandedBack {
        cluster: &'static str,
        keys: String,
    },
    UsersShutOut {
        cluster: &'static str,
        who: String,
    },
    /// Issued certificates and connected clients that the inventory does not look after.
    OldCaClientsShutOut {
        clients: Vec<String>,
    },
    Revoked {
        certificates: Vec<String>,
    },
    /// The CAs above the one that signs.
    SuperiorCasDropped {
        cas: Vec<String>,
    },
    Authentication {
        cluster: &'static str,
        is_on: bool,
    },
    PasswordsEnd {
        cluster: &'static str,
        users: Vec<String>,
    },
    RightsWithdrawn {
        cluster: &'static str,
        users: Vec<String>,
    },
    PatroniNeedsRestart {
        clients: Vec<String>,
    },
    LoginNeededForMore {
        cluster: &'static str,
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
