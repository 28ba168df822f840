//! Sends a large file to a script on a host.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{Failure, TRANSFER_DEADLINE, Worker};
use crate::observe::{Fleet, FleetError};
use crate::plan::Change;
use crate::script::Script;
use crate::transfer::Transfer;

/// An upload may take as long as it likes, but not stand still for longer than this.
const STALL: Duration = Duration::from_secs(330);
const LONGEST_REPLY: u64 = 1 << 20;

impl Worker<'_> {
    pub(super) async fn upload_to(
        &self,
        host: &str,
        change: &Change,
        script: &Script,
        (source, size): (impl AsyncRead + Unpin, u64),
        convert: impl FnMut(&mut Vec<u8>) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let transfer = Transfer::begin(format!("to {host}: {}", change.describe().1), Some(size));
        let script = self.engine.fenced(host, script.clone(), true)?;
        send(self.fleet(), host, &script, source, convert, transfer).await.map(drop)
    }
}

/// Returns what the script printed. `convert` is given each part of the source, and an empty one at its end.
pub async fn send(
    fleet: &Fleet,
    host: &str,
    script: &Script,
    mut source: impl AsyncRead + Unpin,
    mut convert: impl FnMut(&mut Vec<u8>) -> io::Result<()>,
    transfer: Transfer,
) -> Result<String, Failure> {
    let mut process = fleet.spawn(host, script).await.map_err(|error| Failure::on(host, error))?;
    let mut part = Vec::with_capacity(256 << 10);
    let copied = loop {
        let send = async {
            part.clear();
            let length = source.read_buf(&mut part).await?;
            convert(&mut part)?;
            process.stdin.write_all(&part).await.map(|()| length)
        };
        match timeout(STALL, send).await {
            Err(_) => return Err(Failure::new(format!("{host}: the upload stands still")).after(STALL)),
            Ok(Ok(length @ 1..)) => transfer.advance(length),
            Ok(outcome) => break outcome.map(drop),
        }
    };
    drop(transfer);
    let end = async { (copied.and(process.stdin.shutdown().await), process.exit.await) };
    let late = |_| Failure::new(format!("{host}: the upload did not end")).after(TRANSFER_DEADLINE);
    let (copied, exit) = timeout(TRANSFER_DEADLINE, end).await.map_err(late)?;
    let exit = exit.map_err(|error| Failure::on(host, error))?;
    // If the host stops reading, its own error says why.
    if exit.status != 0 {
        let failure = Failure::on(host, FleetError::exited(exit.status, &exit.stderr));
        return Err(copied.err().into_iter().fold(failure, Failure::detail));
    }
    let mut reply = Vec::new();
    // tar may end before the padding that follows what it needs.
    let copied = copied.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) });
    let read = copied.and(process.stdout.take(LONGEST_REPLY).read_to_end(&mut reply).await);
    read.map_err(|error| Failure::new(format!("{host}: the upload failed: {error}")))?;
    Ok(String::from_utf8_lossy(&reply).into_owned())
}
