//! What variables become.

use etcdform::spec::{Identity, KeyKind};
use etcdform::version::{Arch, Version};
use serde_json::json;

use crate::site::{Site, column};

#[test]
fn defaults_are_kubesprays_paths() {
    let spec = Site::with_vars("etcd_config_dir:\ncluster_name: prod.local").spec();
    let layout = &spec.hosts[0].layout;
    assert_eq!([&layout.bin_dir, &layout.cert_dir, &layout.owner], ["/usr/local/bin", "/etc/ssl/etcd/ssl", "etcd"]);
    assert_eq!(layout.backup_retention, Some(5));
    let certificates = &spec.certificates;
    assert_eq!(
        certificates.alt_names,
        ["etcd.kube-system.svc.prod.local", "etcd.kube-system.svc", "etcd.kube-system", "etcd"]
    );
    assert_eq!(
        (certificates.lifetime_days, certificates.renew_before_days, certificates.key),
        (3650, 30, KeyKind::EcdsaP256)
    );
    assert_eq!((spec.retries.count, spec.retries.delay.as_secs()), (4, 5));
    assert_eq!(spec.clusters.len(), 1);
    assert_eq!(spec.clusters[0].members[0].settings, Default::default());
}

#[test]
fn sizes_are_converted_and_extra_values_arrive_intact() {
    let spec = Site::with_vars(
        r#"
etcd_quota_backend_bytes: 8G
etcd_resources: {memory_max: 1G, cpu_weight: "200"}
etcd_extra_vars: {ETCD_ODD: " 'a' \"b\" $HOME 100% \\ ", ETCD_ON: yes, GOGC: 50, ETCD_RAW: !unsafe "{{ x }}"}
etcd_backup_retention_count: -1
"#,
    )
    .spec();
    let member = &spec.clusters[0].members[0];
    assert_eq!(member.settings.quota_backend_bytes, 8 << 30);
    assert_eq!((member.resources.memory_max.as_deref(), member.resources.cpu_weight), (Some("1073741824"), Some(200)));
    let extra =
        json!({"ETCD_ODD": r#" 'a' "b" $HOME 100% \ "#, "ETCD_ON": "true", "ETCD_RAW": "{{ x }}", "GOGC": "50"});
    assert_eq!(json!(member.settings.extra), extra);
    assert_eq!(spec.hosts[0].layout.backup_retention, None);
}

#[test]
fn events_inherit_settings_but_not_ports_paths_listeners_or_backups() {
    let spec = Site::with_vars(
        "
etcd_events_cluster_enabled: true
etcd_cluster_setup: false
etcd_version: v3.5.21
etcd_log_level: warn
etcd_snapshot_count: 7
etcd_events_snapshot_count: 8
etcd_member_name: m-{{ inventory_hostname }}
etcd_client_port: 12379
etcd_data_dir: /data/etcd/
etcd_metrics_port: 2381
etcd_extra_vars: {ETCD_LISTEN_METRICS_URLS: 'http://0.0.0.0:2381'}
etcd_backup_policy: {schedule: daily, max_backups: 0}
",
    )
    .spec();
    let [main, events] = [0, 1].map(|index| &spec.clusters[index]);
    assert_eq!((events.version, events.managed), (Some(Version::v3(5, 21)), false));
    assert_eq!((main.backup_policy.as_ref().unwrap().max_backups, &events.backup_policy), (None, &None));
    let [main, events] = [main, events].map(|cluster| &cluster.members[0]);
    assert_eq!((events.settings.log_level.as_str(), events.settings.snapshot_count), ("warn", 8));
    assert_eq!(events.name.as_deref(), Some("m-a-events"));
    assert_eq!([&main.data_dir, &events.data_dir], ["/data/etcd", "/var/lib/etcd-events"]);
    assert_eq!([main.client_port, events.client_port, events.settings.metrics_port], [Some(12379), None, None]);
    assert_eq!(main.settings.listen_metrics_urls, ["http://0.0.0.0:2381"]);
    assert!(events.settings.listen_metrics_urls.is_empty() && events.settings.extra.is_empty());
}

#[test]
fn listen_advertised_and_ssh_addresses_may_all_differ() {
    let site = Site::new(&[(
        "inventory.yml",
        "[etcd]
nat ansible_host=ops@ssh.invalid ip=192.0.2.1 access_ip=198.51.100.1
dns etcd_address=192.0.2.2 etcd_access_address=dns.invalid etcd_member_name=etcd3
six ipv4_stack=false ip=192.0.2.3 ip6=2001:DB8:0::3
url ip=192.0.2.4 etcd_peer_url=https://[2001:db8::4]:443/
",
    )]);
    let report = site.read(&[]);
    let members = &report["clusters"][0]["members"];
    let peers = [
        "https://198.51.100.1:2380",
        "https://dns.invalid:2380",
        "https://[2001:db8::3]:2380",
        "https://[2001:db8::4]:443",
    ];
    assert_eq!(column(members, "/peer_url"), json!(peers));
    assert_eq!(column(members, "/name"), json!(["etcd1", "etcd3", "etcd4", "etcd5"]));
    let spec = site.spec();
    assert_eq!(json!(spec.hosts[0].addresses), json!(["192.0.2.1", "198.51.100.1"]));
    assert_eq!((spec.hosts[0].ssh.host.as_str(), spec.hosts[0].ssh.user.as_deref()), ("ssh.invalid", Some("ops")));
    assert_eq!(json!(spec.clusters[0].members[1].listen), "192.0.2.2");
}

#[test]
fn certificate_and_backup_settings_are_typed() {
    let spec = Site::with_vars(
        "
cert_management: none
certificates_key_size: 3072
certificates_duration: 9
etcd_cert_alt_names: ['*.example', '{{ inventory_hostname }}.example', 192.0.2.8]
etcd_auth_user: root
etcd_backup_policy:
  schedule: '*:0/30'
  max_backups: 4
  s3: {bucket: b, prefix: /site/one/, endpoint: 'http://s3.invalid:9000/', access_key_id: i, secret_access_key: k}
",
    )
    .spec();
    let certificates = &spec.certificates;
    assert_eq!((certificates.managed, certificates.key, certificates.renew_before_days), (false, KeyKind::Rsa3072, 3));
    assert_eq!(certificates.alt_names, ["*.example", "a.example", "b.example"]);
    assert_eq!(json!(certificates.alt_ips), json!(["192.0.2.8"]));
    assert_eq!(certificates.identity, Identity::CommonName("root".into()));
    let s3 = spec.clusters[0].backup_policy.clone().unwrap().s3.unwrap();
    assert_eq!([s3.prefix.unwrap(), s3.endpoint.unwrap()], ["site/one", "http://s3.invalid:9000"]);
}

#[test]
fn the_download_url_follows_the_version_however_the_v_is_placed() {
    for vars in [
        "github_url: https://m.invalid/",
        "{github_url: 'https://m.invalid', etcd_version: v3.5.1}",
        "etcd_version: v3.5.1\netcd_download_url: https://m.invalid/etcd-{{ etcd_version }}-linux-{{ image_arch }}.tar.gz",
        "tag: v{{ etcd_version }}\netcd_download_url: https://m.invalid/etcd-{{ tag }}-{{ host_os }}-{{ host_architecture }}.tar.gz",
    ] {
        let url = Site::with_vars(vars).load().release_source(Version::v3(6, 2), Arch::Arm64).unwrap().url.to_string();
        assert!(url.starts_with("https://m.invalid/etcd") && url.ends_with("/etcd-v3.6.2-linux-arm64.tar.gz"), "{url}");
    }
}

#[test]
fn a_checksum_counts_only_for_its_own_release() {
    let sum = "a".repeat(64);
    for (vars, expected) in [
        (format!("etcd_binary_checksum: {sum}"), [true, true]),
        (format!("etcd_version: 3.5.1\netcd_binary_checksum: sha256:{sum}"), [true, false]),
        (
            format!("etcd_version: 3.5.1\ns: {{3.6.2: {sum}}}\netcd_binary_checksum: '{{{{ s[etcd_version] }}}}'"),
            [false, true],
        ),
        (
            format!("etcd_binary_checksums: {{arm64: {{v3.6.2: 'sha256:{sum}'}}, amd64: {{3.5.1: {sum}}}}}"),
            [false, true],
        ),
    ] {
        let inventory = Site::with_vars(&vars).load();
        let found = [Version::v3(5, 1), Version::v3(6, 2)]
            .map(|version| inventory.release_source(version, Arch::Arm64).unwrap().sha256);
        assert_eq!(found, expected.map(|given| given.then(|| sum.clone())), "{vars}");
    }
}

#[test]
fn etcd_cluster_holds_the_members_unless_etcd_has_any() {
    let members = |text: &str| {
        let site = Site::new(&[("inventory.yml", text), ("group_vars/etcd_cluster.yml", "etcd_version: 3.5.30")]);
        let cluster = site.read(&[])["clusters"][0].clone();
        (column(&cluster["members"], "/host"), cluster["version"].clone())
    };
    assert_eq!(members("[etcd_cluster]\nb\na\n[replica]\nc\n"), (json!(["b", "a"]), json!("3.5.30")));
    assert_eq!(members("[etcd_cluster]\nb\na\n[etcd]\nc\n"), (json!(["c"]), json!(null)));
}

#[test]
fn additional_no_proxy_counts_unless_no_proxy_is_set() {
    let bypass = |vars: &str| Site::with_vars(vars).spec().proxy.bypass;
    assert_eq!(bypass("additional_no_proxy: ''"), None);
    assert_eq!(
        bypass("additional_no_proxy: a.example, .b.example").unwrap(),
        "a.example,.b.example,127.0.0.1,localhost"
    );
    assert_eq!(bypass("additional_no_proxy: a.example\nno_proxy: c.example").unwrap(), "c.example");
}

#[test]
fn downloads_cannot_be_left_unchecked_in_silence() {
    let warnings =
        |value: &str| Site::with_vars(&format!("download_validate_certs: {value}")).read(&[])["warnings"].clone();
    assert!(warnings("False")[0]["hint"].as_str().unwrap().contains("SSL_CERT_FILE"));
    assert_eq!([warnings("true"), warnings("'{{ undefined }}'")], [json!([]), json!([])]);
}

#[test]
fn variables_count_on_both_sides_of_the_command() {
    let site = Site::with_vars("");
    let quota_and_version = |arguments: &[&str]| {
        let plan = site.run(&[arguments, &["--offline", "--diff"]].concat()).stdout;
        (plan.contains("ETCD_QUOTA_BACKEND_BYTES=1073741824"), plan.contains("etcd 3.5.30"))
    };
    let [quota, version, older] = ["etcd_quota_backend_bytes=1G", "etcd_version=3.5.30", "etcd_version=3.5.29"];
    assert_eq!(quota_and_version(&["-e", quota, "plan", "-e", version]), (true, true));
    assert_eq!(quota_and_version(&["-e", older, "plan", "-e", version]), (false, true));
}
