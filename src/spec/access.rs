//! Who may use the clusters, and with which certificate.

use std::collections::{BTreeMap, BTreeSet};

use super::Pair;
use crate::secret::Secret;

/// `etcd_auth`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Auth {
    pub enabled: bool,
    pub users: BTreeMap<String, AuthUser>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AuthUser {
    pub password: Option<Secret>,
    /// It has etcd's role `root`.
    pub is_admin: bool,
    /// Prefixes of keys.
    pub read: BTreeSet<String>,
    pub readwrite: BTreeSet<String>,
}

/// An item of `etcd_client_certificates`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientCertificate {
    pub name: String,
    pub dir: String,
    pub owner: String,
    pub group: Option<String>,
    pub common_name: Option<String>,
}

impl ClientCertificate {
    pub fn pair(&self) -> Pair {
        let stem = format!("{}/{}", self.dir, self.name);
        Pair { certificate: format!("{stem}.pem"), key: format!("{stem}-key.pem") }
    }

    pub fn ca_file(&self) -> String {
        format!("{}/ca.pem", self.dir)
    }

    /// For a name that becomes a file's, and usually a common name.
    pub fn check_name(name: &str) -> Result<String, &'static str> {
        if name.trim().is_empty() || name.chars().count() > 64 {
            Err("a common name has 1 to 64 characters")
        } else if name.contains(|c: char| c == '/' || c.is_control()) {
            Err("the name becomes a file name, so it cannot hold `/` or a control character")
        } else if name.eq_ignore_ascii_case("ca") || name.to_ascii_lowercase().ends_with("-key") {
            Err("its file would be taken for the CA's or for a key")
        } else {
            Ok(name.to_owned())
        }
    }
}

/// `etcd_cert_signer`
#[derive(Clone, Debug)]
pub struct SignerCommand {
    pub text: Secret,
    /// A vault's value went into `text`, so what it prints is not shown.
    pub is_secret: bool,
    /// What it returns must last at least so long.
    pub renew_before_days: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_the_folder_or_pass_for_another_file() {
        for name in ["", " ", "../x", "a\nb", "ca", "CA", "backup-key", &"x".repeat(65)] {
            assert!(ClientCertificate::check_name(name).is_err(), "{name:?}");
        }
        for name in ["root", "system:calico", "backup job", "cluster.example"] {
            assert_eq!(ClientCertificate::check_name(name).as_deref(), Ok(name));
        }
    }
}
