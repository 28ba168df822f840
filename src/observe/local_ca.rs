//! The contents of `etcd_ca_dir`.

use std::path::Path;

use crate::diagnostic::Diagnostic;
use crate::inventory::{self, Inventory};
use crate::pki::{Authority, Certificate, Key, Signer};
use crate::spec::{SignerCommand, Spec};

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
            Some(folder) if spec.certificates.managed => {
                Self::read(folder, spec.certificates.signer.as_ref(), opener).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn read(folder: &Path, command: Option<&SignerCommand>, opener: Option<&Inventory>) -> Result<Self, Diagnostic> {
        let problem = |name: &str, what: &str| {
            Diagnostic::new(format!("{}: {what}", folder.join(name).display())).hint(
                "etcd_ca_dir must hold ca.pem, and without etcd_cert_signer its key, ca-key.pem, which Ansible Vault may encrypt",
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
        let own = if command.is_some() { None } else { Some(key("ca-key.pem")?) };
        let previous = folder.join(previous).exists().then(|| key(previous)).transpose()?;
        let is_lowest =
            |ca: &&Certificate| ca.signs && certificates.iter().all(|other| other == *ca || !other.is_signed_by(ca));
        let lowest = || certificates.iter().find(is_lowest).ok_or_else(|| problem("ca.pem", "no CA certificate"));
        // Both or neither, or a rotation would go the long way for want of a password.
        let (own, previous_key) = match own.transpose().and_then(|own| Ok((own, previous.transpose()?))) {
            Ok(keys) => keys,
            Err(why) => {
                let certificate = lowest()?.clone();
                return Ok(Self { certificate, authority: Err(why), certificates, previous_key: None });
            }
        };
        let authority = match command {
            Some(command) => Authority::among(&certificates, lowest()?, Signer::Command(command.clone())),
            None => own
                .and_then(|own| Authority::find(&certificates, &own))
                .ok_or_else(|| problem("ca.pem", "no CA certificate here belongs to ca-key.pem"))?,
        };
        Ok(Self { certificate: authority.certificate.clone(), authority: Ok(authority), certificates, previous_key })
    }

    /// Those of `ca.pem` that members are to trust. A CA above the one that signs would let its other CAs' clients in.
    pub fn for_members(&self) -> Vec<Certificate> {
        let superiors = self.certificate.superiors(&self.certificates);
        self.certificates.iter().filter(|ca| !superiors.contains(ca)).cloned().collect()
    }
}
