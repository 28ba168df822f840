//! Upgrades and downgrades.

use std::fs;
use std::process::Command;

use crate::lab::{
    ETCD, EVENTS, Host, Lab, Member, Outcome, V3_4, V3_5, V3_5_EARLY, V3_6, V3_7, assets, have, wait_for, wait_until,
};

const RELEASES: &str = "/usr/local/bin/etcd-releases";

fn founded_on(version: &str, hosts: u8, prepare: impl FnOnce(&mut Lab)) -> Lab {
    let mut lab = Lab::new(hosts);
    lab.inventory.set("etcd_version", version);
    prepare(&mut lab);
    lab.run("apply").succeeds();
    lab
}

fn versions(members: &[Member]) -> Vec<String> {
    members.iter().map(|member| member.status().version).collect()
}

#[track_caller]
fn assert_all_run(members: &[Member], version: &str) {
    assert_eq!(versions(members), vec![version; members.len()]);
}

#[track_caller]
fn assert_releases(lab: &Lab, expected: &[&str]) {
    for host in lab.hosts() {
        assert_eq!(host.sh(&format!("ls {RELEASES}")).split_whitespace().collect::<Vec<_>>(), expected);
    }
}

/// 3.5's etcdctl is the last that speaks the v2 API.
fn v2(member: &Member, arguments: &str) -> Outcome {
    let ([ca, cert, key], url) = (member.tls_files(), member.client_url());
    member.host.try_sh(&format!(
        "ETCDCTL_API=2 {}/etcd/v{V3_5}/bin/etcdctl --endpoints {url} --ca-file {ca} --cert-file {cert} \
         --key-file {key} {arguments}",
        assets::ON_HOST
    ))
}

