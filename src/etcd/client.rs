//! The calls that etcdform makes, each with a deadline.

use std::io;
use std::time::Duration;

use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Channel, CompactionOptions, ConnectOptions, DowngradeOptions, GetOptions,
    MemberAddOptions,
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::Endpoint;

use super::snapshot::SnapshotParts;
use super::{Id, KeyHash, Peer, Status, Tls};
use crate::secret::Secret;
use crate::version::Version;

pub(super) const DEADLINE: Duration = Duration::from_secs(5);
/// A change of membership or leader can take an election.
const CHANGE_DEADLINE: Duration = Duration::from_secs(20);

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

impl Error {
    pub fn is_rejection(&self, message: &str) -> bool {
        matches!(self, Self::Rejected(text) if text == message)
    }

    pub(super) fn transport(error: &dyn std::error::Error) -> Self {
        let cause = std::iter::successors(Some(error), |error| error.source()).last();
        Self::Unavailable(cause.unwrap_or(error).to_string())
    }

    pub fn silence(deadline: Duration) -> Self {
        Self::Unavailable(format!("no answer within {} s", deadline.as_secs()))
    }
}

impl From<etcd_client::Error> for Error {
    fn from(error: etcd_client::Error) -> Self {
        const DENIALS: [&str; 4] =
            ["permission denied", "user name is empty", "authentication failed", "user name not found"];
        let etcd_client::Error::GRpcStatus(status) = &error else { return Self::transport(&error) };
        let message = status.message().trim_start_matches("etcdserver: ").trim_start_matches("auth: ");
        if DENIALS.iter().any(|denial| message.starts_with(denial)) || message == "user not found" {
            Self::Denied(message.to_owned())
        } else if std::error::Error::source(status).is_some() {
            Self::transport(status)
        } else {
            Self::Rejected(message.to_owned())
        }
    }
}

async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(deadline, call).await.map_err(|_| Error::silence(deadline))??)
}

/// One connection to one member. It never reconnects, so an answer always comes from the member that was dialled.
#[derive(Clone)]
pub struct Client(etcd_client::Client);

