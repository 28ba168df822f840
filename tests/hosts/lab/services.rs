//! Real clients and peers of etcdform's clusters. Each runs on a host, and ends with it.

use super::assets::ON_HOST;
use super::host::Host;
use super::outcome::Outcome;
use super::wait::wait_until;

/// A kube-apiserver. Needs `have(&["kubernetes"])`.
pub struct ApiServer {
    pub host: Host,
}

impl ApiServer {
    pub const UNIT: &str = "kube-apiserver";

    /// Starts it with these `--etcd-*` flags, as a shell would read them, and waits until it is ready.
    #[track_caller]
    pub fn start(host: &Host, etcd_flags: &str) -> Self {
        let key = rcgen::KeyPair::generate().unwrap();
        host.write("/srv/kube/accounts.key", key.serialize_pem());
        host.write("/srv/kube/accounts.pub", key.public_key_pem());
        host.write("/srv/kube/tokens.csv", "lab-token,admin,admin,system:masters\n");
        host.start_unit(
            Self::UNIT,
            &format!(
                "{ON_HOST}/tools/kubernetes/bin/kube-apiserver --cert-dir /srv/kube --advertise-address {} \
                 --service-cluster-ip-range 192.0.2.0/24 --token-auth-file /srv/kube/tokens.csv \
                 --service-account-issuer lab --service-account-key-file /srv/kube/accounts.pub \
                 --service-account-signing-key-file /srv/kube/accounts.key {}",
                host.ip,
                etcd_flags.replace('\n', " ")
            ),
        );
        let server = Self { host: host.clone() };
        server.wait_until_ready();
        server
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        let ready = || self.try_kubectl("get --raw /readyz").ok() && self.try_kubectl("get namespace default").ok();
        wait_until("kube-apiserver is ready", ready);
    }

    #[track_caller]
    pub fn restart(&self) {
        self.host.sh(&format!("systemctl restart {}", Self::UNIT));
        self.wait_until_ready();
    }

    pub fn pid(&self) -> String {
        self.host.sh(&format!("systemctl show --value --property MainPID {}", Self::UNIT))
    }

    pub fn try_kubectl(&self, arguments: &str) -> Outcome {
        self.host.try_sh(&format!(
            "{ON_HOST}/tools/kubernetes/bin/kubectl --server https://127.0.0.1:6443 --insecure-skip-tls-verify \
             --token lab-token --request-timeout 20s --cache-dir /tmp/kubectl {arguments}"
        ))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments).succeeds().stdout.trim().to_owned()
    }
}

/// `rclone serve s3`, over plain HTTP, with one bucket. Needs `have(&["rclone"])`.
pub struct S3Server {
    pub host: Host,
    pub endpoint: String,
}

impl S3Server {
    pub const UNIT: &str = "s3";
    pub const BUCKET: &str = "backups";
    /// The bucket's objects are the files in this folder of the host.
    pub const FOLDER: &str = "/srv/s3/backups";
    pub const ACCESS_KEY_ID: &str = "lab-access-key";
    pub const SECRET_ACCESS_KEY: &str = "lab-secret-key";

    #[track_caller]
    pub fn start(host: &Host) -> Self {
        Self::start_with(host, "")
    }

    /// With more of rclone's flags.
    #[track_caller]
    pub fn start_with(host: &Host, flags: &str) -> Self {
        let address = format!("{}:9000", host.ip);
        host.sh(&format!("mkdir -p {}", Self::FOLDER));
        host.start_unit(
            Self::UNIT,
            &format!(
                "{ON_HOST}/tools/rclone/bin/rclone serve s3 /srv/s3 --addr {address} --dir-cache-time 1h \
                 --auth-key {},{} {flags}",
                Self::ACCESS_KEY_ID,
                Self::SECRET_ACCESS_KEY
            ),
        );
        wait_until("the S3 server listens", || host.sh("ss -Hltn").contains(&address));
        Self { host: host.clone(), endpoint: format!("http://{address}") }
    }

    /// Has the server see files that were changed behind its back. Without its cache, it can deadlock.
    pub fn reread(&self) {
        self.host.sh(&format!("systemctl kill --signal HUP {}", Self::UNIT));
    }

    /// The keys of the bucket's objects, sorted.
    pub fn objects(&self) -> Vec<String> {
        self.host.sh(&format!("find {} -type f -printf '%P\\n' | sort", Self::FOLDER)).lines().map(Into::into).collect()
    }
}
