//! Inventories that leave the certificates, or the services, to someone else.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::lab::{CERT_DIR, Host, Lab};

fn site_ca(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn install_site_certificates(host: &Host, ca: &CertifiedIssuer<KeyPair>) {
    host.write(&format!("{CERT_DIR}/ca.pem"), ca.pem());
    for role in ["member", "admin"] {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([host.ip.to_string(), "127.0.0.1".into(), host.name.clone()]).unwrap();
        host.write(&format!("{CERT_DIR}/{role}-{}.pem", host.name), params.signed_by(&key, ca).unwrap().pem());
        host.write(&format!("{CERT_DIR}/{role}-{}-key.pem", host.name), key.serialize_pem());
    }
    // Not the owners and modes that etcdform would choose.
    host.sh(&format!("useradd --system etcd; chown etcd:etcd {CERT_DIR}/*; chmod 400 {CERT_DIR}/*"));
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_sites_own_certificates_are_used_and_never_written() {
    let mut lab = Lab::new(3);
    lab.inventory.set("cert_management", "none");
    lab.unchanged_by(|| lab.run("apply").exits(3).says(CERT_DIR));

    let ca = site_ca("site");
    lab.hosts().iter().for_each(|host| install_site_certificates(host, &ca));
    let certificates = lab.fingerprint().only(CERT_DIR);
    lab.converge("apply");
    lab.assert_healthy();
    certificates.assert_same(&lab.fingerprint().only(CERT_DIR));

    lab.hosts().iter().for_each(|host| drop(host.sh(&format!("touch {CERT_DIR}/*"))));
    lab.unchanged_by(|| lab.converge("apply"));

    // etcd reads its CA file only as it starts.
    let bundle = ca.pem() + &site_ca("next").pem();
    lab.hosts().iter().for_each(|host| host.write(&format!("{CERT_DIR}/ca.pem"), &bundle));
    let (certificates, pids) = (lab.fingerprint().only(CERT_DIR), lab.pids());
    lab.converge("apply");
    assert!(lab.pids().iter().zip(pids).all(|(now, before)| *now != before));
    certificates.assert_same(&lab.fingerprint().only(CERT_DIR));
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn without_cluster_setup_only_certificates_are_managed() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_cluster_setup", false).set("etcd_events_cluster_setup", false);
    lab.converge("apply");
    for host in lab.hosts() {
        assert!(host.exists(&format!("{CERT_DIR}/member-{}-key.pem", host.name)));
        assert_eq!(host.sh("find /etc/systemd /etc/*.env /var/lib/etcd /usr/local/bin -name '*etcd*' || true"), "");
    }

    let certificates = lab.fingerprint().only(".pem");
    lab.inventory.unset("etcd_cluster_setup").unset("etcd_events_cluster_setup");
    lab.converge("apply");
    lab.assert_healthy();
    certificates.assert_same(&lab.fingerprint().only(".pem"));

    lab.inventory.set("etcd_cluster_setup", false).set("etcd_events_cluster_setup", false).set("etcd_max_wals", 7);
    let admin = format!("{CERT_DIR}/admin-node2.pem");
    let services = |lab: &Lab| lab.fingerprint().without("/etc/ssl").without("etcdform");
    let (before, pids) = (services(&lab), lab.pids());
    lab.host(2).sh(&format!("rm {admin}"));
    lab.converge("apply");
    assert!(lab.host(2).exists(&admin));
    before.assert_same(&services(&lab));
    assert_eq!(lab.pids(), pids);
}
