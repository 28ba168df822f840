//! Where a member listens or is reached, and whether it speaks TLS there.

use std::fmt;
use std::net::IpAddr;

use crate::env_file;
use crate::spec::https_url;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Url {
    pub host: String,
    pub port: u16,
    pub is_tls: bool,
}

impl Url {
    /// `None` for anything but HTTP and HTTPS, such as a Unix socket.
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, _) = text.trim().split_once("://").filter(|(scheme, _)| ["http", "https"].contains(scheme))?;
        env_file::address(text).map(|(host, port)| Self { host, port, is_tls: scheme == "https" })
    }

    /// As etcd's settings list them, with commas.
    pub fn list(text: &str) -> Vec<Self> {
        text.split(',').filter_map(Self::parse).collect()
    }

    pub fn address(&self) -> (String, u16) {
        (self.host.clone(), self.port)
    }

    pub fn with_tls(&self, is_tls: bool) -> Self {
        Self { is_tls, ..self.clone() }
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }

    /// The same listener by way of 127.0.0.1, if it accepts connections there.
    pub fn on_loopback(&self) -> Option<Self> {
        let covers = ["127.0.0.1", "localhost", "0.0.0.0", "::"].contains(&self.host.as_str());
        covers.then(|| Self { host: "127.0.0.1".into(), ..self.clone() })
    }

    /// The one by which a host best reaches its own member: with TLS if there is one, and then on loopback.
    pub fn nearest(listeners: &[Self]) -> Option<Self> {
        let best = listeners.iter().min_by_key(|url| (!url.is_tls, url.on_loopback().is_none()))?;
        Some(best.on_loopback().unwrap_or_else(|| best.clone()))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = https_url(&self.host, self.port);
        f.write_str(&if self.is_tls { url } else { url.replacen("https", "http", 1) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_reaches_its_member_with_tls_where_it_can() {
        let nearest = |listeners| Url::nearest(&Url::list(listeners)).map(|url| url.to_string());
        assert_eq!(nearest("http://127.0.0.1:1,https://[fd00::1]:2").unwrap(), "https://[fd00::1]:2");
        assert_eq!(nearest("http://192.0.2.1:1, http://localhost:2/").unwrap(), "http://127.0.0.1:2");
        assert_eq!(nearest("unix://localhost:1"), None);
    }
}
