//! Proves to a host who we are. Each key is offered once and a password is sent once, so no account gets locked.

use std::sync::Arc;
use std::time::Duration;

use russh::MethodKind;
use russh::client::{AuthResult, KeyboardInteractiveAuthResponse as Reply};
use russh::keys::agent::AgentIdentity;
use russh::keys::{HashAlg, PrivateKeyWithHashAlg};

use super::connection::Handle;
use super::error::{Error, ErrorKind};
use super::keyring::{Holder, Identity, KeyFile, Keyring, Offer};
use super::questions::Questions;
use super::settings::Settings;
use crate::secret::Secret;

/// Long enough for a slow directory service, or for a person to touch a security key.
const STEP_DEADLINE: Duration = Duration::from_secs(60);
const MOST_CHALLENGES: usize = 8;

pub async fn log_in(
    handle: &mut Handle,
    settings: &Settings,
    keyring: &Keyring,
    questions: &Questions,
) -> Result<(), Error> {
    let can_ask = questions.can_ask() && !settings.credentials.batch;
    let mut login = Login {
        handle,
        settings,
        questions,
        can_ask,
        offer: keyring.offer(&settings.credentials, can_ask).await,
        next_identity: 0,
        accepted: None,
        spent: Vec::new(),
        password_sent: false,
        tried: Vec::new(),
    };
    login.run().await
}

struct Login<'a> {
    handle: &'a mut Handle,
    settings: &'a Settings,
    questions: &'a Questions,
    can_ask: bool,
    offer: Offer,
    next_identity: usize,
    /// The methods that the host takes next, once it has said.
    accepted: Option<Vec<MethodKind>>,
    spent: Vec<MethodKind>,
    password_sent: bool,
    tried: Vec<String>,
}

