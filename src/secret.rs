//! Text that must not reach a plan, a log or JSON.

use std::fmt;

use secrecy::{ExposeSecret, SecretString};

/// Has no `Display` or `Serialize`, and its `Debug` hides the value. Its memory is wiped when it is dropped.
#[derive(Clone)]
pub struct Secret(SecretString);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into().into())
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl Eq for Secret {}

impl std::hash::Hash for Secret {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.expose().hash(state);
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// The values that came from a vault.
#[derive(Clone, Debug, Default)]
pub struct Secrets(Vec<Secret>);

impl Secrets {
    pub fn add(&mut self, value: &str) {
        if !value.is_empty() && !self.0.iter().any(|known| known.expose() == value) {
            self.0.push(Secret::new(value));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, others: &Self) {
        others.0.iter().for_each(|secret| self.add(secret.expose()));
    }

    /// Whether the text is one of them, or holds one that is too long to be there by chance.
    pub fn are_in(&self, text: &str) -> bool {
        const TELLING: usize = 6;
        self.0
            .iter()
            .map(Secret::expose)
            .any(|secret| secret == text || secret.len() >= TELLING && text.contains(secret))
    }

    /// The text without the lines that hold any of them, or any line of one.
    pub fn mask(&self, text: &str) -> String {
        let mut parts = Self::default();
        self.0.iter().flat_map(|secret| secret.expose().lines()).for_each(|line| parts.add(line.trim()));
        let is_secret = |line: &str| {
            parts.are_in(line.trim()) || line.split([' ', '=', ':', '"', '\'']).any(|word| parts.are_in(word))
        };
        text.split('\n').map(|line| if is_secret(line) { HIDDEN } else { line }).collect::<Vec<_>>().join("\n")
    }

    /// Whether a setting that the inventory gives must not be shown.
    pub fn hide(&self, name: &str, value: &str) -> bool {
        let upper = name.to_uppercase();
        let is_telling =
            ["PASSWORD", "PASSWD", "SECRET", "TOKEN", "CREDENTIAL"].iter().any(|word| upper.contains(word))
                || upper.ends_with("_KEY") && !value.starts_with('/');
        // A proxy needs no scheme, and etcd takes a user as `name:password`.
        let has_login = value.split_once("://").is_some_and(|(_, rest)| rest.contains('@'))
            || upper.ends_with("_PROXY") && value.contains('@')
            || upper.ends_with("_USER") && value.contains(':');
        is_telling || has_login || self.are_in(value)
    }

    /// Whether a setting must be kept from other users. etcd's own settings about tokens hold none.
    pub fn is_confidential(&self, name: &str, value: &str) -> bool {
        let is_etcds = name.starts_with("ETCD_") && name.contains("_TOKEN");
        self.hide(if is_etcds { "" } else { name }, value)
    }

    /// As `hide`, for a value that is found on a host. It may have come from a vault that no longer holds it, so it is
    /// shown only if it is one of etcd's own kinds of value.
    pub fn hide_found(&self, name: &str, value: &str) -> bool {
        const PLAIN: [&str; 14] = [
            "_URLS", "_FILE", "_DIR", "_NAME", "_LEVEL", "_METRICS", "_SUITES", "_GATES", "_LOGGER", "_MODE", "_STATE",
            "_CLUSTER", "_ADDRESS", "_OUTPUTS",
        ];
        let is_figure = ["true", "false"].contains(&value)
            || value.starts_with(|c: char| c.is_ascii_digit()) && value.chars().all(|c| "0123456789.hmns".contains(c));
        let is_for_etcdctl = ["ETCDCTL_ENDPOINTS", "ETCDCTL_CACERT", "ETCDCTL_CERT", "ETCDCTL_KEY"].contains(&name);
        let is_plain = is_for_etcdctl || is_figure || PLAIN.iter().any(|ending| name.ends_with(ending));
        self.hide(name, value) || !(name.starts_with("ETCD") && is_plain)
    }
}

/// Stands for a value that must not be shown.
pub const HIDDEN: &str = "<hidden>";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_hidden_with_or_without_a_scheme() {
        let hides = |name, value| Secrets::default().hide(name, value);
        assert!(hides("HTTPS_PROXY", "http://me:pw@proxy:3128") && hides("https_proxy", "me:pw@proxy:3128"));
        assert!(hides("ETCD_DISCOVERY_USER", "me:pw"));
        assert!(!hides("HTTPS_PROXY", "proxy:3128") && !hides("ETCD_DISCOVERY_USER", "me"));
    }

    #[test]
    fn a_commands_output_loses_each_line_with_a_secret_however_short_or_long() {
        let mut secrets = Secrets::default();
        ["pw", "first line\nsecond line"].into_iter().for_each(|secret| secrets.add(secret));
        assert_eq!(secrets.mask("upward\nkey=pw\n> second line <\nend\n"), "upward\n<hidden>\n<hidden>\nend\n");
    }
}
