//! `logs` behind a flood of lines, and through a reboot.

use std::fs::File;
use std::panic::AssertUnwindSafe;

use crate::lab::{V3_5, have, wait_until};
use crate::others::fixture::Cluster;

#[test]
#[ignore = "needs root and test hosts"]
fn a_level_is_filtered_before_the_limit_and_a_rebooted_host_is_followed_again() {
    if !have(&[V3_5]) {
        return;
    }
    let cluster = Cluster::plain(1);
    let (lab, host) = (&cluster.lab, cluster.lab.host(1));
    let output = lab.home().join("followed");
    let mut following = lab.command("logs --follow").stdout(File::create(&output).unwrap()).spawn().unwrap();
    let times = |text: &str| std::fs::read_to_string(&output).unwrap().matches(text).count();
    let followed = std::panic::catch_unwind(AssertUnwindSafe(|| {
        wait_until("the backlog is shown", || times("ready to serve client requests") > 0);
        host.reboot();
        wait_until("the next start is shown", || times("restarting local member") > 0);
    }));
    following.kill().and_then(|()| following.wait()).unwrap();
    followed.unwrap();
    assert_eq!(times("starting local member") - times("restarting local member"), 1, "a line was shown twice");

    // As Docker keeps them, with one line in two parts.
    let time = host.sh("date -u +%FT%TZ");
    let line = |log: &str| serde_json::json!({"log": log, "stream": "stderr", "time": time}).to_string() + "\n";
    let needle = line(r#"{"level":"error","msg":"nee"#) + &line("dle\\nnode2/etcd\"}\n");
    host.write("/var/lib/etcd/own.log", needle + &line("{\"level\":\"info\",\"msg\":\"hay\"}\n").repeat(50_001));
    host.sh("chown etcd /var/lib/etcd/own.log");
    super::set(&host, "LOG_OUTPUTS", "/var/lib/etcd/own.log");
    host.sh("systemctl restart etcd");
    lab.run("logs --level error").succeeds().says("error needle\\nnode2/etcd").never_says("hay");
}
