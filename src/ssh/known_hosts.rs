//! Decides whether a host's key is the right one, from known_hosts files as OpenSSH reads them.
//!
//! russh's own check ignores wildcards and certificate authorities, and accepts a revoked key.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate};

use super::error::{Error, ErrorKind};
use super::questions::UnknownKey;
use super::settings::HostKeys;
use super::{locked, pattern};

#[derive(Default)]
pub struct KnownHosts {
    files: Mutex<HashMap<PathBuf, Arc<Vec<Line>>>>,
    /// Keys trusted in this run, which count even where no file could be written.
    trusted: Mutex<Vec<Line>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Host,
    Authority,
    Revoked,
}

#[derive(Clone, Debug)]
struct Line {
    role: Role,
    names: Names,
    /// In base64, and decoded only for the lines that name the host.
    key: String,
    place: String,
}

#[derive(Clone, Debug)]
enum Names {
    Patterns(String),
    Hashed { salt: Vec<u8>, digest: Vec<u8> },
}

/// What is on record for one host.
pub struct Record {
    name: String,
    label: String,
    own_file: Option<PathBuf>,
    entries: Vec<Entry>,
}

struct Entry {
    role: Role,
    key: PublicKey,
    place: String,
    /// Listed without the host's port. That can vouch for a key, but may be another server's.
    portless: bool,
}

pub enum Verdict {
    Trusted,
    Unknown(PublicKey),
    Rejected(Error),
}

impl KnownHosts {
    /// Makes the next look-up read the files again.
    pub fn refresh(&self) {
        locked(&self.files).clear();
    }

    pub fn record(&self, host: &HostKeys) -> Result<Record, Error> {
        let label = label(host);
        let files: Vec<_> = host.files.iter().map(|path| self.file(path)).collect::<Result<_, _>>()?;
        let revoked = host.revoked_file.as_deref().map(revocations).transpose()?.unwrap_or_default();
        let trusted = locked(&self.trusted);
        let lines = files.iter().flat_map(|lines| lines.iter()).chain(&revoked).chain(trusted.iter());
        let entries = lines.filter_map(|line| {
            let exact = line.names.cover(&label);
            let covered = exact || (label != host.name && line.names.cover(&host.name));
            let key = russh::keys::parse_public_key_base64(covered.then_some(&line.key)?).ok()?;
            Some(Entry { role: line.role, key, place: line.place.clone(), portless: !exact })
        });
        Ok(Record { entries: entries.collect(), name: host.name.clone(), label, own_file: host.own_file.clone() })
    }

    /// Trusts `key` from now on. As with `ssh`, a file that cannot be written is only a warning.
    pub fn trust(&self, host: &HostKeys, key: &PublicKey) {
        let label = label(host);
        let Ok(text) = PublicKey::from(key.key_data().clone()).to_openssh() else { return };
        let Some(line) = Line::parse(&format!("{label} {text}"), "the first connection of this run".into()) else {
            return;
        };
        let mut trusted = locked(&self.trusted);
        if trusted.iter().any(|known| known.key == line.key && known.names.cover(&label)) {
            return;
        }
        trusted.push(line);
        if let Some(file) = &host.own_file
            && let Err(error) = append(file, &label, host.hash_names, &text)
        {
            tracing::warn!("cannot add the key of {label} to {}: {error}", file.display());
        }
    }

    fn file(&self, path: &Path) -> Result<Arc<Vec<Line>>, Error> {
        let mut files = locked(&self.files);
        if let Some(lines) = files.get(path) {
            return Ok(lines.clone());
        }
        let lines = match fs::read(path) {
            Ok(bytes) => parse(path, &String::from_utf8_lossy(&bytes), ""),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Vec::new(),
            // `ssh` goes on without it too.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                tracing::warn!("{}", unreadable(path, &error));
                Vec::new()
            }
            Err(error) => return Err(unreadable(path, &error)),
        };
        Ok(files.entry(path.to_owned()).or_insert(Arc::new(lines)).clone())
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::new(ErrorKind::HostKey, format!("cannot read {}: {error}", path.display()))
}

fn parse(path: &Path, text: &str, prefix: &str) -> Vec<Line> {
    let lines =
        (1..).zip(text.trim_start_matches('\u{feff}').lines()).filter(|(_, line)| !line.trim().starts_with('#'));
    lines
        .filter_map(|(number, line)| Line::parse(&format!("{prefix}{line}"), format!("{}:{number}", path.display())))
        .collect()
}

