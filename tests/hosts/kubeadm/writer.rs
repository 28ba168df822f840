//! Clients that create ConfigMaps through every API server, and never retry.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::{Certificate, Client, Identity};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::fixture::{ApiServerPod, Cluster};
use crate::lab::wait_until;

/// Short enough that a write nearly always meets a change of leader.
const PAUSE_BETWEEN_WRITES: Duration = Duration::from_millis(20);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// The name of what each request created, or why it failed.
type Log = Arc<Mutex<Vec<Result<String, String>>>>;

pub struct Writer<'a> {
    cluster: &'a Cluster,
    runtime: Runtime,
    logs: Vec<Log>,
}

impl<'a> Writer<'a> {
    /// Returns once each API server has answered.
    #[track_caller]
    pub fn start(cluster: &'a Cluster) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let run = time::OffsetDateTime::now_utc().unix_timestamp();
        let start = |server: &ApiServerPod| {
            let log = Log::default();
            runtime.spawn(write(client_of(server), server.url(), format!("w{run}-{}", server.host.name), log.clone()));
            log
        };
        let logs = cluster.api_servers().iter().map(start).collect();
        let writer = Self { cluster, runtime, logs };
        writer.wait_for_answers();
        writer
    }

    /// This also sees out any request that is stuck now.
    #[track_caller]
    fn wait_for_answers(&self) {
        for log in &self.logs {
            let before = log.lock().unwrap().len();
            wait_until("a request of the writer ends", || log.lock().unwrap().len() > before);
        }
    }

    /// Asserts that etcd holds all that was created, and returns the requests that failed.
    #[must_use]
    #[track_caller]
    pub fn finish(self) -> Vec<String> {
        self.wait_for_answers();
        drop(self.runtime);
        let keys = self.cluster.etcd(1).etcdctl("get --prefix --keys-only /registry/configmaps/default/");
        let stored: HashSet<_> = keys.lines().filter_map(|key| key.rsplit('/').next()).collect();
        let mut failures = Vec::new();
        for request in self.logs.iter().flat_map(|log| log.lock().unwrap().clone()) {
            match request {
                Ok(name) => assert!(stored.contains(name.as_str()), "the ConfigMap {name} is lost"),
                Err(failure) => failures.push(failure),
            }
        }
        failures
    }
}

fn client_of(server: &ApiServerPod) -> Client {
    let config: Value = serde_saphyr::from_str(&server.host.read("/etc/kubernetes/admin.conf")).unwrap();
    let pem = |field: &Value| BASE64_STANDARD.decode(field.as_str().unwrap()).unwrap();
    let (ca, user) =
        (pem(&config["clusters"][0]["cluster"]["certificate-authority-data"]), &config["users"][0]["user"]);
    let pair = [pem(&user["client-certificate-data"]), pem(&user["client-key-data"])].concat();
    Client::builder()
        .no_proxy()
        .tls_certs_only([Certificate::from_pem(&ca).unwrap()])
        .identity(Identity::from_pem(&pair).unwrap())
        .timeout(REQUEST_TIMEOUT)
        .build()
        .unwrap()
}

async fn write(client: Client, server: String, prefix: String, log: Log) {
    for count in 0_u32.. {
        let name = format!("{prefix}-{count}");
        let result = match create(&client, &server, &name).await {
            Ok(()) => Ok(name),
            Err(why) => Err(format!("{name} at {}: {why}", time::OffsetDateTime::now_utc().time())),
        };
        log.lock().unwrap().push(result);
        tokio::time::sleep(PAUSE_BETWEEN_WRITES).await;
    }
}

async fn create(client: &Client, server: &str, name: &str) -> Result<(), String> {
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}});
    let request = client.post(format!("{server}/api/v1/namespaces/default/configmaps"));
    let sent = request.header("content-type", "application/json").body(object.to_string()).send().await;
    let response = sent.map_err(|error| format!("{error:?}"))?;
    // The connection is only kept once the body has been read.
    let (status, body) = (response.status(), response.text().await.map_err(|error| format!("{error:?}"))?);
    if status.is_success() { Ok(()) } else { Err(format!("{status} {body}")) }
}
