//! Whether a handshake would succeed, by rustls's verdict and not etcdform's own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;

pub fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).map_while(Result::ok).collect()
}

/// Whether `chain`, a leaf and what follows it, leads to one of `cas`. Certificates do not expire within a story.
pub fn trusts(cas: &str, chain: &str, now: i64) -> bool {
    thread_local!(static VERDICTS: RefCell<HashMap<String, bool>> = RefCell::default());
    let judge = || verify(cas, chain, now).is_some();
    VERDICTS.with_borrow_mut(|verdicts| *verdicts.entry([cas, "|", chain].concat()).or_insert_with(judge))
}

fn verify(cas: &str, chain: &str, now: i64) -> Option<()> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(cas));
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider).build().ok()?;
    let (chain, now) = (certificates(chain), UnixTime::since_unix_epoch(Duration::from_secs(now.unsigned_abs())));
    verifier.verify_client_cert(chain.first()?, &chain[1..], now).ok().map(drop)
}

/// The public key of each certificate. A cross-signed CA is still the same CA.
pub fn public_keys(pem: &str) -> Vec<Vec<u8>> {
    let key =
        |der: &CertificateDer<'_>| Some(x509_parser::parse_x509_certificate(der).ok()?.1.public_key().raw.to_vec());
    certificates(pem).iter().filter_map(key).collect()
}
