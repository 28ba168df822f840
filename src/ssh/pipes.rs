//! The two ends of a command's streams, whether it runs in an SSH channel or on the workstation.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::pin::Pin;
use std::process::Stdio;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, duplex};
use tokio::process::Command;
use tokio::sync::{oneshot, watch};

use super::error::Error;

const INPUT_BUFFER: usize = 256 << 10;
/// russh can only hold back a whole connection, so a channel's neighbours wait once this much of it lies unread.
/// It is more than HTTP/2 lets etcd send ahead, and is allocated only as it fills.
const OUTPUT_BUFFER: usize = 8 << 20;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A TCP connection made from a host. Dropping it closes it.
pub type Tunnel = Box<dyn Stream>;

/// The user's end. The command is abandoned when `stdin`, `stdout` and `status` have all been dropped.
pub struct Near {
    pub stdin: Pipe,
    pub stdout: Pipe,
    pub stderr: DuplexStream,
    /// Ready only after all output has been handed over.
    pub status: BoxFuture<'static, Result<u32, Error>>,
}

/// The end that a background task connects to the command.
pub struct Far {
    pub stdin: DuplexStream,
    pub stdout: DuplexStream,
    pub stderr: DuplexStream,
    pub status: oneshot::Sender<u32>,
    /// Its `closed` says that the command was abandoned.
    pub users: watch::Sender<()>,
}

pub fn ends() -> (Near, Far) {
    let (users, user) = watch::channel(());
    let (near_in, stdin) = duplex(INPUT_BUFFER);
    let (near_out, stdout) = duplex(OUTPUT_BUFFER);
    let (near_err, stderr) = duplex(INPUT_BUFFER);
    let (status, ended) = oneshot::channel();
    let near = Near {
        stdin: Pipe { stream: near_in, _user: user.clone() },
        stdout: Pipe { stream: near_out, _user: user.clone() },
        stderr: near_err,
        status: async move {
            let _user = user;
            ended.await.map_err(|_| Error::dropped())
        }
        .boxed(),
    };
    (near, Far { stdin, stdout, stderr, status, users })
}

/// Starts a command on the workstation. If it is abandoned its pipes close, as they would over SSH.
pub fn start_local(command: &mut Command) -> io::Result<Near> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (Some(mut stdin), Some(mut stdout), Some(mut stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err(io::ErrorKind::BrokenPipe.into());
    };
    let (near, Far { stdin: mut input, stdout: output, stderr: errors, status, users }) = ends();
    tokio::spawn(async move {
        let feed = async move {
            let _ = tokio::io::copy(&mut input, &mut stdin).await;
            drop((input, stdin));
            std::future::pending::<()>().await;
        };
        let finish = async { tokio::join!(drain(&mut stdout, output), drain(&mut stderr, errors), child.wait()).2 };
        tokio::select! {
            Ok(exit) = finish => {
                let code = exit.code().or(exit.signal().map(|signal| 128 + signal));
                let _ = status.send(code.map_or(255, i32::unsigned_abs));
            }
            () = feed => {}
            () = users.closed() => {}
        }
    });
    Ok(near)
}

/// Goes on reading when nobody wants the output any more.
async fn drain(from: &mut (impl AsyncRead + Unpin), mut to: DuplexStream) {
    if tokio::io::copy(from, &mut to).await.is_err() {
        let _ = tokio::io::copy(from, &mut tokio::io::sink()).await;
    }
}

pub struct Pipe {
    stream: DuplexStream,
    _user: watch::Receiver<()>,
}

impl AsyncRead for Pipe {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
