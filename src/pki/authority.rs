//! A CA with the means to sign, and what it signs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyIdMethod,
    KeyUsagePurpose, PublicKeyData, SanType, SigningKey, SubjectPublicKeyInfo,
};
use x509_parser::extensions::ParsedExtension;

use super::{Certificate, Credential, Key, Name, signer};
use crate::diagnostic::Diagnostic;
use crate::digest;
use crate::spec::{KeyKind, SignerCommand};
use crate::units::{DAY, Timestamp, moment};

/// A host whose clock runs behind must still accept a new certificate.
const BACKDATE: i64 = DAY;
/// The end of 9999, the last date that a certificate can hold.
pub(super) const END_OF_TIME: Timestamp = 253_402_300_799;

#[derive(Clone, Debug)]
pub struct Authority {
    pub certificate: Certificate,
    pub signer: Signer,
    /// What follows each leaf in its file: intermediates, and cross-certificates from earlier CAs.
    pub chain: Vec<Certificate>,
}

#[derive(Clone, Debug)]
pub enum Signer {
    Key(Key),
    Command(SignerCommand),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub name: String,
    /// It gets no common name. Some TLS libraries refuse an empty subject, so the name is its unit instead.
    pub is_unnamed: bool,
    pub names: BTreeSet<Name>,
    pub serves: bool,
    pub lifetime_days: u32,
}

impl Request {
    pub fn for_client(name: &str, lifetime_days: u32) -> Self {
        Self { name: name.to_owned(), is_unnamed: false, names: BTreeSet::new(), serves: false, lifetime_days }
    }

    pub fn common_name(&self) -> &str {
        if self.is_unnamed { "" } else { &self.name }
    }
}

impl Authority {
    pub fn generate(kind: KeyKind, lifetime_days: u32, now: Timestamp) -> Result<Self, Diagnostic> {
        let key = Key::generate(kind)?;
        let mut params = ca_params(now, after(now, lifetime_days))?;
        // Distinct subjects let every TLS library tell an old CA from its successor.
        params.distinguished_name.push(DnType::OrganizationalUnitName, hex::encode(digest::random::<4>()?));
        params.distinguished_name.push(DnType::CommonName, "etcd-ca");
        let signed = params.self_signed(key.pair()).ok().and_then(|signed| Certificate::from_der(signed.der()));
        let certificate = signed.ok_or(Diagnostic::new("cannot make a CA"))?;
        Ok(Self { certificate, signer: Signer::Key(key), chain: Vec::new() })
    }

    /// The longest-lasting certificate in `trusted` that `key` belongs to.
    pub fn find(trusted: &[Certificate], key: &Key) -> Option<Self> {
        let certificate =
            trusted.iter().filter(|ca| ca.signs && ca.matches(key)).min_by_key(|ca| Reverse(ca.not_after))?;
        Some(Self::among(trusted, certificate, Signer::Key(key.clone())))
    }

    /// An intermediate CA brings as much of its chain as `trusted` has.
    pub fn among(trusted: &[Certificate], certificate: &Certificate, signer: Signer) -> Self {
        let mut chain: Vec<Certificate> = Vec::new();
        let mut link = Some(certificate);
        while let Some(current) = link.filter(|link| !link.is_signed_by(link) && !chain.contains(link)) {
            chain.push(current.clone());
            link = trusted.iter().find(|issuer| current.is_signed_by(issuer));
        }
        Self { certificate: certificate.clone(), signer, chain }
    }

