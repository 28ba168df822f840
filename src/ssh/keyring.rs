//! The keys to offer a host, from files and the agent, and the order to offer them in.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::{Algorithm, Certificate, PrivateKey, PublicKey};
use tokio::net::UnixStream;
use tokio::sync::OnceCell;

use super::locked;
use super::questions::Questions;
use super::settings::Credentials;

const PASSPHRASE_TRIES: usize = 3;
const AGENT_DEADLINE: Duration = Duration::from_secs(10);

pub type Agent = AgentClient<UnixStream>;

/// Reads and unlocks each key file once, however many hosts use it.
#[derive(Default)]
pub struct Keyring {
    files: Mutex<HashMap<PathBuf, Result<Arc<KeyFile>, String>>>,
}

pub struct KeyFile {
    pub path: PathBuf,
    /// Empty when only the agent can use this key.
    text: String,
    public: Option<PublicKey>,
    private: OnceCell<Option<Arc<PrivateKey>>>,
}

#[derive(Clone)]
pub struct Identity {
    /// `None` for an encrypted PEM file with no `.pub` beside it.
    pub public: Option<PublicKey>,
    pub certificate: Option<Certificate>,
    pub holder: Holder,
    pub name: String,
}

#[derive(Clone)]
pub enum Holder {
    File(Arc<KeyFile>),
    Agent,
}

#[derive(Default)]
pub struct Offer {
    pub identities: Vec<Identity>,
    pub agent: Option<Agent>,
    /// Why a key is left out, to show if the login fails.
    pub notes: Vec<String>,
}

impl Keyring {
    pub async fn offer(&self, credentials: &Credentials, can_ask: bool) -> Offer {
        let mut offer = Offer::default();
        let mut held = Vec::new();
        if let Some(socket) = &credentials.agent {
            match tokio::time::timeout(AGENT_DEADLINE, list_agent(socket)).await {
                Ok(Ok((agent, identities))) => (offer.agent, held) = (Some(agent), identities),
                Ok(Err(error)) => offer.notes.push(format!("the agent at {}: {error}", socket.display())),
                Err(_) => offer.notes.push(format!("the agent at {} does not answer", socket.display())),
            }
        }
        let mut certificates: Vec<_> = held.iter().filter_map(|identity| identity.certificate.clone()).collect();
        for path in &credentials.certificate_files {
            match russh::keys::load_openssh_certificate(path) {
                Ok(certificate) => certificates.push(certificate),
                Err(error) => offer.notes.push(format!("{}: {error}", path.display())),
            }
        }
        let mut from_files = |paths: &[PathBuf]| {
            let mut identities = Vec::new();
            for path in paths {
                // `-i` may name a certificate, whose key is then another `-i` or in the agent.
                if let Ok(certificate) = russh::keys::load_openssh_certificate(path) {
                    certificates.push(certificate);
                    continue;
                }
                certificates.extend(russh::keys::load_openssh_certificate(beside(path, "-cert.pub")));
                match self.identity(path, &held, can_ask) {
                    Ok(identity) => identities.push(identity),
                    Err(why) => offer.notes.push(format!("{}: {why}", path.display())),
                }
            }
            identities
        };
        let (named, defaults) = (from_files(&credentials.key_files), from_files(&credentials.default_key_files));
        held.retain(|_| !credentials.identities_only);
        for identity in named.into_iter().chain(held).chain(defaults) {
            for certificate in certificates.iter().filter(|certificate| identity.owns(certificate)) {
                let name = format!("{} with its certificate", identity.name);
                offer.add(Identity { certificate: Some(certificate.clone()), name, ..identity.clone() });
            }
            offer.add(identity);
        }
        if credentials.uses_pkcs11 {
            offer.notes.push("PKCS11Provider is not supported: add the token to the agent with `ssh-add -s`".into());
        }
        offer
    }

    fn identity(&self, path: &Path, held: &[Identity], can_ask: bool) -> Result<Identity, String> {
        let file = locked(&self.files).entry(path.to_owned()).or_insert_with(|| KeyFile::read(path)).clone()?;
        let identity = Identity {
            public: file.public.clone(),
            certificate: None,
            holder: Holder::File(file.clone()),
            name: path.display().to_string(),
        };
        if file.is_open() {
            Ok(identity)
        } else if held.iter().any(|other| other.same_as(&identity)) {
            Ok(Identity { holder: Holder::Agent, ..identity })
        } else if file.text.is_empty() {
            Err("a security key (FIDO) or a public key works only through the agent: run `ssh-add`".into())
        } else if can_ask {
            Ok(identity)
        } else {
            Err("it is encrypted and there is no terminal to ask at: add it to the agent with `ssh-add`".into())
        }
    }
}