impl Client {
    pub async fn connect<S>(stream: S, tls: &Tls, login: Option<&(String, Secret)>) -> Result<Self, Error>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let handshake = tokio::time::timeout(DEADLINE, tls.connect(stream, "h2")).await;
        let mut stream = Some(handshake.map_err(|_| Error::silence(DEADLINE))?.map_err(|e| Error::transport(&e))?);
        let connector = tower::service_fn(move |_| {
            std::future::ready(stream.take().map(TokioIo::new).ok_or_else(|| io::Error::other("the connection closed")))
        });
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
        let channel = Channel::Tonic(channel.map_err(|error| Error::transport(&error))?);
        if let Some((user, password)) = login {
            let options = ConnectOptions::new().with_user(user, password.expose());
            match within(DEADLINE, etcd_client::Client::from_channel(channel.clone(), Some(options))).await {
                Ok(client) => return Ok(Self(client)),
                Err(denied @ Error::Denied(_)) => return Err(denied),
                // Authentication is off, or this member cannot log anyone in; it may still say why.
                Err(_) => {}
            }
        }
        Ok(Self(etcd_client::Client::from_channel(channel, None).await?))
    }

    pub async fn snapshot(&mut self) -> Result<SnapshotParts, Error> {
        Ok(SnapshotParts(within(CHANGE_DEADLINE, self.0.snapshot()).await?))
    }

    pub async fn status(&mut self) -> Result<Status, Error> {
        let reply = within(DEADLINE, self.0.status()).await?;
        let header = reply.header().ok_or(Error::Unavailable("a reply without a header".into()))?;
        let downgrade = reply.downgrade_info().filter(|downgrade| downgrade.enabled());
        Ok(Status {
            member: Id(header.member_id()),
            cluster: Id(header.cluster_id()),
            version: reply.version().parse().ok(),
            leader: Some(Id(reply.leader())).filter(|leader| leader.0 != 0),
            is_learner: reply.is_learner(),
            raft_term: reply.raft_term(),
            raft_index: reply.raft_index(),
            applied_index: reply.raft_applied_index(),
            revision: header.revision(),
            db_size: reply.db_size().unsigned_abs(),
            db_size_in_use: reply.raft_used_db_size().unsigned_abs(),
            errors: reply.errors().to_vec(),
            storage_version: reply.storage_version().parse().ok(),
            downgrading_to: downgrade.and_then(|downgrade| downgrade.target_version().parse().ok()),
        })
    }

    /// Succeeds once this member has applied all that a quorum has committed.
    /// Gives etcd's reason if the read itself was denied, which it never is to an administrator.
    pub async fn read_through_quorum(&mut self) -> Result<Option<String>, Error> {
        match within(DEADLINE, self.0.get("health", Some(GetOptions::new().with_count_only()))).await {
            Ok(_) => Ok(None),
            // etcd checks permissions only after it has reached the quorum.
            Err(Error::Denied(why)) => Ok(Some(why)),
            Err(error) => Err(error),
        }
    }

    /// Up to `revision`, or else the latest. It reads the whole database.
    pub async fn hash(&mut self, revision: Option<i64>) -> Result<KeyHash, Error> {
        const HASH_DEADLINE: Duration = Duration::from_secs(120);
        let reply = within(HASH_DEADLINE, self.0.hash_kv(revision.unwrap_or(0))).await?;
        let revision = revision.or(reply.header().map(|header| header.revision())).unwrap_or_default();
        Ok(KeyHash { value: reply.hash(), span: reply.compact_version()..=revision })
    }

    pub async fn members(&mut self) -> Result<Vec<Peer>, Error> {
        Ok(within(DEADLINE, self.0.member_list()).await?.members().iter().map(peer).collect())
    }

    /// Asks by failing to log in, since 3.4 has no call that says so.
    pub async fn auth_enabled(&mut self) -> Result<bool, Error> {
        match within(DEADLINE, self.0.auth_client().authenticate("etcdform-probe".into(), "none".into())).await {
            Ok(_) | Err(Error::Denied(_)) => Ok(true),
            Err(error) if error.is_rejection("authentication is not enabled") => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Listing the alarms goes through raft, and changes neither a key nor the revision.
    pub async fn append_harmless_entry(&mut self) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.alarm(AlarmAction::Get, AlarmType::None, None)).await.map(drop)
    }

    /// Not for 3.5, which accepts it and then refuses to start.
    pub async fn enable_downgrade(&mut self, series: Version) -> Result<(), Error> {
        let enable = DowngradeOptions::Enable(series.to_string());
        within(CHANGE_DEADLINE, self.0.maintenance_client().downgrade(enable)).await.map(drop)
    }

    pub async fn cancel_downgrade(&mut self) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.maintenance_client().downgrade(DowngradeOptions::Cancel)).await.map(drop)
    }

    pub async fn add_learner(&mut self, peer_url: &str) -> Result<(), Error> {
        let options = MemberAddOptions::new().with_is_learner();
        within(CHANGE_DEADLINE, self.0.member_add([peer_url], Some(options))).await.map(drop)
    }

    pub async fn promote(&mut self, member: Id) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.member_promote(member.0)).await.map(drop)
    }

    pub async fn remove(&mut self, member: Id) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.member_remove(member.0)).await.map(drop)
    }

    /// Not for a learner: older releases silently make it a voter.
    pub async fn set_peer_url(&mut self, member: Id, peer_url: &str) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.member_update(member.0, [peer_url.to_owned()])).await.map(drop)
    }

    /// Returns once this member has dropped the history before `revision`, even if another was asked first.
    pub async fn compact(&mut self, revision: i64, deadline: Duration) -> Result<(), Error> {
        within(deadline, self.0.compact(revision, Some(CompactionOptions::new().with_physical()))).await.map(drop)
    }

    pub async fn defragment(&mut self, deadline: Duration) -> Result<(), Error> {
        within(deadline, self.0.defragment()).await.map(drop)
    }

    /// Also ends the alarms of former members, which a snapshot or a recovery carries along.
    pub async fn disarm_no_space(&mut self) -> Result<(), Error> {
        let raised = within(CHANGE_DEADLINE, self.0.alarm(AlarmAction::Get, AlarmType::Nospace, None)).await?;
        for alarm in raised.alarms() {
            let mut options = AlarmOptions::new();
            options.with_member(alarm.member_id());
            within(CHANGE_DEADLINE, self.0.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options))).await?;
        }
        Ok(())
    }

    /// Only the leader accepts this.
    pub async fn move_leader(&mut self, to: Id) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.move_leader(to.0)).await.map(drop)
    }
}

fn peer(member: &etcd_client::Member) -> Peer {
    Peer {
        id: Id(member.id()),
        name: member.name().to_owned(),
        peer_urls: member.peer_urls().to_vec(),
        client_urls: member.client_urls().to_vec(),
        is_learner: member.is_learner(),
    }
}
