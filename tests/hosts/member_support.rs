//! Checks that the tests of removal, repair and maintenance share.

use crate::lab::{BOTH, CERT_DIR, Host, Lab, Member};

/// The member IDs in both clusters, as this host lists them.
pub fn ids(host: &Host) -> Vec<u64> {
    BOTH.into_iter().flat_map(|cluster| host.member(cluster).list()).map(|member| member.id).collect()
}

pub fn own_ids(host: &Host) -> [u64; 2] {
    BOTH.map(|cluster| host.member(cluster).status().member_id)
}

pub fn pids(host: &Host) -> [Option<u32>; 2] {
    BOTH.map(|cluster| host.member(cluster).pid())
}

/// How many earlier data folders, each with its database, lie beside this member's.
pub fn copies_set_aside(member: &Member) -> usize {
    let databases = format!("find /var/lib/{} -path '*/set-aside-*/snap/db'", member.cluster.name);
    member.host.sh(&databases).lines().count()
}

pub fn private_keys(host: &Host) -> Vec<String> {
    host.sh(&format!("find {CERT_DIR} -name '*-key.pem' -printf '%f\\n' | sort")).lines().map(str::to_owned).collect()
}

/// Nothing runs or could start, and the data is kept.
#[track_caller]
pub fn assert_taken_down(host: &Host) {
    for member in BOTH.map(|cluster| host.member(cluster)) {
        let name = member.cluster.name;
        assert_eq!(member.pid(), None, "{member}");
        assert_eq!(host.sh(&format!("find /etc/systemd/system -name {name}.service")), "", "{member}");
        assert!(!host.exists(&member.env_file()) && !host.exists(&format!("/var/lib/{name}/member")), "{member}");
        assert!(copies_set_aside(&member) > 0, "{member}");
    }
}

#[track_caller]
pub fn assert_retired(host: &Host) {
    assert_taken_down(host);
    assert_eq!(private_keys(host), [""; 0], "{}", host.name);
}

/// Has a host's `kube-apiserver.yaml` list these hosts' members.
pub fn point_api_server(lab: &Lab, client: u8, members: &[u8]) {
    let [main, events] = BOTH
        .map(|cluster| members.iter().map(|&number| lab.host(number).member(cluster).client_url()).collect::<Vec<_>>());
    let manifest = format!(
        "kind: Pod\nspec:\n  containers:\n  - command:\n    - kube-apiserver\n    - --etcd-servers={}\n    \
         - --etcd-servers-overrides=/events#{}\n",
        main.join(","),
        events.join(";")
    );
    lab.host(client).write("/etc/kubernetes/manifests/kube-apiserver.yaml", manifest);
}
