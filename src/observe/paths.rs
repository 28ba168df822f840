//! Tries the network from one host to a member's port. It writes nothing, and so needs no lock.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, timeout};

use super::{Address, Fleet};
use crate::etcd;
use crate::spec::https_url;
use crate::transport::ErrorKind;

const CONNECT_DEADLINE: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkPath {
    pub from: String,
    pub to: String,
    pub address: Address,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Peer,
    Client,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathFault {
    /// With how.
    Blocked(String),
    DropsLargePackets,
    /// Of so many first packets of a connection, so many had to be sent again.
    LosesPackets {
        lost: usize,
        sent: usize,
    },
}

#[derive(Clone, Debug)]
pub struct TriedPath {
    pub path: NetworkPath,
    pub port: Port,
    pub fault: Option<PathFault>,
}

pub fn socket((host, port): &Address) -> String {
    https_url(host, *port).replacen("https://", "", 1)
}

impl NetworkPath {
    /// Whether the path is open, or how it is blocked. `None` if that cannot be told.
    pub async fn connect(&self, fleet: &Fleet) -> Option<Result<(), String>> {
        match timeout(CONNECT_DEADLINE, fleet.link(&self.from).ok()?.reach(&self.address)).await {
            Ok(Ok(())) => Some(Ok(())),
            Ok(Err(error)) if matches!(error.kind, ErrorKind::Refused | ErrorKind::TimedOut) => {
                Some(Err(error.diagnostic.message))
            }
            Ok(Err(_)) => None,
            Err(_) => Some(Err(format!("no answer within {} s", CONNECT_DEADLINE.as_secs()))),
        }
    }

    pub fn blocked(&self, how: &str) -> String {
        format!("{} cannot reach {} at {}: {how}", self.from, self.to, socket(&self.address))
    }

    /// Three connections, so that a path which only loses packets is not taken for a blocked one.
    pub async fn try_port(self, fleet: &Fleet, port: Port) -> Option<TriedPath> {
        let first = self.connect(fleet).await?;
        let is_open = first.is_ok() || join_all([(); 2].map(|()| self.connect(fleet))).await.contains(&Some(Ok(())));
        Some(TriedPath { path: self, port, fault: if is_open { None } else { first.err().map(PathFault::Blocked) } })
    }

    /// For an open path. With `member_tls`, a member is there to take a large request, with TLS or without.
    pub async fn try_quality(&self, fleet: &Fleet, member_tls: Option<bool>) -> Option<PathFault> {
        if let Some(loss) = self.loss(fleet).await {
            return Some(loss);
        }
        (self.drops_large_packets(fleet, member_tls?).await == Some(true)).then_some(PathFault::DropsLargePackets)
    }

    /// TCP sends a lost first packet again after one second, so a connection that takes that much longer than the
    /// others of its batch has lost one.
    async fn loss(&self, fleet: &Fleet) -> Option<PathFault> {
        const BATCH: usize = 16;
        const RESENT: Duration = Duration::from_millis(900);
        const TELLING: usize = 3;
        let timed = async || {
            let began = Instant::now();
            self.connect(fleet).await.map(|_| began.elapsed())
        };
        let (mut lost, mut sent) = (0, 0);
        for batch in 0..6 {
            if batch >= 3 && (lost == 0 || lost >= TELLING) {
                break;
            }
            let times: Vec<Duration> = join_all([(); BATCH].map(|()| timed())).await.into_iter().flatten().collect();
            let quickest = *times.iter().min()?;
            lost += times.iter().filter(|time| **time >= quickest + RESENT).count();
            sent += times.len();
        }
        (lost >= TELLING).then_some(PathFault::LosesPackets { lost, sent })
    }

    /// Whether a small request is answered while one of many full packets twice is not.
    async fn drops_large_packets(&self, fleet: &Fleet, is_tls: bool) -> Option<bool> {
        const OWN_ANSWER: Duration = Duration::from_millis(1500);
        let (link, tls) = (fleet.link(&self.from).ok()?, fleet.tls_as_member(&self.from, is_tls).ok()?);
        let ask = async |padding: usize| {
            let page = format!("{}?{}", etcd::http::VERSION_PAGE, "x".repeat(padding));
            link.etcd_page(&self.address, tls.as_ref(), &page).await
        };
        let stalls = async || ask(32 << 10).await.is_err_and(|error| error.is_silence());
        let own = async || {
            // A peer's certificate must name the address that it dials from.
            let tls = fleet.tls_as_member(&self.to, is_tls).ok()?;
            fleet.link(&self.to).ok()?.etcd_page(&self.address, tls.as_ref(), etcd::http::VERSION_PAGE).await.ok()
        };
        // A member that hangs answers not even its own host, and says nothing about the path.
        let hangs = async {
            let began = Instant::now();
            self.connect(fleet).await;
            if timeout(OWN_ANSWER + began.elapsed() * 4, own()).await.is_ok() {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            stalls = stalls() => stalls.then_some(())?,
            () = hangs => return None,
        }
        let (again, small) = tokio::join!(stalls(), ask(1));
        // The certificates alone may fill a packet, so a member that answers its own host will do as well.
        Some(again && (small.is_ok() || own().await.is_some()))
    }
}
