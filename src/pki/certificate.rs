//! What an X.509 certificate says.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use base64::Engine;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::{GeneralName, X509Certificate, X509Error, parse_x509_certificate};

use super::Key;
use crate::digest;
use crate::units::{DAY, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    der: Vec<u8>,
    pub subject: String,
    pub issuer: String,
    pub common_name: String,
    /// Upper-case hex, as OpenSSL prints it.
    pub serial: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub names: BTreeSet<Name>,
    pub serves: bool,
    pub authenticates: bool,
    /// Whether it may sign certificates. A version 1 CA says nothing either way, and may.
    pub signs: bool,
    /// Whether it limits how many CAs may stand below it.
    pub limits_depth: bool,
}

/// An address that a certificate covers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Dns(String),
    Ip(IpAddr),
}

impl Name {
    pub fn of(host: &str) -> Self {
        host.parse().map_or_else(|_| Self::Dns(host.to_ascii_lowercase()), Self::Ip)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(name) => f.write_str(name),
            Self::Ip(address) => address.fmt(f),
        }
    }
}

impl Certificate {
    /// Every certificate in a PEM text that can be read, in order.
    pub fn parse_all(pem: &str) -> Vec<Self> {
        let pem = pem.trim_start_matches('\u{feff}');
        CertificateDer::pem_slice_iter(pem.as_bytes())
            .map_while(Result::ok)
            .filter_map(|d| Self::from_der(&d))
            .collect()
    }

    pub fn from_der(der: &[u8]) -> Option<Self> {
        let (_, x509) = parse_x509_certificate(der).ok()?;
        let alt_names = x509.subject_alternative_name().ok()?;
        let usage = x509.extended_key_usage().ok()?.map(|extension| extension.value);
        let constraints = x509.basic_constraints().ok()?.map(|extension| extension.value);
        let common_name = x509.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
        Some(Self {
            der: der.to_vec(),
            subject: x509.subject().to_string(),
            issuer: x509.issuer().to_string(),
            common_name: common_name.unwrap_or_default().to_owned(),
            serial: hex::encode_upper(x509.serial.to_bytes_be()),
            not_before: x509.validity().not_before.timestamp(),
            not_after: x509.validity().not_after.timestamp(),
            names: alt_names.iter().flat_map(|names| &names.value.general_names).filter_map(name).collect(),
            serves: usage.is_none_or(|usage| usage.any || usage.server_auth),
            authenticates: usage.is_none_or(|usage| usage.any || usage.client_auth),
            signs: constraints.map_or(x509.version().0 == 0, |constraints| constraints.ca),
            limits_depth: constraints.is_some_and(|constraints| constraints.path_len_constraint.is_some()),
        })
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    pub fn fingerprint(&self) -> String {
        digest::sha256(&self.der)
    }

    /// The subject with enough of the fingerprint to tell two CAs of one name apart.
    pub fn label(&self) -> String {
        format!("{} (SHA-256 {})", self.subject, digest::short(&self.fingerprint(), 12))
    }

    pub fn days_left(&self, now: Timestamp) -> i64 {
        self.not_after.saturating_sub(now).div_euclid(DAY)
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.not_after <= now
    }

    /// Whether it lasts as long as the one of `cas` that signed it, so that renewing it would gain nothing.
    pub fn ends_with_its_ca(&self, cas: &[Self]) -> bool {
        let ends = cas.iter().filter(|ca| self.is_signed_by(ca)).map(|ca| ca.not_after);
        ends.max().is_some_and(|end| end <= self.not_after)
    }

    pub fn covers(&self, name: &Name) -> bool {
        let wildcard = match name {
            Name::Dns(name) => name.split_once('.').map(|(_, domain)| Name::Dns(format!("*.{domain}"))),
            Name::Ip(_) => None,
        };
        self.names.contains(name) || wildcard.is_some_and(|wildcard| self.names.contains(&wildcard))
    }

    pub fn matches(&self, key: &Key) -> bool {
        self.x509().is_some_and(|x509| x509.public_key().subject_public_key.data == key.pair().public_key_raw())
    }

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        self.x509().zip(issuer.x509()).is_some_and(|(own, issuer)| {
            own.issuer().as_raw() == issuer.subject().as_raw() && has_signature_of(&own, &issuer)
        })
    }

    /// Whether signatures lead from this certificate to one of `anchors`, through any of `chain` in any order.
    pub fn leads_to(&self, chain: &[Self], anchors: &[Self]) -> bool {
        let mut unused: Vec<&Self> = chain.iter().filter(|link| link.signs).collect();
        let mut reached = vec![self];
        while let Some(link) = reached.pop() {
            if anchors.iter().any(|anchor| link.is_signed_by(anchor)) {
                return true;
            }
            reached.extend(unused.extract_if(.., |issuer| link.is_signed_by(issuer)));
        }
        false
    }

    /// Those of `all` under which this CA stands. Whoever trusts one of them trusts its other CAs too.
    pub fn superiors(&self, all: &[Self]) -> Vec<Self> {
        // A renewed CA has the key of its earlier self, and is no other CA.
        let is_above = |ca: &&Self| self.leads_to(all, std::slice::from_ref(ca)) && !self.has_key_of(ca);
        all.iter().filter(is_above).cloned().collect()
    }

    pub fn has_key_of(&self, other: &Self) -> bool {
        self.x509().zip(other.x509()).is_some_and(|(own, other)| own.public_key().raw == other.public_key().raw)
    }

    pub(super) fn x509(&self) -> Option<X509Certificate<'_>> {
        parse_x509_certificate(&self.der).ok().map(|(_, x509)| x509)
    }
}

/// x509-parser knows neither P-521 nor ECDSA with SHA-512, which etcd and rustls accept.
fn has_signature_of(own: &X509Certificate<'_>, issuer: &X509Certificate<'_>) -> bool {
    let outcome = own.verify_signature(Some(issuer.public_key()));
    if outcome != Err(X509Error::SignatureUnsupportedAlgorithm) {
        return outcome.is_ok();
    }
    let (key, signature) = (&issuer.public_key().subject_public_key.data, &own.signature_value.data);
    let known = aws_lc_rs::default_provider().signature_verification_algorithms.all;
    known.iter().any(|algorithm| algorithm.verify_signature(key, own.tbs_certificate.as_ref(), signature).is_ok())
}

fn name(name: &GeneralName<'_>) -> Option<Name> {
    match name {
        GeneralName::DNSName(name) => Some(Name::Dns(name.to_ascii_lowercase())),
        GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(*bytes)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
            .ok()
            .map(Name::Ip),
        _ => None,
    }
}

/// Certificates as one PEM text.
pub fn bundle<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> String {
    let mut pem = String::new();
    for certificate in certificates {
        pem.push_str("-----BEGIN CERTIFICATE-----\n");
        for line in certificate.der.chunks(48) {
            pem.push_str(&base64::engine::general_purpose::STANDARD.encode(line));
            pem.push('\n');
        }
        pem.push_str("-----END CERTIFICATE-----\n");
    }
    pem
}
