//! Certificates as another tool issues them.

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair};
use time::{Duration, OffsetDateTime};

use crate::harness::model::disk::Disk;

pub struct Ca {
    issuer: CertifiedIssuer<'static, KeyPair>,
    now: i64,
}

pub struct Pair {
    pub certificate: String,
    key: String,
}

impl Pair {
    pub fn write(&self, disk: &mut Disk, certificate: &str, key: &str) {
        disk.write(certificate, &self.certificate);
        disk.write(key, &self.key).mode = 0o600;
    }
}

fn settings(common_name: &str, names: &[&str], now: i64, days: i64) -> CertificateParams {
    let mut settings = CertificateParams::new(names.iter().map(|name| (*name).to_owned()).collect::<Vec<_>>()).unwrap();
    settings.distinguished_name = DistinguishedName::new();
    settings.distinguished_name.push(DnType::CommonName, common_name);
    settings.not_before = OffsetDateTime::from_unix_timestamp(now).unwrap() - Duration::days(1);
    settings.not_after = settings.not_before + Duration::days(days);
    settings
}

impl Ca {
    pub fn new(common_name: &str, now: i64) -> Self {
        let mut settings = settings(common_name, &[], now, 3650);
        settings.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { issuer: CertifiedIssuer::self_signed(settings, KeyPair::generate().unwrap()).unwrap(), now }
    }

    pub fn own(&self) -> Pair {
        Pair { certificate: self.issuer.pem(), key: self.issuer.key().serialize_pem() }
    }

    /// Without names it is for a client alone.
    pub fn issue(&self, common_name: &str, names: &[&str]) -> Pair {
        let (key, mut settings) = (KeyPair::generate().unwrap(), settings(common_name, names, self.now, 365));
        settings.extended_key_usages = if names.is_empty() { vec![ClientAuth] } else { vec![ServerAuth, ClientAuth] };
        settings.use_authority_key_identifier_extension = true;
        Pair { certificate: settings.signed_by(&key, &self.issuer).unwrap().pem(), key: key.serialize_pem() }
    }
}
