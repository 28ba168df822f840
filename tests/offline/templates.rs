//! Jinja in inventory values and in a site's own tasks.

use etcdform::inventory::Gathered;
use etcdform::spec::Network;
use serde_json::json;

use crate::site::Site;

const VARS: &str = r#"
unused: "{{ lookup('consul_kv', 'x') | no_such_filter }}"
table: {good: "{{ 1 + 1 }}", bad: "{{ lookup('pipe', 'false') }}", 7: seven}
alias: "{{ table }}"
hollow: "{{ missing }}"
spelled: "[{% for h in groups.etcd %}'{{ h }}',{% endfor %}]"
off_as_text: "false"
"#;

#[test]
fn expressions_mean_what_they_do_in_ansible() {
    let inventory = Site::with_vars(VARS).load();
    for (expression, expected) in [
        ("alias.good + 1", "3"),
        ("table[7]", "seven"),
        ("missing.a['b'].c | default('d')", "d"),
        ("hollow | d(1) ~ (hollow.x is defined)", "1False"),
        ("spelled | length", "2"),
        ("groups['etcd'] | map('extract', hostvars, 'ip') | join(',')", "192.0.2.1,192.0.2.2"),
        ("groups.etcd | map('extract', hostvars) | map(attribute='ip') | last", "192.0.2.2"),
        ("groups.etcd.index(inventory_hostname) ~ group_names[0]", "1etcd"),
        ("hostvars.a.get('nothing', 'x') ~ ('ip' in hostvars.a)", "xTrue"),
        (r"'node12' | regex_replace('^\D+(\d+)$', '$\1')", "$12"),
        (r"'a1b22' | regex_findall('\d+') | join('+') ~ ('v3.5' | regex_search('(\d)\.', '\1'))[0]", "1+223"),
        ("'Yes' | bool | ternary('y', 'n') ~ (off_as_text | bool) ~ (1 | bool)", "yFalseTrue"),
        ("'3.5.10' is version('3.5.9', '>') and 'abc' is match('a') and [1] is contains(1)", "True"),
        ("'2001:db8::1' | ansible.utils.ipwrap", "[2001:db8::1]"),
        ("['10.0.0.1', '192.0.2.5', 'x'] | ansible.utils.ipaddr('192.0.2.0/24') | first", "192.0.2.5"),
        ("kube_service_subnets.split(',') | first | ipaddr('net') | ipaddr(1) | ipaddr('address')", "10.233.0.1"),
        ("'192.0.2.1' | ipmath(2) ~ ' ' ~ '192.0.2.0/24' | nthhost(-2)", "192.0.2.3 192.0.2.254"),
        ("{'a': {'x': 1}} | combine({'a': {'y': 2}}, recursive=true) | to_json", r#"{"a":{"x":1,"y":2}}"#),
        ("[1, [2, [3]]] | flatten | union([4]) | difference([1]) | sum", "9"),
        ("{'k': 'v'} | dict2items | items2dict | to_json | b64encode | b64decode | from_json | list", "['k']"),
        ("'/a/b' | dirname ~ '/a/b' | basename ~ 'a b' | quote ~ '1K' | human_to_bytes", "/ab'a b'1024"),
        (
            "etcd_cert_dir ~ ' ' ~ etcd_member_name ~ ' ' ~ etcd_events_peer_url",
            "/etc/ssl/etcd/ssl etcd2 https://192.0.2.2:2382",
        ),
        ("etcd_access_addresses", "https://192.0.2.1:2379,https://192.0.2.2:2379"),
        ("'' | default('v', boolean=true) ~ '' | d('w', true) ~ 0 | d('x') ~ missing | d", "vw0"),
        ("ansible_host ~ (hostvars.a.ansible_host is defined) ~ (ansible_user is defined)", "bFalseFalse"),
        ("'3.5.10' is version('3.5.9', '>', version_type='semver')", "True"),
        ("none", ""),
    ] {
        let rendered = inventory.render("b", &format!("{{{{ {expression} }}}}\n"), &Gathered::new());
        assert_eq!(rendered, Ok(format!("{expected}\n")), "{expression}");
    }
}

#[test]
fn what_cannot_be_known_is_an_error_and_never_empty_text() {
    let inventory = Site::with_vars(VARS).load();
    for expression in [
        "missing",
        "missing ~ 'x'",
        "hollow",
        "[missing] | join",
        "alias.bad | default(1)",
        "table | string",
        "{'a': [1]} | combine({'a': [2]}, list_merge='append')",
        "'3.6.0-rc.1' is version('3.6.0', '<', version_type='semver')",
    ] {
        assert!(inventory.render("a", &format!("{{{{ {expression} }}}}"), &Gathered::new()).is_err(), "{expression}");
    }
    Site::with_vars("etcd_version: '{{ pin }}'\npin: '{{ pins.etcd }}'")
        .refuses(&[], &["all.yml:2", "`pins`", "`etcd_version`"]);
    Site::with_vars("etcd_version: \"{{ lookup('consul_kv', 'v') }}\"")
        .refuses(&[], &["all.yml:1", "etcd_version", "consul_kv"]);
}

#[test]
fn conditions_read_false_written_as_text() {
    let inventory = Site::with_vars(VARS).load();
    let holds = |condition| inventory.holds("a", condition, &Gathered::new());
    assert_eq!(
        ["'etcd' in group_names", "{{ table.good == 2 }}", "off_as_text"].map(holds),
        [Ok(true), Ok(true), Ok(false)]
    );
    assert!(holds("missing").unwrap_err().message.contains("`missing`"));
}

#[test]
fn lookups_read_the_environment_and_files() {
    let site = Site::with_vars(
        "etcd_version: \"{{ lookup('ansible.builtin.env', 'SITE_VERSION') }}\"\n\
         ansible_user: \"{{ lookup('file', inventory_dir ~ '/user') }}\"\n\
         ansible_port: \"{{ lookup('env', 'SITE_UNSET') | default(22, true) }}\"",
    );
    site.write("user", "ops\n");
    let report = site.read(&[]);
    let ssh = &report["hosts"][0]["ssh"];
    assert_eq!(json!([report["clusters"][0]["version"], ssh["user"], ssh["port"]]), json!(["3.5.31", "ops", 22]));
}

#[test]
fn a_value_that_names_facts_stays_open_until_they_are_given() {
    let vars = "etcd_address: '{{ ansible_bond0_7.ipv4.address | default(ip) }}'\naccess_ip: '{{ ansible_facts.default_ipv4.address }}'";
    let site = Site::with_vars(vars);
    let inventory = site.load();
    let open = inventory.resolve(&Gathered::new()).unwrap();
    assert!(open.needs_facts && open.spec.clusters[0].members[0].listen.is_none());

    let network = |interface: &str, last: u8| Network {
        addresses: vec![(interface.into(), [10, 0, 0, last].into())],
        default_ipv4: Some([198, 51, 100, last].into()),
        ..Network::default()
    };
    let known =
        inventory.resolve(&[("a".into(), network("bond0-7", 1)), ("b".into(), network("eth0", 2))].into()).unwrap();
    let addresses: Vec<_> =
        known.spec.clusters[0].members.iter().map(|member| (member.listen, &member.advertise)).collect();
    assert_eq!(json!(addresses), json!([["10.0.0.1", "198.51.100.1"], ["192.0.2.2", "198.51.100.2"]]));
    assert!(!known.needs_facts);

    Site::with_vars("ansible_host: '{{ ansible_default_ipv4.address }}'")
        .refuses(&[], &["all.yml:1", "needed to log in"]);
}
