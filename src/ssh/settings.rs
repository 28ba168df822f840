//! Everything needed to log in to one host: the inventory's word first, then ssh_config's, then ansible.cfg's.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use russh::MethodKind;

use super::arguments::{Arguments, Setting};
use super::config_file::{self, expand_home};
use super::dialer::Options;
use super::error::Error;
use crate::secret::Secret;
use crate::spec::SshTarget;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A proxy command has a login of its own to do first.
const PROXY_COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_KEYS: [&str; 3] = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"];

#[derive(Clone, Debug)]
pub struct Settings {
    pub hostname: String,
    pub port: u16,
    pub user: String,
    pub route: Route,
    pub connect_timeout: Duration,
    pub host_keys: HostKeys,
    pub credentials: Credentials,
}

#[derive(Clone, Debug)]
pub enum Route {
    Direct {
        family: Family,
        source: Option<IpAddr>,
    },
    Jump(Box<SshTarget>),
    /// `template` is the command before its tokens are filled in, which hosts behind one gateway share.
    Command {
        command: String,
        template: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Any,
    V4,
    V6,
}

#[derive(Clone, Debug)]
pub struct HostKeys {
    /// The name in known_hosts and in the host's certificate.
    pub name: String,
    pub port: u16,
    /// Where a newly trusted key is written.
    pub own_file: Option<PathBuf>,
    pub files: Vec<PathBuf>,
    pub revoked_file: Option<PathBuf>,
    pub hash_names: bool,
    pub unknown: UnknownPolicy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnknownPolicy {
    Ask,
    Accept,
    Refuse,
}

#[derive(Clone, Debug)]
pub struct Credentials {
    /// In order of preference.
    pub methods: Vec<MethodKind>,
    /// Named by the inventory or ssh_config, and so tried before the agent's keys.
    pub key_files: Vec<PathBuf>,
    pub default_key_files: Vec<PathBuf>,
    pub certificate_files: Vec<PathBuf>,
    pub identities_only: bool,
    pub agent: Option<PathBuf>,
    pub password: Option<Secret>,
    /// `BatchMode`: ask nothing.
    pub batch: bool,
    pub uses_pkcs11: bool,
}

impl Settings {
    pub async fn resolve(target: &SshTarget, options: &Options) -> Result<Self, Error> {
        let mut words = Vec::new();
        words.extend(target.port.map(|port| format!("-p{port}")));
        words.extend(target.user.iter().flat_map(|user| ["-l".to_owned(), user.clone()]));
        words.extend(target.args.iter().cloned());
        let config = Config(config_file::settings_for(unbracketed(&target.host), &words).await?);
        Self::from_config(target, options, &config)
    }

    /// `HOST:PORT`, for messages.
    pub fn address(&self) -> String {
        address(&self.hostname, self.port)
    }

