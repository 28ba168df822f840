//! A folder of inventory files, and the built command run in it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use etcdform::inventory::{Gathered, Inventory, Sources};
use etcdform::spec::Spec;
use serde_json::Value;

pub struct Site(tempfile::TempDir);

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Site {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| site.write(name, text));
        site
    }

    /// Members `a` and `b`, with `vars` as the whole of `group_vars/all.yml`.
    pub fn with_vars(vars: &str) -> Self {
        let hosts = "etcd:\n  hosts:\n    a: {ip: 192.0.2.1}\n    b: {ip: 192.0.2.2}\n";
        Self::new(&[("inventory.yml", hosts), ("group_vars/all.yml", vars)])
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// Without the `ansible.cfg` of whoever runs the tests.
    pub fn run(&self, arguments: &[&str]) -> Ran {
        self.run_with(&[("ANSIBLE_CONFIG", "/dev/null")], arguments)
    }

    pub fn run_with(&self, variables: &[(&str, &str)], arguments: &[&str]) -> Ran {
        let mut command = Command::new(env!("CARGO_BIN_EXE_etcdform"));
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("ANSIBLE_")) {
            command.env_remove(name);
        }
        let output = command
            .args(arguments)
            .current_dir(self.0.path())
            .env_remove("ETCDFORM_INVENTORY")
            .env_remove("ETCDFORM_PLAYBOOK_DIR")
            .env_remove("CLICOLOR_FORCE")
            .env("SITE_VERSION", "3.5.31")
            .envs(variables.iter().copied())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { code: output.status.code(), stdout, stderr }
    }

    /// `inventory --json`, which must succeed.
    #[track_caller]
    pub fn read(&self, options: &[&str]) -> Value {
        let ran = self.run(&[&["inventory", "--json"], options].concat());
        assert_eq!(ran.code, Some(0), "{}", ran.stderr);
        serde_json::from_str(&ran.stdout).unwrap()
    }

    /// `inventory` must exit 2 and say all of `words`.
    #[track_caller]
    pub fn refuses(&self, options: &[&str], words: &[&str]) -> String {
        let ran = self.run(&[&["inventory"], options].concat());
        assert_eq!(ran.code, Some(2), "expected {words:?}\n{}{}", ran.stdout, ran.stderr);
        for word in words.iter().chain(&["hint:"]) {
            assert!(ran.stderr.contains(word), "no {word:?} in:\n{}", ran.stderr);
        }
        ran.stderr
    }

    pub fn sources(&self) -> Sources {
        Sources { paths: vec![self.path("inventory.yml")], ..Sources::default() }
    }

    #[track_caller]
    pub fn load(&self) -> Inventory {
        Inventory::load(&self.sources()).unwrap()
    }

    #[track_caller]
    pub fn spec(&self) -> Spec {
        self.load().resolve(&Gathered::new()).unwrap().spec
    }
}

/// The value at `pointer` in each item of a list.
pub fn column(list: &Value, pointer: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item.pointer(pointer).unwrap().clone()).collect()
}
