//! A list of revoked certificates, as DER in version 2, which is the one form that every etcd reads.

use std::collections::BTreeSet;

use rcgen::{CertificateParams, CertificateRevocationListParams, DnType, Issuer, KeyIdMethod, RevokedCertParams};

use super::Key;
use super::authority::END_OF_TIME;
use crate::spec::KeyKind;
use crate::units::moment;

/// As `Certificate::serial` spells them.
pub type Serials = BTreeSet<String>;

/// etcd compares serial numbers, and ignores a list's signature and dates. So revoking needs neither the CA's key nor
/// its signer, and the list never has to be renewed.
pub fn encode(serials: &Serials) -> Option<Vec<u8>> {
    let entry = |serial: &String| {
        Some(RevokedCertParams {
            serial_number: hex::decode(serial).ok()?.into(),
            revocation_time: moment(0),
            reason_code: None,
            invalidity_date: None,
        })
    };
    let list = CertificateRevocationListParams {
        this_update: moment(0),
        next_update: moment(END_OF_TIME),
        crl_number: (serials.len() as u64).into(),
        issuing_distribution_point: None,
        revoked_certs: serials.iter().map(entry).collect::<Option<_>>()?,
        key_identifier_method: KeyIdMethod::Sha256,
    };
    let (key, mut issuer) = (Key::generate(KeyKind::EcdsaP256).ok()?, CertificateParams::default());
    issuer.distinguished_name.push(DnType::CommonName, "etcdform");
    Some(list.signed_by(&Issuer::new(issuer, key.pair())).ok()?.der().to_vec())
}

pub fn decode(der: &[u8]) -> Option<Serials> {
    let (_, list) = x509_parser::parse_x509_crl(der).ok()?;
    Some(list.iter_revoked_certificates().map(|entry| hex::encode_upper(entry.serial().to_bytes_be())).collect())
}

/// Whether a list would give it back as it is.
pub fn is_serial(text: &str) -> bool {
    let is_shortest = |bytes: &[u8]| bytes.len() == 1 || bytes.first().is_some_and(|first| *first != 0);
    hex::decode(text).is_ok_and(|bytes| bytes.len() <= 64 && is_shortest(&bytes) && hex::encode_upper(bytes) == text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_serial_comes_back_from_a_list_of_version_2() {
        let serials: Serials = ["01", "80", "FF00", &"AB".repeat(20)].map(String::from).into();
        let der = encode(&serials).unwrap();
        assert_eq!(decode(&der), Some(serials.clone()));
        assert_eq!(x509_parser::parse_x509_crl(&der).unwrap().1.version(), Some(x509_parser::x509::X509Version::V2));
        assert!(serials.iter().all(|serial| is_serial(serial)));
        assert_eq!(["", "0001", "ab", "ABC", "x1"].map(is_serial), [false; 5]);
        assert_eq!(decode(&der[..der.len() - 1]), None);
    }
}