    fn from_config(target: &SshTarget, options: &Options, config: &Config) -> Result<Self, Error> {
        let alias = unbracketed(&target.host);
        let configured = config.get("user").map(str::to_owned);
        // `ssh -G` prints the local user where nothing names one, and does not mark it.
        let is_unnamed = || target.user.is_none() && (configured.is_none() || configured == local_user());
        let fallback = options.fallbacks.user.clone().filter(|_| is_unnamed());
        let user = fallback.or(configured).or_else(local_user).ok_or_else(|| {
            Error::unsupported("cannot tell which user to log in as").hint("set ansible_user, or pass --user")
        })?;
        let hostname = config.get("hostname").map_or_else(|| alias.to_owned(), |name| name.replace("%h", alias));
        let port = config.parsed("port")?.unwrap_or(22);
        let key_name = config.get("hostkeyalias").unwrap_or(&hostname);
        let tokens = Tokens { alias, hostname: &hostname, key_name, port, user: &user };
        let route = route(target, config, &tokens)?;
        let connect_timeout = match (config.parsed::<u32>("connecttimeout")?, &route) {
            (Some(seconds @ 1..), _) => Duration::from_secs(seconds.into()),
            (_, Route::Command { .. }) => {
                PROXY_COMMAND_TIMEOUT.max(options.fallbacks.connect_timeout.unwrap_or_default())
            }
            _ => options.fallbacks.connect_timeout.unwrap_or(CONNECT_TIMEOUT),
        };
        let host_keys = host_keys(target, options, config, &tokens);
        let mut credentials = credentials(target, config, &tokens)?;
        if credentials.key_files.is_empty() {
            credentials.key_files.extend(options.fallbacks.private_key.clone());
        }
        Ok(Self { hostname, port, user, route, connect_timeout, host_keys, credentials })
    }
}

pub fn address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

fn local_user() -> Option<String> {
    ["USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok()).or_else(|| {
        let output = std::process::Command::new("id").arg("-un").output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    })
}

struct Config(Vec<Setting>);

impl Config {
    fn all<'a>(&'a self, keyword: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(known, _)| known == keyword).map(|(_, value)| value.as_str())
    }

    /// The first value, unless it is `none`.
    fn get<'a>(&'a self, keyword: &'a str) -> Option<&'a str> {
        self.all(keyword).next().filter(|value| !value.eq_ignore_ascii_case("none"))
    }

    fn is(&self, keyword: &str, values: &[&str]) -> bool {
        self.get(keyword).is_some_and(|value| values.contains(&value.to_ascii_lowercase().as_str()))
    }

    fn is_on(&self, keyword: &str) -> bool {
        self.is(keyword, &["yes", "true"])
    }

    fn is_off(&self, keyword: &str) -> bool {
        self.is(keyword, &["no", "false", "off"])
    }

    fn parsed<T: std::str::FromStr>(&self, keyword: &str) -> Result<Option<T>, Error> {
        let bad = |value| Error::unsupported(format!("`{value}` is not a usable value for the SSH setting {keyword}"));
        self.get(keyword).map(|value| value.parse().map_err(|_| bad(value))).transpose()
    }
}

/// What `%h` and its like stand for.
struct Tokens<'a> {
    alias: &'a str,
    hostname: &'a str,
    key_name: &'a str,
    port: u16,
    user: &'a str,
}

impl Tokens<'_> {
    fn value(&self, token: char) -> Option<String> {
        match token {
            '%' => Some("%".into()),
            'd' => std::env::home_dir().map(|home| home.display().to_string()),
            'h' => Some(self.hostname.into()),
            'k' => Some(self.key_name.into()),
            'n' => Some(self.alias.into()),
            'p' => Some(self.port.to_string()),
            'r' => Some(self.user.into()),
            'u' => local_user(),
            _ => None,
        }
    }

    /// Also gives the values that it put in.
    fn expand(&self, text: &str) -> (String, Vec<String>) {
        let (mut expanded, mut used) = (String::new(), Vec::new());
        let mut chars = text.chars().peekable();
        while let Some(c) = chars.next() {
            match chars.peek().filter(|_| c == '%').and_then(|token| self.value(*token)) {
                Some(value) => {
                    chars.next();
                    expanded.push_str(&value);
                    used.push(value);
                }
                None => expanded.push(c),
            }
        }
        (expanded, used)
    }

    fn path(&self, text: &str) -> PathBuf {
        let (text, _) = self.expand(text);
        let mut parts = text.split("${");
        let mut path = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (name, rest) = part.split_once('}').unwrap_or(("", part));
            path.extend([&std::env::var(name).unwrap_or_default(), rest]);
        }
        expand_home(&path)
    }

    /// `ssh -G` joins paths with spaces, so one path with a space is told from several by looking.
    fn paths(&self, text: &str) -> Vec<PathBuf> {
        let whole = self.path(text);
        let mut words = text.split_whitespace();
        if whole.exists() || !words.all(|word| word.starts_with(['/', '~', '%']) || Path::new(word).exists()) {
            return vec![whole];
        }
        text.split_whitespace().map(|word| self.path(word)).collect()
    }

    fn command(&self, template: &str) -> Result<String, Error> {
        let (command, used) = self.expand(template);
        let is_plain = |value: &str| {
            !value.starts_with('-') && value.chars().all(|c| c.is_alphanumeric() || "%+,-./:=@_".contains(c))
        };
        match used.iter().find(|value| !is_plain(value)) {
            Some(value) => Err(Error::unsupported(format!("{value:?} is not safe to put in a ProxyCommand"))),
            None => Ok(command),
        }
    }
}

