//! Certificates and keys, in memory.

mod authority;
mod certificate;
mod constraints;
mod judge;
mod key;
mod pem;
mod recipient;
pub mod revocation;
mod signer;

pub use authority::{Authority, Request, Signer};
pub use certificate::{Certificate, Name, bundle};
pub use constraints::{CaFault, Constraints};
pub use judge::{Demands, LeafFault, expiry};
pub use key::Key;
pub use pem::Pem;
pub use recipient::recipient;

/// The name by which the peer port tells members from clients. Every member's certificate has it, whatever its CA's
/// constraints, so neither a join nor a new address needs the others to restart.
pub fn member_name() -> Name {
    Name::Ip(std::net::Ipv4Addr::LOCALHOST.into())
}

/// A leaf, the certificates that lead from it towards a CA, and its key.
#[derive(Clone, Debug)]
pub struct Credential {
    pub leaf: Certificate,
    pub chain: Vec<Certificate>,
    pub key: Key,
}

impl Credential {
    /// `None` unless both texts can be read and belong together.
    pub fn parse(certificates: &str, key: &str) -> Option<Self> {
        let mut certificates = Certificate::parse_all(certificates).into_iter();
        let (leaf, key) = (certificates.next()?, Key::parse(key)?);
        leaf.matches(&key).then(|| Self { leaf, chain: certificates.collect(), key })
    }

    pub fn certificates(&self) -> impl Iterator<Item = &Certificate> {
        std::iter::once(&self.leaf).chain(&self.chain)
    }

    pub fn certificates_pem(&self) -> String {
        bundle(self.certificates())
    }
}
