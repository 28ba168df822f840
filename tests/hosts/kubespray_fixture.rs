//! A cluster laid out as Kubespray leaves one, made without etcdform and without Ansible.

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    PKCS_RSA_SHA256, RsaKeySize,
};
use time::{Duration, OffsetDateTime};

use crate::lab::assets::ON_HOST;
use crate::lab::{CERT_DIR, Cluster, ETCD, EVENTS, Host, Lab, V3_6};

/// Where older releases of Kubespray had the events cluster serve its clients.
pub const OLD_EVENTS_PORT: u16 = 2381;
/// Holds hard links to the CA and the host's node pair: `ca_cert.crt`, `cert.crt` and `key.pem`.
pub const CALICO_DIR: &str = "/etc/calico/certs";
pub const SYSTEM_TRUST: &str = "/usr/local/share/ca-certificates/etcd-ca.crt";
pub const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

const MEMBERS: [u8; 3] = [1, 2, 3];
const WORKER: u8 = 4;

/// Both clusters running on `node1` to `node3`, which are also the control plane, and the worker `node4`.
///
/// Every member holds every host's keys as real files, and every API server's manifest names `node-node1.pem`.
/// Members are named for their hosts, `etcd-node1` and so on, which the inventory does not say.
pub fn kubespray_cluster() -> Lab {
    let mut lab = Lab::new(WORKER);
    lab.inventory.members(&MEMBERS).group("kube_control_plane", &MEMBERS).group("kube_node", &[WORKER]);
    lab.inventory.set("kube_network_plugin", "calico").set("calico_datastore", "etcd").unset("etcd_version");

    let (key, mut ca) = (rsa_key(), lasting("etcd-ca", Vec::new()));
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = ca.self_signed(&key).unwrap().pem();
    for host in lab.hosts() {
        host.sh(&format!("useradd -r -U -s /sbin/nologin etcd; mkdir -p {CERT_DIR} {CALICO_DIR}"));
        host.write(&format!("{CERT_DIR}/ca.pem"), &ca);
        host.write(SYSTEM_TRUST, &ca);
        if host.number != WORKER {
            host.write(&format!("{CERT_DIR}/ca-key.pem"), key.serialize_pem());
            host.write(API_SERVER_MANIFEST, manifest(&lab));
        }
    }
    run_etcd_role(&lab, "new");
    for host in lab.hosts() {
        let name = &host.name;
        host.sh(&format!(
            "cd {CERT_DIR}; ln ca.pem {CALICO_DIR}/ca_cert.crt; ln node-{name}.pem {CALICO_DIR}/cert.crt; \
             ln node-{name}-key.pem {CALICO_DIR}/key.pem; chmod 640 {CALICO_DIR}/*"
        ));
    }
    for member in lab.all_members() {
        member.systemctl("enable --quiet");
        member.systemctl("start --no-block");
    }
    lab.assert_healthy();
    lab
}

/// What a later run of Kubespray does to the files: new leaves from the same CA, and its own programs and units.
/// It restarts nothing.
pub fn overwrite(lab: &Lab) {
    run_etcd_role(lab, "existing");
}

fn run_etcd_role(lab: &Lab, state: &str) {
    issue_leaves(lab);
    for host in MEMBERS.map(|number| lab.host(number)) {
        for cluster in [ETCD, EVENTS] {
            host.write(&format!("/etc/{}.env", cluster.name), settings(lab, &host, cluster, state));
            host.write(&format!("/etc/systemd/system/{}.service", cluster.name), unit(cluster));
        }
        host.sh(&format!(
            "cp --remove-destination {ON_HOST}/etcd/v{V3_6}/bin/* /usr/local/bin/; chmod 640 /etc/etcd*.env; \
             systemctl daemon-reload"
        ));
    }
}

fn issue_leaves(lab: &Lab) {
    let read = |name: &str| lab.host(1).read(&format!("{CERT_DIR}/{name}"));
    let issuer = Issuer::from_ca_cert_pem(&read("ca.pem"), KeyPair::from_pem(&read("ca-key.pem")).unwrap()).unwrap();
    let members = MEMBERS.map(|number| lab.host(number));
    let usual = ["localhost", "127.0.0.1", "::1", "etcd", "etcd.kube-system", "etcd.kube-system.svc"];
    let mut names: Vec<String> = usual.map(String::from).into();
    names.push("etcd.kube-system.svc.cluster.local".into());
    names.extend(members.iter().flat_map(|host| [host.name.clone(), host.ip.to_string()]));

    for owner in lab.hosts() {
        let is_member = owner.number != WORKER;
        for role in if is_member { &["member", "admin", "node"][..] } else { &["node"] } {
            let (key, mut leaf) = (rsa_key(), lasting(&format!("etcd-{role}-{}", owner.name), names.clone()));
            leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
            let certificate = leaf.signed_by(&key, &issuer).unwrap().pem();
            for holder in members.iter().chain((!is_member).then_some(&owner)) {
                for (ending, text) in [(".pem", certificate.clone()), ("-key.pem", key.serialize_pem())] {
                    let path = format!("{CERT_DIR}/{role}-{}{ending}", owner.name);
                    // Replaced, not written through: links to the old file keep the old contents.
                    let _ = std::fs::remove_file(holder.path(&path));
                    holder.write(&path, text);
                }
            }
        }
    }
    for host in lab.hosts() {
        // The first member keeps the files as OpenSSL made them, and a worker gets them from there in an archive.
        let files = match host.number {
            1 | WORKER => "chown root:root *; chmod 644 *; chmod 600 *-key.pem",
            _ => "chown etcd:root *; chmod 640 *",
        };
        host.sh(&format!("cd {CERT_DIR}; {files}; chown etcd:root . ..; chmod 700 . .."));
    }
}

