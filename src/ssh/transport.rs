//! The byte stream under an SSH connection, and the watch kept on it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::task::AtomicWaker;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Interval, MissedTickBehavior};

use super::pipes::Tunnel;
use super::settings::Family;

pub const KEEPALIVE: Duration = Duration::from_secs(2);
/// Silence is counted in ticks that we were awake for, so a stalled workstation does not blame the host.
const TICK: Duration = Duration::from_secs(1);
const SILENT_TICKS_SUSPECT: u32 = 6;
const SILENT_TICKS_DEAD: u32 = 14;
/// The head start that each of a name's addresses gets over the next.
const HEAD_START: Duration = Duration::from_millis(250);

pub async fn tcp(host: &str, port: u16, family: Family, source: Option<IpAddr>) -> io::Result<Tunnel> {
    let wanted = |address: &SocketAddr| {
        let own = if address.is_ipv4() { Family::V4 } else { Family::V6 };
        [Family::Any, own].contains(&family) && source.is_none_or(|source| source.is_ipv4() == address.is_ipv4())
    };
    let attempt = async |(turn, address): (u32, SocketAddr)| {
        if turn > 0 {
            tokio::time::sleep(HEAD_START * turn).await;
        }
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if let Some(source) = source {
            socket.bind((source, 0).into())?;
        }
        socket.connect(address).await
    };
    let addresses: Vec<_> = tokio::net::lookup_host((host, port)).await?.filter(wanted).collect();
    if addresses.is_empty() {
        return Err(io::Error::other("it has no address of the configured family"));
    }
    let attempts: Vec<_> = (0..).zip(addresses).map(|pair| attempt(pair).boxed()).collect();
    let (stream, _) = futures::future::select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    let (reader, writer) = stream.into_split();
    Ok(Box::new(tokio::io::join(PromptAcks(reader), writer)))
}

/// Until it runs a command, and always as a jump host, sshd holds a small packet back until the one before is
/// acknowledged. A delayed acknowledgement would then cost 40 ms each time.
struct PromptAcks(tokio::net::tcp::OwnedReadHalf);

impl AsyncRead for PromptAcks {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.0).poll_read(cx, buf);
        if read.is_ready() {
            acknowledge(self.0.as_ref());
        }
        read
    }
}

#[cfg(target_os = "linux")]
fn acknowledge(stream: &TcpStream) {
    let _ = stream.set_quickack(true);
}

#[cfg(not(target_os = "linux"))]
fn acknowledge(_: &TcpStream) {}

#[derive(Default)]
struct State {
    greeted: AtomicBool,
    armed: AtomicBool,
    cut: AtomicBool,
    silent_ticks: AtomicU32,
    waker: AtomicWaker,
}

/// Controls a watched stream. Dropping it cuts the stream, which ends russh's task whatever that is waiting for.
pub struct Watch(Arc<State>);

/// russh's own keepalive count stands still while a write is blocked, which is how an upload meets a dead link.
pub fn watch(stream: Tunnel) -> (Watch, Watched) {
    let state = Arc::new(State::default());
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    (Watch(state.clone()), Watched { stream, state, ticks, write_blocked: false })
}

impl Watch {
    /// True once the other side has introduced itself as an SSH server.
    pub fn greeted(&self) -> bool {
        self.0.greeted.load(Relaxed)
    }

    /// From now on keepalives flow, and a long silence fails the stream.
    pub fn arm(&self) {
        self.0.armed.store(true, Relaxed);
    }

    pub fn is_suspect(&self) -> bool {
        self.0.silent_ticks.load(Relaxed) >= SILENT_TICKS_SUSPECT
    }

    pub fn cut(&self) {
        self.0.cut.store(true, Relaxed);
        self.0.waker.wake();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.cut();
    }
}

pub struct Watched {
    stream: Tunnel,
    state: Arc<State>,
    ticks: Interval,
    write_blocked: bool,
}

impl Watched {
    fn wait<T>(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<T>> {
        let state = &self.state;
        state.waker.register(cx.waker());
        while self.ticks.poll_tick(cx).is_ready() {
            state.silent_ticks.fetch_add(state.armed.load(Relaxed).into(), Relaxed);
        }
        if state.cut.load(Relaxed) || state.silent_ticks.load(Relaxed) >= SILENT_TICKS_DEAD {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        Poll::Pending
    }
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Poll::Ready(read) = Pin::new(&mut self.stream).poll_read(cx, buf) else { return self.wait(cx) };
        self.state.silent_ticks.store(0, Relaxed);
        if !self.state.greeted.load(Relaxed) && buf.filled().windows(4).any(|bytes| bytes == b"SSH-") {
            self.state.greeted.store(true, Relaxed);
        }
        Poll::Ready(read)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, buf);
        // Any write fits an empty buffer. Only room in a full one shows that the other side is taking data.
        if std::mem::replace(&mut self.write_blocked, written.is_pending()) && written.is_ready() {
            self.state.silent_ticks.store(0, Relaxed);
        }
        if written.is_pending() { self.wait(cx) } else { written }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