fn route(target: &SshTarget, config: &Config, tokens: &Tokens) -> Result<Route, Error> {
    let arguments = Arguments::parse(&target.args)?;
    if let Some(bastion) = &target.bastion
        && !arguments.sets("proxyjump")
        && !arguments.sets("proxycommand")
    {
        return Ok(Route::Jump(bastion.clone()));
    }
    let proxy = config.0.iter().find(|(keyword, _)| keyword == "proxyjump" || keyword == "proxycommand");
    match proxy.filter(|(_, value)| !value.eq_ignore_ascii_case("none")) {
        Some((keyword, hops)) if keyword == "proxyjump" => {
            Ok(Route::Jump(Box::new(last_hop(&tokens.expand(hops).0, arguments.config_file)?)))
        }
        Some(_) if config.is_on("proxyusefdpass") => {
            Err(Error::unsupported("ProxyUseFdpass is not supported").hint("use a ProxyCommand that relays the data"))
        }
        Some((_, template)) => Ok(Route::Command { command: tokens.command(template)?, template: template.clone() }),
        None if config.get("bindinterface").is_some() => {
            Err(Error::unsupported("BindInterface is not supported").hint("set BindAddress to the interface's address"))
        }
        None => {
            let family = match config.get("addressfamily") {
                Some("inet") => Family::V4,
                Some("inet6") => Family::V6,
                _ => Family::Any,
            };
            Ok(Route::Direct { family, source: config.parsed("bindaddress")? })
        }
    }
}

/// The last of ProxyJump's `[USER@]HOST[:PORT],...`, reached through the others. As with `ssh`, it inherits only `-F`.
fn last_hop(hops: &str, config_file: Option<String>) -> Result<SshTarget, Error> {
    let (earlier, hop) = hops.rsplit_once(',').map_or((None, hops), |(earlier, hop)| (Some(earlier), hop));
    let hop = hop.strip_prefix("ssh://").unwrap_or(hop);
    let (user, place) = hop.rsplit_once('@').map_or((None, hop), |(user, place)| (Some(user.to_owned()), place));
    let (host, port) = match place.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (host, Some(port.parse().map_err(|_| Error::unsupported(format!("bad port in ProxyJump `{hops}`")))?))
        }
        _ => (place, None),
    };
    let args = [config_file.map(|file| format!("-F{file}")), earlier.map(|hops| format!("-J{hops}"))];
    let args = args.into_iter().flatten().collect();
    Ok(SshTarget { host: unbracketed(host).to_owned(), port, user, args, ..SshTarget::default() })
}

fn host_keys(target: &SshTarget, options: &Options, config: &Config, tokens: &Tokens) -> HostKeys {
    let files = |keyword, default| match config.all(keyword).next().unwrap_or(default) {
        "none" => Vec::new(),
        paths => tokens.paths(paths),
    };
    let own = match &options.known_hosts {
        Some(file) => vec![file.clone()],
        None => files("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2"),
    };
    let lenient = config.is_off("stricthostkeychecking") || config.is("stricthostkeychecking", &["accept-new"]);
    let unknown = if lenient || options.accept_new_host_keys || target.host_key_checking == Some(false) {
        UnknownPolicy::Accept
    } else if config.is_on("stricthostkeychecking") || config.is_on("batchmode") {
        UnknownPolicy::Refuse
    } else {
        UnknownPolicy::Ask
    };
    HostKeys {
        name: tokens.key_name.to_lowercase(),
        port: if config.get("hostkeyalias").is_some() { 22 } else { tokens.port },
        own_file: own.first().cloned(),
        files: [own, files("globalknownhostsfile", "/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2")].concat(),
        revoked_file: config.get("revokedhostkeys").map(|file| tokens.path(file)),
        hash_names: config.is_on("hashknownhosts"),
        unknown,
    }
}

