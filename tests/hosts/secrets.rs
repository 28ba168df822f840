//! Private keys, passwords and stored values stay out of sudo's log, process lists and errors.

use std::collections::BTreeSet;

use serde_json::json;

use crate::backups_encrypted::make_identity;
use crate::lab::{CERT_DIR, ETCD, Host, Lab, Outcome, have, quote};

/// The names of the private keys that a command takes from a host.
fn keys_read(lab: &Lab, host: &Host, line: &str) -> Vec<String> {
    // A host's files leave it in one archive, or later one at a time.
    for reader in ["tar", "head"] {
        let script = format!("#!/bin/sh\nprintf '%s\\n' \"$@\" >>/archived\nexec /usr/bin/{reader} \"$@\"\n");
        host.write(&format!("/usr/local/sbin/{reader}"), script);
    }
    host.sh("chmod +x /usr/local/sbin/tar /usr/local/sbin/head; : >/archived");
    lab.run(line).succeeds();
    let archived = host.read("/archived");
    let keys = archived.lines().filter_map(|path| path.rsplit('/').next()?.strip_suffix("-key.pem"));
    keys.map(str::to_owned).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_command_reads_only_the_keys_that_it_uses() {
    let mut lab = Lab::new(2);
    lab.inventory.members(&[1]).group("etcd_clients", &[1, 2]).set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    let (member, client) = (lab.host(1), lab.host(2));

    for line in ["status", "logs", "etcdctl -- get /a", "restart --yes --allow-downtime", "backup create --out a.db"] {
        assert_eq!(keys_read(&lab, &member, line), ["admin-node1", "member-node1"], "{line}");
    }
    assert_eq!(keys_read(&lab, &client, "status"), [""; 0]);
    for line in ["certs status", "plan", "apply"] {
        assert_eq!(keys_read(&lab, &member, line), ["admin-node1", "member-node1", "node-node1"], "{line}");
    }
    client.sh(&format!("rm {CERT_DIR}/node-node2.pem"));
    assert_eq!(keys_read(&lab, &member, "apply"), ["admin-node1", "ca", "member-node1", "node-node1"]);
    assert_eq!(keys_read(&lab, &member, "certs issue app --out app"), ["admin-node1", "ca", "member-node1"]);

    // With no pair to log in with, it has to sign one.
    member.sh(&format!("cd {CERT_DIR}; mkdir /kept; mv admin-node1.pem /kept"));
    lab.inventory.set("etcd_auth_user", "someone");
    assert_eq!(keys_read(&lab, &member, "etcdctl -- get /a"), ["admin-node1", "ca", "member-node1"]);
    lab.inventory.unset("etcd_auth_user");
    member.sh(&format!("mv /kept/* {CERT_DIR}"));

    let recipient = make_identity(&lab, &member, "identity");
    lab.inventory.set("etcd_backup_policy", json!({"schedule": "daily", "encrypt": {"age_recipients": [recipient]}}));
    lab.run("backup create --out b.db.age").succeeds();
    lab.run("backup verify b.db.age --identity identity").succeeds().says("with its key");

    member.sh(&format!("cd {CERT_DIR}; cp admin-node1-key.pem member-node1-key.pem"));
    lab.run("status").exits(4).says("member-node1-key.pem on node1 is not the key of");
    lab.run("restart --yes --allow-downtime").exits(3).says("is not the key of");
}

const PASSWORD: &str = "CORRECTHORSE";
const STORED: &str = "STOREDVALUE";

/// All that sudo has logged of the commands' input and output, and its own lines in the journal.
fn sudo_log(host: &Host) -> String {
    assert!(host.exists("/var/log/sudo-io/00/00/01/stdout"));
    host.sh("find /var/log/sudo-io -type f -exec cat {} + | tr -cd '[:print:]\\n'; journalctl -q -t sudo")
}

#[test]
#[ignore = "needs root and test hosts"]
fn sudo_logs_no_key_password_or_stored_value() {
    let mut lab = Lab::new(2);
    lab.add_hosts_with_image(1, if have(&["debian11"]) { "debian11" } else { "debian12" });
    lab.inventory.members(&[1, 2, 3]).set("etcd_events_cluster_enabled", false);
    let sudo_password = r" SUDO\nPASS$x ";
    for host in lab.hosts() {
        host.write("/etc/sudoers.d/audit", "Defaults log_input, log_output, use_pty, !compress_io\n");
    }
    // Of the two that are given a password, only one asks for it.
    lab.host(1).sh(&format!("printf '%s\\n' {} | chpasswd", quote(&format!("ops:{sudo_password}"))));
    lab.host(1).write("/etc/sudoers.d/ops", "ops ALL=(ALL) ALL\n");
    lab.inventory.set_on(1, "ansible_become_password", sudo_password).set_on(
        2,
        "ansible_become_password",
        sudo_password,
    );
    lab.inventory.set("etcd_extra_vars", json!({"SITE_PASSWORD": PASSWORD}));
    lab.run("apply").succeeds();

    lab.host(1).member(ETCD).put("/a", STORED);
    lab.run("status").succeeds();
    lab.run("backup create --out saved.db").succeeds();
    lab.run("keys get /a --from saved.db").succeeds().says(STORED);
    for host in ["node1", "node2", "node3"] {
        lab.run(&format!("etcdctl --limit {host} -- get /a")).succeeds().says(STORED);
    }
    lab.run("support --out bundle.tar.gz").succeeds();
    lab.run("restore saved.db --yes").succeeds();
    assert_eq!(lab.host(3).member(ETCD).get("/a"), STORED);

    for host in lab.hosts() {
        let (log, keys) = (sudo_log(&host), host.sh(&format!("sed -sn 2p {CERT_DIR}/*-key.pem")));
        assert!(log.contains("COMMAND=/bin/sh") && keys.lines().count() >= 3);
        for secret in keys.lines().chain([PASSWORD, STORED, "SUDO\\nPASS"]) {
            assert!(!log.contains(secret), "sudo on {} logged {secret}", host.ip);
        }
        assert_eq!(host.sh("cat /var/log/sudo-io/*/*/*/std* /var/log/sudo-io/*/*/*/tty* | tr -d '\\n'"), "");
    }
}

/// `hunter2-secret`, from `ansible-vault encrypt_string` with the password `sesame`.
const VAULTED: &str = "token: !vault |
  $ANSIBLE_VAULT;1.1;AES256
  31613266376137363864316637343738383466333234616162646166643530366538353762623735
  3433336564343334336363616632366537646433663032350a636366323465316234383339666432
  39323162396463613266613061623265346630306531316434613533343336376164373232326266
  6130653264306134310a323735313631306334353665306436383937323730616334663931353832
  6162
";
const TOKEN: &str = "hunter2-secret";
/// Writes down what any user can see of the running processes.
const LOOK: &str = "setpriv --reuid nobody ps -eww -o args >>/seen";

fn run_with_vault(lab: &Lab, line: &str) -> Outcome {
    lab.write("vaulted.yml", VAULTED);
    lab.write("vault-password", "sesame");
    let outcome = lab.run(&format!("{line} -vv -e @vaulted.yml --vault-password-file vault-password"));
    // The second is the token in base64.
    outcome.never_says(TOKEN).never_says("aHVudGVyMi1zZWNyZXQ")
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_vault_value_is_in_no_process_list_error_or_output() {
    let mut lab = Lab::new(1);
    let host = lab.host(1);
    let assert_unseen = |secret: &str| {
        let seen = host.sh("cat /seen; rm /seen");
        assert!(seen.contains("sshd") && !seen.contains(secret), "{seen}");
    };
    let run_task = |lab: &Lab, task: serde_json::Value| {
        lab.write("own.yml", json!({"format": 1, "tasks": [task]}).to_string());
        run_with_vault(lab, "playbook run own.yml --json")
    };
    let careless =
        format!("set -x; echo {{{{ token }}}} {{{{ token | b64encode }}}} >/got; cat /got; {LOOK}; exit $(cat /code)");
    let task = json!({"name": "careless", "command": {"cmd": careless, "unless": format!(": {{{{ token }}}}; {LOOK}; false")}});
    host.write("/code", "7");
    run_task(&lab, task.clone()).exits(1).says("status 7");
    assert_unseen(TOKEN);
    assert!(host.read("/got").starts_with(TOKEN));
    host.write("/code", "0");
    run_task(&lab, task).succeeds();

    // A command that holds no secret may still quote one that an earlier task wrote.
    let write = json!({"name": "write", "file": {"path": "/etc/site.conf", "content": "token = {{ token }}\n"}});
    for (ending, said) in [("exit 0", "checked"), ("exit 1", "checked"), ("sleep 30", "did not finish")] {
        let cmd = format!("cat /etc/site.conf; cat /etc/site.conf >&2; echo checked; echo checked >&2; {ending}");
        let check = json!({"name": "check", "command": {"cmd": cmd, "creates": "/never"}, "timeout": 3});
        lab.write("own.yml", json!({"format": 1, "tasks": [write, check]}).to_string());
        run_with_vault(&lab, "playbook run own.yml").says(said).says("<hidden>");
    }

    lab.inventory.group("etcd_clients", &[1]).set("etcd_events_cluster_enabled", false);
    lab.inventory.set("etcd_client_reload_command", format!("echo \"$ETCD_ENDPOINTS\" >/endpoints; {careless}"));
    host.write("/code", "7");
    run_with_vault(&lab, "apply").exits(1).says("status 7");
    assert_unseen(TOKEN);
    assert!(host.read("/endpoints").starts_with("https://"));
    host.write("/code", "0");
    run_with_vault(&lab, "apply").succeeds();
    lab.inventory.unset("etcd_client_reload_command");

    for command in [&format!("user add root:{PASSWORD}"), "user grant-role root root", "auth enable"] {
        host.member(ETCD).etcdctl(command);
    }
    lab.inventory.set("etcd_auth_user", "root").set("etcd_auth_password", PASSWORD);
    lab.run("etcdctl -- --debug get /a").succeeds().says("ETCDCTL_USER").never_says(PASSWORD);
    lab.run("etcdctl -- --user root:wrong get /a").exits(2).says("authentication failed");
    for login in [format!("--user root:{PASSWORD}"), format!("--password={PASSWORD} --user=root")] {
        lab.run(&format!("etcdctl -- {login} lock /lock -- sh -c '{LOOK}' --user")).succeeds();
        assert_unseen(PASSWORD);
    }
}
