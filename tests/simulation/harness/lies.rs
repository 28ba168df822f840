//! Makes one host's record or CA stale or false.

use serde_json::{Value, json};

use crate::harness::checker::{CA_FILE, RECORD, Truth};
use crate::harness::model::disk::{Disk, parent};
use crate::harness::model::{sha256, tls};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lie {
    /// Its record and its certificates are those of an earlier time.
    Stale,
    StaleRecord,
    Superseded,
    Evicted,
    RetiredCa,
    ForeignCa,
    /// A foreign CA, and a record that retires the real one.
    ReplacedCa,
    Restore,
    Recovery,
    Rotation,
    Upgrade,
    OtherCluster,
    OtherInstallation,
}

impl Lie {
    pub const ALL: [Self; 13] = [
        Self::Stale,
        Self::StaleRecord,
        Self::Superseded,
        Self::Evicted,
        Self::RetiredCa,
        Self::ForeignCa,
        Self::ReplacedCa,
        Self::Restore,
        Self::Recovery,
        Self::Rotation,
        Self::Upgrade,
        Self::OtherCluster,
        Self::OtherInstallation,
    ];

    /// Tells it of the cluster `etcd`. `earlier` is the same disk at an earlier time.
    pub fn tell(self, host: &str, disk: &mut Disk, earlier: &Disk, truth: &Truth) {
        let hex = |id: u64| format!("{id:x}");
        let mut record: Value = serde_json::from_str(disk.text(RECORD).unwrap()).unwrap();
        let real = sha256(&tls::certificates(disk.text(CA_FILE).unwrap())[0]);
        let ids: Vec<String> = truth.replica.members.iter().map(|member| hex(member.id)).collect();
        let own = disk.data("/var/lib/etcd/member").map_or(ids[0].clone(), |data| hex(data.member));
        let others: Vec<&String> = ids.iter().filter(|id| **id != own).collect();
        let cluster = &mut record["clusters"]["etcd"];
        match self {
            Self::Stale | Self::StaleRecord => {
                let paths = [RECORD].into_iter().chain((self == Self::Stale).then_some(parent(CA_FILE)));
                return paths.for_each(|path| disk.copy_from(earlier, path, path));
            }
            Self::Superseded => cluster["superseded"] = json!([hex(truth.id)]),
            Self::Evicted => cluster["evicted"] = json!(others),
            Self::RetiredCa => record["retired_cas"] = json!([real]),
            Self::ForeignCa => drop(plant_ca(disk, "ca")),
            Self::ReplacedCa => {
                plant_ca(disk, "ca");
                record["retired_cas"] = json!([real]);
            }
            Self::Restore => {
                let founder = json!({"host": host, "name": "etcd1", "peer_url": truth.replica.members[0].peer_url});
                cluster["rebuild"] = json!({
                    "command": "restore", "again": "etcdform restore lost.db", "snapshot": "lost.db",
                    "sha256": "ab".repeat(32), "founding": {"token": "other", "founders": [founder]},
                    "version": "3.6.18", "revision": 1_000_000, "replaces": [hex(truth.id)],
                });
            }
            Self::Recovery => {
                cluster["rebuild"] = json!({
                    "command": "recover", "again": "etcdform recover", "cluster": hex(truth.id),
                    "survivor": host, "member": own, "evicts": others,
                });
            }
            Self::Rotation => {
                let to = plant_ca(disk, "ca-next");
                record["operation"] = json!({"command": "rotate-ca", "to": to, "chain": "", "stage": "dropping"});
            }
            Self::Upgrade => {
                record["operation"] = json!({"command": "change-version", "direction": "up", "to": "3.7.1", "via": []});
            }
            Self::OtherCluster => cluster["id"] = json!("abcdef0123456789"),
            Self::OtherInstallation => record["installation"] = json!("0badc0de0bad"),
        }
        overwrite(disk, RECORD, &record.to_string());
    }
}

/// Keeps the file's owner and mode.
fn overwrite(disk: &mut Disk, path: &str, text: &str) {
    let before = disk.node(path).cloned();
    let node = disk.write(path, text);
    if let Some(before) = before {
        (node.owner, node.group, node.mode) = (before.owner, before.group, before.mode);
    }
}

/// Returns its fingerprint.
fn plant_ca(disk: &mut Disk, stem: &str) -> String {
    let (key, mut settings) = (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::default());
    settings.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let ca = settings.self_signed(&key).unwrap();
    overwrite(disk, &format!("{}/{stem}.pem", parent(CA_FILE)), &ca.pem());
    overwrite(disk, &format!("{}/{stem}-key.pem", parent(CA_FILE)), &key.serialize_pem());
    sha256(ca.der())
}
