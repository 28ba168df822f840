//! kubeadm's certificates for etcd, checked with OpenSSL.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::fixture::{Cluster, PKI};
use super::interruption::{A_RESTART_BEGINS, kill_then_cut_power};
use crate::certs_support::{ClientFiles, first_certificate};
use crate::lab::{ETCD, Host, Outcome, quote};

const PAIRS: [&str; 4] = ["etcd/server", "etcd/peer", "etcd/healthcheck-client", "apiserver-etcd-client"];

fn ca_of(host: &Host) -> String {
    host.read(&format!("{PKI}/etcd/ca.crt"))
}

fn files_of(host: &Host, pair: &str) -> ClientFiles {
    let file = |name: &str| host.path(&format!("{PKI}/{name}"));
    ClientFiles {
        ca: file("etcd/ca.crt"),
        certificate: file(&format!("{pair}.crt")),
        key: file(&format!("{pair}.key")),
    }
}

fn leaves(cluster: &Cluster) -> Vec<PathBuf> {
    cluster.members().iter().flat_map(|member| PAIRS.map(|pair| files_of(&member.host, pair).certificate)).collect()
}

fn is_signed_by(leaf: &Path, ca: &Path) -> bool {
    let mut verify = Command::new("openssl");
    Outcome::of(verify.args(["verify", "-partial_chain", "-no-CApath", "-CAfile"]).arg(ca).arg(leaf)).ok()
}

/// What a rotation must leave as it is: Kubernetes' own certificates, and the pairs' names and modes.
fn constants(cluster: &Cluster) -> Vec<String> {
    let others = format!("find {PKI} -maxdepth 1 -type f ! -name '*etcd*' -exec sha256sum {{}} + | sort");
    let mut found = Vec::new();
    for host in cluster.members().into_iter().map(|member| member.host) {
        found.push(host.sh(&others));
        found.extend(PAIRS.map(|pair| first_certificate(&host.read(&format!("{PKI}/{pair}.crt"))).common_name));
        assert_eq!(
            host.sh(&format!("find {PKI} -name '*.key' ! '(' -perm 600 -user root ')'")),
            "",
            "on {}",
            host.name
        );
    }
    found
}

pub fn an_issued_pair_is_accepted(cluster: &mut Cluster) {
    cluster.lab.run("certs issue reader --out out").succeeds();
    let issued = ClientFiles::in_folder(&cluster.lab.home().join("out"), "reader");
    for member in cluster.members() {
        issued.handshake(&member.host.member(ETCD)).succeeds();
    }
}

pub fn a_lost_certificate_is_named_and_issued_again(cluster: &mut Cluster) {
    let (lab, host, peer) = (&cluster.lab, cluster.lab.host(3), format!("{PKI}/etcd/peer.crt"));
    let mend = |words: &str| {
        lab.run("status").exits(4).says(&peer).says(words);
        lab.converge("apply");
    };
    let self_sign = |key: &rcgen::KeyPair| {
        let pem = rcgen::CertificateParams::new([host.ip.to_string()]).unwrap().self_signed(key).unwrap().pem();
        host.sh(&format!("printf %s {} >{peer}", quote(&pem)));
    };
    host.sh(&format!("rm {peer}"));
    mend("is missing on node3");
    let key = rcgen::KeyPair::from_pem(&host.read(&format!("{PKI}/etcd/peer.key"))).unwrap();
    self_sign(&key);
    mend("is not from a CA");
    // The repair has made a new key.
    self_sign(&key);
    mend("is not the key of");
    cluster.assert_healthy();
}

pub fn leaves_are_rotated(cluster: &mut Cluster) {
    let serial = |leaf: &Path| first_certificate(&std::fs::read_to_string(leaf).unwrap()).serial;
    let (ca, before) = (ca_of(&cluster.lab.host(1)), constants(cluster));
    let serials: Vec<_> = leaves(cluster).iter().map(|leaf| serial(leaf)).collect();

    cluster.lab.converge("certs rotate");

    cluster.assert_healthy();
    for (leaf, old) in leaves(cluster).iter().zip(serials) {
        assert_ne!(serial(leaf), old, "{leaf:?}");
    }
    for host in cluster.members().into_iter().map(|member| member.host) {
        let served = files_of(&host, "apiserver-etcd-client").handshake(&host.member(ETCD)).succeeds();
        assert_eq!(first_certificate(&served.stdout).serial, serial(&files_of(&host, "etcd/server").certificate));
        assert_eq!(ca_of(&host), ca);
    }
    assert_eq!(constants(cluster), before);
}

fn rotate_ca_with(cluster: &Cluster, rotate: impl FnOnce(&str)) {
    let (lab, first, before) = (&cluster.lab, cluster.lab.host(1), constants(cluster));
    let old = files_of(&first, "apiserver-etcd-client").kept(lab);
    let api_pids: Vec<_> = cluster.api_servers().iter().map(|server| server.pid()).collect();

    rotate("certs rotate --ca");

    cluster.assert_healthy();
    let new = files_of(&first, "apiserver-etcd-client");
    for leaf in leaves(cluster) {
        assert!(is_signed_by(&leaf, &new.ca) && !is_signed_by(&leaf, &old.ca), "{leaf:?}");
    }
    for host in cluster.members().into_iter().map(|member| member.host) {
        assert_eq!(ca_of(&host), ca_of(&first));
        new.handshake(&host.member(ETCD)).succeeds();
        ClientFiles { ca: new.ca.clone(), ..old.clone() }.handshake(&host.member(ETCD)).exits(1).says("alert");
    }
    for (server, pid) in cluster.api_servers().iter().zip(api_pids) {
        assert_ne!(server.pid(), pid, "the API server on {} has not read the new CA", server.host.name);
    }
    assert_eq!(constants(cluster), before);
    lab.run("certs status").succeeds();
    lab.run("plan --exit-code").succeeds();
}

pub fn the_ca_is_rotated_without_a_pause(cluster: &mut Cluster) {
    rotate_ca_with(cluster, |line| drop(cluster.lab.perform(line)));
}

pub fn an_interrupted_ca_rotation_is_finished(cluster: &mut Cluster) {
    rotate_ca_with(cluster, |line| {
        let mut line = line.to_owned();
        if cluster.api_servers().is_empty() {
            cluster.lab.run(&format!("{line} --yes")).exits(5).says("copy etcd/ca.crt");
            line += " --clients-reloaded";
        }
        kill_then_cut_power(&cluster.lab, &line, A_RESTART_BEGINS, A_RESTART_BEGINS);
    });
}
