//! etcd's API over gRPC, on any byte stream.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Channel, CompactionOptions, Compare, CompareOp, ConnectOptions,
    DowngradeOptions, GetOptions, LeaseTimeToLiveOptions, MemberAddOptions, Txn, TxnOp,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::Endpoint;

use super::access::{AccessCall, Accounts};
use super::grpc_access;
use super::lease::{LONGEST_LOCK, Lease};
use super::{Alarm, Api, Client, Error, Id, KeyHash, Login, Peer, Put, Status, Stored, Tls, Value};
use crate::version::Version;

pub(super) const DEADLINE: Duration = Duration::from_secs(5);
/// A change of membership or leader can take an election.
pub(super) const CHANGE_DEADLINE: Duration = Duration::from_secs(20);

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

pub(super) async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = Result<T, etcd_client::Error>>,
) -> Result<T, Error> {
    Ok(tokio::time::timeout(deadline, call).await.map_err(|_| Error::silence(deadline))??)
}

struct Grpc(etcd_client::Client);

pub async fn connect<S>(stream: S, tls: Option<&Tls>, login: Option<&Login>) -> Result<Client, Error>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let handshake = tokio::time::timeout(DEADLINE, super::tls::open(stream, tls, "h2")).await;
    let mut stream = Some(handshake.map_err(|_| Error::silence(DEADLINE))?.map_err(|e| Error::transport(&e))?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or_else(|| io::Error::other("the connection closed")))
    });
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
    let channel = Channel::Tonic(channel.map_err(|error| Error::transport(&error))?);
    if let Some((user, password)) = login {
        let options = ConnectOptions::new().with_user(user, password.expose());
        match within(DEADLINE, etcd_client::Client::from_channel(channel.clone(), Some(options))).await {
            Ok(client) => return Ok(Arc::new(Grpc(client))),
            Err(denied @ Error::Denied(_)) => return Err(denied),
            // Authentication is off, or this member cannot log anyone in; it may still say why.
            Err(_) => {}
        }
    }
    Ok(Arc::new(Grpc(etcd_client::Client::from_channel(channel, None).await?)))
}

/// Beyond this many leases, or keys of one, they are no locks, and reading them would hold up a restore.
const MOST_LOCKS: usize = 10_000;
pub(super) const CALLS_AT_ONCE: usize = 32;

fn within_bounds(number: usize) -> Result<(), Error> {
    if number > MOST_LOCKS {
        return Err(Error::Rejected(format!("there are more than {MOST_LOCKS} leases, or keys of one lease")));
    }
    Ok(())
}

impl Grpc {
    async fn short_lease(&self, id: i64) -> Result<Option<Lease>, Error> {
        // Without its keys first, since a long one may have thousands.
        let about = within(DEADLINE, self.0.lease_client().time_to_live(id, None)).await?;
        if about.ttl() < 0 || about.granted_ttl() > LONGEST_LOCK {
            return Ok(None);
        }
        let with_keys = Some(LeaseTimeToLiveOptions::new().with_keys());
        let names = within(DEADLINE, self.0.lease_client().time_to_live(id, with_keys)).await?.keys().to_vec();
        within_bounds(names.len())?;
        let read = stream::iter(names).map(|key| async move {
            let reply = within(DEADLINE, self.0.kv_client().get(key, None)).await?;
            let own = reply.kvs().first().filter(|found| found.lease() == id);
            Ok::<_, Error>(own.map(|found| (found.key().to_vec(), stored(found))))
        });
        let keys: Vec<_> = read.buffered(CALLS_AT_ONCE).try_collect().await?;
        Ok(Some(Lease { id, ttl: about.granted_ttl(), keys: keys.into_iter().flatten().collect() }))
    }
}

