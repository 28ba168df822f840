//! Certificates made and checked without etcdform: by rcgen where dates matter, and otherwise by OpenSSL.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair};
use time::{Duration, OffsetDateTime};

use crate::lab::{CERT_DIR, Host, Lab, Member, Outcome, V3_6, assets, wait_until};

/// Three members, and a fourth host that is only a client.
pub fn with_a_client_host() -> Lab {
    let mut lab = Lab::new(4);
    lab.inventory.members(&[1, 2, 3]).group("etcd_clients", &[4]);
    lab
}

/// A file in the certificate folder.
pub fn pem(stem: &str) -> String {
    format!("{CERT_DIR}/{stem}.pem")
}

#[derive(Debug, PartialEq)]
pub struct Seen {
    pub serial: String,
    pub common_name: String,
    pub public_key: Vec<u8>,
}

/// The first certificate in a text.
pub fn first_certificate(text: &str) -> Seen {
    let start = text.find("-----BEGIN CERTIFICATE").unwrap();
    let (_, block) = x509_parser::pem::parse_x509_pem(&text.as_bytes()[start..]).unwrap();
    let x509 = block.parse_x509().unwrap();
    Seen {
        serial: hex::encode_upper(x509.serial.to_bytes_be()),
        common_name: x509.subject().iter_common_name().next().unwrap().as_str().unwrap().to_owned(),
        public_key: x509.public_key().raw.to_vec(),
    }
}

pub fn on_disk(host: &Host, role: &str) -> Seen {
    first_certificate(&host.read(&pem(&format!("{role}-{}", host.name))))
}

/// A client's files on the workstation.
#[derive(Clone)]
pub struct ClientFiles {
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl ClientFiles {
    pub fn in_folder(folder: &Path, name: &str) -> Self {
        let file = |stem: &str| folder.join(format!("{stem}.pem"));
        Self { ca: file("ca"), certificate: file(name), key: file(&format!("{name}-key")) }
    }

    /// The first host's admin pair and CA, whatever they are at the time of use.
    pub fn current(lab: &Lab) -> Self {
        Self::in_folder(&lab.host(1).path(CERT_DIR), "admin-node1")
    }

    /// A copy that no rotation touches.
    pub fn kept(&self, lab: &Lab) -> Self {
        let keep = |name: &str, path: &Path| lab.write(&format!("kept/{name}"), fs::read(path).unwrap());
        Self { ca: keep("ca", &self.ca), certificate: keep("cert", &self.certificate), key: keep("key", &self.key) }
    }

    pub fn handshake(&self, member: &Member) -> Outcome {
        self.handshake_with(member, &member.client_url())
    }

    pub fn handshake_at(&self, member: &Member, port: u16) -> Outcome {
        self.handshake_with(member, &format!("{}:{port}", member.host.ip))
    }

    /// In TLS 1.2, where a refusal of the client is part of the handshake.
    fn handshake_with(&self, member: &Member, url: &str) -> Outcome {
        let ip = member.host.ip;
        let mut command = Command::new("timeout");
        command.args(["60", "openssl", "s_client", "-tls1_2", "-verify_return_error", "-partial_chain"]);
        command
            .args(["-connect", url.trim_start_matches("https://"), "-verify_ip", &ip.to_string(), "-CAfile"])
            .arg(&self.ca);
        command
            .arg("-cert")
            .arg(&self.certificate)
            .arg("-cert_chain")
            .arg(&self.certificate)
            .arg("-key")
            .arg(&self.key);
        Outcome::of(&mut command)
    }

    #[track_caller]
    pub fn assert_accepted(&self, lab: &Lab) {
        for member in lab.all_members() {
            self.handshake(&member).succeeds();
        }
    }

    /// The members' own CA is used to check them, so that only their verdict on this client counts.
    #[track_caller]
    pub fn assert_refused(&self, lab: &Lab) {
        let trusting = Self { ca: Self::current(lab).ca, ..self.clone() };
        for member in lab.all_members() {
            trusting.handshake(&member).exits(1).says("alert");
        }
    }

    /// etcd looks at its list only after the handshake, and then closes the connection in silence.
    #[track_caller]
    pub fn assert_revoked(&self, lab: &Lab) {
        for member in lab.all_members() {
            let refusals = || member.journal().matches("revoked").count();
            let before = refusals();
            self.handshake(&member);
            wait_until(&format!("{member} refuses {}", self.certificate.display()), || refusals() > before);
        }
    }

    #[track_caller]
    pub fn assert_served(&self, lab: &Lab) {
        for member in lab.all_members() {
            self.etcdctl(&member, "member list").succeeds();
        }
    }

    /// The lab's etcdctl on this machine, so from outside the inventory.
    pub fn etcdctl_command(&self, member: &Member, arguments: &str) -> Command {
        let mut command = Command::new(assets::etcd_folder(V3_6).join("bin/etcdctl"));
        command.env_clear().args(["--endpoints", &member.client_url(), "--command-timeout=30s", "--dial-timeout=30s"]);
        command.arg("--cacert").arg(&self.ca).arg("--cert").arg(&self.certificate).arg("--key").arg(&self.key);
        command.args(shlex::split(arguments).unwrap());
        command
    }

    pub fn etcdctl(&self, member: &Member, arguments: &str) -> Outcome {
        Outcome::of(&mut self.etcdctl_command(member, arguments))
    }
}

/// Asserts the owner and mode of every TLS file, and that only members hold a CA's key.
#[track_caller]
pub fn assert_permissions(lab: &Lab, group: &str) {
    for host in lab.hosts() {
        assert_eq!(host.permissions(CERT_DIR), "root:root 755");
        let is_member = lab.inventory.hosts_in("etcd").contains(&host.number);
        for line in host.sh(&format!("cd {CERT_DIR}; stat -L -c '%n %U:%G %a' *")).lines() {
            let (name, found) = line.split_once(' ').unwrap();
            let wanted = match name {
                "ca-key.pem" | "ca-next-key.pem" if is_member => "root:root 600".to_owned(),
                "ca-key.pem" | "ca-next-key.pem" => panic!("{} holds {name}", host.name),
                "ca-next.pem" => "root:root 644".to_owned(),
                _ if !name.ends_with("-key.pem") => format!("root:{group} 644"),
                _ if name.starts_with("node-") => format!("root:{group} 640"),
                _ => "etcd:root 640".to_owned(),
            };
            assert_eq!(found, wanted, "{name} on {}", host.name);
        }
    }
}

/// A line from the middle of each private key on the hosts.
pub fn key_fragments(lab: &Lab) -> Vec<String> {
    let script = format!("for key in {CERT_DIR}/*-key.pem; do head -n 3 $key | tail -n 1; done");
    lab.hosts().iter().flat_map(|host| host.sh(&script).lines().map(str::to_owned).collect::<Vec<_>>()).collect()
}

#[track_caller]
pub fn assert_tells_none(outcome: &Outcome, secrets: &[String]) {
    for secret in secrets {
        assert!(!outcome.mentions(secret), "a secret is in the output of {outcome}");
    }
}

/// A CA that signs with any dates.
pub struct DatedCa {
    pub certificate: String,
    pub key: String,
}

fn lasting(days: i64, common_name: &str, names: Vec<String>) -> CertificateParams {
    let mut params = CertificateParams::new(names).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::now_utc() - Duration::days(400);
    params.not_after = OffsetDateTime::now_utc() + Duration::days(days) + Duration::hours(12);
    params
}

impl DatedCa {
    /// With a negative number of days it has expired.
    pub fn new(name: &str, days: i64) -> Self {
        let (key, mut params) = (KeyPair::generate().unwrap(), lasting(days, name, Vec::new()));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { certificate: params.self_signed(&key).unwrap().pem(), key: key.serialize_pem() }
    }

