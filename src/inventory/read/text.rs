//! Files as text, however they were saved.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::diagnostic::{Diagnostic, Place};
use crate::inventory::limits;

/// Decodes UTF-8, or UTF-16 with a byte-order mark. It drops the mark, and ends every line with `\n`.
pub fn decode_text(bytes: &[u8]) -> Result<String, Diagnostic> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let is_flaw = |c| c == '\0' || is_malformed && c == char::REPLACEMENT_CHARACTER;
    if let Some(index) = text.lines().position(|line| line.contains(is_flaw)) {
        let message = format!("line {} is neither UTF-8 nor UTF-16 with a byte-order mark", index + 1);
        return Err(Diagnostic::new(message).hint("save it as UTF-8"));
    }
    // Files that were joined with `cat` carry a mark at each seam.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n"))
}

pub fn place_of(path: &Path) -> Place {
    Place { file: path.display().to_string(), line: None }
}

pub fn unreadable(path: &Path, error: &std::io::Error) -> Diagnostic {
    match error.kind() {
        ErrorKind::NotFound => Diagnostic::new("there is no such file or directory").hint("check the path"),
        _ => Diagnostic::new(format!("cannot read it: {error}")).hint("check the path and its permissions"),
    }
    .at(place_of(path))
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>, Diagnostic> {
    let too_large = || {
        Diagnostic::new(format!("the file is larger than the limit of {} MiB", limits::FILE_BYTES >> 20))
            .at(place_of(path))
            .hint("check that this is the file you meant, or split it")
    };
    let file = File::open(path).map_err(|error| unreadable(path, &error))?;
    let size = file.metadata().map_or(0, |metadata| metadata.len());
    if size > limits::FILE_BYTES {
        return Err(too_large());
    }
    // A pipe has no size to check beforehand.
    let mut bytes = Vec::with_capacity(usize::try_from(size).unwrap_or(0));
    let read = file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes).map_err(|error| unreadable(path, &error))?;
    if read as u64 > limits::FILE_BYTES { Err(too_large()) } else { Ok(bytes) }
}

/// Expands a leading `~/`, which no shell has seen when it comes from a file.
pub fn expand_home(path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encodings_and_line_ends_change_nothing() {
        let units = || "a: ü\r\nb\r\n".encode_utf16();
        let little: Vec<u8> = units().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = units().flat_map(u16::to_be_bytes).collect();
        let marked = [[&[0xff, 0xfe][..], &little].concat(), [&[0xfe, 0xff][..], &big].concat()];
        for bytes in marked.into_iter().chain(["\u{feff}a: ü\r\u{feff}b\n".into()]) {
            assert_eq!(decode_text(&bytes).unwrap(), "a: ü\nb\n");
        }
    }

    #[test]
    fn no_other_encoding_is_guessed() {
        assert!(decode_text(b"a: 1\nb: Z\xfcrich\n").unwrap_err().message.contains("line 2"));
        assert!(decode_text(b"# Z\xfcrich\n").is_err());
        assert!(decode_text(b"a\0:\0").unwrap_err().message.contains("byte-order mark"));
    }
}
