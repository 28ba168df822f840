//! One SSH connection: its handshake, and the channels in it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use russh::client::Msg;
use russh::keys::{Algorithm, PublicKey, PublicKeyOrCertificate};
use russh::{Channel, ChannelMsg, ChannelOpenFailure, Preferred, Sig, cipher, kex};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;

use super::error::Error;
use super::known_hosts::{Record, Verdict};
use super::locked;
use super::pipes::{self, Far, Near};
use super::transport::{KEEPALIVE, Watch, Watched};

const PACKET: usize = 32 << 10;
/// Enough to send SSH's disconnect message. A distant host's answer is not worth waiting for.
const GOODBYE_DEADLINE: Duration = Duration::from_millis(100);

pub type Handle = russh::client::Handle<KeyCheck>;

#[derive(Debug)]
pub enum HandshakeError {
    UnknownKey(Box<PublicKey>),
    RejectedKey(Error),
    Protocol(russh::Error),
}

impl From<russh::Error> for HandshakeError {
    fn from(error: russh::Error) -> Self {
        Self::Protocol(error)
    }
}

pub struct KeyCheck {
    record: Record,
    /// Takes on an unknown key without asking, where the settings allow that.
    accept: Option<Accept>,
}

pub type Accept = Box<dyn Fn(&PublicKey) + Send>;

impl russh::client::Handler for KeyCheck {
    type Error = HandshakeError;

    async fn check_server_key(&mut self, presented: &PublicKeyOrCertificate) -> Result<bool, HandshakeError> {
        match (self.record.judge(presented), &self.accept) {
            (Verdict::Trusted, _) => {}
            (Verdict::Unknown(key), Some(accept)) => accept(&key),
            (Verdict::Unknown(key), None) => return Err(HandshakeError::UnknownKey(Box::new(key))),
            (Verdict::Rejected(error), _) => return Err(HandshakeError::RejectedKey(error)),
        }
        Ok(true)
    }
}

pub async fn handshake(stream: Watched, record: Record, accept: Option<Accept>) -> Result<Handle, HandshakeError> {
    let defaults = Preferred::DEFAULT;
    let signs_with_sha1 = |algorithm: &Algorithm| *algorithm == Algorithm::Rsa { hash: None };
    let mut keys: Vec<_> = defaults.key.iter().filter(|algorithm| !signs_with_sha1(algorithm)).cloned().collect();
    keys.sort_by_key(|algorithm| record.rank(algorithm));
    // Hosts in FIPS mode want the NIST curves, which russh leaves out. They go before the slow Diffie-Hellman groups.
    let mut exchanges = defaults.kex.to_vec();
    let groups = exchanges.iter().position(|name| *name == kex::DH_GEX_SHA256).unwrap_or_default();
    exchanges.splice(groups..groups, [kex::ECDH_SHA2_NISTP256, kex::ECDH_SHA2_NISTP384, kex::ECDH_SHA2_NISTP521]);
    let preferred = Preferred {
        kex: exchanges.into(),
        host_key_certificates: if record.has_authority() { keys.clone() } else { Vec::new() }.into(),
        key: keys.into(),
        cipher: [&[cipher::AES_128_GCM], &*defaults.cipher].concat().into(),
        ..defaults
    };
    let config = russh::client::Config {
        preferred,
        keepalive_interval: Some(KEEPALIVE),
        keepalive_max: 0,
        ..Default::default()
    };
    russh::client::connect_stream(Arc::new(config), stream, KeyCheck { record, accept }).await
}

pub struct Connection {
    handle: Handle,
    watch: Watch,
    /// The host refused a session, and none has ended since.
    full: AtomicBool,
    /// A session that is opened ahead of the next command, which saves that command a round trip.
    spare: Mutex<Option<JoinHandle<Option<Channel<Msg>>>>>,
    /// The host refused a spare session. sshd logs each refusal as an error, so it is not asked for another.
    has_few_sessions: AtomicBool,
}

pub enum Forwarding {
    Open(Near),
    Forbidden,
    NoConnection,
}

impl Connection {
    pub fn new(handle: Handle, watch: Watch) -> Arc<Self> {
        watch.arm();
        let (full, spare, has_few_sessions) = Default::default();
        Arc::new(Self { handle, watch, full, spare, has_few_sessions })
    }

    pub fn is_closed(&self) -> bool {
        self.handle.is_closed()
    }

    pub fn is_suspect(&self) -> bool {
        self.is_closed() || self.watch.is_suspect()
    }

    pub fn is_full(&self) -> bool {
        self.full.load(Relaxed)
    }

    /// Waits for a sign of life, or for the connection to be given up.
    pub async fn ping(&self) -> Result<(), Error> {
        let _ = self.handle.send_ping().await;
        if self.is_closed() { Err(Error::dropped()) } else { Ok(()) }
    }

    pub async fn close(&self) {
        let goodbye = async {
            let _ = self.handle.disconnect(russh::Disconnect::ByApplication, "", "en").await;
            self.ping().await
        };
        let _ = tokio::time::timeout(GOODBYE_DEADLINE, goodbye).await;
        self.watch.cut();
    }