fn credentials(target: &SshTarget, config: &Config, tokens: &Tokens) -> Result<Credentials, Error> {
    let listed: Vec<_> = config.all("identityfile").collect();
    // `ssh -G` prints its built-in list when nothing is configured, and does not mark it.
    let built_in =
        listed.is_empty() || ["~/.ssh/id_ed25519_sk"].iter().chain(&DEFAULT_KEYS).all(|key| listed.contains(key));
    let configured = listed.iter().filter(|file| !built_in && **file != "none").map(|file| tokens.path(file));
    let own_key = target.private_key.as_ref().map(|file| file.to_str().map_or_else(|| file.clone(), expand_home));
    let defaults = DEFAULT_KEYS.iter().filter(|_| built_in && own_key.is_none()).map(|file| expand_home(file));
    let agent = match config.all("identityagent").next().unwrap_or("SSH_AUTH_SOCK") {
        "none" => None,
        "SSH_AUTH_SOCK" => std::env::var_os("SSH_AUTH_SOCK").map(PathBuf::from),
        socket => match socket.strip_prefix('$').filter(|name| !name.starts_with('{')) {
            Some(name) => std::env::var_os(name).map(PathBuf::from),
            None => Some(tokens.path(socket)),
        },
    };
    Ok(Credentials {
        methods: methods(config)?,
        default_key_files: defaults.filter(|file| file.exists()).collect(),
        key_files: own_key.into_iter().chain(configured).collect(),
        certificate_files: config.all("certificatefile").map(|file| tokens.path(file)).collect(),
        identities_only: config.is_on("identitiesonly"),
        agent: agent.filter(|socket| !socket.as_os_str().is_empty()),
        password: target.password.clone(),
        batch: config.is_on("batchmode"),
        uses_pkcs11: config.get("pkcs11provider").is_some(),
    })
}

fn methods(config: &Config) -> Result<Vec<MethodKind>, Error> {
    let preferred = config.get("preferredauthentications").unwrap_or("publickey,password,keyboard-interactive");
    let usable = |name| match name {
        "publickey" if !config.is_off("pubkeyauthentication") => Some(MethodKind::PublicKey),
        "password" if !config.is_off("passwordauthentication") => Some(MethodKind::Password),
        "keyboard-interactive" if !config.is_off("kbdinteractiveauthentication") => {
            Some(MethodKind::KeyboardInteractive)
        }
        _ => None,
    };
    let methods: Vec<_> = preferred.split(',').filter_map(usable).collect();
    if methods.is_empty() {
        return Err(Error::unsupported(format!("cannot log in with PreferredAuthentications `{preferred}`"))
            .detail("GSSAPI (Kerberos) and host-based logins are not supported")
            .hint("allow publickey, password or keyboard-interactive"));
    }
    Ok(methods)
}

#[cfg(test)]
mod tests {
    use super::super::arguments::setting;
    use super::super::dialer::Fallbacks;
    use super::*;
    use crate::diagnostic::Place;
    use crate::spec::Retries;

    fn settings(target: &SshTarget, lines: &str) -> Result<Settings, Error> {
        with_fallbacks(target, &format!("{lines}\nuser ops"), Fallbacks::default())
    }

    fn with_fallbacks(target: &SshTarget, lines: &str, fallbacks: Fallbacks) -> Result<Settings, Error> {
        let retries = Retries { count: 0, delay: Duration::ZERO };
        let options = Options {
            known_hosts: None,
            accept_new_host_keys: false,
            sudo_password: None,
            retries,
            fallbacks,
            patience: Default::default(),
        };
        Settings::from_config(target, &options, &Config(lines.lines().filter_map(setting).collect()))
    }

