//! k3s, RKE2 and k0s, which run etcd themselves: where each keeps it, and how its own commands do each job.

use std::fmt;

use crate::digest;
use crate::spec::{GivenPki, Pair};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    K3s,
    Rke2,
    K0s,
}

/// One host's installation of a distribution.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Embedded {
    pub distribution: Distribution,
    /// The distribution's own `--data-dir`.
    pub root: String,
}

/// What only the distribution may do to its etcd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Configure,
    Start,
    Stop,
    Restart,
    Remove,
    Replace,
    Restore,
    Recover,
    Backup,
    Certificates,
    RotateCa,
    Version,
    Reset,
}

const RANCHER_DATA: &str = "/server/db/etcd";
const K0S_DATA: &str = "/etcd";
/// k3s and RKE2 keep their CAs under this key, encrypted with the server's token.
pub const BOOTSTRAP_PREFIX: &str = "/bootstrap/";

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Rke2 { "RKE2" } else { self.program() })
    }
}

impl Distribution {
    fn program(self) -> &'static str {
        match self {
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
            Self::K0s => "k0s",
        }
    }

    /// Without `.service`.
    pub fn unit(self) -> &'static str {
        match self {
            Self::K3s => "k3s",
            Self::Rke2 => "rke2-server",
            Self::K0s => "k0scontroller",
        }
    }

    /// Whether the distribution keeps this key in step with its hosts, so that an older value would do harm.
    pub fn owns(self, key: &[u8]) -> bool {
        let prefixes = [BOOTSTRAP_PREFIX.to_owned(), format!("{}/", self.program())];
        self != Self::K0s && prefixes.iter().any(|prefix| key.starts_with(prefix.as_bytes()))
    }
}

impl Embedded {
    /// Where each is unless it was told otherwise.
    pub fn usual() -> [Self; 3] {
        use Distribution::{K0s, K3s, Rke2};
        [(K3s, "/var/lib/rancher/k3s"), (Rke2, "/var/lib/rancher/rke2"), (K0s, "/var/lib/k0s")]
            .map(|(distribution, root)| Self { distribution, root: root.to_owned() })
    }

    /// The one that would keep etcd's data in this folder, going by its name alone. Only RKE2 runs etcd in a pod.
    pub fn around(data_dir: &str, is_in_a_pod: bool) -> Option<Self> {
        let (distribution, root) = match data_dir.strip_suffix(RANCHER_DATA) {
            Some(root) if is_in_a_pod || root.contains("rke2") => (Distribution::Rke2, root),
            Some(root) => (Distribution::K3s, root),
            None => (Distribution::K0s, data_dir.strip_suffix(K0S_DATA)?),
        };
        Some(Self { distribution, root: root.to_owned() })
    }

    fn is_k0s(&self) -> bool {
        self.distribution == Distribution::K0s
    }

    pub fn data_dir(&self) -> String {
        format!("{}{}", self.root, if self.is_k0s() { K0S_DATA } else { RANCHER_DATA })
    }

    /// It is written anew at each start. k0s gives etcd flags instead.
    pub fn config_file(&self) -> Option<String> {
        (!self.is_k0s()).then(|| format!("{}/config", self.data_dir()))
    }

    /// A file that the distribution makes only if it runs etcd. It holds no secret.
    pub fn sign(&self) -> String {
        self.config_file().unwrap_or_else(|| format!("{}/pki/etcd/jwt.pub", self.root))
    }

    pub fn token_file(&self) -> Option<String> {
        (!self.is_k0s()).then(|| format!("{}/server/token", self.root))
    }

    /// What a restore needs besides a snapshot.
    pub fn needed_to_restore(&self) -> String {
        self.token_file().unwrap_or_else(|| format!("{}/pki", self.root))
    }

    /// Where its scheduled snapshots go. k0s takes none by itself.
    pub fn snapshot_dir(&self) -> Option<String> {
        (!self.is_k0s()).then(|| format!("{}/server/db/snapshots", self.root))
    }

    pub fn pki(&self) -> GivenPki {
        let folder = format!("{}/{}", self.root, if self.is_k0s() { "pki" } else { "server/tls/etcd" });
        let pair = |stem| Pair { certificate: format!("{folder}/{stem}.crt"), key: format!("{folder}/{stem}.key") };
        let [ca, server, peer, client] = match self.is_k0s() {
            true => ["etcd/ca", "etcd/server", "etcd/peer", "apiserver-etcd-client"].map(pair),
            false => ["server-ca", "server-client", "peer-server-client", "client"].map(pair),
        };
        let peer_ca = (!self.is_k0s()).then(|| pair("peer-ca").certificate);
        GivenPki { ca: Some(ca), peer_ca, server, peer, client: Some(client) }
    }

