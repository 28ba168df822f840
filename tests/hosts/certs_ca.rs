//! Replacing the CA: interrupted, under real clients, and by each kind of bridge.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::certs_support::let_a_day_pass;
use crate::certs_support::*;
use crate::kubespray_fixture::{API_SERVER_MANIFEST, CALICO_DIR, SYSTEM_TRUST, kubespray_cluster};
use crate::lab::{ApiServer, CERT_DIR, ETCD, EVENTS, Host, Lab, Outcome, have, wait_until};

const ROTATE: &str = "certs rotate --ca --yes";
const GO_ON: &str = "certs rotate --ca --yes --clients-reloaded";

fn with_a_reloading_client() -> Lab {
    let mut lab = with_a_client_host();
    let reload = format!("cat {} {} >/root/loaded", pem("ca"), pem("node-node4"));
    lab.inventory.set("etcd_cert_group", "readers").set("etcd_client_reload_command", reload);
    lab.converge("apply");
    lab
}

/// How many changes are done at the end of each step: a batch of files on one host, or any other change.
fn steps(lab: &Lab) -> Vec<usize> {
    let preview = lab.run("certs rotate --ca --clients-reloaded --dry-run --json").succeeds().json();
    let changes = preview["changes"].as_array().unwrap();
    let batch = |index: usize| changes.get(index).map(|change| (&change["host"], &change["cluster"]));
    (1..=changes.len()).filter(|&done| batch(done - 1) != batch(done)).collect()
}