    fn host(name: &str) -> SshTarget {
        SshTarget { host: name.into(), ..SshTarget::default() }
    }

    #[test]
    fn jump_hosts_are_reached_from_the_last_one_back() {
        let hop = last_hop("a,me@b:23,x@y@[::1]:24", Some("conf".into())).unwrap();
        assert_eq!((hop.user.as_deref(), hop.host.as_str(), hop.port), (Some("x@y"), "::1", Some(24)));
        assert_eq!(hop.args, ["-Fconf", "-Ja,me@b:23"]);
        assert_eq!(last_hop("[::1]", None).unwrap(), host("::1"));
    }

    #[test]
    fn the_bastion_group_beats_ssh_config_but_not_the_inventorys_own_proxy() {
        let mut target = SshTarget { bastion: Some(Box::new(host("gate"))), ..host("cp1") };
        let jump = |target: &SshTarget| match settings(target, "proxyjump other").unwrap().route {
            Route::Jump(hop) => hop.host,
            route => panic!("{route:?}"),
        };
        assert_eq!(jump(&target), "gate");
        target.args = vec!["-Jother".into()];
        assert_eq!(jump(&target), "other");
    }

    #[test]
    fn a_host_name_stays_text_in_a_proxy_command() {
        let lines = "proxycommand nc %h %p %r 100%%";
        let route = settings(&host("cp1"), lines).unwrap().route;
        assert!(matches!(route, Route::Command { command, .. } if command == "nc cp1 22 ops 100%"));
        assert!(settings(&host("cp1;true"), lines).unwrap_err().to_string().contains("not safe"));
    }

    #[test]
    fn the_inventorys_key_comes_before_those_of_ssh_config() {
        let target = SshTarget { private_key: Some("/own".into()), ..host("cp1") };
        let credentials = settings(&target, "identityfile /keys/%r@%h").unwrap().credentials;
        assert_eq!(credentials.key_files, ["/own", "/keys/ops@cp1"].map(PathBuf::from));
    }

    #[test]
    fn what_is_not_supported_is_refused_by_name() {
        for (lines, named) in [
            ("preferredauthentications gssapi-with-mic", "GSSAPI"),
            ("proxycommand nc\nproxyusefdpass yes", "ProxyUseFdpass"),
            ("bindinterface eth0", "BindInterface"),
            ("port http", "port"),
        ] {
            assert!(settings(&host("cp1"), lines).unwrap_err().to_string().contains(named), "{lines}");
        }
    }

    #[test]
    fn ansible_cfg_fills_only_gaps_and_never_trusts_a_key() {
        let fallbacks = Fallbacks {
            user: Some("deploy".into()),
            private_key: Some("/cfg".into()),
            connect_timeout: Some(Duration::from_secs(9)),
            skips_host_keys: Some(Place { file: "ansible.cfg".into(), line: None }),
        };
        let read = |target: &SshTarget, lines: &str| {
            let settings = with_fallbacks(target, lines, fallbacks.clone()).unwrap();
            assert_eq!(settings.host_keys.unknown, UnknownPolicy::Ask);
            (settings.user, settings.credentials.key_files, settings.connect_timeout.as_secs())
        };
        let local = local_user().unwrap();
        assert_eq!(read(&host("cp1"), &format!("user {local}")), ("deploy".into(), vec!["/cfg".into()], 9));
        let configured = "user configured\nidentityfile /key\nconnecttimeout 3";
        assert_eq!(read(&host("cp1"), configured), ("configured".into(), vec!["/key".into()], 3));
        let named = SshTarget { user: Some(local.clone()), private_key: Some("/own".into()), ..host("cp1") };
        assert_eq!(read(&named, &format!("user {local}")), (local, vec!["/own".into()], 9));
    }
}
