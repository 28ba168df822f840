//! Compares with `ansible-inventory --list`, the reference, on generated inventories.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use etcdform::inventory::{Gathered, Inventory, Sources};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::site::Site;

/// A group's children come later in this list, so there is no cycle.
const GROUPS: [&str; 7] = ["zone", "Rack", "etcd", "db", "alpha", "web", "edge_1"];
const ENTRIES: [&str; 9] =
    ["h1", "h2", "h3.example", "n[08:11]", "r[a:c]-[1:5:2]", "h2:2222", "p1:2200", "192.0.2.7", "2001:db8::7"];
const HOSTS: [&str; 6] = ["h1", "h2", "h3.example", "n09", "rb-3", "192.0.2.7"];
const VARIABLES: [&str; 5] = ["v1", "v2", "v3", "v4", "ansible_port"];
const YAML_VALUES: [&str; 18] = [
    "yes",
    "Off",
    "y",
    "0640",
    "089",
    "0x1F",
    "1_000",
    "1:30",
    "3.10",
    "3.5.9",
    "1e3",
    "'7'",
    "~",
    "two words",
    "[1, no]",
    "{k: {j: 1}}",
    "-5",
    "a#b # c",
];
const INI_VALUES: [&str; 16] = [
    "yes",
    "True",
    "true",
    "None",
    "0640",
    "0x1F",
    "1_000",
    "3.10",
    "3.5.9",
    "'7'",
    "\"'7'\"",
    "'two words'",
    "[1,2]",
    "1,2",
    "a=b",
    "5 # c",
];

struct Generator {
    random: Rng,
    site: Site,
    serial: usize,
}

impl Generator {
    fn some<'a>(&mut self, choices: &[&'a str], most: usize) -> Vec<&'a str> {
        let mut picked = choices.to_vec();
        self.random.shuffle(&mut picked);
        picked.truncate(self.random.usize(..=most));
        picked
    }

    /// Half of the values are unique, which shows which definition won.
    fn variables(&mut self, values: &[&str], separator: &str) -> Vec<String> {
        let assignment = |name| {
            self.serial += 1;
            let unique = format!("u{}", self.serial);
            let value = if self.random.bool() { &unique } else { *self.random.choice(values).unwrap() };
            format!("{name}{separator}{value}")
        };
        VARIABLES[..4]
            .iter()
            .map(assignment)
            .collect::<Vec<_>>()
            .into_iter()
            .filter(|_| self.random.u8(..5) < 2)
            .collect()
    }

    fn yaml_variables(&mut self, indent: usize) -> String {
        self.variables(&YAML_VALUES, ": ").iter().map(|line| format!("{:indent$}{line}\n", "")).collect()
    }

    fn children(&mut self, group: &str) -> Vec<&'static str> {
        let later = GROUPS.iter().position(|name| *name == group).map_or(0, |index| index + 1);
        self.some(&GROUPS[later..], 2)
    }

    fn yaml_group(&mut self, group: &str, indent: usize) -> String {
        let pad = " ".repeat(indent);
        let mut text = format!("{pad}{group}:\n{pad}  hosts:\n");
        for entry in self.some(&ENTRIES, 2) {
            text += &format!("{pad}    '{entry}':\n{}", self.yaml_variables(indent + 6));
        }
        text += &format!("{pad}  vars:\n{}", self.yaml_variables(indent + 4));
        if self.random.u8(..6) == 0 {
            text += &format!("{pad}    ansible_group_priority: {}\n", self.random.u8(..4));
        }
        text += &format!("{pad}  children:\n");
        self.children(group).into_iter().fold(text, |text, child| text + &self.yaml_group(child, indent + 4))
    }

    fn yaml(&mut self) -> String {
        let groups = self.some(&GROUPS, 3);
        ["all"].into_iter().chain(groups).map(|group| self.yaml_group(group, 0)).collect()
    }

    fn ini(&mut self) -> String {
        let mut groups = [&GROUPS[..], &["all"]].concat();
        self.random.shuffle(&mut groups);
        let mut text = format!("{}\n", self.some(&ENTRIES, 1).concat());
        for group in groups {
            text += &format!("[{group}]\n");
            for entry in self.some(&ENTRIES, 2) {
                text += &format!("{entry} {}\n", self.variables(&INI_VALUES, "=").join(" "));
            }
            text += &format!("[{group}:children]\n{}\n", self.children(group).join("\n"));
            text += &format!("[{group}:vars]\n{}\n", self.variables(&INI_VALUES, " = ").join("\n"));
        }
        text
    }

    /// Writes a folder, and returns what to pass to `-i`.
    fn source(&mut self, folder: &str) -> String {
        let groups = self.some(&[&GROUPS[..], &["all", "all", "ungrouped"]].concat(), 5);
        let hosts = self.some(&HOSTS, 3);
        for (kind, owner) in groups.iter().map(|name| ("group", name)).chain(hosts.iter().map(|name| ("host", name))) {
            for suffix in self.some(&["/b.yml", "/a", "/c/d.yaml", "/e.bak", ".yml", ".yaml"], 3) {
                let text = self.yaml_variables(0);
                self.site.write(&format!("{folder}/{kind}_vars/{owner}{suffix}"), text);
            }
        }
        let (yaml, ini) = (self.yaml(), self.ini());
        self.site.write(&format!("{folder}/hosts.yml"), yaml);
        self.site.write(&format!("{folder}/{}", if self.random.bool() { "a" } else { "z" }), &ini);
        self.site.write(&format!("{folder}/only.cfg"), ini);
        format!("{folder}{}", self.random.choice(["", "/hosts.yml", "/only.cfg"]).unwrap())
    }
}

