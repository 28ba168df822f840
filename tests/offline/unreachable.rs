//! What the commands that only look say when no host answers.

use serde_json::Value;

use crate::site::Site;

fn json(arguments: &[&str]) -> Value {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let host = format!("ansible_host: 127.0.0.1, ansible_port: {closed}, ansible_connection: ssh, ip: 192.0.2.1");
    let ran = Site::new(&[("inventory.yml", &format!("etcd:\n  hosts:\n    a: {{{host}}}\n"))]).run(arguments);
    assert_ne!(ran.code, Some(0));
    serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{}", ran.stderr))
}

#[test]
fn doctor_claims_to_know_nothing_of_the_hosts() {
    let report = json(&["doctor", "--json"]);
    let skipped = report["checks"].as_array().unwrap().iter().filter(|check| check["status"] == "skipped");
    let reasons: Vec<&Value> = skipped.map(|check| &check["summary"]).collect();
    assert!(reasons.len() > 10 && reasons.iter().all(|reason| *reason == "no host could be examined"), "{reasons:?}");
}

#[test]
fn status_gives_an_error_as_json_under_either_option() {
    let error = |options: &[&str]| json(&[&["status", "-i", "missing.yml"], options].concat());
    assert!(error(&["--json"]).to_string().contains("missing.yml"));
    assert_eq!(error(&["--format", "json"]), error(&["--json"]));
}
