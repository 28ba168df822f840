//! What etcd tells only over plain HTTP.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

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

/// The beginning of the body of a plain HTTP reply, or all of the metrics.
pub async fn get<S: AsyncRead + AsyncWrite + Unpin>(stream: S, tls: Option<&Tls>, path: &str) -> Result<String, Error> {
    let request = format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n");
    exchange(stream, tls, request.as_bytes(), path == METRICS_PAGE).await
}

async fn exchange<S>(stream: S, tls: Option<&Tls>, request: &[u8], is_long: bool) -> Result<String, Error>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let exchange = async {
        let mut stream = super::tls::open(stream, tls, "http/1.1").await?;
        stream.write_all(request).await?;
        stream.flush().await?;
        let (mut reply, mut stream) = (Vec::new(), stream.take(if is_long { 16 << 20 } else { 4096 }));
        while is_long || !is_whole(&String::from_utf8_lossy(&reply)) {
            match stream.read_buf(&mut reply).await {
                // A close without TLS's own farewell is an error here, yet the reply is whole.
                Err(error) if reply.is_empty() => return Err(error),
                Ok(0) | Err(_) => break,
                Ok(_) => {}
            }
        }
        Ok(reply)
    };
    let reply = tokio::time::timeout(DEADLINE, exchange).await.map_err(|_| Error::silence(DEADLINE))?;
    let reply = String::from_utf8_lossy(&reply.map_err(|error| Error::transport(&error))?).into_owned();
    Ok(reply.split_once("\r\n\r\n").map(|(_, body)| body.to_owned()).unwrap_or_default())
}

/// The peer port closes a connection only seconds after its reply.
fn is_whole(reply: &str) -> bool {
    let Some((head, body)) = reply.split_once("\r\n\r\n") else { return false };
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    head.contains(" 204 No Content") || length.is_some_and(|length| body.len() >= length)
}