    pub fn of(host: &Host) -> Self {
        Self { certificate: host.read(&pem("ca")), key: host.read(&pem("ca-key")) }
    }

    /// A certificate and its key. Its common name is `site-ROLE`, and it covers only the host's address and loopback.
    pub fn sign(&self, host: &Host, role: &str, days: i64) -> (String, String) {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key).unwrap()).unwrap();
        let (key, mut params) = (
            KeyPair::generate().unwrap(),
            lasting(days, &format!("site-{role}"), vec![host.ip.to_string(), "127.0.0.1".into()]),
        );
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        (params.signed_by(&key, &issuer).unwrap().pem(), key.serialize_pem())
    }

    /// Replaces a host's pair.
    pub fn plant(&self, host: &Host, role: &str, days: i64) {
        let ((certificate, key), stem) = (self.sign(host, role, days), format!("{role}-{}", host.name));
        host.write(&pem(&format!("{stem}-key")), key);
        host.write(&pem(&stem), certificate);
    }

    /// Replaces every pair on every host.
    pub fn plant_everywhere(&self, lab: &Lab, days: i64) {
        for host in lab.hosts() {
            for role in ["member", "admin", "node"] {
                if host.exists(&pem(&format!("{role}-{}", host.name))) {
                    self.plant(&host, role, days);
                }
            }
        }
    }

    /// Becomes the hosts' CA, in their files.
    pub fn take_over(&self, lab: &Lab) {
        for host in lab.hosts() {
            host.write(&pem("ca"), &self.certificate);
            if host.exists(&pem("ca-key")) {
                host.write(&pem("ca-key"), &self.key);
            }
        }
    }
}

/// Fills the workstation's folder `name` with an RSA intermediate CA, as a company's PKI hands it out.
/// The root is made on first use. Both subjects repeat an attribute, and the key is in PKCS#1.
pub fn company_intermediate(lab: &Lab, name: &str, root: &str, constraints: &str) {
    let script = format!(
        "[ -e {root}.pem ] || openssl req -x509 -newkey rsa:2048 -nodes -keyout {root}.key -out {root}.pem -days 900 \
           -subj /DC=com/DC=example/CN={root}
         mkdir {name}; openssl genrsa -traditional -out {name}/ca-key.pem 2048
         printf 'basicConstraints=critical,{constraints}\\nkeyUsage=keyCertSign\\n' >extensions
         openssl req -new -key {name}/ca-key.pem -subj /DC=com/DC=example/CN={name} |
           openssl x509 -req -CA {root}.pem -CAkey {root}.key -CAcreateserial -days 800 -extfile extensions >{name}/ca.pem
         cat {root}.pem >>{name}/ca.pem"
    );
    Outcome::of(Command::new("sh").args(["-ec", &script]).current_dir(lab.home())).succeeds();
}

/// The lab's load connects from outside the inventory, so a rotation beside it needs `--clients-reloaded`. That begins no
/// new one within a day of the last.
pub fn let_a_day_pass(lab: &Lab) {
    const RECORD: &str = "/var/lib/etcdform/record.json";
    for host in lab.hosts().iter().filter(|host| host.is_on() && host.exists(RECORD)) {
        let mut record: serde_json::Value = serde_json::from_str(&host.read(RECORD)).unwrap();
        if let Some(ended) = record["ca_rotated_at"].as_i64() {
            record["ca_rotated_at"] = (ended - 24 * 60 * 60).into();
            host.write(RECORD, serde_json::to_string_pretty(&record).unwrap() + "\n");
        }
    }
}