/// Kills a rotation once this many changes are done, and finishes it after an `apply`.
fn rotate_with_a_kill(lab: &Lab, changes: usize) {
    eprintln!("killing after {changes} changes");
    let (old, mut secrets) = (ClientFiles::current(lab).kept(lab), key_fragments(lab));
    let_a_day_pass(lab);
    let mut run = lab.spawn(&format!("{GO_ON} -vv --diff --json"));
    (0..changes).for_each(|_| drop(run.wait_for_line("^node.* done$")));
    run.signal("KILL");
    let killed = run.finish();
    lab.hosts().iter().for_each(Host::wait_for_lock);
    lab.assert_healthy();
    assert_permissions(lab, "readers");
    secrets.extend(key_fragments(lab));

    let between = lab.run("apply --json").succeeds();
    assert_eq!((between.hosts_that_did("issue"), between.hosts_that_did("restart")), (vec![], vec![]));
    let resumed = lab.run(&format!("{GO_ON} -vv --diff")).succeeds();

    secrets.extend(key_fragments(lab));
    [killed, resumed].iter().for_each(|outcome| assert_tells_none(outcome, &secrets));
    assert_permissions(lab, "readers");
    old.assert_refused(lab);
    // A client that rereads its pair but never its CA file.
    ClientFiles { ca: old.ca, ..ClientFiles::current(lab) }.assert_accepted(lab);
    let client = lab.host(4);
    assert_eq!(client.read("/root/loaded"), client.read(&pem("ca")) + &client.read(&pem("node-node4")));
    assert!(!lab.host(1).exists(&pem("ca-next-key")));
    lab.run("certs status").succeeds();
    lab.run("plan --exit-code").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_killed_rotation_is_finished_by_the_next_run() {
    let lab = with_a_reloading_client();
    let (load, steps, mut chance) = (lab.load(), steps(&lab), fastrand::Rng::with_seed(4));
    for third in steps.chunks(steps.len().div_ceil(3)) {
        rotate_with_a_kill(&lab, *chance.choice(third).unwrap());
    }
    load.finish();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_rotation_survives_a_sweep_of_kills_after_every_step() {
    let lab = with_a_reloading_client();
    for changes in steps(&lab) {
        let load = lab.load();
        rotate_with_a_kill(&lab, changes);
        load.finish();
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_api_server_that_is_never_restarted_serves_through_the_rotation_of_an_adopted_ca() {
    if !have(&["kubernetes"]) {
        return;
    }
    let lab = kubespray_cluster();
    lab.run(ROTATE).exits(3).says("run `etcdform apply` first");
    lab.converge("apply");
    // As kubeadm sets it up, with the first host's pair, which here is a real file.
    let host = lab.host(2);
    host.sh(&format!("test ! -L {}", pem("node-node1")));
    let flags = format!("$(grep -o -- '--etcd-.*' {API_SERVER_MANIFEST})");
    let server = ApiServer::start(&host, &flags);
    let (pid, old) = (server.pid(), ClientFiles::current(&lab).kept(&lab));

    lab.run(ROTATE).exits(5).says("on node1, node2").says("--clients-reloaded");
    assert_eq!(host.sh(&format!("readlink {}", pem("node-node1-key"))), "node-node2-key.pem");
    server.kubectl("create configmap paused");
    lab.run("certs status --json").exits(4).says(r#""rotation": "reissuing""#);
    lab.run("certs rotate").exits(3).says("certs rotate --ca");
    lab.run("certs issue meanwhile --out out").succeeds();
    let issued = ClientFiles::in_folder(&lab.home().join("out"), "meanwhile");
    issued.assert_accepted(&lab);

    host.sh(&format!("ln {} /etc/unknown.pem", pem("ca")));
    lab.run(GO_ON).exits(3).says("hard links that etcdform does not know");
    old.assert_accepted(&lab);
    host.sh(&format!("rm /etc/unknown.pem; ln -s {} /etc/unknown.pem", pem("ca")));

    let mut written = vec!["paused".to_owned()];
    std::thread::scope(|scope| {
        let rotation = scope.spawn(|| lab.run(GO_ON));
        while !rotation.is_finished() {
            let name = format!("during-{}", written.len());
            // A write that is in flight as its member stops may be reported as failed, so it gets a second try.
            if !server.try_kubectl(&format!("create configmap {name}")).ok() {
                let again = server.try_kubectl(&format!("create configmap {name}"));
                assert!(again.ok() || again.mentions("already exists"), "{again}");
            }
            written.push(name);
        }
        rotation.join().unwrap().succeeds();
    });

    // Every member has restarted, so each connection is a new one.
    server.kubectl("create configmap afterwards");
    server.kubectl("get events --all-namespaces");
    server.wait_until_ready();
    let listed = server.kubectl("get configmaps --output name");
    assert!(written.iter().all(|name| listed.lines().any(|line| line == format!("configmap/{name}"))), "{listed}");
    assert_eq!(server.pid(), pid);
    old.assert_refused(&lab);
    issued.assert_accepted(&lab);
    for (copy, stem) in [("ca_cert.crt", "ca"), ("cert.crt", "node-node2"), ("key.pem", "node-node2-key")] {
        host.sh(&format!("test {CALICO_DIR}/{copy} -ef {}", pem(stem)));
    }
    assert_eq!(host.read(SYSTEM_TRUST), host.read(&pem("ca")));
    lab.run("certs status").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn without_the_old_key_everyone_first_trusts_both() {
    let lab = with_a_client_host();
    lab.converge("apply");
    // The usual reason to rotate: leaves are about to expire, and nothing can renew them.
    DatedCa::of(&lab.host(1)).plant(&lab.host(4), "node", 5);
    (1..=3).for_each(|host| drop(lab.host(host).sh(&format!("rm {}", pem("ca-key")))));
    let (old, client) = (ClientFiles::current(&lab).kept(&lab), on_disk(&lab.host(4), "node"));

    lab.run("member stop node3").succeeds();
    lab.run(ROTATE).exits(3).says("member start node3");
    lab.run("member start node3").succeeds();
    let load = lab.load();

    lab.run(ROTATE).exits(5).says("holds both CAs");
    assert_eq!(on_disk(&lab.host(4), "node"), client);
    lab.run("certs issue early --out out").exits(3).says("not everyone trusts the new CA yet");
    let stranger = DatedCa::new("stranger", 300).certificate;
    lab.host(4).write(&pem("ca"), lab.host(4).read(&pem("ca")) + &stranger);

    lab.run(GO_ON).exits(5).says("their new certificate and key");
    assert_eq!(lab.host(1).read(&pem("ca")).matches("BEGIN").count(), 2, "a client's CA spread to a member");
    ClientFiles { ca: ClientFiles::current(&lab).ca, ..old.clone() }.assert_accepted(&lab);
    lab.host(2).reboot();
    lab.assert_healthy();
    lab.run(GO_ON).succeeds();

    load.finish();
    old.assert_refused(&lab);
    ClientFiles::in_folder(&lab.host(4).path(CERT_DIR), "node-node4").assert_accepted(&lab);
    assert_permissions(&lab, "root");
    lab.run("certs status").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_company_intermediate_signs_from_the_workstation_and_is_replaced() {
    let mut lab = with_a_client_host();
    let use_folder = |lab: &mut Lab, name: &str| {
        let folder = lab.home().join(name);
        lab.inventory.set("etcd_ca_dir", folder.to_str());
    };
    company_intermediate(&lab, "first", "root", "CA:TRUE");
    use_folder(&mut lab, "first");
    lab.inventory.set("certificates_key_size", 2048);
    lab.inventory.set("etcd_client_reload_command", "test ! -e /root/broken");
    lab.converge("apply");
    lab.run("certs issue backup --out out").succeeds();
    let root = lab.home().join("root.pem");
    let old = ClientFiles { ca: root.clone(), ..ClientFiles::in_folder(&lab.home().join("out"), "backup") };
    old.assert_accepted(&lab);
    lab.run(ROTATE).exits(2).says("already trust");

    // The members do not trust the root that both are under, so it is no bridge.
    company_intermediate(&lab, "sibling", "root", "CA:TRUE,pathlen:0");
    use_folder(&mut lab, "sibling");
    lab.run("certs rotate --ca --dry-run").succeeds().says("to trust both CAs").never_says("stay valid");

    company_intermediate(&lab, "second", "other-root", "CA:TRUE,pathlen:0");
    fs::copy(lab.home().join("first/ca-key.pem"), lab.home().join("second/ca-previous-key.pem")).unwrap();
    use_folder(&mut lab, "second");
    lab.run("apply").exits(3).says("not the one that the hosts trust");
    let load = lab.load();
    lab.host(4).write("/root/broken", "");
    lab.run(ROTATE).exits(1).says("reload clients failed");
    old.assert_accepted(&lab);
    lab.host(4).sh("rm /root/broken");
    let crashed = lab.host(3).member(EVENTS);
    let pid = crashed.pid();
    crashed.systemctl("kill --signal KILL");
    wait_until("the member is started again", || crashed.pid().is_some_and(|now| Some(now) != pid));
    lab.assert_healthy();
    lab.run(ROTATE).exits(5).says("the certificate backup").says(&lab.gateway().to_string());
    assert_eq!(lab.converge("certs rotate --ca --clients-reloaded").hosts_that_did("restart").len(), 6);

    load.finish();
    old.assert_refused(&lab);
    ClientFiles { ca: root, ..ClientFiles::current(&lab) }.assert_accepted(&lab);
    assert!(lab.hosts().iter().all(|host| !host.exists(&pem("ca-key")) && !host.exists(&pem("ca-next-key"))));
    lab.run("certs status").succeeds().says("DC=com, DC=example, CN=second");
    use_folder(&mut lab, "first");
    lab.run(ROTATE).exits(2).says("dropped by an earlier rotation");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_ca_with_constraints_is_obeyed_or_refused_before_any_change() {
    let mut lab = Lab::new(1);
    let use_ca = |lab: &mut Lab, name: &str, extension: &str| {
        company_intermediate(lab, name, "root", &format!("CA:TRUE\\n{extension}"));
        let folder = lab.home().join(name);
        lab.inventory.set("etcd_ca_dir", folder.to_str());
    };
    lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_cert_alt_names", ["etcd.corp.test"]);
    use_ca(&mut lab, "first", "");
    lab.converge("apply");
    for (name, extension, why) in [
        ("network", "nameConstraints=critical,permitted;IP:10.0.0.0/255.0.0.0", "does not permit 127.0.0.1"),
        ("domain", "nameConstraints=critical,permitted;DNS:.other.test", "does not permit etcd.corp.test"),
        ("servers", "extendedKeyUsage=serverAuth", "clientAuth is not among them"),
    ] {
        use_ca(&mut lab, name, extension);
        lab.unchanged_by(|| lab.run("certs rotate --ca --allow-downtime --yes").exits(3).says(why));
    }

    // The default names are outside that domain too.
    lab.inventory.unset("etcd_cert_alt_names");
    use_ca(&mut lab, "fit", "nameConstraints=critical,permitted;DNS:.corp.test");
    lab.converge("certs rotate --ca --allow-downtime");
    lab.host(1).member(ETCD).put("/signed", "yes");
    lab.run("certs status").succeeds().says("CN=fit");
    lab.run("plan --exit-code").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn only_a_command_that_signs_needs_the_password_of_an_encrypted_key() {
    if !have(&["ansible"]) {
        return;
    }
    let mut lab = Lab::new(1);
    let encrypted = |lab: &Lab, name: &str| {
        company_intermediate(lab, name, &format!("{name}-root"), "CA:TRUE");
        let mut vault = Command::new("ansible-vault");
        vault.args(["encrypt", "--vault-password-file", "password", &format!("{name}/ca-key.pem")]);
        Outcome::of(vault.current_dir(lab.home())).succeeds();
        lab.home().join(name)
    };
    lab.write("password", "sesame");
    lab.write("wrong", "barley");
    let first = encrypted(&lab, "first");
    lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_ca_dir", first.to_str());
    lab.unchanged_by(|| lab.run("apply --yes").exits(3).says("ca-key.pem is encrypted with Ansible Vault"));
    lab.converge("apply --vault-password-file password");
    for line in ["status", "certs status", "plan --exit-code", "backup create", "status --vault-password-file wrong"] {
        lab.run(line).succeeds();
    }
    lab.unchanged_by(|| {
        for line in ["certs rotate", "certs rotate --ca --yes", "certs issue backup --out out", "monitoring --out out"]
        {
            lab.run(line).exits(3).says("--vault-password-file");
            lab.run(&format!("{line} --vault-password-file wrong")).exits(3).says("password does not open");
        }
    });

    // The password program of ansible.cfg may ask a person, so it runs only once the key is needed.
    let program = lab.write("ask", format!("#!/bin/sh\ntouch {}/asked\necho sesame\n", lab.home().display()));
    fs::set_permissions(&program, fs::Permissions::from_mode(0o700)).unwrap();
    lab.write("ansible.cfg", format!("[defaults]\nvault_password_file = {}\n", program.display()));
    lab.run("plan --exit-code").succeeds();
    assert!(!lab.home().join("asked").exists());
    lab.host(1).sh(&format!("rm {}", pem("admin-node1")));
    assert_eq!(lab.converge("apply").hosts_that_did("issue"), ["node1"]);
    fs::remove_file(lab.home().join("ansible.cfg")).unwrap();

    let second = encrypted(&lab, "second");
    fs::copy(first.join("ca-key.pem"), second.join("ca-previous-key.pem")).unwrap();
    lab.inventory.set("etcd_ca_dir", second.to_str());
    let rotation = lab.converge("certs rotate --ca --allow-downtime --vault-password-file password");
    assert_eq!(rotation.hosts_that_did("restart"), ["node1"]);
    lab.run("certs status").succeeds().says("CN=second");
    assert!(!lab.host(1).exists(&pem("ca-key")));
}