impl Offer {
    fn add(&mut self, identity: Identity) {
        if !self.identities.iter().any(|other| other.same_as(&identity)) {
            self.identities.push(identity);
        }
    }
}

impl Identity {
    fn owns(&self, certificate: &Certificate) -> bool {
        self.certificate.is_none() && self.public.as_ref().is_some_and(|key| key.key_data() == certificate.public_key())
    }

    fn same_as(&self, other: &Self) -> bool {
        self.public.as_ref().zip(other.public.as_ref()).is_some_and(|(own, other)| own.key_data() == other.key_data())
            && self.certificate.as_ref().map(Certificate::nonce) == other.certificate.as_ref().map(Certificate::nonce)
    }
}

async fn list_agent(socket: &Path) -> Result<(Agent, Vec<Identity>), russh::keys::Error> {
    let mut agent = AgentClient::connect_uds(socket).await?;
    let identities = agent.request_identities().await?.into_iter().map(|identity| Identity {
        public: Some(identity.public_key().into_owned()),
        name: format!("the agent's {:?}", identity.comment()),
        certificate: match identity {
            AgentIdentity::Certificate { certificate, .. } => Some(certificate),
            AgentIdentity::PublicKey { .. } => None,
        },
        holder: Holder::Agent,
    });
    Ok((agent, identities.collect()))
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

impl KeyFile {
    fn read(path: &Path) -> Result<Arc<Self>, String> {
        // With only the public half on disk, the agent may hold the other.
        let bytes = std::fs::read(path).or_else(|error| std::fs::read(beside(path, ".pub")).map_err(|_| error));
        let bytes = bytes.map_err(|error| format!("cannot read it: {error}"))?;
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}').trim().lines().map(str::trim).collect::<Vec<_>>().join("\n");
        let file = |text, public, private| Ok(Arc::new(Self { path: path.to_owned(), text, public, private }));
        let envelope = PrivateKey::from_openssh(&text).ok();
        let public = envelope.as_ref().map(|key| key.public_key().clone());
        if let Some(key) = public.clone().filter(needs_hardware).or_else(|| PublicKey::from_openssh(&text).ok()) {
            return file(String::new(), Some(key), OnceCell::new());
        }
        let encrypted = envelope.is_some_and(|key| key.is_encrypted())
            || ["ENCRYPTED", "Encryption: aes"].iter().any(|sign| text.contains(sign));
        match russh::keys::decode_secret_key(&text, None) {
            Ok(key) => file(text, Some(key.public_key().clone()), OnceCell::from(Some(Arc::new(key)))),
            Err(_) if encrypted => {
                file(text, public.or_else(|| russh::keys::load_public_key(beside(path, ".pub")).ok()), OnceCell::new())
            }
            Err(error) => Err(format!("it is not a private key that can be used: {error}")),
        }
    }

    /// True when the key can sign without a question.
    pub fn is_open(&self) -> bool {
        self.private.get().is_some_and(Option::is_some)
    }

    pub async fn unlock(&self, questions: &Questions) -> Option<Arc<PrivateKey>> {
        let ask = async || {
            for _ in 0..PASSPHRASE_TRIES {
                let passphrase = questions.secret(format!("Passphrase for {}", self.path.display())).await;
                let passphrase = passphrase.filter(|passphrase| !passphrase.expose().is_empty())?;
                let text = self.text.clone();
                let decode = move || russh::keys::decode_secret_key(&text, Some(passphrase.expose()));
                if let Ok(Ok(key)) = tokio::task::spawn_blocking(decode).await {
                    return Some(Arc::new(key));
                }
            }
            None
        };
        self.private.get_or_init(ask).await.clone()
    }
}

fn needs_hardware(key: &PublicKey) -> bool {
    matches!(key.algorithm(), Algorithm::SkEd25519 | Algorithm::SkEcdsaSha2NistP256)
}
