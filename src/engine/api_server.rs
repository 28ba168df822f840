//! Restarts an API server, waits for one, and changes kubeadm's ConfigMap through them.

use std::time::Duration;

use super::wait::{Try, poll};
use super::{Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::host::edit::Edit;
use crate::observe::{Fleet, KubeadmConfig};
use crate::plan::{ApiServerRestart, KubeadmConfigUpdate};
use crate::runtime::static_pod::ApiServer;

/// How long an API server may take to become ready. A task's `timeout` replaces it.
const READY: Duration = Duration::from_secs(120);

pub(super) async fn is_ready(fleet: &Fleet, host: &str, api_server: &ApiServer) -> bool {
    fleet.run_for_text(host, &api_server.readiness(), SCRIPT_DEADLINE).await.is_ok_and(|reply| !reply.trim().is_empty())
}

impl Worker<'_> {
    pub(super) async fn restart_api_server(&self, host: &str, restart: &ApiServerRestart) -> Result<(), Failure> {
        let manifest = restart.edit.as_ref().and_then(|edit| match edit {
            Edit::Write { content, .. } => Some(content.expose()),
            _ => None,
        });
        let script = restart.api_server.restart(manifest, self.step.timeout.unwrap_or(READY).as_secs());
        let hint = match manifest {
            Some(_) => "see `etcdform doctor`; the API servers after this one were not touched",
            None => "etcd's part is done; mend the API server, and run `etcdform apply`",
        };
        self.run(host, script, TRANSFER_DEADLINE).await.map(drop).map_err(|failure| failure.hint(hint))
    }

    /// An API server that has lost its only member takes a while to find it again.
    pub(super) async fn await_api_server(&self, host: &str, api_server: &ApiServer) -> Result<(), Failure> {
        poll(self.step.timeout.unwrap_or(READY), async || {
            if is_ready(self.fleet(), host, api_server).await {
                return Ok(Try::Done(()));
            }
            let failure = Failure::new(format!("the API server on {host} is not ready again"));
            Ok(Try::Again(failure.hint("mend it and run the command again; no further member was restarted")))
        })
        .await
    }

    pub(super) async fn update_kubeadm_config(&self, update: &KubeadmConfigUpdate) -> Result<(), Failure> {
        let Edit::Write { content, before: Some(before), .. } = &update.edit else { return Ok(()) };
        let (after, mut turns) = (content.expose(), update.api_servers.iter().cycle());
        let updated = poll(READY, async || {
            let Some((host, api_server)) = turns.next() else { return Err(Failure::new("no API server is known")) };
            let Err(failure) = self.run(host, api_server.write_kubeadm_config(before, after), SCRIPT_DEADLINE).await
            else {
                return Ok(Try::Done(()));
            };
            // The write may have been made although its reply was lost.
            match KubeadmConfig::read(self.fleet(), &update.api_servers).await {
                KubeadmConfig::Read(now) if now.configuration.text() == after => Ok(Try::Done(())),
                KubeadmConfig::Read(now) if now.configuration.text() != before => {
                    Err(Failure::new("it has changed since the plan was made"))
                }
                _ => Ok(Try::Again(failure)),
            }
        });
        updated.await.map_err(|failure| failure.within("kubeadm-config was not updated").hint("run the command again"))
    }
}
