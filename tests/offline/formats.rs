//! Files, folders, groups and precedence.

use serde_json::{Value, json};

use crate::site::{Site, column};

const YAML: &str = "\
# Zürich
all:
  vars: {ansible_user: ops, etcd_events_cluster_enabled: yes}
  children:
    etcd:
      hosts:
        z: &shared {ip: 192.0.2.9, ansible_port: 2222}
        a: {<<: *shared, ip: 192.0.2.1}
";
const INI: &str = "\
; Zürich
[etcd]
z:2222 ip=192.0.2.9  # etcd_member_name=no
a\tip='192.0.2.1' ansible_ssh_port=2222
[all:vars]
ansible_user = ops
etcd_events_cluster_enabled=yes
";
const LIST: &str = r#"{"_meta": {"hostvars": {
    "a": {"ip": "192.0.2.1", "ansible_port": 2222}, "z": {"ip": {"__ansible_unsafe": "192.0.2.9"}, "ansible_port": 2222}}},
  "all": {"children": ["ungrouped", "etcd"], "vars": {"ansible_user": "ops", "etcd_events_cluster_enabled": true}},
  "etcd": {"hosts": ["z", "a"]}}"#;

fn version(report: &Value) -> &Value {
    &report["clusters"][0]["version"]
}

#[test]
fn every_format_reads_alike_under_any_name_and_encoding() {
    for text in [YAML, INI, LIST] {
        let windows = format!("\u{feff}{}", text.replace('\n', "  \r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for (name, bytes) in [("hosts", text.as_bytes()), ("hosts.ini", windows.as_bytes()), ("hosts.yml", &utf16)] {
            let site = Site::new(&[]);
            site.write(name, bytes);
            let report = site.read(&["-i", name]);
            assert_eq!(column(&report["hosts"], "/name"), json!(["z", "a"]));
            assert_eq!(column(&report["hosts"], "/ssh/port"), json!([2222, 2222]));
            assert_eq!(column(&report["hosts"], "/ssh/become"), json!([true, true]));
            let events = &report["clusters"][1]["members"];
            assert_eq!(column(events, "/name"), json!(["etcd1-events", "etcd2-events"]));
            assert_eq!(column(events, "/peer_url"), json!(["https://192.0.2.9:2382", "https://192.0.2.1:2382"]));
        }
    }
}

#[test]
fn the_smallest_inventory_needs_no_kubernetes_groups_and_leaves_the_rest_open() {
    let report = Site::new(&[("inventory.yml", "etcd:\n  hosts:\n    one.invalid:\n")]).read(&[]);
    assert_eq!(version(&report), &Value::Null);
    assert_eq!(column(&report["clusters"][0]["members"], "/peer_url"), json!([null]));
    assert_eq!(column(&report["hosts"], "/ssh/host"), json!(["one.invalid"]));
    assert_eq!(column(&report["hosts"], "/ssh/become"), json!([null]));
}

#[test]
fn the_samples_read_without_warnings() {
    for (sample, members, hosts) in
        [("minimal.yml", 3, 3), ("starter.yml", 3, 3), ("stacked", 3, 3), ("external.yml", 5, 8)]
    {
        let report = Site::new(&[]).read(&["-i", &format!("{}/inventory/{sample}", env!("CARGO_MANIFEST_DIR"))]);
        assert_eq!(report["warnings"], json!([]), "{sample}");
        assert_eq!(report["clusters"][0]["members"].as_array().unwrap().len(), members, "{sample}");
        assert_eq!(report["hosts"].as_array().unwrap().len(), hosts, "{sample}");
    }
}

#[test]
fn each_level_of_precedence_beats_those_before_it() {
    let site = Site::new(&[("hosts/0", "[etcd:children]\ninner\n[inner]\na\n")]);
    let levels = [
        ("hosts/9", "[all:vars]\netcd_version="),
        ("hosts/8", "[etcd:vars]\netcd_version="),
        ("hosts/7", "[inner:vars]\netcd_version="),
        ("hosts/group_vars/all/a.yml", "etcd_version: "),
        ("hosts/group_vars/all/b/nested", "etcd_version: "),
        ("hosts/group_vars/etcd.yaml", "etcd_version: "),
        ("hosts/group_vars/inner", "etcd_version: "),
        ("hosts/1", "a etcd_version="),
        ("hosts/host_vars/a/main.yml", "etcd_version: "),
    ];
    for (patch, (file, start)) in levels.into_iter().enumerate() {
        site.write(file, format!("{start}3.5.{patch}\n"));
        let report = site.read(&["-i", "hosts"]);
        assert_eq!(version(&report), &json!(format!("3.5.{patch}")), "{file}");
        assert_eq!(column(&report["values"], "/place/file"), json!([file]));
    }
    site.write("extra.yml", "etcd_version: 3.6.1");
    let forms =
        ["@extra.yml", "x='a b' etcd_version=\"3.6.1\"", r#"{"etcd_version": "3.6.1"}"#, "etcd_version={{ '3.6' }}.1"];
    for extra in forms {
        assert_eq!(version(&site.read(&["-i", "hosts", "-e", "etcd_version=3.6.0", "-e", extra])), "3.6.1", "{extra}");
    }
}

#[test]
fn children_named_early_take_the_order_of_their_sections() {
    let report = Site::new(&[("hosts", "[etcd:children]\nwest\neast\n[east]\ne\n[west]\nw\n")]).read(&["-i", "hosts"]);
    assert_eq!(column(&report["clusters"][0]["members"], "/host"), json!(["e", "w"]));
}

#[test]
fn a_later_source_adds_hosts_and_wins() {
    let site = Site::new(&[
        ("one/hosts", "[etcd]\na\n"),
        ("one/group_vars/etcd.yml", "etcd_version: 3.5.1"),
        ("two/hosts.yml", "etcd: {hosts: {b: }}"),
        ("two/group_vars/etcd.yml", "etcd_version: 3.5.2"),
    ]);
    let report = site.read(&["-i", "two/hosts.yml", "-i", "one"]);
    assert_eq!((version(&report), column(&report["hosts"], "/name")), (&json!("3.5.1"), json!(["b", "a"])));
}

#[test]
fn a_folder_may_hold_other_things() {
    let site = Site::new(&[
        ("site/hosts.ini", "[etcd]\na\n"),
        ("site/hosts.ini.bak", "[etcd]\nold\n"),
        ("site/hosts.yml.2025", "etcd: {hosts: {old: }}"),
        ("site/README.md", "Our hosts, in prose."),
        ("site/artifacts/admin.conf", "apiVersion: v1"),
        ("site/credentials/key", "not an inventory"),
        ("site/group_vars/all/etcd.yml.old", "etcd_version: broken"),
        ("site/group_vars/all/.etcd.yml.swp", "\0"),
        ("site/group_vars/gone.yml", "}{"),
    ]);
    let report = site.read(&["-i", "site"]);
    assert_eq!(column(&report["hosts"], "/name"), json!(["a"]));
    assert_eq!(column(&report["warnings"], "/place/file"), json!(["site/hosts.yml.2025"]));
}

#[test]
fn workers_are_clients_only_when_the_network_plugin_uses_etcd() {
    let site =
        Site::new(&[("inventory.yml", "[etcd]\ndb\n[kube-master]\napi\n[kube-node]\nw[1:2]\n[etcd_clients]\napp\n")]);
    let few = json!(["db", "api", "app"]);
    let all = json!(["db", "api", "w1", "w2", "app"]);
    for (vars, hosts) in [("", &few), ("kube_network_plugin: cilium", &all), ("calico_datastore: etcd", &all)] {
        site.write("group_vars/k8s_cluster.yml", vars);
        assert_eq!(&column(&site.read(&[])["hosts"], "/name"), hosts, "{vars}");
    }
    let retired = site.load().host("db").unwrap().unwrap();
    assert!(retired.is_member && !retired.is_client && site.load().host("nobody").is_none());
}

#[test]
fn variables_beat_login_options_and_the_bastion_keeps_its_own() {
    let hosts = "[bastion]\njump ansible_user=gate\n[etcd]\na ansible_user=root\nb\nc ansible_become=no\nd ansible_connection=local\n";
    let report = Site::new(&[("inventory.yml", hosts)]).read(&["-u", "ops"]);
    assert_eq!(column(&report["hosts"], "/ssh/user"), json!(["root", "ops", "ops", "ops"]));
    assert_eq!(column(&report["hosts"], "/ssh/become"), json!([false, true, false, true]));
    assert_eq!(report["hosts"][0]["ssh"]["bastion"]["user"], "gate");
    assert_eq!(report["hosts"][3]["ssh"]["bastion"], Value::Null);
}

#[test]
fn patterns_select_as_in_ansible() {
    let site =
        Site::new(&[("inventory.yml", "[etcd]\ncp[1:3]\n[edge]\ncp3\nw1.x\n2001:db8::1\n"), ("retry", "cp2\nw1.x\n")]);
    let inventory = site.load();
    let from_file = format!("@{}", site.path("retry").display());
    for (pattern, hosts) in [
        ("etcd", "cp1 cp2 cp3"),
        ("cp2,cp1", "cp2 cp1"),
        ("!cp1:etcd", "cp2 cp3"),
        ("etcd:&edge", "cp3"),
        ("!etcd", "w1.x 2001:db8::1"),
        ("*.x", "w1.x"),
        ("~cp[12]", "cp1 cp2"),
        ("etcd[0],etcd[-1]", "cp1 cp3"),
        ("etcd[1:]", "cp2 cp3"),
        ("2001:db8::1", "2001:db8::1"),
        (&from_file, "cp2 w1.x"),
        ("cp", ""),
    ] {
        assert_eq!(inventory.select(pattern).unwrap().join(" "), hosts, "{pattern}");
    }
    assert!(inventory.select("~(").is_err());
    let stacked = format!("a{}", "*".repeat(240));
    assert!(inventory.select(&format!("~{stacked}")).is_err());
    assert!(inventory.render("cp1", &format!("{{{{ 'a' is match('{stacked}') }}}}"), &Default::default()).is_err());
}

#[test]
fn logins_are_implied_as_in_ansible_and_kubespray() {
    let hosts = "bastion ansible_host=gate.example\n[etcd]\n192.0.2.1\nb ansible_ssh_host=192.0.2.2\n[etcd:vars]\n\
        ip={{ ansible_host }}\nq=bin\nbin_dir=/home/{{ ansible_user }}/{{ q }}\nansible_ssh_private_key_file=/k\nansible_ssh_timeout=60\n";
    let sources = |site: &Site| etcdform::inventory::Sources { user: Some("ops".into()), ..site.sources() };
    let site = Site::new(&[("inventory.yml", hosts)]);
    let inventory = etcdform::inventory::Inventory::load(&sources(&site)).unwrap();
    let spec = inventory.resolve(&Default::default()).unwrap().spec;
    let listening: Vec<_> = spec.clusters[0].members.iter().map(|member| member.listen.unwrap().to_string()).collect();
    assert_eq!(listening, ["192.0.2.1", "192.0.2.2"]);
    let (host, bastion) = (&spec.hosts[0], spec.hosts[0].ssh.bastion.as_ref().unwrap());
    assert_eq!(
        (host.layout.bin_dir.as_str(), host.ssh.args.join(" ").as_str()),
        ("/home/ops/bin", "-oConnectTimeout=60")
    );
    assert_eq!((bastion.host.as_str(), &bastion.private_key), ("gate.example", &Some("/k".into())));
}

#[test]
fn what_would_quietly_differ_from_ansible_gets_a_warning() {
    let vars = "ansible_become_exe: dzdo\n\
        etcd_backup_policy: {schedule: daily, s3: {bucket: b, access_key_id: i, secret_access_key: k}}\n";
    let site = Site::new(&[("site/old.ini", "[etcd]\nold\n"), ("site/vars.yml", "all: {vars: {x: 1}}\n")]);
    assert_eq!(site.read(&["-i", "site"])["warnings"], json!([]));
    site.write("site/hosts.yaml", "etcd: {hosts: {old: , new: }}\n");
    site.write("site/group_vars/all.yml", vars);
    let said = site.run(&["inventory", "-i", "site"]).stderr;
    for words in ["old.ini", "site/hosts.yaml, though Kubespray skips it", "`ansible_become_exe`", "has no `region`"] {
        assert!(said.contains(words), "{words}: {said}");
    }
}

#[test]
fn a_folder_with_the_inventories_of_several_sites_is_refused() {
    let site = Site::new(&[
        ("sites/production.ini", "[etcd]\np[1:3]\n"),
        ("sites/staging/hosts.yml", "etcd: {hosts: {s1: , s2: , s3: }}\n"),
    ]);
    let said = site.run(&["inventory", "-i", "sites"]).stderr;
    for words in ["the inventories of several sites", "production.ini: p1, p2, p3", "hosts.yml: s1, s2, s3"] {
        assert!(said.contains(words), "{words}: {said}");
    }
    let members = |arguments: &[&str]| site.read(arguments)["clusters"][0]["members"].as_array().unwrap().len();
    assert_eq!(members(&["-i", "sites/production.ini", "-i", "sites/staging"]), 6);
    // One site may well keep its members in one file, and its workers and variables in others.
    site.write("sites/staging/workers.yml", "kube_node: {hosts: {w1: }}\netcd: {hosts: {s1: {ip: 192.0.2.1}}}\n");
    assert_eq!(members(&["-i", "sites/staging"]), 3);
}
