//! Sends a large file to a script on a host.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::wait::PROGRESS_INTERVAL;
use super::{Failure, TRANSFER_DEADLINE, Worker};
use crate::facts::FleetError;
use crate::plan::Change;
use crate::script::Script;
use crate::units::bytes;

/// An upload may take as long as it likes, but not stand still for longer than this.
const STALL: Duration = Duration::from_secs(330);

impl Worker<'_> {
    /// `convert` is given each part of the source, and an empty one at its end.
    ///
    /// Not under the lock's fence: on a dead link it could wait for the rest of its input, and hold up the next run.
    pub(super) async fn upload(
        &self,
        change: &Change,
        script: &Script,
        (mut source, size): (impl AsyncRead + Unpin, u64),
        mut convert: impl FnMut(&mut Vec<u8>) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let host = &change.host;
        let mut process = self.fleet().spawn(host, script).await.map_err(|error| Failure::on(host, error))?;
        let (mut part, mut sent, mut shown) = (Vec::with_capacity(256 << 10), 0, Instant::now());
        let copied = loop {
            let send = async {
                part.clear();
                let length = source.read_buf(&mut part).await?;
                convert(&mut part)?;
                process.stdin.write_all(&part).await.map(|()| length)
            };
            match timeout(STALL, send).await {
                Err(_) => return Err(Failure::new(format!("{host}: the upload stands still")).after(STALL)),
                Ok(Ok(length @ 1..)) => sent += length as u64,
                Ok(outcome) => break outcome.map(drop),
            }
            if shown.elapsed() >= PROGRESS_INTERVAL {
                self.progress(change, &format!("sent {} of {}", bytes(sent), bytes(size)));
                shown = Instant::now();
            }
        };
        let end = async { (copied.and(process.stdin.shutdown().await), process.exit.await) };
        let late = |_| Failure::new(format!("{host}: the upload did not end")).after(TRANSFER_DEADLINE);
        let (copied, exit) = timeout(TRANSFER_DEADLINE, end).await.map_err(late)?;
        match exit.map_err(|error| Failure::on(host, error))? {
            // If the host stops reading, its own error says why.
            exit if exit.status != 0 => {
                let failure = Failure::on(host, FleetError::exited(exit.status, &exit.stderr));
                Err(copied.err().into_iter().fold(failure, Failure::detail))
            }
            // tar may end before the padding that follows what it needs.
            _ => copied.or_else(|error| match error.kind() {
                io::ErrorKind::BrokenPipe => Ok(()),
                _ => Err(Failure::new(format!("{host}: the upload failed: {error}"))),
            }),
        }
    }
}
