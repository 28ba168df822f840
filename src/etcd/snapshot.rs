//! A snapshot as it arrives from a member.

use std::time::Duration;

use super::Error;

const SILENCE_DEADLINE: Duration = Duration::from_secs(60);

pub struct SnapshotParts(pub(super) etcd_client::SnapshotStreaming);

impl SnapshotParts {
    /// The digest follows the part that says nothing remains, so only `None` is the end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let part = tokio::time::timeout(SILENCE_DEADLINE, self.0.message()).await;
        Ok(part.map_err(|_| Error::silence(SILENCE_DEADLINE))??.map(|part| part.blob().to_vec()))
    }
}
