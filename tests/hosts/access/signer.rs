//! `etcd_cert_signer`, with cfssl, and the root above its CA.

use std::fs;

use serde_json::json;

use super::{codes, issued};
use crate::certs_support::{ClientFiles, company_intermediate, on_disk, pem};
use crate::lab::{ETCD, Lab, assets, have};

/// Makes the intermediate CA `name`, whose key only cfssl has, the inventory's.
pub fn use_cfssl(lab: &mut Lab, name: &str) {
    if !lab.home().join(name).exists() {
        company_intermediate(lab, name, "root", "CA:TRUE");
        fs::rename(lab.home().join(name).join("ca-key.pem"), lab.home().join(format!("{name}.key"))).unwrap();
        let chain = fs::read_to_string(lab.home().join(name).join("ca.pem")).unwrap();
        lab.write(&format!("{name}.crt"), chain.split_inclusive("END CERTIFICATE-----\n").next().unwrap());
    }
    let profile =
        |usages: &[&str]| json!({"expiry": "2160h", "usages": ([&["signing", "key encipherment"], usages].concat())});
    let profiles = json!({"member": profile(&["client auth", "server auth"]), "client": profile(&["client auth"])});
    lab.write("cfssl.json", json!({"signing": {"default": {"expiry": "1h"}, "profiles": profiles}}).to_string());
    let tools = assets::home().join("tools/cfssl/bin");
    let signer = format!(
        "echo $ETCDFORM_CERT_NAME >>signed; {0}/cfssl sign -ca {name}.crt -ca-key {name}.key -config cfssl.json \
         -profile $ETCDFORM_CERT_USAGE - | {0}/cfssljson -stdout -bare",
        tools.display()
    );
    let folder = lab.home().join(name);
    lab.inventory.set("etcd_ca_dir", folder.to_str()).set("etcd_cert_signer", signer);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_signer_is_asked_only_to_sign_and_cannot_take_the_members_out() {
    if !have(&["cfssl"]) {
        return;
    }
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.inventory.set_on(1, "etcd_client_certificates", json!([{"name": "ledger", "common_name": false}]));
    use_cfssl(&mut lab, "first");
    lab.converge("apply");
    let signed = lab.home().join("signed");
    fs::remove_file(&signed).unwrap();
    lab.run("certs status").succeeds().says("89 days");
    for line in ["status", "certs rotate --dry-run", "certs issue a --out a --dry-run"] {
        lab.run(line).succeeds();
    }
    assert!(!signed.exists());
    let count_cas = |path: &str| lab.host(1).read(path).matches("BEGIN").count();
    assert_eq!([&pem("ca"), "/etc/ssl/etcd/clients/ledger/ca.pem"].map(count_cas), [1, 2]);

    let members = || [1, 2, 3].map(|host| on_disk(&lab.host(host), "member"));
    let before = members();
    let with_signer = |command: &str| {
        let extra = json!({"etcd_cert_signer": command}).to_string();
        lab.run(&format!("certs rotate -e {}", crate::lab::quote(&extra)))
    };
    with_signer("echo sealed >&2; exit 2").exits(1).says("sealed");
    let openssl = "openssl x509 -req -CA first/ca.pem -CAkey first.key -days 90 -copy_extensions copy";
    with_signer(&format!("{openssl} -subj /CN=root")).exits(1).says("common name");
    // Only etcd itself knows that it cannot use such a certificate.
    lab.write("odd", "1.2.3.4=critical,ASN1:NULL\n");
    with_signer(&format!("{openssl} -extfile odd")).exits(1).says("node1 has its earlier certificates back");
    assert_eq!(members(), before);
    lab.assert_healthy();

    lab.spawn("certs rotate").kill_at_line("check-served");
    lab.converge("certs rotate");
    assert!(members().iter().zip(&before).all(|(now, then)| now.public_key != then.public_key));
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_root_is_trusted_only_while_it_is_in_the_file_and_a_backup_keeps_the_revocations() {
    if !have(&["cfssl"]) {
        return;
    }
    let mut lab = Lab::new(1);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    use_cfssl(&mut lab, "sibling");
    use_cfssl(&mut lab, "first");
    lab.converge("apply");
    let (host, folder) = (lab.host(1), lab.home().join("first/ca.pem"));
    let (whole, own) = (fs::read_to_string(&folder).unwrap(), host.read(&pem("ca")));
    let stranger = ClientFiles::in_folder(&lab.home(), "stranger");
    let script = "openssl req -new -newkey rsa:2048 -nodes -keyout stranger-key.pem -subj /CN=stranger |
        openssl x509 -req -CA sibling/ca.pem -CAkey sibling.key -days 9 >stranger.pem; cat sibling/ca.pem >>stranger.pem";
    crate::lab::Outcome::of(std::process::Command::new("sh").args(["-ec", script]).current_dir(lab.home())).succeeds();
    let stranger = ClientFiles { ca: lab.home().join("root.pem"), ..stranger };
    stranger.assert_refused(&lab);

    // As the first releases left it.
    let trust_the_root = |lab: &Lab| {
        host.write(&pem("ca"), &whole);
        lab.run("apply --allow-downtime").succeeds().says("let in the clients of every CA under");
        stranger.assert_accepted(lab);
    };
    trust_the_root(&lab);
    assert!(codes(&lab, "doctor").contains("trusts-superior-ca"));
    fs::write(&folder, own).unwrap();
    lab.run("apply --allow-downtime").succeeds().says("clients are shut out if");
    stranger.assert_refused(&lab);

    fs::write(&folder, &whole).unwrap();
    trust_the_root(&lab);
    let old = issued(&lab, "old", "").kept(&lab);
    use_cfssl(&mut lab, "second");
    lab.converge("certs rotate --ca --clients-reloaded --allow-downtime");
    [&stranger, &old].iter().for_each(|files| files.assert_refused(&lab));

    let [leaked, kept] = ["leaked", "kept"].map(|name| issued(&lab, name, "--force"));
    lab.run("certs revoke leaked --yes").exits(3).says("--allow-downtime");
    lab.converge("certs revoke leaked --allow-downtime");
    host.member(ETCD).put("/kept", "yes");
    lab.run("backup create").succeeds();
    lab.run("reset --purge --yes").succeeds();
    lab.run("restore latest --yes").succeeds();
    assert_eq!(host.member(ETCD).get("/kept"), "yes");
    leaked.assert_revoked(&lab);
    kept.assert_served(&lab);
}
