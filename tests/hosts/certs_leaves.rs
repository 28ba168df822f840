//! Inspecting, issuing and replacing leaf certificates, and coming back from their expiry.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::certs_support::*;
use crate::lab::{BOTH, CERT_DIR, Lab};

fn reported<'a>(status: &'a Value, host: usize, role: &str) -> &'a Value {
    status["hosts"][host - 1]["files"].as_array().unwrap().iter().find(|file| file["role"] == role).unwrap()
}

fn restart_everything(lab: &Lab) {
    lab.all_members().iter().for_each(|member| drop(member.systemctl("restart")));
}

#[test]
#[ignore = "needs root and test hosts"]
fn leaves_are_rotated_inspected_and_issued_without_a_restart() {
    let mut lab = with_a_client_host();
    lab.inventory.set("etcd_cert_group", "readers").set("etcd_client_reload_command", "echo reloaded >>/root/reloads");
    lab.inventory.set("etcd_tls_cipher_suites", json!(["TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"]));
    lab.converge("apply");
    let (load, pids, mut secrets) = (lab.load(), lab.pids(), key_fragments(&lab));
    let before = [on_disk(&lab.host(1), "member"), on_disk(&lab.host(2), "admin"), on_disk(&lab.host(4), "node")];

    let rotation = lab.perform("certs rotate -vv --diff");

    load.finish();
    assert_eq!(lab.pids(), pids);
    // One member tries its new certificates first, and all six are asked at the end.
    assert_eq!(rotation.hosts_that_did("check-served").len(), 1 + 6);
    let after = [on_disk(&lab.host(1), "member"), on_disk(&lab.host(2), "admin"), on_disk(&lab.host(4), "node")];
    assert!(before.iter().zip(&after).all(|(old, new)| old.serial != new.serial && old.public_key != new.public_key));
    assert_eq!(lab.host(4).read("/root/reloads").lines().count(), 2);
    assert_permissions(&lab, "readers");
    let status = lab.run("certs status -vv --json").succeeds();
    secrets.extend(key_fragments(&lab));
    assert_tells_none(&rotation, &secrets);
    assert_tells_none(&status, &secrets);
    for member in lab.all_members() {
        let served = first_certificate(&ClientFiles::current(&lab).handshake(&member).succeeds().stdout);
        assert_eq!(served, on_disk(&member.host, "member"));
        let cluster = BOTH.iter().position(|cluster| *cluster == member.cluster).unwrap();
        let host = &status.json()["hosts"][usize::from(member.host.number) - 1];
        assert_eq!(host["served"][cluster]["certificate"]["serial"], served.serial);
    }

    issuing_never_overwrites_unasked(&lab);
    issued_certificates_are_watched(&lab);
    only_faulty_leaves_are_reissued(&lab);
    a_disputed_ca_stops_everything(&lab);
}

