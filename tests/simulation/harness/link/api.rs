//! A connection to one simulated member.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use async_trait::async_trait;
use etcdform::etcd::access::{AccessCall, Accounts};
use etcdform::etcd::{Alarm, Api, Error, Id, KeyHash, Login, Peer, Put, Status, Stored, Tls};
use etcdform::pki::{Certificate, bundle};
use etcdform::transport::Address;
use etcdform::version::Version;
use futures::stream::{self, BoxStream};

use super::HostLink;
use crate::harness::model::data::{Flaw, Member, Replica};
use crate::harness::model::requests::{Answer, Refusal};
use crate::harness::model::{Place, World, formats};
use crate::harness::stage::Call;

/// Those of etcdform's real client.
const DEADLINE: Duration = Duration::from_secs(5);
const CHANGE_DEADLINE: Duration = Duration::from_secs(20);
const LOOK_AGAIN: Duration = Duration::from_millis(250);

pub(super) struct Connection {
    link: HostLink,
    pub(super) place: Place,
    pid: u64,
}

fn unavailable(why: &str) -> Error {
    Error::Unavailable(why.to_owned())
}

impl HostLink {
    pub(super) fn resolve<'a>(&'a self, address: &'a str) -> &'a str {
        if address == "127.0.0.1" { &self.host } else { address }
    }

    /// `None` unless a member's peer port is at that address.
    pub(super) fn greet_as_peer(&self, (address, port): &Address, tls: &Tls) -> Option<Result<(), Error>> {
        let stage = self.network.stage();
        let place = stage.world.listener(self.resolve(address), *port, "ETCD_LISTEN_PEER_URLS")?;
        if self.is_cut(&stage) {
            return Some(Err(unavailable("the SSH connection was lost")));
        }
        let shown = tls.credential.as_ref().map(|credential| credential.certificates_pem());
        Some(stage.world.greet_client(&place, &bundle(&tls.trusted), &shown.unwrap_or_default()).map_err(unavailable))
    }

