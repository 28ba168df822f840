//! Ansible Vault, formats 1.1 and 1.2.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::num::NonZeroU32;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use aws_lc_rs::cipher::{AES_256, DecryptingKey, DecryptionContext, UnboundCipherKey};
use aws_lc_rs::{hmac, pbkdf2};
use rustix::process::{Pid, Signal, kill_process};

use super::text::{decode_text, expand_home, place_of, read_bytes, unreadable};
use crate::diagnostic::Diagnostic;
use crate::inventory::node::Origin;
use crate::secret::Secret;

const HEADER: &str = "$ANSIBLE_VAULT;";
const ROUNDS: NonZeroU32 = NonZeroU32::new(10_000).unwrap();
const PROGRAM_DEADLINE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Vault {
    passwords: Vec<Vec<u8>>,
    /// `ansible.cfg`'s password file. It may be missing, or a program that asks, so it is read only once it is needed.
    fallback: Option<PathBuf>,
    fallback_password: OnceLock<Result<Vec<u8>, Diagnostic>>,
    /// Deriving a key is slow by design, and every host may ask for the same value.
    opened: Mutex<HashMap<Arc<str>, Arc<str>>>,
}

impl Vault {
    pub fn new(password_files: &[PathBuf], typed: Option<&Secret>) -> Result<Self, Diagnostic> {
        let from_environment = std::env::var("ANSIBLE_VAULT_PASSWORD_FILE").ok().filter(|path| !path.is_empty());
        let paths = password_files.iter().cloned().chain(from_environment.as_deref().map(expand_home));
        let typed = typed.map(|password| Ok(password.expose().trim().into()));
        Ok(Self {
            passwords: paths.map(|path| read_password(&path)).chain(typed).collect::<Result<_, _>>()?,
            ..Self::default()
        })
    }

    /// Turns to this password file if no password was given.
    pub fn or_from(self, file: Option<PathBuf>) -> Self {
        Self { fallback: file.filter(|_| self.passwords.is_empty()), ..self }
    }

    fn passwords(&self) -> Result<&[Vec<u8>], Diagnostic> {
        let Some(path) = &self.fallback else { return Ok(&self.passwords) };
        let password = self.fallback_password.get_or_init(|| read_password(path)).as_ref();
        password.map(std::slice::from_ref).map_err(|error| {
            Diagnostic::new(format!("{}, the vault_password_file of ansible.cfg: {}", path.display(), error.message))
                .hint("correct it, or give the password with --vault-password-file or --ask-vault-pass")
        })
    }

    /// A file's text, decrypted if need be, and the origin for what it holds.
    pub fn read(&self, path: &Path) -> Result<(String, Origin), Diagnostic> {
        let origin = Origin::new(&path.display().to_string());
        let locate = |error: Diagnostic| error.at(origin.place());
        let text = decode_text(&read_bytes(path)?).map_err(locate)?;
        if !is_vault_data(&text) {
            return Ok((text, origin));
        }
        let text = self.decrypt_text(&text, "the file").map_err(locate)?;
        Ok((text, Origin { secret: true, ..origin }))
    }

    pub fn decrypt_text(&self, text: &str, what: &str) -> Result<String, Diagnostic> {
        decode_text(&self.decrypt(text, what)?)
    }

    /// Whether it can decrypt without turning to a password file that may ask.
    pub fn has_password(&self) -> bool {
        !self.passwords.is_empty() || self.fallback_password.get().is_some()
    }

    /// Decrypts the value of the variable `name`.
    pub fn open(&self, envelope: &Arc<str>, name: &str) -> Result<Arc<str>, Diagnostic> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(text) = opened.get(envelope) {
            return Ok(text.clone());
        }
        let text: Arc<str> = String::from_utf8(self.decrypt(envelope, &format!("`{name}`"))?)
            .map_err(|_| Diagnostic::new(format!("`{name}` decrypts to something other than text")))?
            .into();
        opened.insert(envelope.clone(), text.clone());
        Ok(text)
    }

    fn decrypt(&self, text: &str, what: &str) -> Result<Vec<u8>, Diagnostic> {
        let envelope = Envelope::parse(text).ok_or_else(|| {
            Diagnostic::new(format!("{what} is not intact Ansible Vault data"))
                .hint("encrypt it again with `ansible-vault`")
        })?;
        let passwords = self.passwords()?;
        if passwords.is_empty() {
            return Err(vault_needs_password(what));
        }
        passwords.iter().find_map(|password| envelope.open(password)).ok_or_else(|| {
            Diagnostic::new(format!("the vault password does not open {what}"))
                .hint("check --vault-password-file; repeat it if there are several passwords")
        })
    }
}

