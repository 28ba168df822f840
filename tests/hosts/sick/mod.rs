//! Sick clusters, mended by a driver that only does what the findings tell it to.

mod certificates;
mod data;
mod disks;
mod network;

use std::cell::Cell;

use serde_json::Value;

use crate::lab::{ETCD, Lab, Member, quote};

/// Runs a case on 3.5 and on 3.6.
macro_rules! on_both_versions {
    ($($case:ident),*) => {$(
        mod $case {
            #[test]
            #[ignore = "needs root and test hosts"]
            fn on_3_5() {
                if crate::lab::have(&[crate::lab::V3_5]) {
                    super::$case(crate::lab::V3_5);
                }
            }

            #[test]
            #[ignore = "needs root and test hosts"]
            fn on_3_6() {
                super::$case(crate::lab::V3_6);
            }
        }
    )*};
}
use on_both_versions;

/// A lab with one cluster, and the writes that it has acknowledged.
struct Ward {
    lab: Lab,
    writes: Cell<u32>,
}

impl Ward {
    fn new(mut lab: Lab, version: &str) -> Self {
        lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_version", version);
        Self { lab, writes: Cell::new(0) }
    }

    fn write(&self, through: &Member) {
        let number = self.writes.replace(self.writes.get() + 1);
        through.put(&format!("/acknowledged/{number}"), "yes");
    }

    fn follower(&self) -> Member {
        let leader = self.lab.leader(ETCD).host.number;
        self.lab.members(ETCD).into_iter().find(|member| member.host.number != leader).unwrap()
    }

    /// Those of `status`, or else those of `doctor`. The lab's disks are as small and as slow as the machine's.
    fn findings(&self) -> Vec<Value> {
        let mut findings = self.lab.run("status --json").json()["findings"].as_array().unwrap().clone();
        let mut printed_by = "status";
        if findings.is_empty() {
            let checks = self.lab.run("doctor --json").json()["checks"].as_array().unwrap().clone();
            let failed = checks.iter().filter(|check| check["status"] == "failed");
            findings = failed.flat_map(|check| check["findings"].as_array().unwrap().clone()).collect();
            findings.retain(|finding| finding["code"] != "low-space" && finding["code"] != "slow-disk");
            printed_by = "doctor";
        }
        assert!(findings.iter().all(|finding| finding["remedy"]["command"][0] != printed_by), "{findings:#?}");
        findings
    }

    /// The first finding must be `cause`. Follows the first finding's remedy, at most three times, with `person`
    /// doing what a person is asked to about that cause. Then every member must take writes and hold all earlier ones.
    #[track_caller]
    fn cure(&self, cause: &str, person: impl Fn()) {
        let mut findings = self.findings();
        assert_eq!(findings.first().map(|finding| &finding["code"]), Some(&cause.into()), "{findings:#?}");
        let mut told = Vec::new();
        for _ in 0..3 {
            let Some(finding) = findings.first() else { break };
            told.push(finding.to_string());
            match finding["remedy"]["command"].as_array() {
                Some(words) => {
                    let line: Vec<String> = words.iter().map(|word| quote(word.as_str().unwrap())).collect();
                    let consent = if ["status", "doctor"].contains(&line[0].as_str()) { "" } else { " --yes" };
                    told.push(self.lab.run(&format!("{}{consent}", line.join(" "))).to_string());
                }
                None => {
                    assert!(finding["code"] == cause && finding["remedy"]["person"].is_string(), "{told:#?}");
                    person();
                    // For systemd to start a member that was crashing, or for one that was cut off to catch up.
                    self.lab.run("status --wait 8");
                }
            }
            findings = self.findings();
        }
        assert!(findings.is_empty(), "{}\n{findings:#?}", told.join("\n"));
        for member in self.lab.members(ETCD) {
            self.write(&member);
            let keys = member.etcdctl("get --prefix --keys-only /acknowledged/");
            assert_eq!(keys.split_whitespace().count(), self.writes.get() as usize, "{member}");
        }
        self.lab.assert_healthy();
    }
}

fn nobody() {
    panic!("a command should have been enough");
}