fn issuing_never_overwrites_unasked(lab: &Lab) {
    let files = ClientFiles::in_folder(&lab.home().join("out"), "backup");
    lab.run("certs issue backup --out out --dry-run").succeeds().says("out/backup-key.pem");
    assert!(!lab.home().join("out").exists());
    let before = lab.fingerprint();
    let issued = lab.run("certs issue backup --out out --days 7 -vv --json").succeeds();
    // Its record is all that a member gets.
    let after = lab.fingerprint();
    before
        .clone()
        .only("/var/lib/etcdform/")
        .assert_same(&after.clone().only("/var/lib/etcdform/").without("/issued-"));
    before.without("/var/lib/etcdform").assert_same(&after.without("/var/lib/etcdform"));
    assert!(lab.host(1).sh("cat /var/lib/etcdform/issued-*.json").contains(r#""name": "backup""#));
    let key = fs::read_to_string(&files.key).unwrap();
    assert_tells_none(&issued, &[key.lines().nth(2).unwrap().to_owned()]);
    assert_eq!(issued.json()["certificate"]["days_left"], 7);
    assert_eq!(fs::metadata(&files.key).unwrap().permissions().mode() & 0o777, 0o600);
    files.assert_accepted(lab);

    lab.run("certs issue backup --out out").exits(3).says("backup-key.pem already exists");
    lab.run("certs issue second --out out").succeeds();
    let unnamed = lab.run("certs issue gateway --no-common-name --out out --json").succeeds().json();
    assert_eq!(unnamed["certificate"]["common_name"], "");
    ClientFiles::in_folder(&lab.home().join("out"), "gateway").assert_accepted(lab);
    lab.write("out/ca.pem", "someone else's");
    lab.run("certs issue third --out out").exits(3).says("ca.pem already exists");
    assert_eq!(fs::read_to_string(&files.key).unwrap(), key);
    lab.run("certs issue backup --out out --force").succeeds();
    assert_ne!(fs::read_to_string(&files.key).unwrap(), key);
    files.assert_accepted(lab);
}

fn issued_certificates_are_watched(lab: &Lab) {
    let status = lab.run("certs status --json").succeeds().json();
    let names: Vec<&Value> = status["issued"].as_array().unwrap().iter().map(|one| &one["name"]).collect();
    assert_eq!(names, ["backup", "backup", "gateway", "second"]);

    let aged = DatedCa::of(&lab.host(1)).sign(&lab.host(1), "patroni", 10).0;
    let record = json!({"name": "patroni", "certificate": aged}).to_string();
    lab.host(2).write(&format!("/var/lib/etcdform/issued-{}.json", first_certificate(&aged).serial), record);
    lab.run("certs status").exits(4).says("the certificate issued for patroni expires in 10 days");
    lab.run("certs issue patroni --out out --days 90").succeeds();
    lab.run("certs status").succeeds().says("patroni");
    lab.run("certs issue lasting --out out --days 90000").succeeds().says("until its CA expires");
}

fn only_faulty_leaves_are_reissued(lab: &Lab) {
    let ca = DatedCa::of(&lab.host(1));
    ca.plant(&lab.host(1), "member", 300);
    ca.plant(&lab.host(2), "admin", 10);
    lab.host(3).sh(&format!("cp {} {}", pem("member-node3-key"), pem("admin-node3-key")));
    DatedCa::new("stranger", 300).plant(&lab.host(4), "node", 300);

    let status = lab.run("certs status --json").exits(4).json();
    assert!(reported(&status, 1, "member")["problems"][0].as_str().unwrap().starts_with("lacks etcd"));
    assert_eq!(reported(&status, 2, "admin")["problems"], json!(["expires in 10 days"]));
    assert_eq!(reported(&status, 3, "admin")["problems"], json!(["does not match its key"]));
    assert_eq!(reported(&status, 4, "node")["problems"], json!(["not from a CA in ca.pem"]));

    assert_eq!(lab.converge("apply").hosts_that_did("issue"), ["node1", "node2", "node3", "node4"]);
    lab.run("certs status").succeeds().says("served by etcd-events");
    assert_eq!(on_disk(&lab.host(2), "admin").common_name, "site-admin");
    assert_eq!(on_disk(&lab.host(4), "node").common_name, "etcd-node-node4", "a stranger's word chose the user name");
}

fn a_disputed_ca_stops_everything(lab: &Lab) {
    lab.host(3).write(&pem("ca"), DatedCa::new("stranger", 300).certificate);
    lab.unchanged_by(|| {
        for (line, exit) in [("apply", 3), ("certs rotate", 3), ("certs rotate --ca -y", 3), ("certs status", 4)] {
            lab.run(line).exits(exit).says("disagree").says("node1, node2: OU=").says("node3: CN=stranger");
        }
    });
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_rotation_replaces_what_a_link_names_unless_that_is_anothers() {
    let mut lab = Lab::new(1);
    lab.inventory.set("etcd_events_cluster_enabled", false).group("etcd_clients", &[1]);
    lab.converge("apply");
    let host = lab.host(1);
    DatedCa::new("stranger", 300).plant(&host, "node", 300);
    host.sh(&format!(
        "cd {CERT_DIR}; mkdir '/srv/my tls' /etc/ssl/etcd/kept
         mv member-node1*.pem ../kept; ln -s ../kept/* .
         mv admin-node1*.pem node-node1*.pem '/srv/my tls'; ln -s '/srv/my tls'/* .
         chown nobody '/srv/my tls/admin-node1-key.pem'"
    ));
    // The lab reads a host's files from outside, where a link would lead elsewhere.
    let on_disk = |role: &str| first_certificate(&host.sh(&format!("cat {}", pem(&format!("{role}-node1")))));
    let before = ["member", "admin", "node"].map(on_disk);
    let is_link = |stem: &str| host.try_sh(&format!("test -L {}", pem(stem))).ok();

    lab.run("certs rotate --dry-run --json").succeeds().says("/srv/my tls/admin-node1.pem");
    lab.converge("certs rotate");

    let at = |path: &str| first_certificate(&host.read(path));
    assert_ne!(at("/etc/ssl/etcd/kept/member-node1.pem").public_key, before[0].public_key);
    assert_ne!(at("/srv/my tls/admin-node1.pem").public_key, before[1].public_key);
    assert!(["member-node1", "member-node1-key", "admin-node1", "admin-node1-key"].into_iter().all(is_link));
    assert_eq!(host.sh("stat -c '%U %a' '/srv/my tls/admin-node1-key.pem'"), "nobody 640");
    assert_eq!(at("/srv/my tls/node-node1.pem"), before[2]);
    assert!(!is_link("node-node1") && !is_link("node-node1-key"));
    lab.run("certs status").succeeds();

    // As a run leaves it that is killed between the key and the certificate.
    host.write("/srv/my tls/admin-node1-key.pem", DatedCa::new("any", 1).key);
    assert_eq!(lab.converge("apply").hosts_that_did("issue"), ["node1"]);
    assert!(is_link("admin-node1") && is_link("admin-node1-key"));
    lab.run("certs status").succeeds();

    // One file for two roles, and one for a certificate and its key.
    host.sh(&format!(
        "cd {CERT_DIR}; ln -sf member-node1.pem admin-node1.pem; ln -sf member-node1-key.pem admin-node1-key.pem
         cat node-node1.pem node-node1-key.pem >/srv/both.pem
         ln -sf /srv/both.pem node-node1.pem; ln -sf /srv/both.pem node-node1-key.pem"
    ));
    let both = host.read("/srv/both.pem");
    lab.converge("certs rotate");
    assert_eq!(host.read("/srv/both.pem"), both);
    assert_ne!(on_disk("admin"), on_disk("member"));

    // Half of another program's pair, and the whole of a server's.
    DatedCa::of(&host).plant(&host, "admin", 300);
    host.sh(&format!(
        "cd {CERT_DIR}; mkdir /srv/theirs; cp node-node1.pem /srv/theirs
         for file in node-node1-key.pem admin-node1*.pem; do mv $file /srv/theirs; ln -s /srv/theirs/$file .; done"
    ));
    let theirs = host.sh("sha256sum /srv/theirs/*");
    lab.converge("certs rotate");
    assert_eq!(host.sh("sha256sum /srv/theirs/*"), theirs);
    lab.run("certs status").succeeds();
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn the_clusters_come_back_from_expired_leaves_and_from_an_expired_ca() {
    let lab = with_a_client_host();
    lab.converge("apply");
    lab.all_members().iter().for_each(|member| member.put("kept", member.cluster.name));

    DatedCa::of(&lab.host(1)).plant_everywhere(&lab, -1);
    let status = lab.run("certs status --json").exits(4).json();
    assert_eq!(reported(&status, 4, "node")["problems"], json!(["expired"]));
    assert!(status["hosts"][0]["served"][0]["certificate"]["days_left"].as_i64().unwrap() < 0);
    restart_everything(&lab);
    let pids = lab.pids();
    lab.run("certs rotate").succeeds();
    lab.assert_healthy();
    assert_eq!(lab.pids(), pids);

    let expired = DatedCa::new("expired", -1);
    expired.take_over(&lab);
    expired.plant_everywhere(&lab, -1);
    restart_everything(&lab);
    lab.run("certs status").exits(4).says("certs rotate --ca --allow-downtime");
    lab.run("certs rotate").exits(3).says("the CA has expired");
    lab.run("certs rotate --ca --yes").exits(3).says("--allow-downtime");
    lab.run("certs rotate --ca --yes --allow-downtime").succeeds().says("clients must be restarted");

    lab.assert_healthy();
    lab.all_members().iter().for_each(|member| assert_eq!(member.get("kept"), member.cluster.name));
    assert_eq!(on_disk(&lab.host(4), "node").common_name, "site-node");
    assert_permissions(&lab, "root");
    lab.run("certs status").succeeds();
    lab.run("plan --exit-code").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_site_that_keeps_its_own_certificates_gets_a_restart_only_for_a_new_ca_file() {
    let mut lab = Lab::founded(3);
    lab.inventory.set("cert_management", "none");
    let (own, next) = (DatedCa::of(&lab.host(1)), DatedCa::new("next", 300));
    lab.hosts().iter().for_each(|host| drop(host.sh(&format!("rm {}", pem("ca-key")))));
    own.plant_everywhere(&lab, 300);
    lab.run("certs status").succeeds().says("site-member");
    lab.run("plan --exit-code").succeeds();
    lab.run("certs rotate").exits(2).says("cert_management: none");
    lab.run("certs issue backup --out out").exits(3).says("your own CA");

    lab.hosts().iter().for_each(|host| host.write(&pem("ca"), format!("{}{}", own.certificate, next.certificate)));
    lab.run("certs status").exits(4).says("started with an earlier ca.pem");
    let files = lab.fingerprint().only("/etc/ssl");
    assert_eq!(lab.converge("apply").hosts_that_did("restart").len(), 6);
    files.assert_same(&lab.fingerprint().only("/etc/ssl"));
    next.plant(&lab.host(1), "admin", 300);
    ClientFiles::current(&lab).assert_accepted(&lab);
    lab.run("certs status").succeeds();

    own.plant_everywhere(&lab, -1);
    let status = lab.run("certs status --json").exits(4).json();
    assert_eq!(status["hosts"][2]["served"][1]["certificate"]["serial"], on_disk(&lab.host(3), "member").serial);
}

#[test]
#[ignore = "needs root and test hosts"]
fn with_authentication_on_the_inventory_names_the_user() {
    const PASSWORD: &str = "it's a $ecret: 100%";
    let mut lab = Lab::founded(3);
    for member in BOTH.map(|cluster| lab.host(1).member(cluster)) {
        member.etcdctl(&format!("user add root --new-user-password {}", crate::lab::quote(PASSWORD)));
        member.etcdctl("user grant-role root root");
        member.etcdctl("auth enable");
    }
    let pids = lab.pids();
    lab.run("certs rotate --ca --yes").exits(3).says("has authentication on").says("set etcd_auth_user");
    lab.inventory.set("etcd_auth_user", "root").set("etcd_auth_password", "wrong");
    lab.run("restart").exits(3).says("authentication failed");
    assert_eq!(lab.pids(), pids);

    lab.inventory.set("etcd_auth_password", PASSWORD);
    let by_password = lab.run("restart --cluster etcd -vv --json").succeeds().never_says("$ecret");
    assert_eq!(by_password.hosts_that_did("snapshot").len(), 1);
    assert_eq!(by_password.hosts_that_did("restart").len(), 3);

    lab.inventory.unset("etcd_auth_password");
    lab.converge("certs rotate --ca");
    lab.assert_healthy();

    lab.inventory.unset("etcd_auth_user");
    lab.converge("certs rotate");
    assert_eq!(on_disk(&lab.host(2), "admin").common_name, "root");
    lab.run("status").succeeds();
}