    /// Signs a leaf for `key`, and checks the result against both the CA and the key. A command may take minutes.
    pub fn issue(&self, request: &Request, key: Key, now: Timestamp) -> Result<Credential, Diagnostic> {
        // Nothing accepts a leaf after its CA's end, so a later date would only mislead whoever watches it.
        let mut params = params(now, after(now, request.lifetime_days).min(self.certificate.not_after))?;
        let attribute = if request.is_unnamed { DnType::OrganizationalUnitName } else { DnType::CommonName };
        params.distinguished_name.push(attribute, request.name.as_str());
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyEncipherment];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.extended_key_usages.extend(request.serves.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        for name in &request.names {
            params.subject_alt_names.push(match name {
                Name::Ip(address) => SanType::IpAddress(*address),
                Name::Dns(name) => SanType::DnsName(
                    name.as_str().try_into().map_err(|_| Diagnostic::new(format!("`{name}` is not a DNS name")))?,
                ),
            });
        }
        if let Signer::Command(command) = &self.signer {
            params.serial_number = None;
            let pem = params.serialize_request(key.pair()).and_then(|made| made.pem());
            let pem = pem.map_err(|error| Diagnostic::new(format!("cannot make a signing request: {error}")))?;
            return signer::ask(command, self, (request, &pem), key);
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        let leaf = self.sign(params, key.pair(), None).filter(|leaf| leaf.matches(&key));
        let chain = self.chain.iter().filter(|link| !link.has_expired(now)).cloned().collect();
        Ok(Credential { leaf: leaf.ok_or_else(|| self.cannot_sign())?, chain, key })
    }

    /// A client certificate with a new key.
    pub fn issue_client(&self, name: &str, kind: KeyKind, days: u32, now: Timestamp) -> Result<Credential, Diagnostic> {
        self.issue(&Request::for_client(name, days), Key::generate(kind)?, now)
    }

    pub fn key(&self) -> Option<&Key> {
        if let Signer::Key(key) = &self.signer { Some(key) } else { None }
    }

    /// Whether a cross-certificate from this CA would be accepted.
    pub fn can_vouch(&self, now: Timestamp) -> bool {
        self.key().is_some()
            && !self.certificate.has_expired(now)
            && std::iter::once(&self.certificate).chain(&self.chain).all(|certificate| !certificate.limits_depth)
    }

    /// The chain that makes `successor`'s leaves valid for anyone who trusts this CA or one before it.
    pub fn vouch_for(&self, successor: &Self, now: Timestamp) -> Result<Vec<Certificate>, Diagnostic> {
        let mut params = ca_params(now, self.certificate.not_after.min(successor.certificate.not_after))?;
        params.key_identifier_method = key_identifier(&successor.certificate);
        params.use_authority_key_identifier_extension = true;
        let public =
            successor.certificate.x509().and_then(|x509| SubjectPublicKeyInfo::from_der(x509.public_key().raw).ok());
        let cross = public.and_then(|public| self.sign(params, &public, Some(&successor.certificate)));
        Ok(std::iter::once(cross.ok_or_else(|| self.cannot_sign())?).chain(self.chain.iter().cloned()).collect())
    }

    fn cannot_sign(&self) -> Diagnostic {
        Diagnostic::new(format!("cannot sign a certificate with {}", self.certificate.label()))
    }

    fn sign(
        &self,
        params: CertificateParams,
        public: &impl PublicKeyData,
        like: Option<&Certificate>,
    ) -> Option<Certificate> {
        let mut own = CertificateParams::default();
        own.key_identifier_method = key_identifier(&self.certificate);
        let draft = params.signed_by(public, &Issuer::new(own, self.key()?.pair())).ok()?;
        self.with_exact_names(draft.der(), like).filter(|signed| signed.is_signed_by(&self.certificate))
    }

    /// Puts the CA's subject into `draft` byte for byte and signs again. rcgen cannot spell a name
    /// that repeats an attribute, such as `DC=com, DC=example`.
    fn with_exact_names(&self, draft: &[u8], like: Option<&Certificate>) -> Option<Certificate> {
        const ISSUER: usize = 3;
        const SUBJECT: usize = 5;
        let outer = fields(draft)?;
        let mut body = fields(outer.first()?)?;
        let (issuer, subject) = (self.certificate.x509()?, like.and_then(Certificate::x509));
        *body.get_mut(ISSUER)? = issuer.subject().as_raw();
        if let Some(subject) = &subject {
            *body.get_mut(SUBJECT)? = subject.subject().as_raw();
        }
        let body = element(0x30, &body.concat());
        let signature = element(0x03, &[&[0], self.key()?.pair().sign(&body).ok()?.as_slice()].concat());
        Certificate::from_der(&element(0x30, &[body.as_slice(), outer.get(1)?, &signature].concat()))
    }
}

fn after(now: Timestamp, days: u32) -> Timestamp {
    now.saturating_add(i64::from(days) * DAY).min(END_OF_TIME)
}

fn params(now: Timestamp, not_after: Timestamp) -> Result<CertificateParams, Diagnostic> {
    let mut serial = digest::random::<16>()?;
    serial[0] = serial[0] & 0x7f | 0x40;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.serial_number = Some(serial.to_vec().into());
    params.not_before = moment(now - BACKDATE);
    params.not_after = moment(not_after);
    Ok(params)
}

fn ca_params(now: Timestamp, not_after: Timestamp) -> Result<CertificateParams, Diagnostic> {
    let mut params = params(now, not_after)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign, KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

fn key_identifier(certificate: &Certificate) -> KeyIdMethod {
    let stated = certificate.x509().and_then(|x509| {
        x509.iter_extensions().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
            _ => None,
        })
    });
    stated.map_or(KeyIdMethod::Sha256, KeyIdMethod::PreSpecified)
}

