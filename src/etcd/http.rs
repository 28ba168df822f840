//! What etcd tells only over plain HTTP.

use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::client::conn::http1::handshake;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::grpc::DEADLINE;
use super::{Error, Tls};
use crate::version::Version;

pub const VERSION_PAGE: &str = "/version";
pub const METRICS_PAGE: &str = "/metrics";
pub const V2_KEYS_PAGE: &str = "/v2/keys/";

/// The version that the cluster as a whole has agreed on. Before 3.6 only plain HTTP reports it.
pub fn cluster_version(page: &str) -> Result<Version, Error> {
    let body = serde_json::from_str::<serde_json::Value>(page).ok();
    body.and_then(|body| body.get("etcdcluster")?.as_str()?.parse().ok())
        .ok_or(Error::Unavailable("the cluster has not settled on a version".into()))
}

/// Fails while the v2 API is off.
pub fn has_v2_keys(page: &str) -> Result<bool, Error> {
    let listing = page.strip_prefix(r#"{"action":"get""#).ok_or(Error::Unavailable("no v2 listing".into()))?;
    Ok(listing.contains(r#""nodes":[{"#))
}

/// The body of the reply, whatever its status.
pub async fn get<S>(stream: S, tls: Option<&Tls>, path: &str) -> Result<String, Error>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    const MOST_BYTES: usize = 16 << 20;
    let exchange = async {
        let (mut sender, connection) =
            handshake(TokioIo::new(super::tls::open(stream, tls, "http/1.1").await?)).await?;
        // It ends once `sender` and the reply are dropped.
        tokio::spawn(connection);
        let reply = sender.send_request(Request::get(path).header(HOST, "localhost").body(String::new())?).await?;
        Limited::new(reply.into_body(), MOST_BYTES).collect().await
    };
    let body = tokio::time::timeout(DEADLINE, exchange).await.map_err(|_| Error::silence(DEADLINE))?;
    Ok(String::from_utf8_lossy(&body.map_err(|error| Error::transport(&*error))?.to_bytes()).into_owned())
}