#[async_trait]
impl Api for Grpc {
    async fn snapshot(&self) -> Result<BoxStream<'static, Result<Vec<u8>, Error>>, Error> {
        const SILENCE: Duration = Duration::from_secs(30);
        // The digest follows the part that says nothing remains, so only the stream's own end counts.
        let next = async |mut parts: etcd_client::SnapshotStreaming| {
            Ok(within(SILENCE, parts.message()).await?.map(|part| (part.blob().to_vec(), parts)))
        };
        Ok(Box::pin(stream::try_unfold(within(CHANGE_DEADLINE, self.0.clone().snapshot()).await?, next)))
    }

    async fn try_write(&self) -> Result<(), Error> {
        const KEY: &str = "/etcdform/probe";
        // No version is negative. etcd checks the quota and the alarms for both branches all the same.
        let never = Txn::new().when([Compare::version(KEY, CompareOp::Less, 0)]).and_then([TxnOp::put(KEY, "", None)]);
        within(DEADLINE, self.0.clone().txn(never)).await.map(drop)
    }

    async fn put_and_delete(&self, key: &str) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.clone().put(key, "", None)).await?;
        within(CHANGE_DEADLINE, self.0.clone().delete(key, None)).await.map(drop)
    }

    async fn get(&self, key: &[u8]) -> Result<Option<Stored>, Error> {
        // A site may have raised etcd's limit on a request far beyond gRPC's usual one on a reply.
        let mut keys = self.0.kv_client().max_decoding_message_size(256 << 20);
        let reply = within(CHANGE_DEADLINE, keys.get(key, None)).await?;
        Ok(reply.kvs().first().map(stored))
    }

    async fn short_leases(&self) -> Result<Vec<Lease>, Error> {
        let listed = within(DEADLINE, self.0.lease_client().leases()).await?;
        let ids: Vec<i64> = listed.leases().iter().map(|lease| lease.id()).collect();
        within_bounds(ids.len())?;
        let read = stream::iter(ids).map(|id| self.short_lease(id));
        let leases: Vec<_> = read.buffered(CALLS_AT_ONCE).try_collect().await?;
        Ok(leases.into_iter().flatten().collect())
    }

    async fn count_keys(&self) -> Result<u64, Error> {
        let all = GetOptions::new().with_all_keys().with_count_only();
        Ok(within(CHANGE_DEADLINE, self.0.clone().get("", Some(all))).await?.count().unsigned_abs())
    }

    async fn put_if(&self, puts: &[Put<'_>]) -> Result<bool, Error> {
        let unchanged = puts.iter().map(|(key, _, revision)| Compare::mod_revision(*key, CompareOp::Equal, *revision));
        let writes = puts.iter().map(|(key, value, _)| TxnOp::put(*key, &value.0[..], None));
        let put = Txn::new().when(unchanged.collect::<Vec<_>>()).and_then(writes.collect::<Vec<_>>());
        Ok(within(CHANGE_DEADLINE, self.0.clone().txn(put)).await?.succeeded())
    }

    async fn status(&self) -> Result<Status, Error> {
        let reply = within(DEADLINE, self.0.clone().status()).await?;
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

    async fn read_through_quorum(&self) -> Result<Option<String>, Error> {
        match within(DEADLINE, self.0.clone().get("health", Some(GetOptions::new().with_count_only()))).await {
            Ok(_) => Ok(None),
            // etcd checks permissions only after it has reached the quorum.
            Err(Error::Denied(why)) => Ok(Some(why)),
            // Likewise the CORRUPT alarm, under which some releases refuse reads too.
            Err(error) if error.is_rejection("corrupt cluster") => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn hash(&self, revision: Option<i64>) -> Result<KeyHash, Error> {
        const HASH_DEADLINE: Duration = Duration::from_secs(120);
        let reply = within(HASH_DEADLINE, self.0.clone().hash_kv(revision.unwrap_or(0))).await?;
        let revision = revision.or(reply.header().map(|header| header.revision())).unwrap_or_default();
        Ok(KeyHash { value: reply.hash(), span: reply.compact_version()..=revision })
    }

    async fn members(&self) -> Result<Vec<Peer>, Error> {
        Ok(within(DEADLINE, self.0.clone().member_list()).await?.members().iter().map(peer).collect())
    }

    async fn auth_enabled(&self) -> Result<bool, Error> {
        match within(DEADLINE, self.0.auth_client().authenticate("etcdform-probe".into(), "none".into())).await {
            Ok(_) | Err(Error::Denied(_)) => Ok(true),
            Err(error) if error.is_rejection(grpc_access::NOT_ENABLED) => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn accounts(&self) -> Result<Accounts, Error> {
        grpc_access::accounts(self.0.auth_client(), self.auth_enabled().await?).await
    }

    async fn refuses(&self, login: &Login) -> Result<bool, Error> {
        grpc_access::refuses(self.0.auth_client(), login).await
    }

    async fn change_access(&self, call: &AccessCall) -> Result<(), Error> {
        grpc_access::change(self.0.auth_client(), call.clone()).await
    }

    async fn append_harmless_entry(&self) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.clone().alarm(AlarmAction::Get, AlarmType::None, None)).await.map(drop)
    }

    async fn enable_downgrade(&self, series: Version) -> Result<(), Error> {
        let enable = DowngradeOptions::Enable(series.to_string());
        within(CHANGE_DEADLINE, self.0.maintenance_client().downgrade(enable)).await.map(drop)
    }

    async fn cancel_downgrade(&self) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.maintenance_client().downgrade(DowngradeOptions::Cancel)).await.map(drop)
    }

    async fn add_learner(&self, peer_url: &str) -> Result<(), Error> {
        let options = MemberAddOptions::new().with_is_learner();
        within(CHANGE_DEADLINE, self.0.clone().member_add([peer_url], Some(options))).await.map(drop)
    }

    async fn promote(&self, member: Id) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.clone().member_promote(member.0)).await.map(drop)
    }

    async fn remove(&self, member: Id) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.clone().member_remove(member.0)).await.map(drop)
    }

    async fn set_peer_url(&self, member: Id, peer_url: &str) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.clone().member_update(member.0, [peer_url.to_owned()])).await.map(drop)
    }

    async fn compact(&self, revision: i64, deadline: Duration) -> Result<(), Error> {
        within(deadline, self.0.clone().compact(revision, Some(CompactionOptions::new().with_physical())))
            .await
            .map(drop)
    }

    async fn defragment(&self, deadline: Duration) -> Result<(), Error> {
        within(deadline, self.0.clone().defragment()).await.map(drop)
    }

    async fn disarm(&self, alarm: Alarm) -> Result<(), Error> {
        let kind = if alarm == Alarm::NoSpace { AlarmType::Nospace } else { AlarmType::Corrupt };
        for raised in within(CHANGE_DEADLINE, self.0.clone().alarm(AlarmAction::Get, kind, None)).await?.alarms() {
            let mut options = AlarmOptions::new();
            options.with_member(raised.member_id());
            within(CHANGE_DEADLINE, self.0.clone().alarm(AlarmAction::Deactivate, kind, Some(options))).await?;
        }
        Ok(())
    }

    async fn move_leader(&self, to: Id) -> Result<(), Error> {
        within(CHANGE_DEADLINE, self.0.clone().move_leader(to.0)).await.map(drop)
    }
}

fn stored(found: &etcd_client::KeyValue) -> Stored {
    Stored {
        value: Value(found.value().into()),
        revision: found.mod_revision(),
        created: found.create_revision(),
        is_leased: found.lease() != 0,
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
