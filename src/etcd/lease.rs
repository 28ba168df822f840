//! Leases, by which clients hold locks.

use super::Stored;

/// Keys under a lease of so many seconds or fewer say who holds or does something now. Kubernetes' events have an hour.
pub const LONGEST_LOCK: i64 = 15 * 60;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: i64,
    /// The seconds that it was granted for.
    pub ttl: i64,
    pub keys: Vec<(Vec<u8>, Stored)>,
}