/// The encoded elements of a DER sequence.
fn fields(sequence: &[u8]) -> Option<Vec<&[u8]>> {
    use x509_parser::asn1_rs::{Any, FromDer};
    let mut rest = Any::from_der(sequence).ok()?.1.data;
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let (after, _) = Any::from_der(rest).ok()?;
        fields.push(rest.get(..rest.len() - after.len())?);
        rest = after;
    }
    Some(fields)
}

fn element(tag: u8, content: &[u8]) -> Vec<u8> {
    let length: Vec<u8> = content.len().to_be_bytes().into_iter().skip_while(|byte| *byte == 0).collect();
    let long_form = (content.len() > 127).then_some(0x80 | length.len() as u8);
    [tag].into_iter().chain(long_form).chain(length).chain(content.iter().copied()).collect()
}

#[cfg(test)]
mod tests {
    use std::slice::from_ref;

    use super::*;

    const NOW: Timestamp = 1_800_000_000;

    fn authority(kind: KeyKind) -> Authority {
        Authority::generate(kind, 100, NOW).unwrap()
    }

    fn leaf(authority: &Authority) -> Credential {
        let names = ["cp1.example", "2001:db8::1"].map(Name::of).into();
        let request = Request { names, serves: true, ..Request::for_client("etcd-member-cp1", 10) };
        authority.issue(&request, Key::generate(KeyKind::EcdsaP256).unwrap(), NOW).unwrap()
    }

    #[test]
    fn a_p521_signature_is_told_from_that_of_another_key_with_the_same_name() {
        let [one, other] = [(); 2].map(|()| {
            let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512).unwrap();
            Certificate::from_der(rcgen::CertificateParams::default().self_signed(&key).unwrap().der()).unwrap()
        });
        assert!(one.is_signed_by(&one) && !one.is_signed_by(&other));
    }

    #[test]
    fn a_leaf_is_backdated_covers_its_names_and_survives_pem() {
        let ca = authority(KeyKind::Rsa2048);
        let issued = leaf(&ca);
        let read = Credential::parse(&issued.certificates_pem(), issued.key.pem().expose()).unwrap();
        assert!(read.leaf.is_signed_by(&ca.certificate));
        assert_eq!((read.leaf.not_before, read.leaf.days_left(NOW)), (NOW - DAY, 10));
        assert!(read.leaf.covers(&Name::of("CP1.example")) && read.leaf.covers(&Name::of("2001:db8:0::1")));
        assert!(!read.leaf.covers(&Name::of("cp2.example")));
        assert!(Credential::parse(&issued.certificates_pem(), ca.key().unwrap().pem().expose()).is_none());
    }

    #[test]
    fn a_leaf_ends_with_its_ca_at_the_latest() {
        let ca = authority(KeyKind::EcdsaP256);
        let lasts = |days| ca.issue_client("a", KeyKind::EcdsaP256, days, NOW).unwrap().leaf.days_left(NOW);
        assert_eq!([99, 100, 101, u32::MAX].map(lasts), [99, 100, 100, 100]);
    }

    #[test]
    fn cross_certificates_keep_leaves_valid_under_every_earlier_ca() {
        let [first, mut second, mut third] = [KeyKind::EcdsaP256, KeyKind::Rsa2048, KeyKind::EcdsaP256].map(authority);
        second.chain = first.vouch_for(&second, NOW).unwrap();
        third.chain = second.vouch_for(&third, NOW).unwrap();
        let issued = leaf(&third);
        for ca in [&first, &second, &third] {
            assert!(issued.leaf.leads_to(&issued.chain, from_ref(&ca.certificate)));
        }
        assert!(!leaf(&first).leaf.leads_to(&issued.chain, from_ref(&third.certificate)));
        let reversed: Vec<Certificate> = issued.chain.iter().rev().cloned().collect();
        assert!(issued.leaf.leads_to(&reversed, from_ref(&first.certificate)));
    }

    #[test]
    fn a_client_without_a_common_name_still_has_a_subject() {
        let ca = authority(KeyKind::EcdsaP256);
        let request = Request { is_unnamed: true, ..Request::for_client("patroni", 10) };
        let leaf = ca.issue(&request, Key::generate(KeyKind::EcdsaP256).unwrap(), NOW).unwrap().leaf;
        assert_eq!((leaf.common_name.as_str(), leaf.subject.as_str()), ("", "OU=patroni"));
        assert!(leaf.authenticates && !leaf.serves && leaf.is_signed_by(&ca.certificate));
    }
}
