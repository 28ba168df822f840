//! Each changing command beside a real Patroni, with authentication on and a failover since the backup.

use super::fixture::Cluster;
use crate::lab::{V3_5_EARLY, have, quote, wait_for, wait_until};

const CONFIG: &str = "/etc/patroni/config.yml";

struct Database {
    cluster: Cluster,
    rows: usize,
}

impl Database {
    /// `saved.db` is from when node1 was the primary. Now node2 is, and has rows that node1 lacks until it catches up.
    fn after_a_failover(version: Option<&str>) -> Self {
        let mut cluster = Cluster::patroni();
        cluster.lab.run("apply").succeeds();
        if let Some(version) = version {
            cluster.lab.perform(&format!("downgrade --to {version}"));
        }
        let (first, hosts) = (cluster.lab.host(1), [1, 2].map(|host| cluster.lab.host(host)));
        first.sh(&format!("patronictl -c {CONFIG} pause --wait"));
        hosts.iter().for_each(|host| _ = host.sh("systemctl stop patroni"));
        for command in ["user add root:right", "user grant-role root root", "auth enable"] {
            cluster.etcd(1).etcdctl(command);
        }
        cluster.lab.inventory.set("etcd_auth_user", "root").set("etcd_auth_password", "right");
        for host in &hosts {
            // This Patroni would ask for the members without its login.
            host.sh(&format!("printf '  username: root\\n  password: right\\n  use_proxies: true\\n' >>{CONFIG}; systemctl start patroni"));
        }
        wait_until("Patroni resumes", || first.try_sh(&format!("patronictl -c {CONFIG} resume --wait")).ok());
        let mut database = Self { cluster, rows: 0 };
        database.sql("create table ledger (entry int)");
        database.cluster.lab.run("backup create --out saved.db").succeeds();
        wait_until("node2 is the primary", || {
            first.try_sh(&format!("patronictl -c {CONFIG} switchover --force --candidate node2"));
            database.cluster.primaries() == [2]
        });
        database.commit_a_row();
        database
    }

    /// On the primary, once it takes writes.
    fn sql(&self, statement: &str) -> String {
        wait_for("the primary answers", || {
            let primary = self.cluster.lab.host(*self.cluster.primaries().first()?);
            let reply = primary.try_sh(&format!("psql -U postgres -h /run/postgresql -Atc {}", quote(statement)));
            reply.ok().then(|| reply.stdout.trim().to_owned())
        })
    }

    fn commit_a_row(&mut self) {
        self.sql("insert into ledger values (1)");
        self.rows += 1;
    }

    /// `/primary` answers only on the holder of the lock, so the same answer afterwards means that it has kept it.
    fn survives(&mut self, what: &str, command: impl FnOnce(&mut Cluster)) {
        self.commit_a_row();
        command(&mut self.cluster);
        let etcdctl =
            |line: &str| self.cluster.lab.run(&format!("etcdctl -- {line}")).succeeds().stdout.trim().to_owned();
        // Only a Patroni that reaches etcd again writes its position there.
        etcdctl("del /service/postgres-cluster/status");
        wait_until(&format!("Patroni works after {what}"), || {
            self.sql("select txid_current(), pg_switch_wal()");
            !etcdctl("get /service/postgres-cluster/status").is_empty()
        });
        self.commit_a_row();
        assert_eq!(self.cluster.primaries(), [2], "after {what}");
        assert_eq!(self.sql("select count(*) from ledger"), self.rows.to_string(), "after {what}");
    }

    fn survives_each(&mut self, lines: &[&str]) {
        for line in lines {
            self.survives(line, |cluster| _ = cluster.lab.perform(line));
        }
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn patroni_keeps_its_primary_and_its_rows_through_a_restore() {
    if !have(&["others"]) {
        return;
    }
    let mut database = Database::after_a_failover(None);
    database.cluster.lab.run("clients").succeeds().says("patroni 3.");
    let lease = |cluster: &Cluster| {
        cluster.etcd(1).json("--user root:right get /service/postgres-cluster/leader")["kvs"][0]["lease"]
            .as_i64()
            .unwrap()
    };
    let held = lease(&database.cluster);
    database.survives("restore", |cluster| {
        _ = cluster.lab.run("restore saved.db --yes").succeeds().never_says("lose their locks")
    });
    assert_eq!(lease(&database.cluster), held);
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_every_change_beside_patroni() {
    if !have(&["others", V3_5_EARLY]) {
        return;
    }
    let mut database = Database::after_a_failover(None);
    database.survives_each(&[
        "apply -e etcd_max_wals=7",
        "restart",
        "defrag",
        "backup create",
        "member stop node3",
        "member start node3",
        "member replace node3",
        "keys restore --from saved.db --prefix /service/ --overwrite",
        "restore saved.db",
    ]);
    database.cluster.lab.run("upgrade --to 3.6.17 --yes").exits(3).says("may never log in again");
    database.survives("an upgrade and a downgrade", |cluster| {
        let patronictl = |verb| cluster.lab.host(2).try_sh(&format!("patronictl -c {CONFIG} {verb} --wait")).ok();
        wait_until("Patroni pauses", || patronictl("pause"));
        cluster.lab.perform("upgrade --to 3.6.17 --allow-downtime");
        cluster.lab.perform("downgrade --to 3.5.36 --allow-downtime");
        [2, 1].iter().for_each(|host| _ = cluster.lab.host(*host).sh("systemctl restart patroni"));
        cluster.primary();
        wait_until("Patroni resumes", || patronictl("resume"));
    });
    database.survives("recover", |cluster| {
        [2, 3]
            .iter()
            .for_each(|host| _ = cluster.lab.host(*host).sh("systemctl stop etcd; rm -r /var/lib/etcd/member"));
        cluster.lab.run("recover --yes").succeeds();
    });
    database.survives("a move to TLS", |cluster| {
        cluster.lab.inventory.set("etcd_peer_tls", true).set("etcd_client_tls", "both");
        cluster.lab.perform("apply");
        cluster.lab.run("certs issue patroni --no-common-name --out issued").succeeds();
        cluster.point_patroni_at_tls("issued");
    });
    database.survives_each(&["certs rotate"]);
    database.survives("a rotation of the CA", |cluster| {
        cluster.lab.run("certs rotate --ca --yes").exits(5).says("the certificate patroni").says("patroni on node2");
        cluster.lab.run("certs issue patroni --no-common-name --out issued --force").succeeds();
        cluster.point_patroni_at_tls("issued");
        cluster.lab.perform("certs rotate --ca --clients-reloaded");
    });
    database.survives_each(&["member remove node3"]);

    let older = Database::after_a_failover(Some(V3_5_EARLY));
    older
        .cluster
        .lab
        .run("upgrade --to 3.5.36 --yes")
        .exits(3)
        .says("would break Patroni")
        .says("patroni on node2 is 3.");
}