/// Reads `RevokedHostKeys`.
fn revocations(path: &Path) -> Result<Vec<Line>, Error> {
    let bytes = fs::read(path).map_err(|error| unreadable(path, &error))?;
    if bytes.starts_with(b"SSHKRL") {
        return Err(Error::unsupported(format!("{} is a binary KRL, which is not supported", path.display()))
            .hint("give RevokedHostKeys a file with one public key a line"));
    }
    Ok(parse(path, &String::from_utf8_lossy(&bytes), "@revoked * "))
}

fn label(host: &HostKeys) -> String {
    if host.port == 22 { host.name.clone() } else { format!("[{}]:{}", host.name, host.port) }
}

fn hash(salt: &[u8], name: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, salt), name.as_bytes())
}

fn append(file: &Path, label: &str, hashed: bool, key: &str) -> io::Result<()> {
    let mut names = label.to_owned();
    if hashed {
        let salt = crate::digest::random::<20>().map_err(|why| io::Error::other(why.message))?;
        names = format!("|1|{}|{}", BASE64_STANDARD.encode(salt), BASE64_STANDARD.encode(hash(&salt, label)));
    }
    if let Some(folder) = file.parent() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let unfinished = fs::read(file).is_ok_and(|bytes| bytes.last().is_some_and(|byte| *byte != b'\n'));
    let line = format!("{}{names} {}\n", if unfinished { "\n" } else { "" }, key.trim());
    fs::OpenOptions::new().create(true).append(true).open(file)?.write_all(line.as_bytes())
}

impl Line {
    fn parse(text: &str, place: String) -> Option<Self> {
        let mut fields = text.split_whitespace();
        let (role, names) = match fields.next()? {
            "@cert-authority" => (Role::Authority, fields.next()?),
            "@revoked" => (Role::Revoked, fields.next()?),
            names => (Role::Host, names),
        };
        let names = match names.strip_prefix("|1|").and_then(|hashed| hashed.split_once('|')) {
            Some((salt, digest)) => {
                Names::Hashed { salt: BASE64_STANDARD.decode(salt).ok()?, digest: BASE64_STANDARD.decode(digest).ok()? }
            }
            None => Names::Patterns(names.to_lowercase()),
        };
        Some(Self { role, names, key: fields.nth(1)?.to_owned(), place })
    }
}

impl Names {
    fn cover(&self, label: &str) -> bool {
        match self {
            Self::Patterns(patterns) => pattern::list_matches(patterns.split(','), label),
            Self::Hashed { salt, digest } => hash(salt, label).as_ref() == digest,
        }
    }
}

