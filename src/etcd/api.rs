//! The calls that etcdform makes to a member, and how they fail.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::access::{AccessCall, Accounts};
use super::lease::Lease;
use super::{Alarm, Id, KeyHash, Peer, Status, Stored, Value};
use crate::secret::Secret;
use crate::version::Version;

/// A user of etcd's own authentication, and the password.
pub type Login = (String, Secret);

/// One connection to one member. It never reconnects, so an answer always comes from the member that was dialled.
pub type Client = Arc<dyn Api>;

/// A key, its new value, and the revision at which it was last written, or 0 if it does not exist.
pub type Put<'a> = (&'a [u8], &'a Value, i64);

/// Each call has a deadline.
#[async_trait]
pub trait Api: Send + Sync {
    /// The database, and then its digest.
    async fn snapshot(&self) -> Result<BoxStream<'static, Result<Vec<u8>, Error>>, Error>;

    /// Succeeds if etcd would take a write now. It leaves no key, and does not move the revision.
    async fn try_write(&self) -> Result<(), Error>;

    /// Moves the revision, and leaves no key.
    async fn put_and_delete(&self, key: &str) -> Result<(), Error>;

    async fn get(&self, key: &[u8]) -> Result<Option<Stored>, Error>;

    /// Those that are short enough to be locks, with their keys. Only the leader's answer is up to date.
    async fn short_leases(&self) -> Result<Vec<Lease>, Error>;

    /// It reads the index of every key.
    async fn count_keys(&self) -> Result<u64, Error>;

    /// In one transaction, and only if no key has been written since. Returns whether they were put.
    async fn put_if(&self, puts: &[Put<'_>]) -> Result<bool, Error>;

    async fn status(&self) -> Result<Status, Error>;

    /// Succeeds once this member has applied all that a quorum has committed.
    /// Gives etcd's reason if the read itself was denied, which it never is to an administrator.
    async fn read_through_quorum(&self) -> Result<Option<String>, Error>;

    /// Up to `revision`, or else the latest. It reads the whole database.
    async fn hash(&self, revision: Option<i64>) -> Result<KeyHash, Error>;

    async fn members(&self) -> Result<Vec<Peer>, Error>;

    /// Asks by failing to log in, since 3.4 has no call that says so.
    async fn auth_enabled(&self) -> Result<bool, Error>;

    async fn accounts(&self) -> Result<Accounts, Error>;

    /// Whether this user and password fail to log in. With authentication off, none do.
    async fn refuses(&self, login: &Login) -> Result<bool, Error>;

    async fn change_access(&self, call: &AccessCall) -> Result<(), Error>;

    /// Listing the alarms goes through raft, and changes neither a key nor the revision.
    async fn append_harmless_entry(&self) -> Result<(), Error>;

    /// Not for 3.5, which accepts it and then refuses to start.
    async fn enable_downgrade(&self, series: Version) -> Result<(), Error>;

    async fn cancel_downgrade(&self) -> Result<(), Error>;

    async fn add_learner(&self, peer_url: &str) -> Result<(), Error>;

    async fn promote(&self, member: Id) -> Result<(), Error>;

    async fn remove(&self, member: Id) -> Result<(), Error>;

    /// Not for a learner: older releases silently make it a voter.
    async fn set_peer_url(&self, member: Id, peer_url: &str) -> Result<(), Error>;

    /// Returns once this member has dropped the history before `revision`, even if another was asked first.
    async fn compact(&self, revision: i64, deadline: Duration) -> Result<(), Error>;

    async fn defragment(&self, deadline: Duration) -> Result<(), Error>;

    /// Also ends the alarms of former members, which a snapshot or a recovery carries along.
    async fn disarm(&self, alarm: Alarm) -> Result<(), Error>;

    /// Only the leader accepts this.
    async fn move_leader(&self, to: Id) -> Result<(), Error>;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// etcd's own authentication turned the caller away.
    #[error("{0}")]
    Denied(String),
    /// etcd understood and said no. The text is its own, without the `etcdserver: ` prefix.
    #[error("{0}")]
    Rejected(String),
    #[error("{0}")]
    Unavailable(String),
}

const SILENCE: &str = "no answer within";

impl Error {
    pub fn is_rejection(&self, message: &str) -> bool {
        matches!(self, Self::Rejected(text) if text == message)
    }

    pub(super) fn transport(error: &dyn std::error::Error) -> Self {
        let cause = std::iter::successors(Some(error), |error| error.source()).last();
        Self::Unavailable(cause.unwrap_or(error).to_string())
    }

    pub fn silence(deadline: Duration) -> Self {
        Self::Unavailable(format!("{SILENCE} {} s", deadline.as_millis().div_ceil(1000)))
    }

    pub fn is_silence(&self) -> bool {
        matches!(self, Self::Unavailable(text) if text.starts_with(SILENCE))
    }
}
