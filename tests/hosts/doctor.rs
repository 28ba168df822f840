//! `doctor` on blank hosts and on live clusters, each fault made for real except for the clock and the disk's speed.

use serde_json::json;

use crate::lab::{CERT_DIR, ETCD, EVENTS, Host, Lab, Outcome, wait_until};

/// The real dd still writes and reports, but with this time, so that no test depends on how busy the machine is.
fn set_sync_time(host: &Host, seconds: &str) {
    let retimed = format!(r#"{{ /bin/dd "$@" 2>&1 >&4 | sed 's/copied, [^ ]*/copied, {seconds}/' >&2; }} 4>&1"#);
    let script = format!("#!/bin/sh\ncase $* in *fdatasync*) {retimed} ;; *) exec /bin/dd \"$@\" ;; esac\n");
    host.write("/usr/local/bin/dd", script);
    host.sh("chmod +x /usr/local/bin/dd");
}

/// For any test that expects `doctor` to find nothing.
pub fn make_disks_fast(lab: &Lab) {
    lab.hosts().iter().for_each(|host| set_sync_time(host, "0.001"));
}

/// The checks that ended this way, in order. Every finding must say what to do.
fn checks(outcome: &Outcome, status: &str) -> Vec<String> {
    let checks = outcome.json()["checks"].as_array().unwrap().clone();
    let findings = checks.iter().flat_map(|check| check["findings"].as_array().unwrap());
    findings.for_each(|finding| assert!(finding["hint"].is_string() && finding["remedy"].is_object(), "{finding}"));
    checks
        .iter()
        .filter(|check| check["status"] == status)
        .map(|check| check["name"].as_str().unwrap().into())
        .collect()
}

#[test]
#[ignore = "needs root and test hosts"]
fn doctor_finds_what_would_stop_blank_hosts_and_leaves_nothing_behind() {
    let mut lab = Lab::new(3);
    make_disks_fast(&lab);
    let ready = lab.unchanged_by(|| lab.run("doctor --json")).succeeds().says("12 paths between members are open");
    assert_eq!(
        checks(&ready, "passed"),
        ["login", "system", "clock", "addresses", "peers", "space", "fsync", "package"]
    );
    assert_eq!(lab.host(1).sh("ss -Hltn '( sport = 2380 or sport = 2382 )'"), "");

    lab.host(1).firewall(&format!("ip saddr {} tcp dport 2382 reject", lab.host(2).ip));
    // Hosts share this machine's clock, so a program stands in for a wrong one.
    lab.host(2).write("/usr/local/bin/date", "#!/bin/sh\nexec /bin/date -d '-10 minutes' \"$@\"\n");
    lab.host(2).sh("chmod +x /usr/local/bin/date");
    set_sync_time(&lab.host(2), "0.045");
    lab.host(3).sh("mkdir /var/lib/etcd; mount -t tmpfs -o size=300m small /var/lib/etcd");
    for (host, zone) in [(1, "a"), (2, "a"), (3, "b")] {
        lab.inventory.set_on(host, "etcd_labels", json!({"zone": zone}));
    }
    let faulty = lab.run("doctor --json").exits(4);
    assert_eq!(checks(&faulty, "failed"), ["clock", "peers", "space", "fsync", "zones"], "{faulty}");
    let faulty = faulty.says("node2 cannot reach node1").never_says("node1 cannot reach").says("open TCP 2382");
    let faulty = faulty.says("the clock on node2").says("on node2 takes 45.0 ms").says("losing zone a");
    faulty.says("/var/lib/etcd on node3 has 300.00 MiB free");
    assert_eq!(lab.host(3).sh("ls -A /var/lib/etcd"), "");
    assert_eq!(checks(&lab.run("doctor --json --limit node3 --cluster etcd"), "failed"), ["space", "zones"]);

    // node2 shows a key that is not the recorded one, and node3 has no sudo rights.
    let other_key = std::fs::read_to_string(lab.ssh_key().with_extension("pub")).unwrap();
    let known = std::fs::read_to_string(lab.known_hosts()).unwrap();
    let node2 = lab.host(2).ip.to_string();
    let kept: Vec<&str> = known.lines().filter(|line| !line.contains(&node2)).collect();
    std::fs::write(lab.known_hosts(), format!("{}\n{node2} {other_key}", kept.join("\n"))).unwrap();
    lab.host(3).sh("rm /etc/sudoers.d/*");
    let locked_out = lab.run("doctor --json").exits(4).says("node2 cannot be reached").says("node3 cannot be reached");
    assert_eq!(checks(&locked_out, "failed")[0], "login");
    assert!(checks(&locked_out, "passed").contains(&"fsync".into()), "{locked_out}");
}

#[test]
#[ignore = "needs root and test hosts"]
fn doctor_finds_a_member_whose_data_differs_and_one_that_the_inventory_lacks() {
    let mut lab = Lab::new(3);
    make_disks_fast(&lab);
    lab.inventory.set("etcd_experimental_initial_corrupt_check", false);
    lab.converge("apply");
    let victim = lab.host(3).member(ETCD);
    victim.put("/doctor", "the-right-value");
    let events = lab.host(1).member(EVENTS);
    events.put("/doctor", "compacted");
    events.etcdctl(&format!("compact --physical {}", events.status().revision));
    let healthy = lab.unchanged_by(|| lab.run("doctor --json")).succeeds().says("3 members of etcd-events agree");
    assert_eq!(checks(&healthy, "skipped"), ["clients", "zones", "kubeadm", "endpoints", "bucket"]);

    victim.systemctl("stop");
    victim.host.sh("LC_ALL=C sed -i s/the-right-value/the-wrong-value/g /var/lib/etcd/member/snap/db");
    victim.systemctl("start");
    wait_until("node3 serves the damaged value", || victim.get("/doctor") == "the-wrong-value");
    let add = format!("member add stranger --learner --peer-urls https://{}:2392", lab.host(1).ip);
    wait_until("the stranger is added", || events.try_etcdctl(&add).ok());
    lab.host(2).sh(&format!("chmod 640 {CERT_DIR}/ca.pem"));

    let load = lab.load();
    let faulty = lab.run("doctor --json").exits(4);
    load.finish();
    assert_eq!(checks(&faulty, "failed"), ["members", "hashes", "overwrite"], "{faulty}");
    let faulty = faulty.says("the members of etcd hold different data").says("etcdform member replace node3");
    faulty.says(":2392 is a member of etcd-events").says("the user etcd cannot read");

    // Hosts that only have unknown keys are no reason to think of a recovery.
    std::fs::write(lab.known_hosts(), "").unwrap();
    lab.run("doctor").says("the host key of").never_says("bring the host back").never_says("recover --lost");
}
