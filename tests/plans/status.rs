//! What `status` makes of members that etcdform did not set up.

use serde_json::Value;

use crate::harness::Story;
use crate::harness::installers::Installer::{ByHand, Docker, Kubeadm, Kubespray, Package};
use crate::harness::model::kubelet::ETCD_MANIFEST;
use crate::outline::{items, text, without_chance};

/// Those that do not depend on how many calls a run has made.
const MEMBER_FIELDS: [&str; 8] = ["host", "name", "state", "run_by", "version", "client_url", "quota", "settings"];

fn status(situation: &str, mut story: Story) -> String {
    let run = story.attempt("status");
    let mut lines = vec![format!("# {situation}: exit {}", run.exit.unwrap())];
    let clusters = items(&run.json, "clusters");
    for member in clusters.iter().flat_map(|cluster| items(cluster, "members")) {
        lines.push(MEMBER_FIELDS.map(|field| member[field].to_string()).join(" "));
    }
    let of_clusters = clusters.iter().flat_map(|cluster| items(cluster, "findings"));
    lines.extend(run.list("findings").iter().chain(of_clusters).map(finding));
    without_chance(&lines.join("\n"))
}

fn finding(finding: &Value) -> String {
    format!("{}: {}\n  hint: {}", text(finding, "code"), text(finding, "message"), text(finding, "hint"))
}

#[test]
fn of_static_pods() {
    let adopted = || Story::built_by(Kubeadm).run("apply");
    let moved = adopted().then(|world| world.host("host2").disk.rename(ETCD_MANIFEST, "/root/etcd.yaml"));
    let edited = adopted().then(|world| {
        let disk = &mut world.host("host2").disk;
        let manifest = disk.text(ETCD_MANIFEST).unwrap().replace("/server.crt", "/absent.crt");
        disk.write(ETCD_MANIFEST, manifest).mode = 0o600;
    });
    let reports = [
        status("not adopted", Story::built_by(Kubeadm)),
        status("adopted", adopted()),
        status("a setting not applied", adopted().set("etcd_max_wals=9")),
        status("host2 held", adopted().run("member stop host2")),
        status("host1 wiped", adopted().wipe("host1")),
        status("host2's manifest moved away", moved),
        status("host2's manifest names a file that is absent", edited),
        status("host3 reimaged", adopted().reimage("host3")),
    ];
    insta::assert_snapshot!(reports.join("\n\n"));
}

#[test]
fn of_other_tools_units() {
    let mut reports = Vec::new();
    for installer in [Kubespray, Docker, Package, ByHand] {
        reports.push(status(&format!("{installer:?}"), Story::built_by(installer)));
        reports.push(status(&format!("{installer:?}, host3 stopped"), Story::built_by(installer).stop("host3")));
    }
    insta::assert_snapshot!(reports.join("\n\n"));
}
