//! Mutated inventories, from the bytes of a file to the `Spec`.

use super::{Gathered, Inventory, Sources};
use crate::fuzz;

const INI: &str = r#"[etcd]
cp[01:03]:22 ip="{{ '192.0.2.' ~ (groups.etcd.index(inventory_hostname) + 1) }}" etcd_labels="{'zone': 'a'}"
[workers]
[a:c]-[1:5:2].example ansible_user='o p' # note
[kube_node:children]
workers
[all:vars]
etcd_quota_backend_bytes=8G
etcd_cert_alt_ips=['192.0.2.9', "2001:db8::1"]
"#;

const YAML: &str = r#"base: {vars: &base {etcd_snapshot_count: 1_000, etcd_max_wals: 0x10, etcd_secure_client: yes}}
etcd:
  hosts: {a: {ip6: "2001:db8::1"}, b: {<<: *base, access_ip: b.example, etcd_metrics_port: 2381}}
  vars:
    etcd_compaction_retention: 90m
    etcd_version: v3.5.30
    etcd_resources: {memory_max: 1.5G, cpu_weight: 100}
    etcd_backup_policy: {schedule: hourly, max_backups: 3}
    etcd_extra_vars: {ETCD_NOTE: !unsafe '{{ x }}', ETCD_WAL_DIR: /wal/etcd}
    etcd_cert_alt_names: >-
      {{ groups['etcd'] | map('extract', hostvars, 'inventory_hostname') | list }}
"#;

const JSON: &str = r#"{"_meta": {"hostvars": {"a": {"ip": "192.0.2.1", "etcd_max_wals": 7, "x": {"__ansible_unsafe": "é"}}}},
"all": {"children": ["etcd"]}, "etcd": {"hosts": ["a"]}}"#;

fn open(content: &[u8]) -> Option<Inventory> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hosts");
    std::fs::write(&path, content).unwrap();
    let loaded = Inventory::load(&Sources { paths: vec![path], ..Sources::default() });
    let checked = loaded.and_then(|inventory| inventory.resolve(&Gathered::new()).map(|_| inventory));
    checked.inspect_err(|errors| assert!(!errors.is_empty())).ok()
}

#[test]
fn fuzzed_files() {
    let utf16: Vec<u8> = format!("\u{feff}{INI}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fuzz::bytes(&[INI.as_bytes(), YAML.as_bytes(), JSON.as_bytes(), &utf16], |content| open(content).is_some());
}

#[test]
fn fuzzed_templates() {
    let inventory = open(INI.as_bytes()).unwrap();
    let samples = [
        r"{% raw %}{{ '\d' }}{% endraw %}{{ a.b['c'] | default('x-1') | regex_replace('(\d)', '\1y') }} {# note #}",
        "{{ '192.0.2.0/24' | ipaddr('address') }} {{ '10' | int + 7 // 2 }} {{ [3, 1][1:] | join(',') | b64encode }}",
        "{% for h in groups.etcd if h is match('cp') %}{{ hostvars[h].ip.split('.')[-1] }}{% endfor %}",
        "{{ '3.5.1' is version('3.5', '>=') }} {{ {'a': 1} | combine({'b': 2}) | to_json }} {{ 'yes' | bool }}",
    ];
    fuzz::text(&samples, |template| inventory.render("cp01", template, &Gathered::new()).is_ok());
}

#[test]
fn fuzzed_host_patterns() {
    let inventory = open(INI.as_bytes()).unwrap();
    fuzz::text(&["etcd[0:1]:&cp*:!cp02,~^a-\\d", "workers[-1],etcd[1:]"], |pattern| inventory.select(pattern).is_ok());
}