impl Record {
    fn with(&self, role: Role) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.role == role)
    }

    pub fn has_authority(&self) -> bool {
        self.with(Role::Authority).next().is_some()
    }

    /// Lowest for the key types that the host should be asked for first.
    pub fn rank(&self, algorithm: &Algorithm) -> u8 {
        let fits = |entry: &&Entry| match (entry.key.algorithm(), algorithm) {
            (Algorithm::Rsa { .. }, Algorithm::Rsa { .. }) => true,
            (recorded, _) => recorded == *algorithm,
        };
        self.with(Role::Host).filter(fits).map(|entry| u8::from(entry.portless)).min().unwrap_or(2)
    }

    pub fn judge(&self, presented: &PublicKeyOrCertificate) -> Verdict {
        let (key, certificate) = (presented.public_key(), presented.certificate());
        let is_key = |entry: &&Entry| entry.key.key_data() == key.key_data();
        let is_signer = |entry: &&Entry| certificate.is_some_and(|cert| cert.signature_key() == entry.key.key_data());
        let rejection = |what: &str, entry: &Entry| {
            Error::new(ErrorKind::HostKey, format!("the host key of {} {what}", self.label))
                .detail(format!("it shows {} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256)))
                .detail(format!("see {}", entry.place))
        };
        if let Some(entry) = self.with(Role::Revoked).find(|entry| is_key(entry) || is_signer(entry)) {
            return Verdict::Rejected(rejection("is revoked", entry).hint("give the host a new key"));
        }
        let signed = certificate.zip(self.with(Role::Authority).find(is_signer));
        let flaw = signed.map(|(certificate, authority)| (self.flaw(certificate, &authority.key), authority));
        if matches!(flaw, Some((None, _))) || self.with(Role::Host).any(|entry| is_key(&entry)) {
            return Verdict::Trusted;
        }
        if let Some((Some(flaw), authority)) = flaw {
            let error = rejection(&format!("has a certificate that {flaw}"), authority);
            return Verdict::Rejected(error.hint("sign the host's key again"));
        }
        match self.with(Role::Host).find(|entry| !entry.portless) {
            Some(entry) => {
                let file = self.own_file.as_ref().map(|file| format!(" -f '{}'", file.display())).unwrap_or_default();
                Verdict::Rejected(rejection("has changed", entry).hint(format!(
                    "someone may be intercepting the connection; if the host was reinstalled, run `ssh-keygen{file} -R '{}'`",
                    self.label
                )))
            }
            None => Verdict::Unknown(key),
        }
    }

    fn flaw(&self, certificate: &Certificate, authority: &PublicKey) -> Option<String> {
        let principals = certificate.valid_principals();
        if !certificate.cert_type().is_host() || !certificate.critical_options().is_empty() {
            Some("is not a plain host certificate".into())
        } else if !principals.is_empty() && !principals.iter().any(|name| pattern::matches(name, &self.name)) {
            Some(format!("is for {}", principals.join(", ").escape_debug()))
        } else if certificate.validate([&authority.fingerprint(HashAlg::Sha256)]).is_err() {
            Some("has expired, is not valid yet, or is badly signed".into())
        } else {
            None
        }
    }
}

pub fn describe(host: &HostKeys, key: &PublicKey) -> UnknownKey {
    let fingerprint = key.fingerprint(HashAlg::Sha256).to_string();
    UnknownKey { host: label(host), algorithm: key.algorithm().to_string(), fingerprint }
}

#[cfg(test)]
mod tests {
    use russh::keys::ssh_key::public::{Ed25519PublicKey, KeyData};

    use super::super::settings::UnknownPolicy;
    use super::*;

    fn key(seed: u8) -> PublicKey {
        KeyData::Ed25519(Ed25519PublicKey([seed; 32])).into()
    }

    fn host(file: &Path, port: u16) -> HostKeys {
        HostKeys {
            name: "cp1.example".into(),
            port,
            own_file: Some(file.into()),
            files: vec![file.into()],
            revoked_file: None,
            hash_names: true,
            unknown: UnknownPolicy::Ask,
        }
    }

    fn verdict(host: &HostKeys) -> String {
        match KnownHosts::default().record(host).unwrap().judge(&key(1).into()) {
            Verdict::Trusted => "trusted".into(),
            Verdict::Unknown(_) => "unknown".into(),
            Verdict::Rejected(error) => error.to_string(),
        }
    }

    #[test]
    fn lines_are_read_as_openssh_reads_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (port, text, expected) in [
            (22, "\u{feff}other,CP1.example\tRIGHT a comment\r\n", "trusted"),
            (22, "garbage\n# cp1.example WRONG\n*.example RIGHT", "trusted"),
            (22, "cp1.example WRONG\ncp1.example RIGHT", "trusted"),
            (22, "*.example,!cp1.* RIGHT", "unknown"),
            (22, "[cp1.example]:2222 RIGHT", "unknown"),
            (22, "@cert-authority * RIGHT", "unknown"),
            (22, "cp1.example WRONG", "has changed"),
            (22, "cp1.example RIGHT\n@revoked * RIGHT", "is revoked"),
            (2222, "[cp1.example]:2222 RIGHT", "trusted"),
            (2222, "cp1.example RIGHT", "trusted"),
            (2222, "cp1.example WRONG", "unknown"),
        ] {
            let text = text.replace("RIGHT", &key(1).to_string()).replace("WRONG", &key(2).to_string());
            fs::write(&file, &text).unwrap();
            let verdict = verdict(&host(file.path(), port));
            assert!(verdict.contains(expected), "{text}: {verdict}");
        }
    }

    #[test]
    fn a_trusted_key_is_added_once_and_hashed_on_a_line_of_its_own() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "# no line break").unwrap();
        let (known, host) = (KnownHosts::default(), host(file.path(), 2222));
        known.trust(&host, &key(1));
        known.trust(&host, &key(1));
        let text = fs::read_to_string(&file).unwrap();
        assert!(text.lines().count() == 2 && !text.contains("cp1"), "{text}");
        assert_eq!(verdict(&host), "trusted");
    }

    #[test]
    fn a_file_of_revoked_keys_overrules_known_hosts() {
        let [known, revoked] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        fs::write(&known, format!("cp1.example {}", key(1).to_string())).unwrap();
        fs::write(&revoked, key(1).to_string()).unwrap();
        let host = HostKeys { revoked_file: Some(revoked.path().into()), ..host(known.path(), 22) };
        assert!(verdict(&host).contains("is revoked"));
    }

    #[test]
    fn fuzzed_files() {
        let (file, key) = (tempfile::NamedTempFile::new().unwrap(), key(1).to_openssh().unwrap());
        let sample = format!("@cert-authority *,!a {key}\n|1|c2FsdA==|aGFzaA== {key}\n[b]:22,cp?.example {key} note\n");
        crate::fuzz::bytes(&[sample.as_bytes()], |text| {
            std::fs::write(&file, text).unwrap();
            verdict(&host(file.path(), 22)) == "trusted"
        });
    }
}