/// In the order that a play would take them.
fn hosts_of(list: &Value, group: &str) -> Vec<String> {
    let names = |group: &str, key: &str| -> Vec<String> {
        serde_json::from_value(list[group][key].clone()).unwrap_or_default()
    };
    let (mut groups, mut hosts) = (std::collections::VecDeque::from([group.to_owned()]), indexmap::IndexSet::new());
    while let Some(group) = groups.pop_front() {
        hosts.extend(names(&group, "hosts"));
        groups.extend(names(&group, "children"));
    }
    hosts.into_iter().collect()
}

#[test]
#[ignore = "needs ansible-inventory on PATH"]
fn generated_inventories_read_as_ansible_reads_them() {
    let rounds = std::env::var("ETCDFORM_TEST_INVENTORIES").map_or(25, |rounds| rounds.parse().unwrap());
    let mut compared = 0;
    for seed in 0..rounds {
        let mut generator = Generator { random: Rng::with_seed(seed), site: Site::new(&[]), serial: 0 };
        let names: Vec<String> =
            ["one", "two"][..generator.random.usize(1..=2)].iter().map(|name| generator.source(name)).collect();
        let site = generator.site;
        let output = Command::new("ansible-inventory")
            .args(names.iter().flat_map(|name| ["-i", name]))
            .arg("--list")
            .current_dir(site.path(""))
            .envs([("ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED", "true"), ("LC_ALL", "C.UTF-8")])
            .env("ANSIBLE_HOME", site.path("home"))
            .stdin(Stdio::null())
            .output()
            .expect("ansible-inventory is not on PATH; install ansible-core");
        assert!(output.status.success(), "seed {seed}: {}", String::from_utf8_lossy(&output.stderr));
        let list: Value = serde_json::from_slice(&output.stdout).unwrap();
        site.write("list.json", &output.stdout);

        for paths in [names, vec!["list.json".to_owned()]] {
            let sources = Sources { paths: paths.iter().map(|name| site.path(name)).collect(), ..Sources::default() };
            let inventory = Inventory::load(&sources).unwrap_or_else(|errors| panic!("seed {seed}: {errors:?}"));
            for group in GROUPS.into_iter().chain(["ungrouped"]) {
                assert_eq!(inventory.select(group).unwrap(), hosts_of(&list, group), "seed {seed}, {paths:?}, {group}");
            }
            let hosts = inventory.select("all").unwrap();
            assert_eq!(BTreeSet::from_iter(&hosts), BTreeSet::from_iter(&hosts_of(&list, "all")), "seed {seed}");
            for (host, name) in hosts.iter().flat_map(|host| VARIABLES.map(|name| (host, name))) {
                let ours =
                    inventory.render(host, &format!("{{{{ {name} | default('unset') | to_json }}}}"), &Gathered::new());
                let theirs = list["_meta"]["hostvars"][host].get(name).cloned().unwrap_or(json!("unset"));
                assert_eq!(
                    serde_json::from_str::<Value>(&ours.unwrap()).unwrap(),
                    theirs,
                    "seed {seed}, {paths:?}, {host}, {name}"
                );
                compared += usize::from(theirs != "unset");
            }
        }
    }
    println!("compared {compared} values");
    assert!(compared > 0);
}