/// Points the inventory at a folder in the home folder whose only archive holds this as each program.
fn offer_program(lab: &mut Lab, content: &[u8]) {
    for program in ["etcd", "etcdctl", "etcdutl"] {
        lab.write(&format!("mirror/etcd/{program}"), content);
    }
    let pack = "chmod +x etcd/* && tar -czf etcd.tar.gz etcd && sha256sum etcd.tar.gz >SHA256SUMS";
    Outcome::of(Command::new("sh").args(["-c", pack]).current_dir(lab.home().join("mirror"))).succeeds();
    let url = format!("file://{}/mirror/etcd.tar.gz", lab.home().display());
    lab.inventory.set("etcd_download_url", url);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_loaded_cluster_goes_from_3_4_to_3_7_and_loses_no_write() {
    if !have(&[V3_4, V3_5, V3_7]) {
        return;
    }
    // With raft snapshots, as any cluster of some age has.
    let mut lab = founded_on(V3_4, 3, |lab| _ = lab.inventory.set("etcd_snapshot_count", 50));
    lab.inventory.unset("etcd_version");
    lab.run("upgrade --dry-run").exits(2).says("nothing says which version").says("for example 3.6.18");
    lab.run(&format!("upgrade --to {V3_7}")).exits(2).says("--yes");
    lab.inventory
        .set("etcd_version", V3_7)
        .set("etcd_download_url", "http://me:hunter2@127.0.0.1:9/{{ etcd_version }}");
    lab.unchanged_by(|| lab.run("upgrade --dry-run"))
        .succeeds()
        .says(&format!("the path of etcd-events is {V3_4} -> 3.5.37 -> 3.6.18 -> {V3_7}"))
        .says("point of no return: once its last member starts on 3.5.37, only a reset and restore")
        .says("http://127.0.0.1:9/3.5.37")
        .says("http://127.0.0.1:9/3.6.18")
        .says(&format!("http://127.0.0.1:9/{V3_7}"))
        .never_says("hunter2");
    lab.inventory.set("etcd_download_url", assets::download_url());

    let events = lab.host(1).member(EVENTS);
    events.etcdctl("user add root:secret");
    events.etcdctl("user grant-role root root");
    events.etcdctl("auth enable");
    lab.inventory.set("etcd_auth_user", "root").set("etcd_auth_password", "secret");
    lab.run("upgrade --yes").exits(3).says("etcd-events has authentication on, with which 3.4");
    lab.inventory.unset("etcd_auth_user").unset("etcd_auth_password");
    events.etcdctl("--user root:secret auth disable");

    let load = lab.load();
    let outcome = lab.converge(&format!("upgrade --via {V3_5},{V3_6}"));
    load.finish();
    assert_eq!(outcome.hosts_that_did("restart").len(), 18);
    let done = outcome.json()["done"].as_array().unwrap().clone();
    let last = |action: &str| done.iter().rposition(|change| change["action"] == action).unwrap();
    let first_stop = done.iter().position(|change| change["action"] == "restart").unwrap();
    assert!(last("release") < first_stop && last("snapshot") < first_stop);
    assert_eq!(outcome.hosts_that_did("snapshot").len(), 2);

    assert_all_run(&lab.all_members(), V3_7);
    for member in lab.all_members() {
        let environment = member.environment();
        assert_eq!(environment["ETCD_FEATURE_GATES"], "InitialCorruptCheck=true");
        assert_eq!(environment["ETCD_SNAPSHOT_COUNT"], "50");
        assert!(!member.journal().contains("unrecognized environment variable"), "{member}");
        assert!(member.etcdctl("endpoint status --write-out json").contains(r#""storageVersion":"3.7.0""#));
    }
    assert_releases(&lab, &[V3_6, V3_7]);
    assert!(lab.host(2).sh("/usr/local/bin/etcdctl version").contains(V3_7));
    lab.run("status").succeeds();
    lab.unchanged_by(|| lab.run("upgrade --yes")).succeeds().says("No changes");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_cluster_that_was_never_written_to_goes_from_3_4_to_3_6_with_all_its_members() {
    if !have(&[V3_4, V3_5]) {
        return;
    }
    let mut lab = founded_on(V3_4, 3, |_| ());
    lab.inventory.set("etcd_version", V3_6);
    let upgrade = |cluster: &str| format!("upgrade --via {V3_5} --cluster {cluster} --yes");

    lab.run(&upgrade("etcd")).succeeds();
    assert_all_run(&lab.members(ETCD), V3_6);
    assert_eq!(lab.host(1).member(ETCD).etcdctl("get --prefix --keys-only /"), "");

    // By hand, nothing is written first.
    for member in lab.members(EVENTS) {
        member.host.sh(&format!(
            "sed -i s,/{V3_4}/,/{V3_5}/, /etc/systemd/system/etcd-events.service; systemctl daemon-reload"
        ));
        member.systemctl("restart");
        wait_until("it serves", || member.try_etcdctl("get none").ok());
    }
    assert_all_run(&lab.members(EVENTS), V3_5);
    // The list comes from a snapshot, and the live file is not read.
    let dd = "#!/bin/sh\ncase $1 in */snap/db) touch /run/dd-ran; exit 1 ;; esac\nexec /bin/dd \"$@\"\n";
    lab.host(1).write("/usr/local/bin/dd", dd);
    lab.host(1).sh("chmod 755 /usr/local/bin/dd");
    lab.run(&upgrade("etcd-events")).exits(3).says("the database on node1 lists");
    lab.host(1).sh("rm /usr/local/bin/dd && test ! -e /run/dd-ran");
    let mut outcome = lab.unchanged_by(|| lab.run(&upgrade("etcd-events"))).exits(3).says("live members as removed");
    // The member whose addition is applied first is on no list.
    for _ in 0..2 {
        let remedy = outcome.stderr.split('`').find_map(|part| part.strip_prefix("etcdform "));
        lab.run(&format!("{} --yes", remedy.unwrap_or_else(|| panic!("no remedy in {outcome}")))).succeeds();
        outcome = lab.run(&upgrade("etcd-events"));
    }
    outcome.succeeds();
    assert_all_run(&lab.all_members(), V3_6);
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn v2_requests_are_cleaned_away_and_v2_keys_are_refused() {
    if !have(&[V3_5_EARLY, V3_5]) {
        return;
    }
    let enabled = serde_json::json!({"ETCD_ENABLE_V2": "true"});
    let mut lab = founded_on(V3_5_EARLY, 3, |lab| _ = lab.inventory.set("etcd_extra_vars", enabled));
    lab.inventory.unset("etcd_extra_vars").set("etcd_version", V3_6);
    let (main, events) = (lab.host(1).member(ETCD), lab.host(1).member(EVENTS));
    v2(&main, "get --quorum /none");
    v2(&events, "set /network/config x").succeeds();

    let upgrade = format!("upgrade --via {V3_5}");
    lab.unchanged_by(|| lab.run(&format!("{upgrade} --yes"))).exits(3).says("etcd-events holds data of the v2 API");
    lab.run(&format!("upgrade --via {V3_5_EARLY},3.5.20 --yes")).exits(3).says("3.5.20 is too early");

    // The other cluster keeps its processes, and the release that they run.
    let pids = || lab.members(EVENTS).iter().map(Member::pid).collect::<Vec<_>>();
    let before = pids();
    let outcome = lab.perform(&format!("{upgrade} --cluster etcd"));
    assert_eq!(outcome.hosts_that_did("restart").len(), 6);
    assert_all_run(&lab.members(ETCD), V3_6);
    assert!(!main.environment().contains_key("ETCD_ENABLE_V2"));
    assert_eq!(pids(), before);
    assert_releases(&lab, &[V3_5_EARLY, V3_5, V3_6]);
    events.systemctl("restart");
    assert_eq!(events.status().version, V3_5_EARLY);

    lab.perform(&format!("upgrade --to {V3_5} --cluster etcd-events"));
    assert_eq!(v2(&events, "get /network/config").succeeds().stdout.trim(), "x");
    v2(&events, "rm --recursive /network").succeeds();
    let outcome = lab.converge("upgrade");
    assert_eq!(outcome.hosts_that_did("restart").len(), 6);
    assert_all_run(&lab.all_members(), V3_6);
    assert_releases(&lab, &[V3_5, V3_6]);
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn v2_keys_behind_a_disabled_api_are_found_before_anything_stops() {
    if !have(&[V3_5_EARLY, V3_5]) {
        return;
    }
    let enabled = serde_json::json!({"ETCD_ENABLE_V2": "true"});
    let mut lab = founded_on(V3_5_EARLY, 1, |lab| {
        lab.inventory.set("etcd_events_extra_vars", enabled).set("etcd_snapshot_count", 1);
    });
    let events = lab.host(1).member(EVENTS);
    v2(&events, "set /left behind").succeeds();
    (0..3).for_each(|_| events.put("/later", "x"));
    events.host.sh("sed -i /ETCD_ENABLE_V2/d /etc/etcd-events.env; systemctl restart etcd-events");
    events.put("/later", "y");
    lab.inventory.unset("etcd_events_extra_vars").set("etcd_version", V3_6);

    let (pids, upgrade) = (lab.pids(), format!("upgrade --via {V3_5} --allow-downtime"));
    lab.run(&format!("upgrade --via {V3_5} --yes")).exits(3).says("quorum");
    lab.run(&format!("{upgrade} --yes")).exits(1).says("etcd-events holds data of the v2 API");
    assert_eq!(lab.pids(), pids);

    lab.run(&format!("upgrade --to {V3_5} --allow-downtime --yes")).succeeds();
    lab.unchanged_by(|| lab.run(&format!("{upgrade} --dry-run"))).exits(3).says("write-only-skip-check");
    lab.inventory.set("etcd_events_extra_vars", serde_json::json!({"ETCD_V2_DEPRECATION": "write-only-skip-check"}));
    lab.inventory.unset("etcd_snapshot_count");
    // Logs that are known to be clean take no restart of their own.
    assert_eq!(lab.converge(&upgrade).hosts_that_did("restart").len(), 2);
    assert_all_run(&lab.all_members(), V3_6);

    // A recovery runs etcd outside its unit, on data that still holds the abandoned keys.
    lab.add_hosts(1);
    lab.inventory.members(&[1, 2]);
    lab.run("apply").succeeds();
    lab.power_off(&[2]);
    events.host.sh("grep -q behind $(ls /var/lib/etcd-events/member/snap/*.snap | tail -n 1)");
    lab.perform("recover --lost node2");
    assert_eq!(events.get("/later"), "y");
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_unfit_cluster_archive_or_program_stops_an_upgrade_and_does_no_harm() {
    if !have(&[V3_7]) {
        return;
    }
    let mut lab = founded_on(V3_6, 3, |_| {});
    lab.inventory.set("etcd_version", V3_7);
    let before = lab.fingerprint();
    lab.run("upgrade --yes --limit node1,node2").exits(3).says("cannot leave out node3");
    lab.run(&format!("upgrade --yes --to {V3_5}")).exits(3).says(&format!("etcdform downgrade --to {V3_5}"));
    lab.run(&format!("downgrade --yes --to {V3_4}")).exits(3).says("one minor version at a time");
    lab.run("upgrade --yes --to 3.7.999").exits(1).says("v3.7.999");
    lab.run(&format!("upgrade --yes -e etcd_binary_checksum={}", "ab".repeat(32))).exits(1).says("wrong checksum");
    let mut foreign = fs::read("/bin/true").unwrap();
    // The ELF header's machine becomes s390x.
    foreign[18] = 22;
    offer_program(&mut lab, &foreign);
    lab.run("upgrade --yes").exits(1).says(&format!("is not etcd {V3_7} for"));
    lab.inventory.set("etcd_download_url", assets::download_url()).set_on(3, "ansible_port", 9);
    lab.run("upgrade --yes").exits(3).says("needs every host").says("node3");
    lab.inventory.unset_on(3, "ansible_port").members(&[1, 2]);
    lab.run("upgrade --yes").exits(3).says("is not in the inventory");
    lab.inventory.members(&[1, 2, 3]);
    before.assert_same(&lab.fingerprint());

    lab.run("member stop node3 --cluster etcd-events").succeeds();
    lab.run("upgrade --yes").exits(3).says("node3 is held down");
    lab.run("member start node3").succeeds();
    let member = lab.host(2).member(ETCD);
    member.systemctl("stop");
    lab.run("upgrade --yes").exits(3).says("node2 is not running");
    member.systemctl("start");
    lab.assert_healthy();

    for host in lab.hosts() {
        host.sh(&format!(
            "cp -a {RELEASES}/{V3_6} {RELEASES}/{V3_7} && cd {RELEASES}/{V3_7} && rm etcd && \
             printf '#!/bin/sh\\necho no such instruction >&2; exit 1\\n' >etcd && chmod 755 etcd"
        ));
    }
    let (pids, load) = (lab.pids(), lab.load());
    lab.run("upgrade --yes").exits(1).says("no such instruction").says("has its previous files back");
    load.finish();
    assert_all_run(&lab.all_members(), V3_6);
    assert_eq!(lab.pids().iter().zip(&pids).filter(|(now, before)| now != before).count(), 1);

    // Naming the running release gives the upgrade up.
    lab.inventory.set("etcd_version", V3_6);
    lab.run("status").exits(4).says("etcdform upgrade");
    assert!(lab.converge(&format!("upgrade --to {V3_6}")).hosts_that_did("restart").is_empty());
    lab.run("status").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_killed_upgrade_is_finished_and_a_newer_version_is_kept() {
    if !have(&[V3_5]) {
        return;
    }
    let mut lab = founded_on(V3_5, 3, |_| {});
    let load = lab.load();
    lab.spawn(&format!("upgrade --to {V3_6} --yes")).kill_at_line("restart etcd done");
    let mixed = wait_for("a member of each version serves", || {
        lab.run("status").mentions("mixed versions").then(|| versions(&lab.all_members()))
    });
    lab.run("status").exits(4).says(&format!("finish it with `etcdform upgrade --to {V3_6}`"));
    lab.run("certs rotate --ca --yes").exits(3).says("not finished");
    lab.run(&format!("upgrade --to {V3_6} --cluster etcd-events --yes")).exits(3).says("not finished");

    let pids = lab.pids();
    lab.run("apply").succeeds();
    assert_eq!(lab.pids(), pids);
    lab.run("restart --cluster etcd").succeeds();
    load.finish();
    lab.power_off(&[1, 2, 3]);
    lab.boot(&[1, 2, 3]);
    lab.assert_healthy();
    assert_eq!(versions(&lab.all_members()), mixed);

    // The inventory still says 3.5, so the target is the one that the hosts remember.
    let snapshots = |lab: &Lab| lab.host(1).sh("ls /var/backups/etcdform");
    let earlier = snapshots(&lab);
    let mut retry = lab.spawn("upgrade --yes -e etcd_backup_retention_count=1");
    retry.wait_for_line("restart etcd-events: started");
    retry.signal("INT");
    retry.finish().exits(130).says("run the same command again");
    lab.hosts().iter().for_each(Host::wait_for_lock);
    assert!(earlier.lines().all(|name| snapshots(&lab).contains(name)), "{earlier}");
    lab.assert_healthy();
    lab.converge("upgrade");
    assert_all_run(&lab.all_members(), V3_6);
    lab.run("status").succeeds();
    lab.run("backup list").succeeds().says("(before a version change)");

    lab.unchanged_by(|| lab.run("upgrade --yes")).succeeds().says("newer than the inventory's");
    lab.add_hosts(1);
    lab.inventory.members(&[1, 2, 3, 4]);
    assert!(lab.run("apply --json").succeeds().hosts_that_did("restart").is_empty());
    assert_all_run(&lab.all_members(), V3_6);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_loaded_cluster_goes_back_from_3_7_to_3_5_through_interruptions() {
    if !have(&[V3_5_EARLY, V3_5, V3_7]) {
        return;
    }
    let mut lab = founded_on(V3_7, 3, |_| {});
    let load = lab.load();
    lab.inventory.set("etcd_version", V3_6);
    lab.converge(&format!("downgrade --to {V3_6}"));
    assert_all_run(&lab.all_members(), V3_6);

    let downgrade = format!("downgrade --to {V3_5}");
    lab.inventory.set("etcd_version", V3_5);
    lab.spawn(&format!("{downgrade} --yes")).kill_at_line("restart etcd done");
    lab.assert_healthy();
    lab.run("status").exits(4).says(&format!("finish it with `etcdform {downgrade}`"));
    lab.run("upgrade --yes").exits(3).says("not finished");
    let mixed = versions(&lab.all_members());
    lab.run("apply").succeeds();
    lab.run("restart --cluster etcd").succeeds();
    assert_eq!(versions(&lab.all_members()), mixed);
    lab.converge(&downgrade);
    assert_all_run(&lab.all_members(), V3_5);
    assert_eq!(lab.host(1).member(ETCD).environment()["ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK"], "true");

    lab.run(&format!("downgrade --to {V3_4} --yes")).exits(3).says("3.5 has no working downgrade");
    lab.run(&format!("downgrade --to {V3_5_EARLY} --cluster etcd-events --yes")).exits(3).says("known to lose data");
    lab.perform(&format!("downgrade --to {V3_5_EARLY} --cluster etcd-events --allow-known-faults"));
    assert_all_run(&lab.members(EVENTS), V3_5_EARLY);
    load.finish();
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_unfinished_change_of_version_can_be_turned_back_sweep() {
    if !have(&[V3_4, V3_5]) {
        return;
    }
    let mut lab = founded_on(V3_4, 3, |lab| _ = lab.inventory.set("etcd_events_cluster_enabled", false));
    let load = lab.load();
    let interrupt = |lab: &Lab, line: &str| {
        lab.spawn(&format!("{line} --yes")).kill_at_line("restart etcd: started");
        lab.assert_healthy();
    };
    interrupt(&lab, &format!("upgrade --to {V3_5}"));
    lab.converge(&format!("downgrade --to {V3_4}"));
    assert_all_run(&lab.all_members(), V3_4);

    lab.inventory.set("etcd_version", V3_6);
    lab.converge(&format!("upgrade --via {V3_5}"));
    interrupt(&lab, &format!("downgrade --to {V3_5}"));
    lab.converge(&format!("upgrade --to {V3_6}"));
    for member in lab.all_members() {
        let status = || member.etcdctl("endpoint status --write-out json");
        wait_until(&format!("{member} stores as 3.6"), || status().contains(r#""storageVersion":"3.6.0""#));
        assert!(!status().contains(r#""enabled":true"#));
    }
    load.finish();
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_a_revocation_list_that_3_6_reads_only_once_it_is_converted() {
    if !have(&[V3_5]) {
        return;
    }
    let mut lab = founded_on(V3_5, 1, |lab| _ = lab.inventory.set("etcd_events_cluster_enabled", false));
    let (host, list) = (lab.host(1), "/etc/revoked");
    // etcd looks at neither the list's issuer nor its signature.
    let (key, now) = (rcgen::KeyPair::generate().unwrap(), rcgen::date_time_ymd(2026, 1, 1));
    let params = rcgen::CertificateRevocationListParams {
        this_update: now,
        next_update: rcgen::date_time_ymd(2126, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: Vec::new(),
        key_identifier_method: rcgen::KeyIdMethod::Sha256,
    };
    let revoked = params.signed_by(&rcgen::Issuer::new(rcgen::CertificateParams::default(), key)).unwrap();
    host.write(list, revoked.pem().unwrap());
    lab.inventory.set("etcd_extra_vars", serde_json::json!({"ETCD_CLIENT_CRL_FILE": list}));
    lab.run("apply --yes --allow-downtime").succeeds();
    lab.inventory.set("etcd_version", V3_6);

    lab.run("upgrade --dry-run").exits(3).says("/etc/revoked on node1 is in PEM");
    host.write(list, revoked.der());
    lab.run("upgrade --yes --allow-downtime").succeeds();
    assert_all_run(&lab.all_members(), V3_6);
}
