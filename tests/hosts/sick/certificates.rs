//! CA files and keys that go wrong under a running member.

use super::{Ward, nobody, on_both_versions};
use crate::certs_support::pem;
use crate::lab::{ETCD, Lab};

on_both_versions!(a_bad_file_is_named_and_costs_no_member);

fn a_bad_file_is_named_and_costs_no_member(version: &str) {
    let ward = Ward::new(Lab::new(3), version);
    let (lab, host) = (&ward.lab, ward.lab.host(2));
    lab.converge("apply");
    ward.write(&host.member(ETCD));
    let (ca, key) = (pem("ca"), pem("ca-key"));
    let refuses = |cause: &str| drop(lab.unchanged_by(|| lab.run("restart --yes").exits(3).says(cause)));

    host.write(&ca, rcgen::generate_simple_self_signed(["stranger".to_owned()]).unwrap().cert.pem());
    refuses("on node2 is not the CA of the other members");
    ward.cure("certificate-unusable", || drop(host.sh(&format!("mv {ca} {key} /root/"))));

    host.write(&ca, "");
    refuses("on node2 holds no certificate");
    ward.cure("certificate-unusable", nobody);

    host.sh(&format!("cat {key} >>{ca}"));
    refuses("on node2 holds something besides certificates");
    ward.cure("certificate-unusable", nobody);

    host.sh(&format!("chown root: {0}; chmod 600 {0}", pem("member-node2-key")));
    refuses("the user etcd may not open");
    ward.cure("certificate-unusable", nobody);

    lab.perform("restart --limit node2");
    lab.assert_healthy();
}
