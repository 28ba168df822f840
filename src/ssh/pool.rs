//! A host's connections: one, and more only where its `MaxSessions` is too low for the commands that run at once.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{BoxFuture, join_all};

use super::connection::Connection;
use super::error::{Error, ErrorKind};
use super::locked;
use super::pipes::Near;

const MOST_CONNECTIONS: usize = 32;
const SESSION_DEADLINE: Duration = Duration::from_secs(120);
const SESSION_POLL: Duration = Duration::from_millis(200);

pub type Redial = Box<dyn Fn() -> BoxFuture<'static, Result<Arc<Connection>, Error>> + Send + Sync>;

pub struct Pool {
    pub first: Arc<Connection>,
    further: Mutex<Vec<Arc<Connection>>>,
    redial: tokio::sync::Mutex<Redial>,
}

impl Pool {
    pub fn new(first: Arc<Connection>, redial: Redial) -> Self {
        Self { first, further: Mutex::default(), redial: redial.into() }
    }

    fn all(&self) -> Vec<Arc<Connection>> {
        [std::slice::from_ref(&self.first), &locked(&self.further)].concat()
    }

    pub fn is_closed(&self) -> bool {
        self.all().iter().any(|connection| connection.is_closed())
    }

    pub async fn close(&self) {
        join_all(self.all().iter().map(|connection| connection.close())).await;
    }

    pub async fn exec(&self, command: &str) -> Result<Near, Error> {
        let late = |_| Error::new(ErrorKind::TimedOut, format!("no SSH session came free in {SESSION_DEADLINE:?}"));
        tokio::time::timeout(SESSION_DEADLINE, self.exec_when_free(command)).await.map_err(late)?
    }

    async fn exec_when_free(&self, command: &str) -> Result<Near, Error> {
        let mut ask_full_ones = false;
        loop {
            let connections = self.all();
            for connection in &connections {
                if (ask_full_ones || !connection.is_full() || connection.is_closed())
                    && let Some(near) = connection.exec(command).await?
                {
                    return Ok(near);
                }
            }
            // An abandoned command frees its session when it exits, and nothing tells us of that.
            ask_full_ones = connections.len() >= MOST_CONNECTIONS;
            if ask_full_ones {
                tokio::time::sleep(SESSION_POLL).await;
                continue;
            }
            let redial = self.redial.lock().await;
            if self.all().iter().all(|connection| connection.is_full()) && self.all().len() < MOST_CONNECTIONS {
                let connection = redial().await?;
                let near = connection.exec(command).await?.ok_or_else(|| {
                    Error::unsupported("the SSH server allows no sessions").hint("raise MaxSessions in its sshd_config")
                })?;
                locked(&self.further).push(connection);
                return Ok(near);
            }
        }
    }
}
