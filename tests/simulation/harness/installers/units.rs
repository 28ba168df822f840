//! Members that systemd runs from a unit which another tool or a person wrote.

use super::pki::Ca;
use super::{MEMBERS, VERSION, initial_cluster, put_programs};
use crate::harness::model::World;
use crate::harness::model::disk::{Body, Disk};
use crate::harness::model::host::{Host, PACKAGE_UNIT_DIR, UNIT_DIR};

const CERT_DIR: &str = "/etc/ssl/etcd/ssl";

/// `write` is given each host with its name, and then the unit is enabled and started there.
fn install(world: &mut World, unit: &str, user: &str, write: impl Fn(&str, &mut Host)) {
    let data_dir = world.data_dir;
    for name in MEMBERS {
        let host = world.host(name);
        host.users.insert(user.into());
        host.groups.insert(user.into());
        host.disk.put(data_dir, Body::Dir, 0o700);
        write(name, host);
        host.set_enabled(unit, true);
        world.start(name, unit).unwrap();
        let host = world.host(name);
        let runs_as = host.process(unit).unwrap().launch.user.clone();
        give(&mut host.disk, data_dir, user);
        give(&mut host.disk, &format!("{data_dir}/member"), &runs_as);
    }
}

fn give(disk: &mut Disk, folder: &str, user: &str) {
    for path in disk.tree(folder) {
        let node = disk.node_mut(&path).unwrap();
        (node.owner, node.group) = (user.into(), user.into());
    }
}

fn unit(service: &str) -> String {
    format!("[Service]\n{service}\nRestart=always\n\n[Install]\nWantedBy=multi-user.target\n")
}

fn membership(name: &str, address: &str, scheme: &str, members: &str) -> String {
    format!(
        "ETCD_NAME={name}\n\
         ETCD_LISTEN_CLIENT_URLS={scheme}://{address}:2379,{scheme}://127.0.0.1:2379\n\
         ETCD_ADVERTISE_CLIENT_URLS={scheme}://{address}:2379\n\
         ETCD_LISTEN_PEER_URLS={scheme}://{address}:2380\n\
         ETCD_INITIAL_ADVERTISE_PEER_URLS={scheme}://{address}:2380\n\
         ETCD_INITIAL_CLUSTER={members}\n\
         ETCD_INITIAL_CLUSTER_STATE=new\n"
    )
}

pub fn install_as_kubespray(world: &mut World) {
    kubespray(world, |_| ());
}

pub fn install_in_docker(world: &mut World) {
    let script = format!(
        "#!/bin/bash\n/usr/bin/docker run --restart=on-failure:5 --env-file=/etc/etcd.env --net=host \
         -v {CERT_DIR}:{CERT_DIR}:ro -v /var/lib/etcd:/var/lib/etcd:rw \
         registry.invalid/coreos/etcd:v{VERSION} /usr/local/bin/etcd \"$@\"\n"
    );
    kubespray(world, |disk| disk.write("/usr/local/bin/etcd", &script).mode = 0o750);
}

