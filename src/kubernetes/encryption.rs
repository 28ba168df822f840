//! Encryption at rest: which key a stored object needs, and whether an API server has it.

use aws_lc_rs::aead::{AES_128_GCM, AES_192_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::cipher::{AES_128, AES_192, AES_256, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey};
use base64::Engine as _;
use crypto_secretbox::aead::Aead;
use crypto_secretbox::{KeyInit, XSalsa20Poly1305};
use serde_json::Value;

use super::Manifest;

/// What stands before an encrypted value: `k8s:enc:PROVIDER:VERSION:NAME:`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label<'a> {
    pub provider: &'a str,
    pub name: &'a str,
}

impl<'a> Label<'a> {
    /// With the bytes that follow it.
    pub fn of(value: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let mut parts = value.strip_prefix(b"k8s:enc:")?.splitn(4, |byte| *byte == b':');
        let mut text = || std::str::from_utf8(parts.next()?).ok();
        let (provider, _version, name) = (text()?, text()?, text()?);
        Some((Self { provider, name }, parts.next()?))
    }
}

impl std::fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.name, self.provider)
    }
}

/// On the API server's host. `None` if it encrypts nothing.
pub fn configuration_path(api_server: &Manifest) -> Option<String> {
    let inside = api_server.flag("encryption-provider-config")?;
    Some(api_server.host_path(&inside).unwrap_or(inside))
}

/// The list `resources` of an `EncryptionConfiguration`. It holds the keys, so it has no `Debug`.
#[derive(Default)]
pub struct Configuration(Vec<Value>);

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Configuration {
    pub fn parse(text: &str) -> Option<Self> {
        Some(Self(super::yaml::Document::parse(text)?.value()["resources"].as_array()?.clone()))
    }

    /// `kind` is as kubectl names it, or empty if that is not known.
    pub fn why_unreadable(&self, kind: &str, key: &[u8], value: &[u8]) -> Option<String> {
        // A key does not name the group of a built-in kind, so any entry that could mean it counts.
        let may_mean = |name: &str| {
            kind.is_empty() || name.starts_with('*') || name == kind || name.split('.').next() == Some(kind)
        };
        let entries = self.0.iter().filter(|entry| items(&entry["resources"]).filter_map(Value::as_str).any(may_mean));
        let providers: Vec<&Value> = entries.flat_map(|entry| items(&entry["providers"])).collect();
        let Some((label, sealed)) = Label::of(value) else {
            let is_named = self.0.iter().any(|entry| items(&entry["resources"]).any(|name| name == kind));
            let reads_plain = !is_named || providers.iter().any(|provider| provider.get("identity").is_some());
            return (!reads_plain).then(|| "it lacks the provider identity".to_owned());
        };
        let own = providers.iter().map(|provider| &provider[label.provider]);
        // A KMS provider has the name itself, and its key is elsewhere.
        let named = own.flat_map(|own| items(&own["keys"]).chain([own])).filter(|one| one["name"] == label.name);
        let named: Vec<&Value> = named.collect();
        if named.is_empty() {
            return Some(format!("it lacks the key {label}"));
        }
        let fits = |one: &&Value| {
            let secret =
                base64::engine::general_purpose::STANDARD.decode(one["secret"].as_str().unwrap_or_default().trim());
            opens(label.provider, &secret.unwrap_or_default(), key, sealed)
        };
        (!named.iter().any(fits)).then(|| format!("its key {label} is another of the same name"))
    }
}

