//! Members that run, or would start, with other settings than the inventory's.

use serde_json::{Value, json};

use crate::backups::files;
use crate::lab::{ETCD, Lab, wait_until};

const DROP_INS: &str = "/etc/systemd/system/etcd.service.d";

/// `hunter2-secret`, from `ansible-vault encrypt_string` with the password `sesame`.
const VAULT_VALUE: &str = "!vault |
    $ANSIBLE_VAULT;1.1;AES256
    31613266376137363864316637343738383466333234616162646166643530366538353762623735
    3433336564343334336363616632366537646433663032350a636366323465316234383339666432
    39323162396463613266613061623265346630306531316434613533343336376164373232326266
    6130653264306134310a323735313631306334353665306436383937323730616334663931353832
    6162
";

fn one_cluster(hosts: u8) -> Lab {
    let mut lab = Lab::new(hosts);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab
}

fn members(lab: &Lab) -> Vec<Value> {
    lab.run("status --json").json()["clusters"][0]["members"].as_array().unwrap().clone()
}

#[test]
#[ignore = "needs root and test hosts"]
fn the_quota_that_runs_is_reported_and_none_is_set_below_the_size() {
    let mut lab = one_cluster(3);
    lab.inventory.set("etcd_quota_backend_bytes", 12 << 20);
    lab.converge("apply");
    let member = lab.host(1).member(ETCD);
    member.host.write("/root/value", vec![b'x'; 1 << 20]);
    let mut numbers = 0..;
    wait_until("the database is full", || {
        let key = numbers.next().unwrap();
        member.try_etcdctl(&format!("put /big/{key} </root/value")).mentions("database space exceeded")
    });

    lab.inventory.set("etcd_quota_backend_bytes", "1G");
    assert!(members(&lab).iter().all(|member| member["quota"] == 12 << 20));
    lab.run("status").exits(4).says("ETCD_QUOTA_BACKEND_BYTES");
    let metrics = lab.run("status --format prometheus").stdout;
    let quotas: Vec<&str> = metrics.lines().filter(|line| line.starts_with("etcdform_member_quota_bytes")).collect();
    assert_eq!(quotas.iter().filter(|line| line.ends_with(" 12582912")).count(), 3, "{quotas:?}");

    lab.converge("apply");
    lab.assert_healthy();

    lab.inventory.set("etcd_quota_backend_bytes", "8M");
    for line in ["plan", "apply", "apply --skip-tags always"] {
        lab.unchanged_by(|| lab.run(line).exits(3).says("would make etcd refuse every write"));
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_drop_in_is_seen_and_nothing_is_inherited_from_systemd() {
    let mut lab = one_cluster(3);
    lab.inventory.set("etcd_backup_policy", json!({"schedule": "2099-01-01"}));
    lab.converge("apply");
    let (second, drop_in) = (lab.host(2), format!("{DROP_INS}/recovery.conf"));
    second.write(&drop_in, "[Service]\nEnvironment=ETCD_FORCE_NEW_CLUSTER=true\n");
    second.sh("systemctl daemon-reload");
    lab.inventory.set("etcd_quota_backend_bytes", "4G");
    for line in ["apply", "restart --yes", "apply --skip-tags always"] {
        lab.unchanged_by(|| lab.run(line).exits(3).says(&drop_in).says("would evict every other member"));
    }
    lab.run("status").exits(4).says(&drop_in);
    lab.run("doctor").exits(4).says(&drop_in);
    // systemd still has it loaded.
    second.sh(&format!("rm {drop_in}"));
    lab.perform("restart --limit node2");
    lab.assert_healthy();

    let closed_port = format!("{}:9", lab.host(1).ip);
    for host in lab.hosts() {
        let inherited = format!("HTTPS_PROXY=http://{closed_port} ETCD_FORCE_NEW_CLUSTER=true ETCDCTL_USER=nobody:x");
        host.write("/etc/systemd/system.conf.d/proxy.conf", format!("[Manager]\nDefaultEnvironment={inherited}\n"));
        host.sh("systemctl daemon-reexec");
    }
    lab.perform("restart");
    lab.converge("apply");
    lab.assert_healthy();
    for environment in lab.members(ETCD).iter().map(|member| member.environment()) {
        let names = ["HTTPS_PROXY", "ETCD_FORCE_NEW_CLUSTER", "ETCDCTL_USER"];
        assert!(names.iter().all(|name| !environment.contains_key(*name)), "{environment:?}");
    }
    let before = files(&lab, &[2], ETCD, "scheduled").len();
    second.sh("systemctl start etcdform-backup-etcd.service");
    assert_eq!(files(&lab, &[2], ETCD, "scheduled").len(), before + 1);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_vault_value_is_masked_as_it_comes_and_goes_and_failed_runs_prune_no_snapshot() {
    let mut lab = one_cluster(1);
    lab.inventory.set("etcd_backup_retention_count", 1);
    lab.converge("apply");
    lab.write("password", "sesame");
    lab.write("secret.yml", format!("etcd_extra_vars:\n  OTEL_EXPORTER_OTLP_HEADERS: {VAULT_VALUE}"));
    lab.write("plain.yml", "etcd_extra_vars: {OTEL_EXPORTER_OTLP_HEADERS: plain}\n");
    let never_tells = |line: &str, options: &str| {
        let downtime = if line.starts_with("status") { "" } else { "--allow-downtime" };
        let line = format!("{line} --vault-password-file password {downtime} {options}");
        lab.run(&line).says("OTEL_EXPORTER_OTLP_HEADERS").never_says("hunter2")
    };
    for line in ["plan --diff", "plan --diff --json", "status", "apply --diff"] {
        never_tells(line, "-e @secret.yml");
    }
    assert!(lab.host(1).read("/etc/etcd.env").contains("hunter2-secret"));
    for line in ["plan --diff", "plan --diff --json", "status", "status --json"] {
        never_tells(line, "-e @plain.yml");
        never_tells(line, "");
    }

    let before = files(&lab, &[1], ETCD, "change");
    assert_eq!(before.len(), 1);
    lab.inventory.set("etcd_extra_vars", json!({"ETCD_AUTO_COMPACTION_MODE": "bogus"}));
    for round in 0..3 {
        lab.host(1).member(ETCD).put("/round", &round.to_string());
        lab.run("apply --allow-downtime").exits(1);
    }
    let after = files(&lab, &[1], ETCD, "change");
    assert!(after.contains(&before[0]), "{after:?}");

    lab.inventory.unset("etcd_extra_vars");
    lab.converge("apply --allow-downtime");
    assert!(files(&lab, &[1], ETCD, "change").len() <= 2, "a run that succeeds prunes again");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_member_that_something_else_runs_is_not_reset_or_started_twice() {
    let lab = one_cluster(1);
    lab.converge("apply");
    let (host, member) = (lab.host(1), lab.host(1).member(ETCD));
    member.put("/kept", "yes");
    member.systemctl("stop");
    host.start_unit("by-hand", "-p EnvironmentFile=/etc/etcd.env -p User=etcd /usr/local/bin/etcd");
    wait_until("the member serves", || member.try_etcdctl("get /kept").ok());

    for line in ["reset --yes", "reset --purge --yes", "apply", "restart --yes --allow-downtime"] {
        lab.unchanged_by(|| lab.run(line).exits(3).says("is run by").says("by-hand.service"));
    }
    assert_eq!(member.get("/kept"), "yes");
}
