//! etcdform's transport, leading to the simulated hosts.

mod api;
mod observe;
mod pods;
mod processes;
mod shell;
mod spawn;
mod staging;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use etcdform::etcd::{self, Client, Login, Tls};
use etcdform::script::Script;
use etcdform::spec::Host;
use etcdform::transport::{Address, Error, ErrorKind, Link, Output, Process, Transport};
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::sync::Notify;

use self::shell::Shell;
use super::checker::strangers;
use super::stage::{Call, Stage};

/// The stage of one run, and the signal that the run has been killed.
#[derive(Clone)]
pub struct Network {
    stage: Arc<Mutex<Stage>>,
    killed: Arc<Notify>,
}

impl Network {
    pub fn new(stage: Stage) -> Self {
        Self { stage: Arc::new(Mutex::new(stage)), killed: Arc::default() }
    }

    pub fn stage(&self) -> MutexGuard<'_, Stage> {
        let mut stage = self.stage.lock().unwrap();
        stage.catch_up();
        stage
    }

    pub async fn until_killed(&self) {
        self.killed.notified().await;
    }

    /// Never returns in a run that has been killed.
    async fn halt_if_killed(&self) {
        if self.stage().is_killed {
            self.killed.notify_one();
            std::future::pending().await
        }
    }

    async fn travel(&self) {
        let latency = self.stage().latency();
        tokio::time::sleep(latency).await;
        self.halt_if_killed().await;
    }
}

#[async_trait(?Send)]
impl Transport for Network {
    async fn connect(&self, hosts: &[&Host]) -> Vec<Result<Arc<dyn Link>, Error>> {
        self.travel().await;
        let mut stage = self.stage();
        let mut dial = |name: &String| match stage.world.hosts.get(name).filter(|host| host.is_on) {
            Some(host) if host.refuses_login => Err(Error::new(ErrorKind::Login, "the login was refused")),
            Some(host) => Ok(Arc::new(HostLink { network: self.clone(), host: name.clone(), session: host.session })
                as Arc<dyn Link>),
            None => {
                stage.checker.unseen.remove(name);
                Err(Error::new(ErrorKind::Unreachable, "no route"))
            }
        };
        hosts.iter().map(|host| dial(&host.name)).collect()
    }

    fn now(&self) -> i64 {
        self.stage().world.now()
    }

    /// As the run finds it.
    fn object_store(&self) -> Option<Arc<dyn ObjectStore>> {
        let store = InMemory::new();
        for (key, object) in &self.stage().world.bucket {
            futures::executor::block_on(store.put(&key.as_str().into(), object.bytes.to_vec().into())).unwrap();
        }
        Some(Arc::new(store))
    }
}

#[derive(Clone)]
struct HostLink {
    network: Network,
    host: String,
    session: u64,
}

impl HostLink {
    fn is_cut(&self, stage: &Stage) -> bool {
        stage.world.hosts[&self.host].session != self.session
    }

    /// Once begun, a script runs to its end whatever becomes of the run or the link, unless the power fails.
    fn execute(&self, script: &Script, stdin: Vec<u8>) -> Result<Output, Error> {
        let mut stage = self.network.stage();
        if self.is_cut(&stage) {
            return Err(Error::dropped());
        }
        let (mut shell, boot) = (Shell::new(&self.host, stdin), stage.world.hosts[&self.host].boot);
        let mut failure = None;
        for call in script.calls() {
            let call = Call { host: self.host.clone(), name: call.function.into(), arguments: call.arguments.clone() };
            let call = shell::dispatched(call, &stage.world.hosts[&self.host].disk);
            stage.begin(&call);
            if stage.world.hosts[&self.host].boot != boot {
                return Err(Error::dropped());
            }
            failure = shell.call(&mut stage.world, &call).err();
            stage.end(&call, shell::matters(&call.name));
            if failure.is_some() {
                break;
            }
        }
        if self.is_cut(&stage) {
            return Err(Error::dropped());
        }
        Ok(Output { status: failure.is_some().into(), stdout: shell.stdout, stderr: failure.unwrap_or_default() })
    }
}

#[async_trait]
impl Link for HostLink {
    async fn run(&self, script: &Script, _: Duration, most_bytes: u64) -> Result<Output, Error> {
        self.network.travel().await;
        let output = self.execute(script, Vec::new());
        self.network.halt_if_killed().await;
        output.and_then(|output| {
            if output.stdout.len() as u64 > most_bytes { Err(Error::overflow(most_bytes)) } else { Ok(output) }
        })
    }

    async fn spawn(&self, script: &Script) -> Result<Process, Error> {
        self.network.travel().await;
        if self.is_closed() { Err(Error::dropped()) } else { Ok(spawn::spawn(self.clone(), script.clone())) }
    }

    async fn reach(&self, (address, port): &Address) -> Result<(), Error> {
        self.network.travel().await;
        let stage = self.network.stage();
        match stage.world.host_at(self.resolve(address)).filter(|(_, host)| host.is_on) {
            _ if self.is_cut(&stage) => Err(Error::dropped()),
            Some((_, host)) if host.ports().any(|(_, open)| open == *port) => Ok(()),
            Some(_) => Err(Error::new(ErrorKind::Refused, "connection refused")),
            None => Err(Error::new(ErrorKind::Refused, "no route to host")),
        }
    }

    async fn etcd(&self, address: &Address, tls: Option<&Tls>, login: Option<&Login>) -> Result<Client, etcd::Error> {
        let connection = self.dial(address, tls).await?;
        if login.is_some() {
            self.network.stage().judge(strangers::check_login(&connection.place));
        }
        Ok(Arc::new(connection))
    }

    async fn etcd_page(&self, address: &Address, tls: Option<&Tls>, path: &str) -> Result<String, etcd::Error> {
        if let Some(outcome) = tls.and_then(|tls| self.greet_as_peer(address, tls)) {
            return outcome.map(|()| String::new());
        }
        self.dial(address, tls).await?.page(path).await
    }

    fn is_closed(&self) -> bool {
        self.is_cut(&self.network.stage())
    }

    async fn close(&self) {}
}
