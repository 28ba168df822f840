//! The public keys for which backups are encrypted.

use age::{pq, ssh, x25519};

/// Not those of plugins, which the hosts would need as well.
#[expect(deprecated, reason = "the crate prefers post-quantum keys, which distributions' `age` may not know yet")]
pub fn recipient(text: &str) -> Option<Box<dyn age::Recipient>> {
    fn parse<R: age::Recipient + std::str::FromStr + 'static>(text: &str) -> Option<Box<dyn age::Recipient>> {
        Some(Box::new(text.parse::<R>().ok()?))
    }
    parse::<x25519::Recipient>(text).or_else(|| parse::<pq::Recipient>(text)).or_else(|| parse::<ssh::Recipient>(text))
}
