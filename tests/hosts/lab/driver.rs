//! The remedy driver: it does only what the findings tell it to, and fails on a remedy that does not help.

use serde_json::Value;

use super::{Lab, quote, wait_for};

impl Lab {
    /// Those of `status`, or else those of `doctor`. The lab's disks are as small and as slow as the machine's.
    pub fn findings(&self) -> Vec<Value> {
        let mut findings = self.run("status --json").json()["findings"].as_array().unwrap().clone();
        let mut printed_by = "status";
        if findings.is_empty() {
            let checks = self.run("doctor --json").json()["checks"].as_array().unwrap().clone();
            let failed = checks.iter().filter(|check| check["status"] == "failed");
            findings = failed.flat_map(|check| check["findings"].as_array().unwrap().clone()).collect();
            // Adopting a package's member is the remedy, and removing the package comes later.
            let excused = ["low-space", "slow-disk", "distribution-package"];
            findings.retain(|finding| excused.iter().all(|code| finding["code"] != *code));
            printed_by = "doctor";
        }
        assert!(findings.iter().all(|finding| finding["remedy"]["command"][0] != printed_by), "{findings:#?}");
        findings
    }

    /// Waits until `status` puts this code first, as it does once a member has had time to fail.
    #[track_caller]
    pub fn await_finding(&self, code: &str) -> Value {
        wait_for(&format!("the first finding is {code}"), || {
            let first = self.run("status --json").json()["findings"][0].clone();
            eprintln!("first finding: {first}");
            (first["code"] == code).then_some(first)
        })
    }

    /// The first finding must be `cause`. Follows the first finding's remedy, at most three times, until none is left.
    /// `person` is given what a person is asked to do about that cause.
    #[track_caller]
    pub fn cure(&self, cause: &str, person: impl Fn(&str)) {
        let mut findings = self.findings();
        assert_eq!(findings.first().map(|finding| &finding["code"]), Some(&cause.into()), "{findings:#?}");
        let (mut told, mut followed) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            let Some(finding) = findings.first() else { break };
            told.push(finding.to_string());
            match finding["remedy"]["command"].as_array() {
                Some(words) => {
                    let step = (finding["message"].clone(), words.clone());
                    assert!(!followed.contains(&step), "the remedy goes round: {told:#?}");
                    followed.push(step);
                    let line: Vec<String> = words.iter().map(|word| quote(word.as_str().unwrap())).collect();
                    self.follow(&line.join(" "), &mut told);
                }
                None => {
                    assert_eq!(finding["code"], cause, "{told:#?}");
                    person(finding["remedy"]["person"].as_str().unwrap());
                    // For systemd to start a member that was crashing, or for one that was cut off to catch up.
                    self.run("status --wait 8");
                }
            }
            findings = self.findings();
        }
        assert!(findings.is_empty(), "{}\n{findings:#?}", told.join("\n"));
    }

    /// Exit 1 is allowed: a command may do its part, and then report another member's fault.
    #[track_caller]
    fn follow(&self, line: &str, told: &mut Vec<String>) {
        if ["status", "doctor"].contains(&line) {
            return told.push(self.run(line).to_string());
        }
        let outcome = self.run(&format!("{line} --yes --json"));
        told.push(outcome.to_string());
        assert!(matches!(outcome.code, Some(0 | 1)), "the remedy is refused: {}", told.join("\n"));
        assert!(!outcome.done().is_empty(), "the remedy changes nothing: {}", told.join("\n"));
    }
}
