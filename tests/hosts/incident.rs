//! What the person on call asks: `etcdctl`, `logs`, `usage`, `keys`, `history`, `support`, `monitoring` and why it is slow.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::backups::files;
use crate::lab::assets::ON_HOST;
use crate::lab::{ETCD, EVENTS, Lab, V3_6, have, quote, wait_until};

/// For a cluster of any runtime, with the key `/incident/a` free for use.
pub fn answers_without_adoption(lab: &Lab) {
    let mut put =
        lab.command("etcdctl -- put /incident/a").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    put.stdin.take().unwrap().write_all(b"stored-word").unwrap();
    assert!(put.wait().unwrap().success());
    let revision = lab.run("etcdctl --json -- get /incident/a").succeeds().json()["header"]["revision"].clone();
    lab.run("etcdctl -- del /incident/a").succeeds();
    lab.run("keys get /incident/a").exits(1).says("it was deleted");
    let restore = format!("keys restore --at-revision {revision} --prefix /incident/");
    let digest = lab.run(&format!("{restore} --dry-run --json")).succeeds().json()["digest"].clone();
    // The name of the snapshot that it takes first holds the time, which must not count.
    std::thread::sleep(std::time::Duration::from_secs(1));
    lab.run(&format!("{restore} --expect-plan {digest} --yes")).succeeds().says("snapshot etcd");
    assert_eq!(lab.run("etcdctl -- get /incident/a --print-value-only").succeeds().stdout, "stored-word\n");
    lab.run("usage").succeeds().says("/incident/").says("would give back").never_says("stored-word");
    let logged = lab.run("logs --json").succeeds().json();
    for host in ["node1", "node2", "node3"] {
        let is_its = |entry: &Value| {
            entry["host"] == host && entry["message"].as_str().unwrap().contains("serve client requests")
        };
        assert!(logged["entries"].as_array().unwrap().iter().any(is_its), "{host}: {}", logged["unread"]);
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn each_question_of_an_incident_is_one_command() {
    let lab = Lab::founded(3);
    let member = lab.host(1).member(ETCD);
    answers_without_adoption(&lab);

    let odd = ["etcdctl", "--", "put", "--", "/a b", "-$HOME 'x' \"y\"\n`z`"];
    assert!(lab.command("").args(odd).stdout(Stdio::null()).status().unwrap().success());
    assert_eq!(lab.run("keys get '/a b'").succeeds().stdout, odd[5]);
    lab.run("etcdctl -- get /a --rev 99999").exits(1).says("future revision");
    lab.run("etcdctl --cluster etcd-events -- put /event 1").succeeds();
    assert_eq!(lab.host(1).member(EVENTS).get("/event"), "1");
    let is_running = |pattern: &str| lab.hosts().iter().any(|host| host.try_sh(&format!("pgrep -f '{pattern}'")).ok());
    lab.spawn("etcdctl -- watch /quiet").kill_when("it watches", || is_running("^[^ ]*etcdctl watch"));
    lab.spawn("logs --follow").kill_when("it follows", || is_running("^journalctl .*follow"));
    wait_until("both have ended on the hosts", || {
        !is_running("^[^ ]*etcdctl watch") && !is_running("^journalctl .*follow")
    });
    wait_until("the lent key is gone", || !lab.hosts().iter().any(|host| host.try_sh("ls -d /run/identity.*").ok()));
    let times: Vec<String> = lab.run("logs").succeeds().stdout.lines().map(|line| line[..24].to_owned()).collect();
    assert!(times.len() > 100 && times.is_sorted());

    ["/app/gone", "/app/changed", "/app/same"].iter().for_each(|key| member.put(key, "old"));
    let lease = member.etcdctl("lease grant 600").split(' ').nth(1).unwrap().to_owned();
    member.etcdctl(&format!("put /app/leased old --lease {lease}"));
    lab.perform("backup create --cluster etcd");
    member.etcdctl("del /app/gone");
    member.etcdctl(&format!("lease revoke {lease}"));
    member.put("/app/changed", "new");
    let (pids, values) = (lab.pids(), || ["gone", "changed", "leased"].map(|name| member.get(&format!("/app/{name}"))));
    lab.unchanged_by(|| {
        lab.run("keys restore --from latest --prefix /app/ --dry-run").succeeds().says("belong to a lease")
    });
    lab.perform("keys restore --from latest --prefix /app/").says("--overwrite");
    assert_eq!(values(), ["old", "new", ""]);
    lab.run("keys restore --from latest --prefix /app/ --yes").succeeds().says("No changes");

    // A client writes between the plan and the put, while the snapshot is held up.
    let (hosts, real) = (lab.hosts(), format!("/usr/local/bin/etcd-releases/{V3_6}/etcdctl"));
    let held_up = format!(
        "#!/bin/sh\n[ $1 != snapshot ] || {{ touch /root/begun; until [ -e /root/go ]; do sleep 0.1; done; }}\nexec {real}.real \"$@\"\n"
    );
    hosts[0].sh(&format!("mv {real} {real}.real; printf %s {} >{real}; chmod +x {real}", quote(&held_up)));
    let run = lab.spawn("keys restore --from latest --prefix /app/ --overwrite --yes");
    wait_until("the snapshot begins", || hosts[0].exists("/root/begun"));
    member.put("/app/changed", "newer");
    hosts[0].sh(&format!("mv {real}.real {real}; ln -s {real} {real}.real; touch /root/go"));
    run.finish().succeeds().says("a client wrote them meanwhile");
    assert_eq!(values(), ["old", "newer", ""]);
    lab.perform("keys restore --from latest --prefix /app/ --overwrite");
    assert_eq!((values(), lab.pids()), (["old", "old", ""].map(String::from), pids));
    assert_eq!(files(&lab, &[1, 2, 3], ETCD, "change").len(), 4);
    member.etcdctl(&format!("compact {}", member.status().revision));
    lab.run("keys restore --at-revision 2 --prefix /app/ --yes").exits(3).says("compacted");

    lab.spawn("restart -e db_password=hunter2").kill_at_line("snapshot etcd");
    hosts.iter().for_each(|host| host.wait_for_lock());
    lab.power_off(&[1]);
    let history = lab.run("history --json -e etcd_retries=0").succeeds().never_says("hunter2").json();
    let runs = history["runs"].as_array().unwrap();
    let told = |run: &Value| json!([run["command"].as_str().unwrap().split(' ').next(), run["outcome"]]);
    assert_eq!([told(&runs[0]), told(runs.last().unwrap())], [json!(["apply", "done"]), json!(["restart", "killed"])]);

    lab.run("support --out ticket.tar.gz -e etcd_retries=0").succeeds().says("node1");
    let unpack =
        |options: &str| Command::new("tar").arg(options).arg(lab.home().join("ticket.tar.gz")).output().unwrap().stdout;
    let [names, all] = ["-tzf", "-xOzf"].map(|options| String::from_utf8(unpack(options)).unwrap());
    for name in [
        "status.json",
        "findings.json",
        "certificates.json",
        "history.json",
        "logs.txt",
        "etcd-events/node2/metrics.txt",
    ] {
        assert!(names.contains(name), "{names}");
    }
    assert!(all.contains("host-unreachable") && all.contains("ETCD_QUOTA_BACKEND_BYTES"));
    assert!(["PRIVATE KEY", "hunter2", "stored-word"].iter().all(|secret| !all.contains(secret)));
}

#[test]
#[ignore = "needs root and test hosts"]
fn prometheus_alerts_on_a_stopped_member_and_doctor_names_a_slowed_link() {
    if !have(&["prometheus"]) {
        return;
    }
    let mut lab = Lab::new(4);
    lab.inventory
        .members(&[1, 2, 3])
        .set("etcd_events_metrics_port", 2385)
        .set("etcd_auth", serde_json::json!({"enabled": true}));
    lab.run("apply").succeeds();
    let (server, slow) = (lab.host(4), lab.host(3));
    let theirs = lab.write("theirs/prometheus-key.pem", "their key");
    lab.run("monitoring --out theirs").exits(3).says("etcdform did not write it");
    assert_eq!(std::fs::read_to_string(theirs).unwrap(), "their key");
    lab.run("monitoring --out files --installed-at /srv/prometheus").succeeds().says("prometheus-key.pem");
    lab.run("monitoring --out files --installed-at /srv/prometheus").succeeds().never_says("prometheus-key.pem");
    for entry in std::fs::read_dir(lab.home().join("files")).unwrap().map(Result::unwrap) {
        server.write(&format!("/srv/prometheus/{}", entry.file_name().display()), std::fs::read(entry.path()).unwrap());
    }
    let programs = format!("{ON_HOST}/tools/prometheus/bin");
    server.sh(&format!("cd /srv/prometheus; {programs}/promtool check config scrape.yml standalone.yml"));
    server.start_unit(
        "prometheus",
        &format!("{programs}/prometheus --config.file /srv/prometheus/standalone.yml --storage.tsdb.path /srv/tsdb"),
    );
    let query = |expression: &str| {
        server.try_sh(&format!("{programs}/promtool query instant http://127.0.0.1:9090 '{expression}'")).stdout
    };
    wait_until("all six members are scraped", || query("count(etcd_server_has_leader)").contains("=> 6 "));
    lab.host(2).member(EVENTS).systemctl("stop");

    // A queue that a flood keeps full holds up each packet from that host by about 150 ms.
    let first = lab.host(1).ip;
    slow.sh(&format!(
        "device=$(ip -o route get {first} | cut -d' ' -f3); tc qdisc add dev $device root tbf rate 2mbit burst 4k limit 4m; \
         echo $device >/root/device"
    ));
    slow.write("/root/flood", format!("exec 3>/dev/udp/{first}/9\nwhile :; do\n queued=$(tc -s qdisc show dev $(</root/device)); queued=${{queued##*backlog }}\n\
        queued=${{queued#* }}; for ((n = ${{queued%%p*}}; n < 45; n++)); do printf '%1000s' x >&3; done; sleep 0.02\ndone 2>/dev/null\n"));
    lab.host(1).firewall("udp dport 9 drop");
    slow.start_unit("flood", "/bin/bash /root/flood");
    let watched = lab.run("doctor --performance --cluster etcd --json").exits(4).json();
    let is_link = |finding: &&Value| finding["code"] == "slow-link";
    let named = watched["findings"].as_array().unwrap().iter().find(is_link).unwrap_or_else(|| panic!("{watched:#}"));
    assert!(named["message"].as_str().unwrap().contains("node3"), "{watched:#}");
    assert!(watched["clusters"][0]["members"][0]["fsync_ms"]["mean"].is_number(), "{watched:#}");
    slow.sh("systemctl stop flood; tc qdisc del dev $(cat /root/device) root");

    let firing = || query(r#"ALERTS{alertstate="firing", alertname="EtcdMemberDown"}"#);
    wait_until("the alert is pending", || query("ALERTS").contains("EtcdMemberDown"));
    wait_until("the alert fires", || !firing().trim().is_empty());
    assert!(firing().contains(r#"host="node2""#) && firing().contains(r#"job="etcd-events""#), "{}", firing());
}
