//! `abort`.

use serde_json::json;

use crate::certs_support::{ClientFiles, pem, with_a_client_host};
use crate::lab::{ETCD, Host, Lab};
use crate::member_support::copies_set_aside;

const RESTORE: &str = "restore old.db --no-snapshot --yes";

fn interrupt(lab: &Lab, command: &str, line: &str) {
    lab.spawn(command).kill_at_line(line);
}

fn leftovers(host: &Host) -> String {
    host.sh("find /var/lib/etcd* -name '*staging' -o -name '*set-aside*'")
}

fn restore_is_called_off_after(lab: &Lab, lines: &[&str]) {
    let first = lab.host(1).member(ETCD);
    lab.run("backup create --out old.db").succeeds();
    let id = first.status().cluster_id;
    for (round, line) in lines.iter().enumerate() {
        first.put("/later", &round.to_string());
        interrupt(lab, RESTORE, line);
        lab.perform("abort");
        for member in lab.members(ETCD) {
            assert_eq!((member.get("/later"), member.status().cluster_id), (round.to_string(), id), "after {line}");
            assert_eq!(leftovers(&member.host), "", "after {line}");
        }
        lab.run("plan --exit-code").succeeds();
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_restore_is_called_off_until_it_has_served() {
    let lab = Lab::founded(3);
    lab.unchanged_by(|| lab.run("abort --yes").succeeds().says("nothing to call off"));
    restore_is_called_off_after(&lab, &["stage etcd done", "stop etcd done", "replace-data etcd done"]);
    lab.run("history").succeeds().says("abort");

    interrupt(&lab, RESTORE, "launch etcd done");
    lab.members(ETCD).iter().for_each(|member| drop(member.systemctl("stop")));
    lab.run("status").exits(4).never_says("etcdform abort");
    lab.run("abort --yes").exits(3).says("too late").says("finish it with `etcdform restore old.db`");
    lab.converge("restore old.db");
    assert!(lab.members(ETCD).iter().all(|member| copies_set_aside(member) == 1));
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_restores_that_are_called_off_where_the_log_has_its_own_folder() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_extra_vars", json!({"ETCD_WAL_DIR": "/var/lib/etcd-log/wal"}));
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.converge("apply");
    restore_is_called_off_after(&lab, &["stage etcd done", "replace-data etcd done"]);

    // The restored data starts on one host, which is no quorum. On another, a power cut has come within the swap.
    lab.host(1).member(ETCD).put("/later", "last");
    interrupt(&lab, RESTORE, "node3: replace-data etcd done");
    lab.host(3).sh("mv /var/lib/etcd-log/wal /var/lib/etcd-log/wal.staging");
    lab.host(1).sh("systemctl start --no-block etcd");
    lab.run("status").exits(4).says("call it off with `etcdform abort`");
    interrupt(&lab, "abort --yes", "put-back-data etcd done");
    lab.converge("abort");
    for member in lab.members(ETCD) {
        assert_eq!((member.get("/later"), leftovers(&member.host)), ("last".to_owned(), String::new()));
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_recovery_is_called_off_and_the_lost_hosts_return() {
    let lab = Lab::founded(3);
    lab.host(1).member(ETCD).put("/kept", "yes");
    lab.power_off(&[2, 3]);
    interrupt(&lab, "recover --lost node2,node3 --yes", r"recover etcd \.\.\.");
    lab.run("apply").exits(3).says("call it off with `etcdform abort`");
    lab.run("abort --yes").succeeds().says("does not serve");
    assert_eq!(leftovers(&lab.host(1)), "");

    lab.boot(&[2, 3]);
    lab.run("status --wait 60").succeeds();
    assert!(lab.members(ETCD).iter().all(|member| member.get("/kept") == "yes" && member.list().len() == 3));
    lab.run("plan --exit-code").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_paused_rotation_is_called_off_and_shuts_no_client_out() {
    let lab = with_a_client_host();
    lab.converge("apply");
    let ca = lab.host(1).read(&pem("ca"));
    lab.run("certs rotate --ca --yes").exits(5).says("etcdform abort");
    let meanwhile = ClientFiles::current(&lab).kept(&lab);
    // It now trusts both CAs, and has to be restarted.
    lab.host(2).member(ETCD).systemctl("restart");

    assert_eq!(lab.converge("abort").hosts_that_did("restart"), ["node2"]);

    for files in [meanwhile, ClientFiles::current(&lab)] {
        files.assert_accepted(&lab);
    }
    assert!(lab.hosts().iter().all(|host| host.read(&pem("ca")) == ca && !host.exists(&pem("ca-next-key"))));
    lab.run("certs status").succeeds();
    lab.assert_healthy();
}