    pub(super) async fn dial(&self, (address, port): &Address, tls: Option<&Tls>) -> Result<Connection, Error> {
        self.network.travel().await;
        let address = self.resolve(address);
        for _ in 0..DEADLINE.div_duration_f32(LOOK_AGAIN) as u32 {
            {
                let mut stage = self.network.stage();
                let Some(place) = stage.world.listener(address, *port, "ETCD_LISTEN_CLIENT_URLS") else {
                    let host = stage.world.host_at(address).map(|(name, _)| name.clone());
                    stage.checker.unseen.retain(|unseen| Some(unseen) != host.as_ref());
                    return Err(unavailable("connection refused"));
                };
                let (world, process) = (&stage.world, stage.world.process(&place));
                if self.is_cut(&stage) {
                    return Err(unavailable("the SSH connection was lost"));
                }
                if process.is_ready {
                    if !process.speaks("ETCD_LISTEN_CLIENT_URLS", if tls.is_some() { "https" } else { "http" }) {
                        return Err(unavailable("the member speaks the other scheme"));
                    }
                    let Some(tls) = tls else { return Ok(Connection { link: self.clone(), pid: process.pid, place }) };
                    let shown = tls.credential.as_ref().map(|credential| credential.certificates_pem());
                    Certificate::parse_all(world.served_chain(&place.host, process))
                        .iter()
                        .take(1)
                        .for_each(|leaf| tls.note_served(leaf));
                    world
                        .greet_client(&place, &bundle(&tls.trusted), &shown.unwrap_or_default())
                        .map_err(unavailable)?;
                    return Ok(Connection { link: self.clone(), pid: process.pid, place });
                }
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
        Err(Error::silence(DEADLINE))
    }
}

impl Connection {
    async fn request<T>(
        &self,
        (method, argument): (&str, String),
        changes: bool,
        answer: impl FnOnce(&mut World, &Place) -> Answer<T>,
    ) -> Result<T, Error> {
        let (network, Place { host, unit }) = (&self.link.network, &self.place);
        let call = Call { host: host.clone(), name: format!("etcd.{method}"), arguments: vec![unit.clone(), argument] };
        network.travel().await;
        network.stage().begin(&call);
        network.halt_if_killed().await;
        let answer = {
            let mut stage = network.stage();
            if self.link.is_cut(&stage)
                || stage.world.hosts[host].process(unit).is_none_or(|process| process.pid != self.pid)
            {
                return Err(unavailable("the connection closed"));
            }
            let answer = answer(&mut stage.world, &self.place);
            stage.end(&call, changes && answer.is_ok());
            answer
        };
        network.halt_if_killed().await;
        match answer {
            Ok(value) => Ok(value),
            Err(Refusal::Rejected(why)) => Err(Error::Rejected(why.into())),
            Err(Refusal::NoLeader) => {
                let deadline = if changes { CHANGE_DEADLINE } else { DEADLINE };
                tokio::time::sleep(deadline).await;
                Err(Error::silence(deadline))
            }
        }
    }

    async fn ask<T>(&self, method: &str, answer: impl FnOnce(&World, &Place) -> Answer<T>) -> Result<T, Error> {
        self.request((method, String::new()), false, |world, place| answer(world, place)).await
    }

    async fn change(
        &self,
        method: &str,
        argument: impl ToString,
        answer: impl FnOnce(&mut World, &Place) -> Answer,
    ) -> Result<(), Error> {
        self.request((method, argument.to_string()), true, answer).await
    }

    pub(super) async fn page(&self, path: &str) -> Result<String, Error> {
        let version = |world: &World, place: &Place| {
            let agreed = world.data(place).replica.version.map_or("not_decided".into(), |agreed| agreed.to_string());
            serde_json::json!({"etcdserver": world.process(place).version, "etcdcluster": agreed}).to_string()
        };
        self.ask("page", |world, place| Ok(if path == "/version" { version(world, place) } else { "404".into() })).await
    }
}

fn status(world: &World, place: &Place) -> Status {
    let (data, process) = (world.data(place), world.process(place));
    let (replica, is_recent) = (&data.replica, process.version >= Version::v3(6, 0));
    let no_leader = process.leader.is_none().then(|| "etcdserver: no leader".to_owned());
    let no_space = replica.keyspace.no_space.then(|| format!("memberID:{} alarm:NOSPACE ", data.member));
    Status {
        member: Id(data.member),
        cluster: Id(data.cluster),
        version: Some(process.version),
        leader: process.leader.map(Id),
        is_learner: !data.is_voter(),
        raft_term: replica.term,
        raft_index: replica.index,
        applied_index: replica.index,
        revision: replica.keyspace.revision,
        db_size: data.bytes(),
        db_size_in_use: data.bytes_in_use(),
        errors: no_leader.into_iter().chain(no_space).collect(),
        storage_version: replica.version.filter(|_| is_recent),
        downgrading_to: replica.downgrading_to.filter(|_| is_recent),
    }
}

fn peer(Member { id, name, peer_url, client_url, is_learner }: Member) -> Peer {
    Peer { id: Id(id), name, peer_urls: vec![peer_url], client_urls: Vec::from_iter(client_url), is_learner }
}

#[async_trait]
impl Api for Connection {
    async fn snapshot(&self) -> Result<BoxStream<'static, Result<Vec<u8>, Error>>, Error> {
        let bytes = self.ask("snapshot", |world, place| Ok(formats::snapshot(&world.data(place).replica))).await?;
        Ok(Box::pin(stream::iter([Ok(bytes)])))
    }

    async fn try_write(&self) -> Result<(), Error> {
        if self.link.network.stage().world.denies_writes {
            return Err(Error::Denied("permission denied".into()));
        }
        self.change("try_write", "", |world, place| world.write(place, None)).await
    }

    async fn put_and_delete(&self, key: &str) -> Result<(), Error> {
        self.change("put_and_delete", key, |world, place| world.write(place, None)).await
    }

    async fn get(&self, key: &[u8]) -> Result<Option<Stored>, Error> {
        assert_eq!(key, b"compact_rev_key", "the simulation does not model single keys");
        Ok(None)
    }

    async fn short_leases(&self) -> Result<Vec<etcdform::etcd::lease::Lease>, Error> {
        self.ask("short_leases", |world, place| world.consensus(place).map(|_| Vec::new())).await
    }

    async fn count_keys(&self) -> Result<u64, Error> {
        self.ask("count_keys", |world, place| Ok(world.consensus(place)?.1.keyspace.keys.len() as u64)).await
    }

    async fn put_if(&self, _: &[Put<'_>]) -> Result<bool, Error> {
        panic!("the simulation does not model single keys")
    }

    async fn status(&self) -> Result<Status, Error> {
        self.ask("status", |world, place| Ok(status(world, place))).await
    }

    async fn read_through_quorum(&self) -> Result<Option<String>, Error> {
        self.ask("read_through_quorum", |world, place| world.consensus(place).map(|_| None)).await
    }

    async fn hash(&self, revision: Option<i64>) -> Result<KeyHash, Error> {
        self.ask("hash", |world, place| {
            let (keyspace, mut hasher) = (&world.data(place).replica.keyspace, DefaultHasher::new());
            let revision = revision.unwrap_or(keyspace.revision);
            let since = usize::try_from(keyspace.revision - revision);
            let since = since.map_err(|_| Refusal::Rejected("mvcc: required revision is a future revision"))?;
            keyspace.keys[..keyspace.keys.len().saturating_sub(since)].hash(&mut hasher);
            world.data(place).flaw.filter(|flaw| *flaw == Flaw::WrongValue).map(|_| &place.host).hash(&mut hasher);
            Ok(KeyHash { value: hasher.finish() as u32, span: keyspace.compacted..=revision })
        })
        .await
    }

    async fn members(&self) -> Result<Vec<Peer>, Error> {
        let listed =
            |world: &World, place: &Place| world.data(place).replica.members.iter().cloned().map(peer).collect();
        self.ask("members", |world, place| world.require_voter(place).map(|()| listed(world, place))).await
    }

    async fn auth_enabled(&self) -> Result<bool, Error> {
        self.ask("auth_enabled", |_, _| Ok(false)).await
    }

    async fn accounts(&self) -> Result<Accounts, Error> {
        self.ask("accounts", |_, _| Ok(Accounts::default())).await
    }

    async fn refuses(&self, _: &Login) -> Result<bool, Error> {
        panic!("the simulation does not model users")
    }

    async fn change_access(&self, _: &AccessCall) -> Result<(), Error> {
        panic!("the simulation does not model users")
    }

    async fn append_harmless_entry(&self) -> Result<(), Error> {
        self.change("append_harmless_entry", "", |world, place| world.propose(place, |_| ())).await
    }

    async fn enable_downgrade(&self, series: Version) -> Result<(), Error> {
        self.change("enable_downgrade", series, |world, place| world.enable_downgrade(place, series)).await
    }

    async fn cancel_downgrade(&self) -> Result<(), Error> {
        self.change("cancel_downgrade", "", World::cancel_downgrade).await
    }

    async fn add_learner(&self, peer_url: &str) -> Result<(), Error> {
        self.change("add_learner", peer_url, |world, place| world.add_learner(place, peer_url)).await
    }

    async fn promote(&self, member: Id) -> Result<(), Error> {
        self.change("promote", member, |world, place| world.promote(place, member.0)).await
    }

    async fn remove(&self, member: Id) -> Result<(), Error> {
        self.change("remove", member, |world, place| world.remove_member(place, member.0)).await
    }

    async fn set_peer_url(&self, member: Id, peer_url: &str) -> Result<(), Error> {
        self.change("set_peer_url", peer_url, |world, place| world.set_peer_url(place, member.0, peer_url)).await
    }

    async fn compact(&self, revision: i64, _: Duration) -> Result<(), Error> {
        self.change("compact", revision, |world, place| world.compact(place, revision)).await
    }

    async fn defragment(&self, _: Duration) -> Result<(), Error> {
        self.change("defragment", "", World::defragment).await
    }

    async fn disarm(&self, alarm: Alarm) -> Result<(), Error> {
        let end = |replica: &mut Replica| replica.keyspace.no_space &= alarm != Alarm::NoSpace;
        self.change("disarm", alarm.name(), |world, place| world.propose(place, end)).await
    }

    async fn move_leader(&self, to: Id) -> Result<(), Error> {
        self.change("move_leader", to, |world, place| world.move_leader(place, to.0)).await
    }
}
