//! TLS to a member.

use std::io;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::pki::{Certificate, Credential};

/// The settings for one connection.
#[derive(Debug)]
pub struct Tls {
    /// A member need not ask for one.
    pub credential: Option<Credential>,
    pub trusted: Vec<Certificate>,
    verifier: Arc<Verifier>,
}

impl Tls {
    /// A `pinned` leaf is accepted whoever issued it.
    pub fn new(trusted: &[Certificate], pinned: &[Certificate], credential: Option<Credential>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().map(|ca| CertificateDer::from(ca.der())));
        let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
        Self {
            credential,
            trusted: trusted.to_vec(),
            verifier: Arc::new(Verifier { roots, pinned: pinned.to_vec(), algorithms, served: OnceLock::new() }),
        }
    }

    /// The certificate that the member showed, even if the handshake then failed.
    pub fn served(&self) -> Option<Certificate> {
        self.verifier.served.get().and_then(|der| Certificate::from_der(der))
    }

    /// For a transport that makes the handshake itself.
    pub fn note_served(&self, certificate: &Certificate) {
        self.verifier.served.get_or_init(|| certificate.der().to_vec());
    }

    async fn connect<S>(&self, stream: S, protocol: &str) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier.clone());
        let mut config = match &self.credential {
            Some(credential) => {
                let chain = credential.certificates().map(|link| CertificateDer::from(link.der().to_vec())).collect();
                builder.with_client_auth_cert(chain, credential.key.der()).map_err(io::Error::other)?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.into()];
        // With a server name etcd reads its certificate file afresh, as it does for its clients.
        let name = ServerName::try_from("localhost").map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }
}

/// The stream as it is, or after a handshake.
pub(super) async fn open<S>(stream: S, tls: Option<&Tls>, protocol: &str) -> io::Result<Either<TlsStream<S>, S>>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    match tls {
        Some(tls) => tls.connect(stream, protocol).await.map(Either::Left),
        None => Ok(Either::Right(stream)),
    }
}

/// Checks the chain and its dates but not the name. SSH has already proved which host this is,
/// and a certificate that lacks an address is something to repair through this very connection.
#[derive(Debug)]
struct Verifier {
    roots: RootCertStore,
    pinned: Vec<Certificate>,
    algorithms: WebPkiSupportedAlgorithms,
    served: OnceLock<Vec<u8>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.served.get_or_init(|| leaf.to_vec());
        if self.pinned.iter().any(|pinned| pinned.der() == leaf.as_ref()) {
            return Ok(ServerCertVerified::assertion());
        }
        let leaf = ParsedCertificate::try_from(leaf)?;
        rustls::client::verify_server_cert_signed_by_trust_anchor(&leaf, &self.roots, chain, now, self.algorithms.all)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
