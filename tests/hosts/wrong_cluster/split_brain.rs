//! Several clusters that serve where the inventory describes one.

use serde_json::json;

use super::lab_of;
use crate::backups::FOLDER;
use crate::lab::assets::ON_HOST;
use crate::lab::{ETCD, Lab, V3_6};

/// Replaces these members' data with a snapshot from the workstation, as a person would.
fn restore_by_hand(lab: &Lab, file: &str, hosts: &[u8], flags: impl Fn(u8) -> String) {
    for &number in hosts {
        let host = lab.host(number);
        host.write("/root/saved.db", std::fs::read(lab.home().join(file)).unwrap());
        host.sh(&format!(
            "systemctl stop etcd; rm -rf /var/lib/etcd/member /root/new; {ON_HOST}/etcd/v{V3_6}/bin/etcdutl snapshot \
             restore /root/saved.db --data-dir /root/new {}; chown -R etcd: /root/new; mv /root/new/member /var/lib/etcd",
            flags(number)
        ));
    }
    hosts.iter().for_each(|&number| drop(lab.host(number).member(ETCD).systemctl("start --no-block")));
}

#[test]
#[ignore = "needs root and test hosts"]
fn each_side_is_shown_and_only_a_person_gives_up_the_one_with_more_data() {
    let lab = lab_of(3, &[1, 2, 3]);
    lab.run("apply").succeeds();
    let members = lab.members(ETCD);
    lab.run("backup create --out empty.db").succeeds();
    members[0].put("/kept", "everywhere");
    lab.run("backup create --out full.db").succeeds();

    restore_by_hand(&lab, "full.db", &[1, 2, 3], |_| String::new());
    members.iter().for_each(|member| member.put(&format!("/only/{}", member.host.name), "here"));
    members[1].put("/more", "here");
    lab.unchanged_by(|| {
        let status = lab.run("status").exits(4).says("serves as 3 separate clusters").never_says("3 of 3");
        status.says("at revision 4, with 3 keys").says("recover --keep node2");
        lab.run("apply").exits(3);
        lab.run("member replace node2 --yes").exits(3);
    });
    lab.converge("recover --keep node2");
    assert_eq!((members[0].get("/more").as_str(), members[0].get("/only/node1").as_str()), ("here", ""));
    assert!(members[0].list().iter().all(|member| !member.peer_urls[0].contains("localhost")));
    members[0].host.sh(&format!("grep -qa /only/node1 {FOLDER}/*_change.db"));
    lab.assert_healthy();

    let peer = |number: u8| format!("https://{}:2380", lab.host(number).ip);
    let name = |number: u8| lab.host(number).member(ETCD).configured("ETCD_NAME").unwrap();
    let among = |hosts: &[u8], own: u8| {
        let all: Vec<String> = hosts.iter().map(|&host| format!("{}={}", name(host), peer(host))).collect();
        format!("--name {} --initial-advertise-peer-urls {} --initial-cluster {}", name(own), peer(own), all.join(","))
    };
    restore_by_hand(&lab, "full.db", &[1], |own| among(&[1], own));
    restore_by_hand(&lab, "empty.db", &[2, 3], |own| among(&[2, 3], own));
    assert_eq!(members.iter().map(|member| member.get("/kept")).collect::<Vec<_>>(), ["everywhere", "", ""]);
    let finding = &lab.run("status --json").exits(4).json()["findings"][0];
    assert_eq!(finding["code"], "split-brain");
    assert_eq!(finding["remedy"]["command"], json!(["recover", "--keep", "node1"]));
    lab.unchanged_by(|| lab.run("member replace node1 --yes").exits(3));
    lab.spawn("recover --keep node1 --yes").kill_at_line("set-aside .* done");
    lab.run("recover --keep node1 --yes").succeeds();
    assert_eq!(members[2].get("/kept"), "everywhere");
    lab.assert_healthy();
}