impl Login<'_> {
    async fn run(&mut self) -> Result<(), Error> {
        while let Some(method) = self.next_method() {
            if method != MethodKind::PublicKey {
                self.spent.push(method);
            }
            let result = match method {
                MethodKind::PublicKey => self.next_key().await?,
                MethodKind::Password => self.password().await?,
                MethodKind::KeyboardInteractive => self.challenges().await?,
                _ => Some(step(self.handle.authenticate_none(&self.settings.user)).await?),
            };
            match result {
                Some(AuthResult::Success) => return Ok(()),
                Some(AuthResult::Failure { remaining_methods, .. }) if remaining_methods.is_empty() => {
                    return Err(self.hung_up());
                }
                Some(AuthResult::Failure { remaining_methods, partial_success }) => {
                    // A host that wants a password and then a key turned the keys down unseen.
                    if partial_success && method != MethodKind::PublicKey {
                        self.next_identity = 0;
                    }
                    self.accepted = Some(remaining_methods.to_vec());
                }
                None if self.handle.is_closed() => return Err(self.hung_up()),
                None => {}
            }
        }
        Err(self.refusal())
    }

    /// Starts with a key rather than asking what the host takes, which saves a round trip.
    fn next_method(&self) -> Option<MethodKind> {
        let mut left = self.settings.credentials.methods.iter().copied().filter(|method| match method {
            MethodKind::PublicKey => self.next_identity < self.offer.identities.len(),
            _ => !self.spent.contains(method),
        });
        match &self.accepted {
            Some(accepted) => left.find(|method| accepted.contains(method)),
            None => left.next().filter(|method| *method == MethodKind::PublicKey).or(Some(MethodKind::None)),
        }
    }

    async fn next_key(&mut self) -> Result<Option<AuthResult>, Error> {
        let Some(identity) = self.offer.identities.get(self.next_identity).cloned() else { return Ok(None) };
        self.next_identity += 1;
        let is_rsa = identity.public.as_ref().is_none_or(|key| key.algorithm().is_rsa());
        let hash = match is_rsa {
            true => self.handle.best_supported_rsa_hash().await.ok().flatten().unwrap_or(Some(HashAlg::Sha512)),
            false => None,
        };
        self.tried.push(identity.name.clone());
        match &identity.holder {
            Holder::File(file) => self.key_from_file(&identity, file, hash).await,
            Holder::Agent => {
                let Some(agent) = &mut self.offer.agent else { return Ok(None) };
                let signed = offer_to(self.handle, &self.settings.user, &identity, hash, agent).await?;
                Ok(signed
                    .inspect_err(|error| self.offer.notes.push(format!("{}: {error}", identity.name)))
                    .ok()
                    .flatten())
            }
        }
    }

    async fn key_from_file(
        &mut self,
        identity: &Identity,
        file: &Arc<KeyFile>,
        hash: Option<HashAlg>,
    ) -> Result<Option<AuthResult>, Error> {
        let user = &self.settings.user;
        // Ask for a passphrase only once the host has said that it wants this key.
        if !file.is_open()
            && let Ok(Some(result)) = offer_to(self.handle, user, identity, hash, &mut Probe).await?
        {
            return Ok(Some(result));
        }
        let Some(key) = file.unlock(self.questions).await else {
            self.offer.notes.push(format!("{}: no passphrase unlocked it", file.path.display()));
            return Ok(None);
        };
        let key = PrivateKeyWithHashAlg::new(key, hash);
        match identity.certificate.clone() {
            Some(certificate) => step(self.handle.authenticate_openssh_cert(user, key, certificate)).await.map(Some),
            None => step(self.handle.authenticate_publickey_direct(user, key)).await.map(Some),
        }
    }

    async fn take_password(&mut self) -> Option<Secret> {
        let password = match &self.settings.credentials.password {
            _ if self.password_sent => None,
            None if self.can_ask => {
                let question = format!("SSH password for {}, on every host that wants one", self.settings.user);
                self.questions.remembered_secret(question).await
            }
            given => given.clone(),
        };
        let password = password.filter(|password| !password.expose().is_empty())?;
        self.password_sent = true;
        self.tried.push("a password".into());
        Some(password)
    }

    async fn password(&mut self) -> Result<Option<AuthResult>, Error> {
        let Some(password) = self.take_password().await else { return Ok(None) };
        step(self.handle.authenticate_password(&self.settings.user, password.expose())).await.map(Some)
    }

    async fn challenges(&mut self) -> Result<Option<AuthResult>, Error> {
        let has_password = self.settings.credentials.password.is_some() && !self.password_sent;
        let password_failed =
            self.password_sent && self.accepted.as_ref().is_some_and(|next| next.contains(&MethodKind::Password));
        if password_failed || !(has_password || self.can_ask) {
            return Ok(None);
        }
        let mut reply = step(self.handle.authenticate_keyboard_interactive_start(&self.settings.user, None)).await?;
        for _ in 0..MOST_CHALLENGES {
            let prompts = match reply {
                Reply::Success => return Ok(Some(AuthResult::Success)),
                Reply::Failure { remaining_methods, partial_success } => {
                    return Ok(Some(AuthResult::Failure { remaining_methods, partial_success }));
                }
                Reply::InfoRequest { prompts, .. } => prompts,
            };
            let mut answers = Vec::new();
            for prompt in prompts {
                answers.push(self.answer(&prompt.prompt).await?.expose().to_owned());
            }
            reply = step(self.handle.authenticate_keyboard_interactive_respond(answers)).await?;
        }
        Err(self.refusal())
    }

    async fn answer(&mut self, prompt: &str) -> Result<Secret, Error> {
        let prompt = prompt.trim().trim_end_matches(':').replace(char::is_control, " ");
        let answer = if prompt.to_lowercase().contains("passw") && !self.password_sent {
            self.take_password().await
        } else if self.can_ask {
            self.questions.secret(format!("{}@{}: {prompt}", self.settings.user, self.settings.hostname)).await
        } else {
            None
        };
        answer.ok_or_else(|| self.refusal().detail(format!("it asks {prompt:?}, and got no answer")))
    }

    fn hung_up(&self) -> Error {
        match self.accepted {
            Some(_) => self
                .refusal()
                .detail("it then closed the connection, as sshd does after MaxAuthTries")
                .hint("name the right key with --private-key or ansible_ssh_private_key_file"),
            None => Error::dropped().detail("the host closed it during the login"),
        }
    }

    fn refusal(&self) -> Error {
        let accepted: Vec<&str> = self.accepted.iter().flatten().map(Into::into).collect();
        let unsupported = |name: &&str| ["gssapi-with-mic", "hostbased"].contains(name);
        let (user, address) = (&self.settings.user, self.settings.address());
        if !accepted.is_empty() && accepted.iter().all(unsupported) {
            return Error::unsupported(format!("{address} takes only {} logins", accepted.join(" and ")))
                .detail("GSSAPI (Kerberos) and host-based logins are not supported")
                .hint(format!("let {user} log in with a key or a password"));
        }
        let tried =
            if self.tried.is_empty() { "nothing: there is no key or password".into() } else { self.tried.join(", ") };
        let named =
            |name: &&str| if unsupported(name) { format!("{name} (not supported)") } else { (*name).to_owned() };
        Error::new(ErrorKind::Login, format!("{address} refused the login as {user}"))
            .detail(format!("tried {tried}"))
            .detail(self.offer.notes.join("\n"))
            .detail(format!("it takes {}", accepted.iter().map(named).collect::<Vec<_>>().join(", ")))
            .hint("check ansible_user, and give a key with --private-key or the agent, or set ansible_password")
    }
}

async fn within_deadline<T>(request: impl Future<Output = T>) -> Result<T, Error> {
    let late = |_| Error::new(ErrorKind::Unreachable, format!("the login got no answer in {STEP_DEADLINE:?}"));
    tokio::time::timeout(STEP_DEADLINE, request).await.map_err(late)
}

async fn step<T>(request: impl Future<Output = Result<T, russh::Error>>) -> Result<T, Error> {
    within_deadline(request).await?.map_err(|_| Error::dropped().detail("the host closed it during the login"))
}

/// Shows the host a public key, and has `signer` sign if the host wants it.
async fn offer_to<S: russh::Signer>(
    handle: &mut Handle,
    user: &str,
    identity: &Identity,
    hash: Option<HashAlg>,
    signer: &mut S,
) -> Result<Result<Option<AuthResult>, S::Error>, Error> {
    let result = match (identity.certificate.clone(), identity.public.clone()) {
        (Some(certificate), _) => {
            within_deadline(handle.authenticate_certificate_with(user, certificate, hash, signer)).await?
        }
        (None, Some(key)) => within_deadline(handle.authenticate_publickey_with(user, key, hash, signer)).await?,
        (None, None) => return Ok(Ok(None)),
    };
    Ok(result.map(Some))
}

/// Declines to sign. Being asked to shows that the host wants the key.
struct Probe;

impl russh::Signer for Probe {
    type Error = russh::SendError;

    async fn auth_sign(&mut self, _: &AgentIdentity, _: Option<HashAlg>, _: Vec<u8>) -> Result<Vec<u8>, Self::Error> {
        Err(russh::SendError {})
    }
}
