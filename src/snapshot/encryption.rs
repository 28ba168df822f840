//! The age format: public keys that encrypt a backup, and the identity that opens it.

use std::io::{self, Write};
use std::path::Path;

use age::armor::ArmoredReader;
use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, Encryptor, IdentityFile, ssh};
use tokio::io::AsyncRead;
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::pki::recipient;

pub fn is_encrypted(head: &[u8]) -> bool {
    head.starts_with(b"age-encryption.org/") || head.starts_with(b"-----BEGIN AGE ENCRYPTED FILE-----")
}

pub(super) fn encrypting<W: Write>(recipients: &[String], output: W) -> io::Result<StreamWriter<W>> {
    let keys: Option<Vec<_>> = recipients.iter().map(|text| recipient(text)).collect();
    let keys = keys.ok_or_else(|| io::Error::other("a recipient is not a public key"))?;
    Encryptor::with_recipients(keys.iter().map(AsRef::as_ref)).map_err(io::Error::other)?.wrap_output(output)
}

/// The private keys in one file.
pub(super) struct Identities {
    file: String,
    keys: Vec<Box<dyn age::Identity + Send + Sync>>,
}

impl Identities {
    pub fn read(path: &Path) -> Result<Self, Diagnostic> {
        let file = path.display().to_string();
        if file.contains("AGE-SECRET-KEY-") {
            return Err(Diagnostic::new("the identity must be the name of a file, not the key itself")
                .hint("save the key in a file that only you can read, and name that"));
        }
        let unusable = |why: &str| Diagnostic::new(format!("cannot use the identity {file}: {why}"));
        let locked = || unusable("it has a passphrase");
        let bytes = std::fs::read(path).map_err(|error| unusable(&error.to_string()))?;
        if is_encrypted(&bytes) {
            return Err(locked().hint("open it as you pass it: --identity <(age -d FILE)"));
        }
        let text = crate::inventory::decode_text(&bytes).map_err(|error| unusable(&error.message))?;
        let text: String = text.trim().lines().flat_map(|line| [line.trim(), "\n"]).collect();
        let keys: Vec<Box<dyn age::Identity + Send + Sync>> = match ssh::Identity::from_buffer(text.as_bytes(), None) {
            Ok(key @ ssh::Identity::Unencrypted(_)) => vec![Box::new(key)],
            Ok(ssh::Identity::Encrypted(_)) => {
                return Err(locked().hint("decrypt the backup with `age -d -i FILE`, and name the result"));
            }
            _ => IdentityFile::from_buffer(text.as_bytes())
                .ok()
                .and_then(|keys| keys.into_identities().ok())
                .unwrap_or_default(),
        };
        if keys.is_empty() {
            return Err(unusable("it does not hold just private keys")
                .hint("name the file that `age-keygen` wrote, whose key begins with AGE-SECRET-KEY-1"));
        }
        Ok(Self { file, keys })
    }

    /// A read from the result fails with `InvalidData` or `UnexpectedEof` where the input is damaged or cut off.
    pub async fn decrypting<R: AsyncRead + Unpin>(
        &self,
        name: &str,
        input: R,
    ) -> Result<impl AsyncRead + Unpin + use<R>, Diagnostic> {
        let keys = self.keys.iter().map(|key| key.as_ref() as &dyn age::Identity);
        let decryptor = Decryptor::new_async_buffered(ArmoredReader::from_async_reader(input.compat())).await;
        let opened = decryptor.and_then(|decryptor| decryptor.decrypt_async(keys));
        opened.map(FuturesAsyncReadCompatExt::compat).map_err(|error| match error {
            DecryptError::NoMatchingKeys => {
                Diagnostic::new(format!("{name} was not encrypted for any key in {}", self.file))
                    .hint("pass the identity for one of the `age_recipients` that the policy had when it was made")
            }
            DecryptError::Io(error) => failed(name, &error),
            _ => failed(name, &io::ErrorKind::InvalidData.into()),
        })
    }
}

pub(super) fn failed(name: &str, error: &io::Error) -> Diagnostic {
    match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
            let message = format!("{name} is truncated or damaged: it does not decrypt to its end");
            Code::BackupDamaged.for_person(message, super::ANOTHER_COPY).into()
        }
        _ => Diagnostic::new(format!("cannot read {name}: {error}")),
    }
}
