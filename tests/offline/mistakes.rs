//! Bad inventories: exit 2, with the place and a hint.

use serde_json::json;

use crate::site::{Site, column};

#[test]
fn every_mistake_is_reported_at_once_and_only_once() {
    let site = Site::with_vars(
        "etcd_version: 3.5\n\
         etcd_cert_alt_ips:\n  - 192.0.2.7\n  - 192.0.2.0/24\n\
         etcd_config_dir: relative\n\
         etcd_events_cluster_enabled: true\n\
         etcd_quota_backend_bytes: lots\n",
    );
    let stderr = site.refuses(&[], &["all.yml:1: `etcd_version`", "all.yml:4: ", "all.yml:5: ", "all.yml:7: ", "a, b"]);
    assert_eq!(stderr.matches("hint:").count(), 4, "{stderr}");
}

#[test]
fn a_mistake_in_a_user_is_refused_without_showing_the_password() {
    for (user, said) in [
        ("{password:hunter2}", "a space after each colon"),
        ("{password: abc,hunter2}", "quotes around a value with a comma"),
        ("{password: 0123456}", "put it in quotes"),
        ("{password: }", "has an empty password"),
        ("hunter2", "is not a mapping"),
        ("{password: hunter2, read: ['']}", "has an empty prefix"),
        ("{password: hunter2, admin: true, read: [/a/]}", "may use every key"),
    ] {
        let site = Site::with_vars(&format!("etcd_auth:\n  users:\n    shop: {user}\n"));
        let stderr = site.refuses(&[], &["all.yml:3: `etcd_auth.users.shop", said]);
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (vars, said) in [
        ("etcd_cert_alt_ips: [192.0.2.0/24]", "`etcd_cert_alt_ips` cannot be `192.0.2.0/24`"),
        ("etcd_cert_alt_names: [10.0.0.0/8]", "`etcd_cert_alt_names` cannot be `10.0.0.0/8`"),
        ("etcd_cert_alt_names: [192.0.2.300]", "DNS name"),
        ("etcd_deployment_type: podman", "`podman`"),
        ("etcd_client_tls: some", "`both`"),
        ("etcd_deployment_type: kubadm", "`kubadm`"),
        ("etcd_version: 3.3.27", "from 3.4.0 on"),
        ("etcd_secure_client: maybe", "true or false"),
        ("etcd_peer_port: 70000", "65535"),
        ("etcd_address: 0.0.0.0", "own addresses"),
        ("etcd_client_url: http://a:2379", "https://HOST:PORT"),
        ("etcd_data_dir: /var/lib", "directory of its own"),
        ("etcd_data_dir: \"/data\\nExecStart=/bin/false\"", "`etcd_data_dir`"),
        ("etcd_owner: 'etcd; reboot'", "`etcd_owner`"),
        ("etcd_election_timeout: 1000", "5 times"),
        ("etcd_log_level: [info]", "cannot be a list"),
        ("etcd_extra_vars: {ETCD_X: \"a\\nb\"}", "`etcd_extra_vars.ETCD_X`"),
        ("etcd_extra_vars: {'A B': 1}", "environment variable"),
        ("etcd_extra_vars: {ETCD_NAME: x}", "etcd_member_name"),
        ("etcd_extra_vars: {ETCD_PEER_KEY_FILE: /k}", "TLS files"),
        ("etcd_extra_vars: {ETCD_WAL_DIR: wal}", "absolute path"),
        (
            "etcd_extra_vars: {ETCD_WAL_DIR: /var/lib/etcd/wal}",
            "`etcd_extra_vars.ETCD_WAL_DIR` is inside `etcd_data_dir`",
        ),
        (
            "{etcd_events_cluster_enabled: on, etcd_extra_vars: {ETCD_WAL_DIR: /w/a}, etcd_events_extra_vars: {ETCD_WAL_DIR: /w/a}}",
            "`etcd_events_extra_vars.ETCD_WAL_DIR` is inside",
        ),
        ("etcd_resources: {memory_mx: 1G}", "did you mean `memory_max`?"),
        ("etcd_backup_policy: {schedule: hourly, max_backups: -1}", "max_backups` cannot be `-1`"),
        ("etcd_backup_policy: {schedule: '0 * * * *'}", "cron"),
        ("etcd_backup_policy: {max_backups: 3}", "needs `schedule`"),
        ("etcd_backup_policy: {schedule: daily, s3: {bucket: b}}", "needs `secret_access_key`"),
        ("etcd_download_url: ftp://mirror.invalid/etcd", "`etcd_download_url`"),
        ("etcd_binary_checksum: md5:abc", "64 hex digits"),
        ("etcd_auth_password: x", "etcd_auth_user"),
        ("certificates_key_size: 1024", "2048"),
        ("ansible_host: -oProxyCommand=x", "`ansible_host`"),
        ("ansible_host: a.invalid:22", "ansible_port"),
        ("ansible_user: $(id)", "`ansible_user`"),
        ("ansible_connection: winrm", "`winrm`"),
        ("ansible_become_method: su", "`su`"),
        ("etcd_member_name: twin", "a and b both have the name `twin`"),
        ("etcd_access_address: 192.0.2.9", "peer URL `https://192.0.2.9:2380`"),
        (
            "{etcd_events_cluster_enabled: on, etcd_metrics_port: 2382}",
            "`etcd_metrics_port` and `etcd_events_peer_port`",
        ),
        ("{etcd_events_cluster_enabled: on, etcd_listen_metrics_urls: 'http://0.0.0.0:2383'}", "port 2383"),
        ("{etcd_events_cluster_enabled: on, etcd_events_data_dir: /var/lib/etcd/events}", "inside `etcd_data_dir`"),
        ("{etcd_events_cluster_enabled: on, etcd_events_data_dir: /var/lib/etcd}", "inside `etcd_data_dir`"),
        ("etcd_backup_prefix: /var/lib/etcd/backups", "inside `etcd_data_dir`"),
    ] {
        Site::with_vars(vars).refuses(&[], &["group_vars/all.yml:1: ", said]);
    }
}

#[test]
fn a_malformed_file_is_refused_at_its_line() {
    for (text, line, said) in [
        ("etcd:\n  hosts:\n\ta:\n", 3, "tabs"),
        ("etcd:\n  hosts:\n    - a\n", 2, "no dash"),
        ("etcd:\n  hosts:\n    a: {ip:192.0.2.1}\n", 3, "space after the colon"),
        ("etcd:\n  hosts:\n    a:\n      ip:\u{a0}192.0.2.1\n      x: 1\n", 4, "no-break space"),
        ("```yaml\netcd:\n  hosts:\n    a:\n```\n", 1, "Markdown"),
        ("// hosts\n{\"etcd\": {\"hosts\": [\"a\"]}}\n", 1, "not `//`"),
        ("{\n\"etcd\": {\"hosts\": [\"a\"],\n\"vars\": {\"ip\": \"x\"}}}", 3, "`ip` cannot be `x`"),
        ("etcd:\n  host:\n    a:\n", 2, "did you mean `hosts`?"),
        ("etcd:\n  hosts:\n    a: 192.0.2.1\n", 3, "ansible_host"),
        ("etcd:\n  hosts:\n    a/b:\n", 3, "host's name"),
        ("etcd:\n  vars:\n    x: {{ y }}\n", 3, "quotes"),
        ("etcd: {hosts: {a: }}\n---\nmore: {}\n", 3, "second YAML document"),
        ("plugin: amazon.aws.aws_ec2\n", 1, "ansible-inventory"),
        ("[etcd]\na ip = 192.0.2.1\n", 2, "name=value"),
        ("[etcd]\na x='open\n", 2, "quote"),
        ("[etcd]\na[3:1]\n", 2, "range"),
        ("[etcd\na\n", 1, "section header"),
        ("[etcd]\na\n[etcd:var]\nx=1\n", 3, "did you mean [etcd:vars]?"),
        ("[masters]\na\n[etcd:children]\nmaster\n", 4, "did you mean `masters`?"),
        ("[etcd]\na\n[etcd:vars]\netcd_data_dir=/data # fast\n", 4, "comment"),
        ("[etcd:children]\nx\n[x:children]\netcd\n", 3, "its own descendant"),
        ("[etcd]\na etcd_version=3.5.1\nb etcd_version=3.5.2\n", 3, "same for every member"),
    ] {
        Site::new(&[("hosts", text)]).refuses(&["-i", "hosts"], &[&format!("hosts:{line}: "), said]);
    }
}

#[test]
fn an_inventory_without_members_is_refused() {
    Site::new(&[]).refuses(&[], &["inventory.yml", "etcdform init"]);
    Site::new(&[("inventory.yml", "")]).refuses(&[], &["`etcd` has no hosts"]);
    Site::new(&[("inventory.yml", "[etcd_nodes]\na\n")]).refuses(&[], &["rename `etcd_nodes`"]);
    Site::new(&[("inventory.yml", "#!/bin/sh\necho {}\n")]).refuses(&[], &["dynamic inventory"]);
}

#[test]
fn unknown_names_warn_and_kubesprays_own_do_not() {
    let site = Site::with_vars(
        "etcd_memory_limit: 512M\netcd_image_tag: x\netcd_hartbeat_interval: 9\nother: 1\nother: 2\nansible_hots: x\n",
    );
    let warnings = &site.read(&[])["warnings"];
    assert_eq!(column(warnings, "/place/line"), json!([5, 3, 6]));
    assert_eq!(warnings[1]["hint"], "did you mean `etcd_heartbeat_interval`?");
    assert!(site.run(&["inventory"]).stderr.contains("etcd_hartbeat_interval"));
}

#[test]
fn a_damaged_inventory_never_panics() {
    let seeds = [
        include_str!("../../inventory/external.yml"),
        include_str!("../../inventory/stacked/hosts.ini"),
        "[etcd]\na[1:2]:22 ip=\"{{ x.y[0] | default('192.0.2.' ~ (groups.etcd.index(inventory_hostname) + 1)) }}\"\n\
         [etcd:vars]\netcd_labels={'é': [1], 'b': \"{% set a = 'x' | regex_replace('(x)', '\\\\1') %}{{ a }}\"}\n",
    ];
    let pieces: Vec<&str> =
        "{{ }} {% %} [ ] ( ) : :: - ' \" \\ \n \t é & * <<: ! !vault # = . | 0 99999999999999999999"
            .split(' ')
            .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let (site, mut refused) = (Site::new(&[]), 0);
    for round in 0..900 {
        let mut text: Vec<char> = seeds[round % seeds.len()].chars().collect();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..text.len());
            let end = text.len().min(start + random.usize(..4));
            text.splice(start..end, random.choice(&pieces).unwrap().chars());
        }
        site.write("inventory.yml", String::from_iter(text));
        let inventory = etcdform::inventory::Inventory::load(&site.sources());
        let errors = inventory.and_then(|inventory| inventory.resolve(&Default::default())).err().unwrap_or_default();
        assert!(errors.iter().all(|error| error.place.is_some() && error.hint.is_some()), "{errors:?}");
        refused += usize::from(!errors.is_empty());
    }
    assert!((100..800).contains(&refused), "{refused}");
}

