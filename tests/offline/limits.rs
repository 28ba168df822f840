//! Input that would exhaust time, memory or the stack is refused, and large honest input is not.

use etcdform::inventory::Gathered;

use crate::site::Site;

/// `v0: first`, then `v1` to `v{count}`, each made from the one before.
fn ladder(first: &str, count: usize, next: impl Fn(usize) -> String) -> String {
    (1..=count).fold(format!("v0: {first}\n"), |text, index| format!("{text}v{index}: {}\n", next(index - 1)))
}

#[test]
fn oversized_files_are_refused() {
    let aliases = ladder("&v0 [x]", 30, |last| format!("&v{} [*v{last}, *v{last}, *v{last}]", last + 1));
    Site::with_vars(&aliases).refuses(&[], &["all.yml:", "aliases", "limit"]);
    let deep_aliases = ladder("&v0 [x]", 100, |last| format!("&v{} [*v{last}]", last + 1));
    Site::with_vars(&deep_aliases).refuses(&[], &["nested deeper"]);
    Site::with_vars(&format!("x: {}{}", "[".repeat(100), "]".repeat(100))).refuses(&[], &["nested deeper"]);
    Site::with_vars(&format!("x: {}", "[".repeat(100_000))).refuses(&[], &["all.yml:1"]);

    let site = Site::with_vars("");
    std::fs::File::create(site.path("huge")).unwrap().set_len(1 << 30).unwrap();
    site.refuses(&["-i", "huge"], &["128 MiB"]);
    std::os::unix::fs::symlink(".", site.path("loop")).unwrap();
    site.refuses(&["-i", "."], &["contains itself"]);
}

#[test]
fn oversized_host_lists_are_refused() {
    let nested: String = (0..100).map(|level| format!("[g{level}:children]\ng{}\n", level + 1)).collect();
    for text in [
        "[etcd]\nn[0:9999999999]\n",
        "[etcd]\nn[0:999][0:999]\n",
        "[etcd]\na[1:60000]\nb[1:60000]\n",
        &(nested + "[g100]\n"),
    ] {
        Site::new(&[("inventory.yml", text)]).refuses(&[], &["inventory.yml:", "limit"]);
    }
}

#[test]
fn runaway_templates_are_refused() {
    let doubling = "{% set a = [a, a] %}".repeat(50);
    let quoted = |template: &str| format!("v40: \"{template}\"\n");
    for (vars, said) in [
        (quoted("{{ v40 }}"), "in terms of itself"),
        (ladder("x", 40, |last| format!("'{{{{ v{last} }}}}'")), "limit of 32 variables"),
        (ladder("xx", 12, |last| format!("'{{{{ v{last} * 9 }}}}'")) + &quoted("{{ v12 }}"), "limit"),
        (
            ladder("x", 30, |last| format!("['{{{{ v{last} }}}}', '{{{{ v{last} }}}}']")) + &quoted("x{{ v30 }}"),
            "limit",
        ),
        (quoted("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"), "limit"),
        (quoted(&format!("{{% set a = 'x' * 1000 %}}{doubling}{{{{ a | string }}}}")), "limit"),
        (quoted("{% set n = namespace(a=1) %}{% for i in range(99999) %}{% set n.a = [n.a] %}{% endfor %}"), "limit"),
        (quoted("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"), "limit"),
        (quoted(&format!("{{{{ 1{} }}}}", "+1".repeat(20_000))), "limit"),
        (quoted(&format!("{{{{ 1{} }}}}", "==1".repeat(20_000))), "limit"),
    ] {
        Site::with_vars(&(vars + "etcd_log_level: '{{ v40 }}'")).refuses(&[], &["all.yml:", said]);
    }
}

/// Test threads have the same small stack as the runtime's workers.
#[test]
fn the_deepest_allowed_templates_fit_a_small_stack() {
    let longest = format!("'{{{{ ip{} }}}}'", " | trim".repeat(199));
    let site = Site::with_vars(&ladder(&longest, 31, |last| {
        format!("\"{{{{ ['a'] | map('extract', hostvars, 'v{last}') | join }}}}\"")
    }));
    assert_eq!(site.load().render("a", "{{ v31 }}", &Gathered::new()).unwrap(), "192.0.2.1");
}

#[test]
fn ten_thousand_hosts_may_share_an_anchor_and_a_table() {
    let hosts: String = (0..10_000).map(|index| format!("    w{index}: *shared\n")).collect();
    let table: String =
        (0..10_000).map(|index| format!("  w{index}: 10.0.{}.{}\n", index / 250, index % 250 + 1)).collect();
    let start =
        "etcd:\n  hosts:\n    a:\netcd_clients:\n  hosts:\n    b: &shared {ip: '{{ table[inventory_hostname] }}'}\n";
    let site = Site::new(&[
        ("inventory.yml", &format!("{start}{hosts}")),
        ("group_vars/all.yml", &format!("table:\n  b: 10.1.0.1\n{table}")),
    ]);
    let spec = site.spec();
    assert_eq!((spec.hosts.len(), spec.hosts[10_001].addresses[0].to_string().as_str()), (10_002, "10.0.39.250"));
}
