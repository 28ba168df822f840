//! The contents of `etcd_ca_dir`.

use std::path::Path;

use crate::diagnostic::Diagnostic;
use crate::inventory::{self, Inventory};
use crate::pki::{Authority, Certificate, Key};
use crate::spec::Spec;

#[derive(Clone, Debug)]
pub struct LocalCa {
    /// `ca.pem`: the CA, and its chain if it is an intermediate.
    pub certificates: Vec<Certificate>,
    /// The one that signs. Without its key, that is taken to be the first that has signed none of the others.
    pub certificate: Certificate,
    /// Or why a key that Ansible Vault has encrypted is not open. Only a command that signs minds that.
    pub authority: Result<Authority, Diagnostic>,
    /// `ca-previous-key.pem`, with which a rotation can cross-sign.
    pub previous_key: Option<Key>,
}

impl LocalCa {
    /// An encrypted key is opened with the vault passwords of `opener`, and left as it is without one.
    pub fn of(spec: &Spec, opener: Option<&Inventory>) -> Result<Option<Self>, Diagnostic> {
        match &spec.certificates.ca_dir {
            Some(folder) if spec.certificates.managed => Self::read(folder, opener).map(Some),
            _ => Ok(None),
        }
    }

    fn read(folder: &Path, opener: Option<&Inventory>) -> Result<Self, Diagnostic> {
        let problem = |name: &str, what: &str| {
            Diagnostic::new(format!("{}: {what}", folder.join(name).display())).hint(
                "etcd_ca_dir must hold ca.pem and its key, ca-key.pem, unencrypted or encrypted with Ansible Vault",
            )
        };
        let text = |name: &str| {
            let bytes = std::fs::read(folder.join(name)).map_err(|error| problem(name, &error.to_string()))?;
            inventory::decode_text(&bytes).map_err(|error| problem(name, &error.message))
        };
        // The outer error is a fault of the folder, and the inner one a key that stays closed.
        let key = |name: &str| -> Result<Result<Key, Diagnostic>, Diagnostic> {
            let (stored, path) = (text(name)?, folder.join(name).display().to_string());
            let opened = match opener {
                _ if !inventory::is_vault_data(&stored) => Ok(stored),
                Some(inventory) => inventory.decrypt(&stored, &path),
                None => Err(inventory::vault_needs_password(&path)),
            };
            match opened {
                Ok(pem) => Key::parse(&pem).map(Ok).ok_or_else(|| problem(name, "no usable private key")),
                Err(why) => Ok(Err(why)),
            }
        };
        let certificates = Certificate::parse_all(&text("ca.pem")?);
        let previous = "ca-previous-key.pem";
        let (own, previous) = (key("ca-key.pem")?, folder.join(previous).exists().then(|| key(previous)).transpose()?);
        // Both or neither, or a rotation would go the long way for want of a password.
        match own.and_then(|own| Ok((own, previous.transpose()?))) {
            Ok((own, previous_key)) => {
                let authority = Authority::find(&certificates, &own)
                    .ok_or_else(|| problem("ca.pem", "no CA certificate here belongs to ca-key.pem"))?;
                Ok(Self {
                    certificate: authority.certificate.clone(),
                    authority: Ok(authority),
                    certificates,
                    previous_key,
                })
            }
            Err(why) => {
                let is_lowest = |ca: &&Certificate| {
                    ca.signs && certificates.iter().all(|other| other == *ca || !other.is_signed_by(ca))
                };
                let certificate = certificates
                    .iter()
                    .find(is_lowest)
                    .cloned()
                    .ok_or_else(|| problem("ca.pem", "no CA certificate"))?;
                Ok(Self { certificate, authority: Err(why), certificates, previous_key: None })
            }
        }
    }
}
