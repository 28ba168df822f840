//! Which SHA-256 an archive must have: the inventory's, else a built-in one, else the one listed beside it.

use std::io::{self, Read};

use aws_lc_rs::digest::{Context, SHA256};
use url::Url;

use super::download::{Downloader, Failure, shown};
use crate::diagnostic::Diagnostic;
use crate::spec::ReleaseSource;
use crate::version::{Arch, Version};

pub const SUMS_FILE: &str = "SHA256SUMS";

/// Upstream's archives, each as a second source confirms it. Any other is checked against the list beside it.
const PINS: [(Version, Arch, &str); 4] = [
    (Version::v3(5, 33), Arch::Amd64, "5025b5b24d81a9616b6e284ccd439b9a3df055ef8fdcdc142af3ec8f6a3b3c95"),
    (Version::v3(5, 33), Arch::Arm64, "0764c5c0acef155f4bfa0487791cc5776adef66315bf16ec0653883bfd463a90"),
    (Version::v3(6, 14), Arch::Amd64, "ffe840ff9295808e88cce2794a18a5ac87f12a5203c8314d0bf6aa119b41bac5"),
    (Version::v3(6, 14), Arch::Arm64, "fa1b80565ee6fc2df1ae6f57a508b221f3ecc7d591c317c581cd8281b0842b3e"),
];

pub struct Expected {
    pub sha256: String,
    origin: Origin,
}

enum Origin {
    Inventory,
    Pin,
    List,
}

impl Expected {
    pub fn check(&self, found: &str, url: &Url) -> Result<(), Diagnostic> {
        if found == self.sha256 {
            return Ok(());
        }
        let (origin, hint) = match self.origin {
            Origin::Inventory => ("the inventory", "check that etcd_binary_checksum is for this version and processor"),
            Origin::Pin => ("upstream's release", "if this is a build of your own, give its etcd_binary_checksum"),
            Origin::List => (SUMS_FILE, "the archive is damaged or was replaced: put a good copy there"),
        };
        Err(Diagnostic::new(format!("{} has the wrong checksum", shown(url)))
            .detail(format!("expected {}, from {origin}", self.sha256))
            .detail(format!("found    {found}"))
            .hint(hint))
    }
}

/// The checksum that is known without asking the archive's server.
pub fn fixed(source: &ReleaseSource) -> Result<Option<Expected>, Diagnostic> {
    match &source.sha256 {
        Some(sha256) if is_sha256(sha256) => {
            Ok(Some(Expected { sha256: sha256.to_lowercase(), origin: Origin::Inventory }))
        }
        Some(other) => Err(Diagnostic::new(format!("{other:?} is not a SHA-256 checksum"))),
        None => Ok(PINS
            .iter()
            .find(|(version, arch, _)| (*version, *arch) == (source.version, source.arch))
            .map(|(_, _, sha256)| Expected { sha256: (*sha256).into(), origin: Origin::Pin })),
    }
}

pub async fn listed(downloader: &Downloader, source: &ReleaseSource) -> Result<Expected, Diagnostic> {
    let unverified = |why: String| {
        Diagnostic::new(format!("cannot verify {}", shown(&source.url))).detail(why).hint(format!(
            "check that etcd {} exists there, then set etcd_binary_checksum or put a {SUMS_FILE} file beside the archive",
            source.version
        ))
    };
    let list = source.url.join(SUMS_FILE).map_err(|error| unverified(error.to_string()))?;
    let text = downloader.text(&list).await.map_err(|failure| match failure {
        Failure::Missing(why) => unverified(why.message),
        failure => failure.into(),
    })?;
    let name = file_name(&source.url);
    match parse_sums(&text).find(|(file, _)| file.rsplit('/').next() == Some(&name)) {
        Some((_, sha256)) => Ok(Expected { sha256, origin: Origin::List }),
        None => Err(unverified(format!("{} does not list {name}", shown(&list)))),
    }
}

fn file_name(url: &Url) -> String {
    let encoded = url.path().rsplit('/').next().unwrap_or_default().replace('+', "%2B").replace('&', "%26");
    let field = format!("name={encoded}");
    url::form_urlencoded::parse(field.as_bytes()).map(|(_, name)| name).collect()
}

/// Each file name with its checksum, from what `sha256sum` prints with or without `--tag`.
pub fn parse_sums(text: &str) -> impl Iterator<Item = (&str, String)> {
    text.trim_start_matches('\u{feff}').lines().map(str::trim).filter_map(|line| {
        let (name, sha256) = match line.strip_prefix("SHA256 (") {
            Some(tagged) => tagged.rsplit_once(") = ")?,
            None => line.split_once(char::is_whitespace).map(|(sha256, name)| (name, sha256))?,
        };
        is_sha256(sha256).then(|| (name.trim_start().trim_start_matches('*'), sha256.to_lowercase()))
    })
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The SHA-256 in hex, and the size.
pub fn digest(reader: impl Read) -> io::Result<(String, u64)> {
    struct Hasher(Context);
    impl io::Write for Hasher {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.update(bytes);
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut hasher = Hasher(Context::new(&SHA256));
    let size = io::copy(&mut io::BufReader::with_capacity(256 << 10, reader), &mut hasher)?;
    Ok((hex::encode(hasher.0.finish()), size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_however_they_were_saved() {
        let sum = "AB".repeat(32);
        let text = format!("\u{feff}{sum}  a b\r\n# note\n{sum} *c\n\nSHA256 (d) = {sum}\nabc  short\n");
        let expected = ["a b", "c", "d"].map(|name| (name, "ab".repeat(32)));
        assert_eq!(parse_sums(&text).collect::<Vec<_>>(), expected);
        crate::fuzz::text(&[&text], |text| parse_sums(text).count() == 3);
    }

    #[test]
    fn an_archive_is_looked_up_by_its_decoded_name() {
        assert_eq!(file_name(&"https://mirror.example/a/etcd%20v3+x.tgz?token=1".parse().unwrap()), "etcd v3+x.tgz");
    }

    #[test]
    fn a_pin_is_a_whole_checksum_of_a_release_that_has_no_other() {
        assert!(PINS.iter().all(|pin| is_sha256(pin.2)) && PINS.is_sorted_by(|a, b| (a.0, a.1) < (b.0, b.1)));
    }
}