fn rsa_key() -> KeyPair {
    KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_2048).unwrap()
}

fn lasting(common_name: &str, names: Vec<String>) -> CertificateParams {
    let mut certificate = CertificateParams::new(names).unwrap();
    certificate.distinguished_name = DistinguishedName::new();
    certificate.distinguished_name.push(DnType::CommonName, common_name);
    certificate.not_before = OffsetDateTime::now_utc() - Duration::hours(1);
    certificate.not_after = certificate.not_before + Duration::days(36_500);
    certificate
}

fn client_port(cluster: Cluster) -> u16 {
    if cluster == EVENTS { OLD_EVENTS_PORT } else { cluster.client_port }
}

/// The members' client URLs, in order.
pub fn client_urls(lab: &Lab, cluster: Cluster) -> [String; 3] {
    MEMBERS.map(|number| format!("https://{}:{}", lab.host(number).ip, client_port(cluster)))
}

fn settings(lab: &Lab, host: &Host, cluster: Cluster, state: &str) -> String {
    let name = |host: &Host| format!("etcd-{}{}", host.name, cluster.name.trim_start_matches("etcd"));
    let peer_url = |host: &Host| format!("https://{}:{}", host.ip, cluster.peer_port);
    let everyone = MEMBERS.map(|number| lab.host(number)).map(|host| format!("{}={}", name(&host), peer_url(&host)));
    let (port, own) = (client_port(cluster), format!("{CERT_DIR}/member-{}", host.name));
    let mut values = vec![
        ("NAME", name(host)),
        ("DATA_DIR", format!("/var/lib/{}", cluster.name)),
        ("LISTEN_CLIENT_URLS", format!("https://{}:{port},https://127.0.0.1:{port}", host.ip)),
        ("ADVERTISE_CLIENT_URLS", format!("https://{}:{port}", host.ip)),
        ("LISTEN_PEER_URLS", peer_url(host)),
        ("INITIAL_ADVERTISE_PEER_URLS", peer_url(host)),
        ("INITIAL_CLUSTER", everyone.join(",")),
        ("INITIAL_CLUSTER_STATE", state.into()),
        ("INITIAL_CLUSTER_TOKEN", format!("k8s_{}", cluster.name)),
        ("PROXY", "off".into()),
        ("HEARTBEAT_INTERVAL", "250".into()),
        ("ELECTION_TIMEOUT", "1500".into()),
    ];
    let tls = [
        (["TRUSTED_CA_FILE", "PEER_TRUSTED_CA_FILE"], format!("{CERT_DIR}/ca.pem")),
        (["CERT_FILE", "PEER_CERT_FILE"], format!("{own}.pem")),
        (["KEY_FILE", "PEER_KEY_FILE"], format!("{own}-key.pem")),
        (["CLIENT_CERT_AUTH", "PEER_CLIENT_CERT_AUTH"], "True".into()),
    ];
    values.extend(tls.iter().flat_map(|(names, value)| names.map(|name| (name, value.clone()))));
    values.iter().map(|(name, value)| format!("ETCD_{name}={value}\n")).collect()
}

fn unit(cluster: Cluster) -> String {
    format!(
        "[Unit]\nDescription={0}\n\n[Service]\nUser=root\nType=notify\nNotifyAccess=all\nEnvironmentFile=/etc/{0}.env\n\
         ExecStart=/usr/local/bin/etcd\nRestart=always\nRestartSec=10\n\n[Install]\nWantedBy=multi-user.target\n",
        cluster.name
    )
}

/// kubeadm gives every control-plane host the paths of the first one's pair.
fn manifest(lab: &Lab) -> String {
    let flags = [
        format!("servers={}", client_urls(lab, ETCD).join(",")),
        format!("servers-overrides=/events#{}", client_urls(lab, EVENTS).join(";")),
        format!("cafile={CERT_DIR}/ca.pem"),
        format!("certfile={CERT_DIR}/node-node1.pem"),
        format!("keyfile={CERT_DIR}/node-node1-key.pem"),
    ];
    let flags: String = flags.iter().map(|flag| format!("    - --etcd-{flag}\n")).collect();
    format!("spec:\n  containers:\n  - command:\n    - kube-apiserver\n{flags}")
}
