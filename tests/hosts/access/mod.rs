//! Who gets in: the peer port, users as code, revocation, clients' own certificates and an outside signer.

mod patroni;
mod revocation;
mod signer;
mod users;

use crate::certs_support::ClientFiles;
use crate::lab::Lab;

fn issued(lab: &Lab, name: &str, options: &str) -> ClientFiles {
    lab.run(&format!("certs issue {name} --out issued {options}")).succeeds();
    ClientFiles::in_folder(&lab.home().join("issued"), name)
}

fn codes(lab: &Lab, command: &str) -> String {
    let report = lab.run(&format!("{command} --json")).json();
    let checks = report["checks"].as_array().cloned().unwrap_or_else(|| vec![report.clone()]);
    let findings = checks.iter().flat_map(|check| check["findings"].as_array().unwrap());
    findings.map(|finding| finding["code"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}