/// True for a provider that cannot be tried here.
fn opens(provider: &str, secret: &[u8], key: &[u8], sealed: &[u8]) -> bool {
    let size = |all: [usize; 3]| all.iter().position(|length| *length == secret.len());
    let opened = || match provider {
        "aescbc" => {
            let cipher = [&AES_128, &AES_192, &AES_256].get(size([16, 24, 32])?).copied()?;
            let opener = PaddedBlockDecryptingKey::cbc_pkcs7(UnboundCipherKey::new(cipher, secret).ok()?).ok()?;
            let (iv, text) = sealed.split_first_chunk::<16>()?;
            let mut text = text.to_vec();
            let plain = opener.decrypt(&mut text, DecryptionContext::Iv128(iv.into())).ok()?;
            // Nothing authenticates it, so it must look like protobuf, JSON or CBOR.
            [&b"k8s\0"[..], b"{\"", b"\xd9\xd9\xf7"].iter().any(|start| plain.starts_with(start)).then_some(())
        }
        "aesgcm" => {
            let cipher = [&AES_128_GCM, &AES_192_GCM, &AES_256_GCM].get(size([16, 24, 32])?).copied()?;
            let (opener, (nonce, text)) =
                (LessSafeKey::new(UnboundKey::new(cipher, secret).ok()?), sealed.split_first_chunk()?);
            opener
                .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(key), &mut text.to_vec())
                .ok()
                .map(drop)
        }
        "secretbox" => {
            let (nonce, text) = sealed.split_first_chunk::<24>()?;
            XSalsa20Poly1305::new_from_slice(secret).ok()?.decrypt(nonce.into(), text).ok().map(drop)
        }
        _ => Some(()),
    };
    opened().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configuration(resources: &str, providers: &str) -> Configuration {
        Configuration::parse(&format!("resources: [{{resources: [{resources}], providers: [{providers}]}}]")).unwrap()
    }

    fn secretbox(name: &str, byte: u8) -> String {
        let secret = base64::engine::general_purpose::STANDARD.encode([byte; 32]);
        format!("{{secretbox: {{keys: [{{name: {name}, secret: '{secret}'}}]}}}}")
    }

    fn sealed() -> Vec<u8> {
        let text = XSalsa20Poly1305::new(&[1; 32].into()).encrypt(&[9; 24].into(), &b"k8s\0"[..]).unwrap();
        [&b"k8s:enc:secretbox:v1:spring:"[..], &[9; 24], &text].concat()
    }

    #[test]
    fn a_key_must_have_the_name_and_the_secret_and_be_for_that_kind() {
        let why = |resources, providers: &str| {
            configuration(resources, providers).why_unreadable("secrets", b"/k", &sealed())
        };
        assert_eq!(why("secrets", &format!("{}, {}", secretbox("autumn", 2), secretbox("spring", 1))), None);
        assert_eq!(why("'*.*'", &secretbox("spring", 1)), None);
        assert_eq!(why("secrets", &secretbox("autumn", 1)).unwrap(), "it lacks the key spring (secretbox)");
        assert_eq!(why("configmaps", &secretbox("spring", 1)).unwrap(), "it lacks the key spring (secretbox)");
        assert!(why("secrets", &secretbox("spring", 2)).unwrap().contains("another of the same name"));
        assert!(Configuration::default().why_unreadable("secrets", b"/k", &sealed()).is_some());
    }

    #[test]
    fn a_kms_is_known_by_its_name_and_a_plain_object_needs_identity() {
        let kms = configuration("secrets", "{kms: {name: vault}}");
        assert_eq!(kms.why_unreadable("secrets", b"/k", b"k8s:enc:kms:v2:vault:x"), None);
        assert!(kms.why_unreadable("secrets", b"/k", b"k8s:enc:kms:v2:other:x").is_some());
        assert!(kms.why_unreadable("secrets", b"/k", b"k8s\0").is_some());
        assert_eq!(kms.why_unreadable("pods", b"/k", b"k8s\0"), None);
        assert_eq!(configuration("secrets", "{identity: {}}").why_unreadable("secrets", b"/k", b"k8s\0"), None);
    }

    #[test]
    fn fuzzed_values() {
        let providers = ["secretbox", "aescbc", "aesgcm"].map(|name| secretbox("spring", 1).replace("secretbox", name));
        let all = configuration("secrets", &providers.join(", "));
        let others = ["aescbc", "aesgcm"].map(|name| format!("k8s:enc:{name}:v1:spring:{}", "x".repeat(48)));
        crate::fuzz::bytes(&[&sealed(), others[0].as_bytes(), others[1].as_bytes()], |value| {
            all.why_unreadable("secrets", b"/k", value).is_none_or(|why| why.contains("same name"))
        });
    }
}
