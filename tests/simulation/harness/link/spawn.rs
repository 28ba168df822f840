//! Scripts that read their input, or that run until it ends.

use etcdform::script::Script;
use etcdform::transport::{Error, Exit, Process};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::HostLink;

const BUFFER: usize = 8 << 20;

pub(super) fn spawn(link: HostLink, script: Script) -> Process {
    let ((stdin, input), (output, stdout)) = (tokio::io::duplex(BUFFER), tokio::io::duplex(BUFFER));
    let task = tokio::spawn(serve(link, script, input, output));
    let exit = async { task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())) };
    Process { stdin: Box::new(stdin), stdout: Box::new(stdout), exit: Box::pin(exit) }
}

async fn serve(
    link: HostLink,
    script: Script,
    mut input: DuplexStream,
    mut output: DuplexStream,
) -> Result<Exit, Error> {
    let has = |function: &str| script.calls().iter().any(|call| call.function == function);
    let mut stdin = Vec::new();
    if has("unpack_programs") || has("receive_snapshot") || has("receive_copy") || has("amend_log") {
        input.read_to_end(&mut stdin).await.unwrap();
    }
    let result = link.execute(&script, stdin)?;
    // The reader may have gone.
    let _ = output.write_all(&result.stdout).await;
    if has("listen_on") || (has("hold_lock") || has("hold_folders")) && result.stdout == b"held\n" {
        while input.read_u8().await.is_ok() {
            if link.is_cut(&link.network.stage()) {
                return Err(Error::dropped());
            }
        }
        let mut stage = link.network.stage();
        if !link.is_cut(&stage) {
            let host = stage.world.host(&link.host);
            if has("listen_on") { host.listeners.clear() } else { host.is_locked = false }
        }
    }
    Ok(Exit { status: result.status, stderr: result.stderr })
}
