//! Digests and random names, as lower-case hex.

use aws_lc_rs::digest::{SHA256, digest};

use crate::diagnostic::Diagnostic;

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

pub fn random<const N: usize>() -> Result<[u8; N], Diagnostic> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Diagnostic::new("the system gave no random numbers"))?;
    Ok(bytes)
}

/// The first `length` digits of a digest, for a person to compare.
pub fn short(digest: &str, length: usize) -> String {
    digest.chars().take(length).collect()
}