fn kubespray(world: &mut World, finish: impl Fn(&mut Disk)) {
    let (ca, members) = (Ca::new("etcd-ca", world.now()), initial_cluster(world, &MEMBERS, "etcd", "https", 2380));
    let addresses = MEMBERS.map(|name| world.hosts[name].address.clone());
    let mut names = vec!["localhost", "etcd", "etcd.kube-system", "etcd.kube-system.svc"];
    names.extend(["etcd.kube-system.svc.cluster.local", "127.0.0.1", "::1"].into_iter().chain(MEMBERS));
    names.extend(addresses.iter().map(String::as_str));
    // Every member is given the pairs of all.
    let stems = MEMBERS.into_iter().flat_map(|name| [format!("member-{name}"), format!("admin-{name}")]);
    let mut pairs: Vec<_> = stems.map(|stem| (ca.issue(&format!("etcd-{stem}"), &names), stem)).collect();
    pairs.push((ca.own(), "ca".into()));
    install(world, "etcd.service", "etcd", |name, host| {
        let disk = &mut host.disk;
        for (pair, stem) in &pairs {
            pair.write(disk, &format!("{CERT_DIR}/{stem}.pem"), &format!("{CERT_DIR}/{stem}-key.pem"));
        }
        give(disk, "/etc/ssl/etcd", "etcd");
        let mut settings = membership(&name.replace("host", "etcd"), &host.address, "https", &members);
        settings += "ETCD_DATA_DIR=/var/lib/etcd\nETCD_INITIAL_CLUSTER_TOKEN=k8s_etcd\n\
                     ETCD_HEARTBEAT_INTERVAL=250\nETCD_ELECTION_TIMEOUT=5000\nETCD_AUTO_COMPACTION_RETENTION=8\n";
        for stem in ["ETCD", "ETCD_PEER"] {
            settings += &format!(
                "{stem}_CLIENT_CERT_AUTH=true\n{stem}_TRUSTED_CA_FILE={CERT_DIR}/ca.pem\n\
                 {stem}_CERT_FILE={CERT_DIR}/member-{name}.pem\n{stem}_KEY_FILE={CERT_DIR}/member-{name}-key.pem\n"
            );
        }
        disk.write("/etc/etcd.env", settings).mode = 0o640;
        let service = "User=root\nEnvironmentFile=/etc/etcd.env\nExecStart=/usr/local/bin/etcd";
        disk.write(&format!("{UNIT_DIR}/etcd.service"), unit(service));
        put_programs(disk, "/usr/local/bin");
        finish(disk);
    });
}

pub fn install_package(world: &mut World) {
    world.data_dir = "/var/lib/etcd/default";
    let members = initial_cluster(world, &MEMBERS, "host", "http", 2380);
    install(world, "etcd.service", "etcd", |name, host| {
        let settings = membership(name, &host.address, "http", &members) + "ETCD_QUOTA_BACKEND_BYTES=4294967296\n";
        host.disk.write("/etc/default/etcd", settings);
        let service = "User=etcd\nEnvironment=ETCD_DATA_DIR=/var/lib/etcd/default\n\
                       EnvironmentFile=-/etc/default/etcd\nExecStart=/usr/bin/etcd";
        host.disk.write(&format!("{PACKAGE_UNIT_DIR}/etcd.service"), unit(service));
        host.disk.write("/var/lib/dpkg/info/etcd-server.postrm", "");
        put_programs(&mut host.disk, "/usr/bin");
    });
}

pub fn install_by_hand(world: &mut World) {
    (world.data_dir, world.ca_file) = ("/srv/kv/data", "/opt/kv/tls/ca.crt");
    let (ca, members) = (Ca::new("kv-ca", world.now()), initial_cluster(world, &MEMBERS, "kv", "https", 12380));
    install(world, "kv-store.service", "kv", |name, Host { address, disk, .. }| {
        let mut settings = format!(
            "name: {}\ndata-dir: /srv/kv/data\nsnapshot-count: 5000\n\
             listen-client-urls: https://{address}:12379,https://127.0.0.1:12379\n\
             advertise-client-urls: https://{address}:12379\n\
             listen-peer-urls: https://{address}:12380\n\
             initial-advertise-peer-urls: https://{address}:12380\n\
             initial-cluster: {members}\ninitial-cluster-state: new\ninitial-cluster-token: kv-store\n",
            name.replace("host", "kv")
        );
        for (side, stem) in [("client", "/opt/kv/tls/server"), ("peer", "/opt/kv/tls/peer")] {
            let pair = ca.issue(name, &[name, "localhost", address, "127.0.0.1"]);
            pair.write(disk, &format!("{stem}.crt"), &format!("{stem}.key"));
            give(disk, &format!("{stem}.key"), "kv");
            settings += &format!(
                "{side}-transport-security:\n  cert-file: {stem}.crt\n  key-file: {stem}.key\n  \
                 trusted-ca-file: /opt/kv/tls/ca.crt\n  client-cert-auth: true\n"
            );
        }
        disk.write("/opt/kv/tls/ca.crt", ca.own().certificate);
        disk.write("/opt/kv/etcd.yml", settings);
        let service = "User=kv\nExecStart=/opt/kv/etcd --config-file=/opt/kv/etcd.yml";
        disk.write(&format!("{UNIT_DIR}/kv-store.service"), unit(service));
        put_programs(disk, "/opt/kv");
    });
}
