//! A private key.

use std::fmt;
use std::sync::Arc;

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256, RsaKeySize};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::diagnostic::Diagnostic;
use crate::secret::Secret;
use crate::spec::KeyKind;

#[derive(Clone)]
pub struct Key(Arc<Material>);

struct Material {
    pair: KeyPair,
    der: PrivateKeyDer<'static>,
    pem: Secret,
}

impl Key {
    pub fn generate(kind: KeyKind) -> Result<Self, Diagnostic> {
        let rsa = |size| KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, size);
        let pair = match kind {
            KeyKind::EcdsaP256 => KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256),
            KeyKind::Rsa2048 => rsa(RsaKeySize::_2048),
            KeyKind::Rsa3072 => rsa(RsaKeySize::_3072),
            KeyKind::Rsa4096 => rsa(RsaKeySize::_4096),
        };
        pair.ok().and_then(|pair| Self::parse(&pair.serialize_pem())).ok_or(Diagnostic::new("cannot generate a key"))
    }

    /// Reads PKCS#8, PKCS#1 or SEC1, unencrypted.
    pub fn parse(pem: &str) -> Option<Self> {
        let der = PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok()?;
        let pair = KeyPair::try_from(&der).ok()?;
        Some(Self(Arc::new(Material { pair, der, pem: Secret::new(pem) })))
    }

    /// The text that it was read from, so that copying a key never changes its file.
    pub fn pem(&self) -> Secret {
        self.0.pem.clone()
    }

    pub fn der(&self) -> PrivateKeyDer<'static> {
        self.0.der.clone_key()
    }

    pub(super) fn pair(&self) -> &KeyPair {
        &self.0.pair
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<key>")
    }
}