    /// `None` when the host allows no more sessions on this connection.
    pub async fn exec(self: &Arc<Self>, command: &str) -> Result<Option<Near>, Error> {
        let (this, command) = (self.clone(), command.to_owned());
        to_completion(async move {
            let Some(channel) = this.session().await? else { return Ok(None) };
            channel.exec(true, command).await.map_err(|_| Error::dropped())?;
            this.open_spare();
            Ok(Some(this.attach(channel)))
        })
        .await
    }

    async fn session(&self) -> Result<Option<Channel<Msg>>, Error> {
        let spare = locked(&self.spare).take();
        if let Some(spare) = spare
            && let Ok(Some(mut channel)) = spare.await
            && is_open(&mut channel)
        {
            return Ok(Some(channel));
        }
        // sshd frees a finished session only after the packets that came with its end, so ask twice.
        for _ in 0..2 {
            match self.handle.channel_open_session().await {
                Ok(channel) => return Ok(Some(channel)),
                Err(russh::Error::ChannelOpenFailure(_)) => {}
                Err(_) => return Err(Error::dropped()),
            }
        }
        self.full.store(true, Relaxed);
        Ok(None)
    }

    fn open_spare(self: &Arc<Self>) {
        if self.has_few_sessions.load(Relaxed) {
            return;
        }
        let this = self.clone();
        locked(&self.spare).get_or_insert_with(|| {
            tokio::spawn(async move {
                let opened = this.handle.channel_open_session().await;
                opened.inspect_err(|_| this.has_few_sessions.store(true, Relaxed)).ok()
            })
        });
    }

    pub async fn forward(self: &Arc<Self>, host: &str, port: u16) -> Result<Forwarding, Error> {
        let (this, host) = (self.clone(), host.to_owned());
        to_completion(async move {
            match this.handle.channel_open_direct_tcpip(host, port.into(), "127.0.0.1", 0).await {
                Ok(channel) => Ok(Forwarding::Open(this.attach(channel))),
                Err(russh::Error::ChannelOpenFailure(ChannelOpenFailure::ConnectFailed)) => {
                    Ok(Forwarding::NoConnection)
                }
                Err(russh::Error::ChannelOpenFailure(_)) => Ok(Forwarding::Forbidden),
                Err(_) => Err(Error::dropped()),
            }
        })
        .await
    }

    /// The channel keeps the connection alive.
    fn attach(self: Arc<Self>, channel: Channel<Msg>) -> Near {
        let (near, far) = pipes::ends();
        tokio::spawn(async move {
            let (status, code) = pump(channel, far).await;
            self.full.store(false, Relaxed);
            code.map(|code| status.send(code));
        });
        near
    }
}

/// A server, or a gateway in front of it, may close a session that lies unused.
fn is_open(unused: &mut Channel<Msg>) -> bool {
    loop {
        match unused.wait().now_or_never() {
            None => return true,
            Some(Some(ChannelMsg::WindowAdjusted { .. })) => {}
            Some(_) => return false,
        }
    }
}

/// A channel that opens after its caller gave up must still be closed.
async fn to_completion<T: Send + 'static>(
    opening: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(opening).await.map_err(|_| Error::dropped())?
}

/// Moves data until the channel ends or is abandoned. There is an exit status only if the host ended it properly.
async fn pump(channel: Channel<Msg>, far: Far) -> (tokio::sync::oneshot::Sender<u32>, Option<u32>) {
    let Far { mut stdin, mut stdout, mut stderr, status, users } = far;
    let (mut reader, writer) = channel.split();
    let send = async {
        loop {
            let mut packet = Vec::with_capacity(PACKET);
            if !matches!(stdin.read_buf(&mut packet).await, Ok(1..)) || writer.data_bytes(packet).await.is_err() {
                break;
            }
        }
        let _ = writer.eof().await;
        std::future::pending().await
    };
    let receive = async move {
        let mut code = None;
        loop {
            match reader.wait().await? {
                ChannelMsg::Data { data } => drop(stdout.write_all(&data).await),
                ChannelMsg::ExtendedData { data, .. } => drop(stderr.write_all(&data).await),
                ChannelMsg::Eof => drop(stdout.shutdown().await),
                ChannelMsg::ExitStatus { exit_status } => code = Some(exit_status),
                ChannelMsg::ExitSignal { signal_name, .. } => code = Some(signal_status(&signal_name)),
                ChannelMsg::Failure => {
                    let _ = stderr.write_all(b"the SSH server refused to run a command\n").await;
                    return Some(255);
                }
                ChannelMsg::Close => return code,
                _ => {}
            }
        }
    };
    let code = tokio::select! {
        code = receive => code,
        code = send => code,
        () = users.closed() => None,
    };
    let _ = writer.close().await;
    (status, code)
}

/// As a shell reports a command that a signal ended.
fn signal_status(signal: &Sig) -> u32 {
    match signal {
        Sig::HUP => 129,
        Sig::INT => 130,
        Sig::ABRT => 134,
        Sig::KILL => 137,
        Sig::SEGV => 139,
        Sig::PIPE => 141,
        Sig::TERM => 143,
        _ => 255,
    }
}