    /// The setting that gives etcd a flag, with its file.
    pub fn settings_place(&self) -> String {
        match self.is_k0s() {
            true => "spec.storage.etcd.extraArgs in k0s.yaml".to_owned(),
            false => format!("etcd-arg in /etc/rancher/{}/config.yaml", self.distribution.program()),
        }
    }

    /// How a person does a job with the distribution's own commands.
    pub fn way_to(&self, job: Job) -> String {
        let (name, program, unit) = (self.distribution, self.distribution.program(), self.distribution.unit());
        let restart = format!("run `systemctl restart {unit}` on one server at a time");
        let rejoin = format!("move {} away", self.data_dir());
        // RKE2's pods outlive its unit.
        let stop =
            if name == Distribution::Rke2 { "rke2-killall.sh".to_owned() } else { format!("systemctl stop {unit}") };
        let reset = |option: &str| {
            format!(
                "run `{stop}` on every server, and `{program} server --cluster-reset{option}` on one; \
                 start that one; then on each other server {rejoin}, and start it"
            )
        };
        match (job, self.is_k0s()) {
            (Job::Configure, _) => format!("change etcd's settings with {}, and {restart}", self.settings_place()),
            (Job::Start, _) => format!("run `systemctl start {unit}` on that server"),
            (Job::Stop, _) => format!("run `{stop}` on that server"),
            (Job::Restart, _) | (Job::Certificates, true) => restart,
            (Job::Remove, false) => "run `kubectl delete node NAME`, which also removes its member".to_owned(),
            (Job::Remove, true) => "run `k0s etcd leave --peer-address ADDRESS` on a controller that stays".to_owned(),
            (Job::Replace, _) => format!(
                "run `{stop}` on that server; {}; then {rejoin} there, and join it again with {name}",
                self.way_to(Job::Remove)
            ),
            (Job::Restore, false) => reset(" --cluster-reset-restore-path=FILE"),
            (Job::Recover, false) => reset(""),
            (Job::Restore | Job::Recover, true) => {
                "stop every controller, run `k0s restore FILE` on a fresh one with an archive from `k0s backup`, start \
                 it, and join the others again"
                    .to_owned()
            }
            (Job::Backup, false) => format!("run `{program} etcd-snapshot save` on a server"),
            (Job::Backup, true) => "run `k0s backup --save-path=DIR` on a controller".to_owned(),
            (Job::Certificates, false) => format!(
                "on one server at a time, run `systemctl stop {unit}`, `{program} certificate rotate` and `systemctl start {unit}`"
            ),
            (Job::RotateCa, false) => format!("run `{program} certificate rotate-ca`, as {name}'s manual describes"),
            (Job::RotateCa, true) => "replace the CA as k0s's manual describes".to_owned(),
            (Job::Version, _) => format!("change the version of {name}, which brings its own etcd"),
            (Job::Reset, false) => format!("run `{program}-uninstall.sh` on each server"),
            (Job::Reset, true) => "run `k0s stop` and `k0s reset` on each controller".to_owned(),
        }
    }
}

/// The keys under which a server with this token finds the cluster's CAs. Each is named for a password's hash.
pub fn bootstrap_keys(token: &str) -> [String; 3] {
    let token = token.trim();
    // The long form is K10HASH::USER:PASSWORD, and the password may hold colons.
    let credentials = token.strip_prefix("K10").map(|rest| rest.split_once("::").map_or(rest, |(_, after)| after));
    let password = credentials.and_then(|both| both.split_once(':')).map_or(token, |(_, password)| password);
    // Early releases used the whole token, or none, and later ones still read those.
    [password, token, ""].map(|secret| format!("{BOOTSTRAP_PREFIX}{}", digest::short(&digest::sha256(secret), 12)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_names_its_key_in_the_long_form_and_in_the_short() {
        // `printf a:b | sha256sum`
        for token in ["K10abc::server:a:b\n", "\u{20}a:b\r\n"] {
            assert_eq!(bootstrap_keys(token)[0], "/bootstrap/6783a31eabf6");
        }
        assert_eq!(bootstrap_keys("x")[2], "/bootstrap/e3b0c44298fc");
    }

    #[test]
    fn each_is_found_again_from_its_data_directory() {
        for usual in Embedded::usual() {
            assert_eq!(Embedded::around(&usual.data_dir(), false), Some(usual));
        }
        let moved = |is_in_a_pod| Embedded::around("/srv/k/server/db/etcd", is_in_a_pod).unwrap().distribution;
        assert_eq!([false, true].map(moved), [Distribution::K3s, Distribution::Rke2]);
    }
}
