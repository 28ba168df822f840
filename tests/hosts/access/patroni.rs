//! Two Patroni clusters on one etcd, each with a certificate from cfssl and a user of its own.

use serde_json::{Value, json};

use super::signer::use_cfssl;
use crate::certs_support::ClientFiles;
use crate::lab::{ETCD, Lab, have, http_get, quote, wait_for, wait_until};

const DATABASES: [(&str, [u8; 2]); 2] = [("ledger", [1, 4]), ("shop", [5, 6])];

/// Equal before and after only if PostgreSQL neither failed over, nor was demoted, nor restarted.
fn primary(lab: &Lab, hosts: [u8; 2]) -> (u8, Value, Value) {
    let ask = |host: u8| {
        let state: Value = serde_json::from_str(&http_get((lab.host(host).ip, 8008).into(), "/primary")?).ok()?;
        Some((host, state["timeline"].clone(), state["postmaster_start_time"].clone()))
    };
    wait_for("there is a primary", || hosts.into_iter().find_map(ask))
}

/// Only a Patroni that reaches etcd writes its own key there again.
fn assert_all_reach_etcd(lab: &Lab) {
    let member = lab.host(2).member(ETCD);
    for (scope, hosts) in DATABASES {
        member.etcdctl(&format!("del --prefix /service/{scope}/members/"));
        for key in hosts.map(|host| format!("/service/{scope}/members/node{host}")) {
            wait_until(&format!("{key} is back"), || !member.get(&key).is_empty());
        }
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_two_patroni_clusters_that_share_one_etcd() {
    if !have(&["others", "cfssl", "patroni"]) {
        return;
    }
    let mut lab = Lab::with_image(6, "others");
    lab.inventory.members(&[1, 2, 3]).group("databases", &[4, 5, 6]).set("etcd_events_cluster_enabled", false);
    use_cfssl(&mut lab, "company");
    let user = |scope: &str| json!({"password": format!("{scope}-word"), "readwrite": [format!("/service/{scope}/")]});
    let auth = |enabled: bool| json!({"enabled": enabled, "users": {"ledger": user("ledger"), "shop": user("shop")}});
    for (scope, host) in DATABASES.into_iter().flat_map(|(scope, hosts)| hosts.map(|host| (scope, host))) {
        let certificate = json!({"name": scope, "dir": "/etc/patroni-etcd", "owner": "postgres", "common_name": false});
        lab.inventory.set_on(host, "etcd_client_certificates", json!([certificate]));
    }
    lab.inventory.set("etcd_auth", auth(true));
    lab.converge("apply");
    let endpoints: Vec<String> = [1, 2, 3].map(|host| format!("{}:2379", lab.host(host).ip)).into();
    for (scope, [first, second]) in DATABASES {
        let file = |name: &str| format!("/etc/patroni-etcd/{name}.pem");
        let etcd = json!({"hosts": endpoints, "protocol": "https", "use_proxies": true, "cacert": file("ca"), "cert": file(scope),
            "key": file(&format!("{scope}-key")), "username": scope, "password": format!("{scope}-word")});
        lab.others(&format!("patroni-only {scope} {} {first} {second}", quote(&etcd.to_string())));
    }
    let primaries = |lab: &Lab| DATABASES.map(|(_, hosts)| primary(lab, hosts));
    let (before, member) = (primaries(&lab), lab.host(2).member(ETCD));
    let files = |scope: &str, host: u8| ClientFiles::in_folder(&lab.host(host).path("/etc/patroni-etcd"), scope);
    let (ledger, shop) = (files("ledger", 4), files("shop", 5));
    for (own, files, other) in [("ledger", &ledger, "shop"), ("shop", &shop, "ledger")] {
        let read =
            |scope: &str| files.etcdctl(&member, &format!("--user {own}:{own}-word get /service/{scope}/leader"));
        read(own).succeeds().says("node");
        read(other).exits(1).says("permission denied");
        files.etcdctl(&member, &format!("get /service/{other}/leader")).exits(1);
    }
    lab.run("certs status").succeeds().says("89 days");

    // The first takes a roll, and the second only closes connections.
    for _ in 0..2 {
        let leaked = shop.kept(&lab);
        lab.converge("certs revoke shop");
        leaked.assert_revoked(&lab);
        assert_all_reach_etcd(&lab);
        assert_eq!(primaries(&lab), before);
    }
    lab.perform("apply -e etcd_cert_renew_before=40000 -e certificates_duration=90");
    lab.inventory.set("etcd_auth", auth(false));
    lab.converge("apply");
    assert_all_reach_etcd(&lab);
    lab.inventory.set("etcd_auth", auth(true));
    lab.converge("apply");
    assert_all_reach_etcd(&lab);
    assert_eq!(primaries(&lab), before);
}
