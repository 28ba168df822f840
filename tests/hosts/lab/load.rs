//! Clients that write and watch in the background, as API servers do.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use etcd_client::{Channel, Client};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tonic::transport::{Endpoint, Uri};

use super::host::Host;
use super::member::{Cluster, Member};
use super::outcome::Outcome;
use super::wait::{wait_for, wait_until};

const PAUSE_BETWEEN_WRITES: Duration = Duration::from_millis(50);
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_LOAD: Duration = Duration::from_secs(900);

/// When the clients read the member host's CA, certificate and key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Credentials {
    AtEachConnection,
    /// Like a client that is never restarted.
    Once,
}

/// How a client talks to a member. The files are a CA, a certificate and its key, on this machine.
#[derive(Clone, Debug)]
pub enum Access {
    Plain,
    Tls([PathBuf; 3]),
    /// Plain HTTP while the member serves it, and TLS otherwise. The files need not exist until then.
    Either([PathBuf; 3]),
}

impl Access {
    /// The files to connect with now; `None` for plain HTTP.
    pub fn files_for(&self, address: SocketAddr) -> Option<[PathBuf; 3]> {
        match self {
            Self::Plain => None,
            Self::Either(_) if http_get(address, "/version").is_some() => None,
            Self::Tls(files) | Self::Either(files) => Some(files.clone()),
        }
    }
}

/// The body of a 200 over plain HTTP.
pub fn http_get(address: SocketAddr, path: &str) -> Option<String> {
    let mut stream = std::net::TcpStream::connect_timeout(&address, WRITE_TIMEOUT).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    (head.split(' ').nth(1) == Some("200")).then(|| body.into())
}

/// A member that can be put under load.
pub trait Target {
    fn host(&self) -> &Host;
    fn cluster(&self) -> Cluster;
    /// Where it listens, the name in its certificate, and how to talk to it.
    fn route(&self) -> (SocketAddr, ServerName<'static>, Access);
    /// `None` if it is not running.
    fn etcdctl_if_running(&self, arguments: &str) -> Option<Outcome>;
}

impl Target for Member {
    fn host(&self) -> &Host {
        &self.host
    }

    fn cluster(&self) -> Cluster {
        self.cluster
    }

    fn route(&self) -> (SocketAddr, ServerName<'static>, Access) {
        let url = url::Url::parse(&self.client_url()).unwrap();
        // A name resolves only on the hosts, so it is never looked up here.
        let ip: IpAddr = url.host_str().unwrap().trim_matches(['[', ']']).parse().unwrap_or(self.host.ip.into());
        let name = match url.host_str().map(|host| ServerName::try_from(host.to_owned())) {
            Some(Ok(name)) => name,
            _ => ip.into(),
        };
        let files = self.tls_files().map(|path| self.host.path(&path));
        (SocketAddr::new(ip, url.port().unwrap()), name, Access::Tls(files))
    }

    fn etcdctl_if_running(&self, arguments: &str) -> Option<Outcome> {
        self.pid().map(|_| self.try_etcdctl(arguments))
    }
}

struct Acknowledged {
    cluster: Cluster,
    key: String,
    at: Instant,
}

/// One writer and one open watch for each member.
pub struct Load<T = Member> {
    runtime: Runtime,
    members: Vec<T>,
    prefix: String,
    acknowledged: Arc<Mutex<Vec<Acknowledged>>>,
    started: Instant,
}

#[derive(Debug)]
pub struct LoadReport {
    pub writes: usize,
    /// The longest time in which some cluster acknowledged nothing.
    pub longest_stall: Duration,
}

impl<T: Target> Load<T> {
    /// Returns once each cluster has taken a write.
    #[track_caller]
    pub fn start(members: Vec<T>, credentials: Credentials) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let prefix = format!("/load/{}/", time::OffsetDateTime::now_utc().unix_timestamp_nanos());
        let acknowledged = Arc::default();
        for member in &members {
            let client = runtime.block_on(connect(member, credentials));
            let keys = format!("{prefix}{}/", member.host().name);
            let work = futures::future::join(
                watch(client.clone(), keys.clone()),
                write(client, keys, member.cluster(), Arc::clone(&acknowledged)),
            );
            runtime.spawn(async { timeout(LONGEST_LOAD, work).await });
        }
        let mut load = Self { runtime, members, prefix, acknowledged, started: Instant::now() };
        load.wait_for_writes();
        load.started = Instant::now();
        load
    }