pub fn is_vault_data(text: &str) -> bool {
    text.trim_start().starts_with(HEADER)
}

pub fn vault_needs_password(what: &str) -> Diagnostic {
    Diagnostic::new(format!("{what} is encrypted with Ansible Vault"))
        .hint("give the password with --vault-password-file or --ask-vault-pass")
}

/// As in Ansible, an executable file is a program that prints the password, and one named `*-client` is told which.
fn read_password(path: &Path) -> Result<Vec<u8>, Diagnostic> {
    let fault = |message: &str| Diagnostic::new(message).at(place_of(path)).hint("check --vault-password-file");
    let mut bytes = read_bytes(path)?;
    let executable = path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o111 != 0);
    if executable && (bytes.starts_with(b"#!") || bytes.starts_with(b"\x7fELF")) {
        let is_client = path.file_stem().is_some_and(|stem| stem.to_string_lossy().ends_with("-client"));
        let mut program = Command::new(Path::new(".").join(path));
        program.args(if is_client { &["--vault-id", "default"][..] } else { &[] });
        // A person may take as long as they like to answer it.
        let patience = if io::stdin().is_terminal() { Duration::MAX } else { PROGRAM_DEADLINE };
        let late = || fault(&format!("the vault password program did not finish in {} s", patience.as_secs()));
        let output = output_within(program, patience).map_err(|error| unreadable(path, &error))?.ok_or_else(late)?;
        if !output.status.success() {
            return Err(fault(&format!("the vault password program failed ({})", output.status)));
        }
        bytes = output.stdout;
    }
    let bytes = decode_text(&bytes).map_or(bytes, String::into_bytes);
    match bytes.trim_ascii() {
        [] => Err(fault("the vault password is empty")),
        password => Ok(password.to_vec()),
    }
}

/// `None` if it had to be ended.
fn output_within(mut program: Command, patience: Duration) -> io::Result<Option<Output>> {
    let child = program.stdout(Stdio::piped()).spawn()?;
    let (id, (sender, receiver)) = (Pid::from_child(&child), mpsc::channel());
    std::thread::spawn(move || sender.send(child.wait_with_output()));
    receiver.recv_timeout(patience).inspect_err(|_| _ = kill_process(id, Signal::KILL)).ok().transpose()
}

struct Envelope {
    salt: Vec<u8>,
    signature: Vec<u8>,
    ciphertext: Vec<u8>,
}

impl Envelope {
    fn parse(text: &str) -> Option<Self> {
        let (header, body) = text.trim_start().strip_prefix(HEADER)?.split_once(char::is_whitespace)?;
        if !matches!(header.split(';').collect::<Vec<_>>()[..], ["1.1" | "1.2", "AES256", ..]) {
            return None;
        }
        let body = hex::decode(body.split_whitespace().collect::<String>()).ok()?;
        let mut parts = body.split(|byte| *byte == b'\n').map(|part| hex::decode(part).ok());
        Some(Self { salt: parts.next()??, signature: parts.next()??, ciphertext: parts.next()?? })
    }

    fn open(&self, password: &[u8]) -> Option<Vec<u8>> {
        let mut derived = [0; 80];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, &self.salt, password, &mut derived);
        let (cipher_key, rest) = derived.split_at(32);
        let (signing_key, counter) = rest.split_at(32);
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, signing_key), &self.ciphertext, &self.signature).ok()?;

        let key = DecryptingKey::ctr(UnboundCipherKey::new(&AES_256, cipher_key).ok()?).ok()?;
        let mut plain = self.ciphertext.clone();
        key.decrypt(&mut plain, DecryptionContext::Iv128(counter.try_into().ok()?)).ok()?;
        let padding = usize::from(*plain.last()?);
        plain.truncate(plain.len().checked_sub(padding)?);
        Some(plain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_hangs_is_given_up() {
        let run = |line: &str, patience| {
            let mut program = Command::new("sh");
            program.args(["-c", line]);
            output_within(program, patience).unwrap().map(|output| output.stdout)
        };
        assert_eq!(run("exec sleep 600", Duration::from_millis(50)), None);
        assert_eq!(run("echo word", Duration::MAX), Some(b"word\n".to_vec()));
    }
}