#[test]
fn under_kubesprays_kubeadm_type_a_value_must_suit_etcd_as_it_is_written() {
    let under_kubeadm = |vars: &str| Site::with_vars(&format!("etcd_deployment_type: kubeadm\n{vars}\n"));
    for (vars, said) in [
        ("etcd_quota_backend_bytes: 8G", "write `etcd_quota_backend_bytes: \"8589934592\"`"),
        ("etcd_election_timeout: '{{ 10000 / 2 }}'", "write `etcd_election_timeout: \"5000\"`"),
        ("etcd_log_level: WARN", "write `etcd_log_level: \"warn\"`"),
        ("etcd_listen_metrics_urls: ['http://0.0.0.0:2381']", "urls: \"http://0.0.0.0:2381\"`"),
        ("etcd_snapshot_count: ''", "`etcd_snapshot_count` is empty"),
        ("etcd_max_request_bytes:", "`etcd_max_request_bytes` is empty"),
        ("etcd_extra_vars: {max-wals: ''}", "`etcd_extra_vars.max-wals` is empty"),
        ("etcd_extra_vars: {ETCD_MAX_WALS: 7}", "name it `max-wals`"),
        ("etcd_extra_vars: {GOGC: 50}", "is no flag of etcd"),
        ("etcd_extra_vars: {quota-backend-bytes: 9000000000}", "set `etcd_quota_backend_bytes` instead"),
    ] {
        // A command that leaves the settings alone only warns.
        for (command, code, label) in [(&["plan", "--offline"][..], 2, "error: "), (&["inventory"], 0, "warning: ")] {
            let ran = under_kubeadm(vars).run(command);
            let is_said = [label, said, "all.yml:2: "].iter().all(|words| ran.stderr.contains(words));
            assert!(ran.code == Some(code) && is_said, "{command:?} with {vars}: {}", ran.stderr);
        }
    }
    under_kubeadm("etcd_quota_backend_bytes: 8589934592\netcd_extra_vars: {max-wals: 7}").read(&[]);
    Site::with_vars("etcd_quota_backend_bytes: 8G\netcd_snapshot_count: ''").read(&[]);
}