    /// Waits until each cluster has acknowledged another write.
    #[track_caller]
    pub fn wait_for_writes(&self) {
        let since = Instant::now();
        wait_until("every cluster takes the load's writes", || {
            let writes = self.acknowledged.lock().unwrap();
            let written = |member: &T| writes.iter().any(|w| w.cluster == member.cluster() && w.at > since);
            self.members.iter().all(written)
        });
    }

    /// Asserts that the clusters still take writes, and that they hold every write that they acknowledged.
    #[track_caller]
    pub fn finish(self) -> LoadReport {
        self.wait_for_writes();
        drop(self.runtime);
        let writes = self.acknowledged.lock().unwrap();
        let mut longest_stall = Duration::ZERO;
        let mut clusters: Vec<_> = self.members.iter().map(T::cluster).collect();
        clusters.sort_by_key(|cluster| cluster.name);
        clusters.dedup();
        for cluster in clusters {
            let members: Vec<_> = self.members.iter().filter(|member| member.cluster() == cluster).collect();
            let listing = wait_for(&format!("{} lists the load's keys", cluster.name), || {
                let list = format!("get --prefix --keys-only {}", self.prefix);
                members.iter().filter_map(|member| member.etcdctl_if_running(&list)).find(Outcome::ok)
            });
            let stored: HashSet<_> = listing.stdout.lines().collect();
            let mut previous = self.started;
            for write in writes.iter().filter(|write| write.cluster == cluster) {
                assert!(stored.contains(write.key.as_str()), "{} lost the write of {}", cluster.name, write.key);
                longest_stall = longest_stall.max(write.at.saturating_duration_since(previous));
                previous = previous.max(write.at);
            }
        }
        LoadReport { writes: writes.len(), longest_stall }
    }
}

async fn write(mut client: Client, prefix: String, cluster: Cluster, acknowledged: Arc<Mutex<Vec<Acknowledged>>>) {
    for count in 0_u32.. {
        let key = format!("{prefix}{count}");
        if let Ok(Ok(_)) = timeout(WRITE_TIMEOUT, client.put(key.as_str(), "x", None)).await {
            acknowledged.lock().unwrap().push(Acknowledged { cluster, key, at: Instant::now() });
        }
        sleep(PAUSE_BETWEEN_WRITES).await;
    }
}

async fn watch(mut client: Client, key: String) {
    loop {
        if let Ok(mut stream) = client.watch(key.as_str(), None).await {
            while let Ok(Some(_)) = stream.message().await {}
        }
        sleep(Duration::from_millis(200)).await;
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// A client that connects again whenever it has to.
async fn connect(member: &impl Target, credentials: Credentials) -> Client {
    let (address, name, access) = member.route();
    let first = match &access {
        Access::Plain => None,
        Access::Tls(files) => Some(tls_config(files).unwrap_or_else(|| panic!("cannot read {files:?}"))),
        Access::Either(files) => tls_config(files),
    };
    let connector = tower::service_fn(move |_: Uri| {
        let (name, access, first) = (name.clone(), access.clone(), first.clone());
        async move {
            let files = spawn_blocking(move || access.files_for(address)).await?;
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let Some(files) = files else { return Ok(TokioIo::new(Box::new(stream) as Box<dyn Stream>)) };
            let fresh = (credentials == Credentials::AtEachConnection).then(|| tls_config(&files)).flatten();
            let tls = TlsConnector::from(fresh.or(first).ok_or(io::ErrorKind::NotFound)?);
            Ok::<_, io::Error>(TokioIo::new(Box::new(tls.connect(name, stream).await?) as Box<dyn Stream>))
        }
    });
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap().connect_timeout(WRITE_TIMEOUT);
    Client::from_channel(Channel::Tonic(endpoint.connect_with_connector_lazy(connector)), None).await.unwrap()
}

fn tls_config([ca, cert, key]: &[PathBuf; 3]) -> Option<Arc<ClientConfig>> {
    let certificates = |path| CertificateDer::pem_file_iter(path).ok()?.collect::<Result<Vec<_>, _>>().ok();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(ca)?);
    let mut config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .ok()?
        .with_root_certificates(roots)
        .with_client_auth_cert(certificates(cert)?, PrivateKeyDer::from_pem_file(key).ok()?)
        .ok()?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Some(config.into())
}
