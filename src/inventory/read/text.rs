//! Files as text, however they were saved.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::diagnostic::{Diagnostic, Place};
use crate::inventory::limits;

/// Decodes UTF-8 or UTF-16, drops a byte-order mark and ends every line with `\n`.
pub fn decode_text(bytes: &[u8]) -> Result<String, Diagnostic> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => utf8(bytes)?,
    };
    if text.contains('\0') {
        return Err(not_text("the file is not text"));
    }
    let text = if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text };
    // Files that were joined with `cat` carry a mark at each seam.
    if text.contains('\u{feff}') {
        return Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"));
    }
    Ok(text)
}

/// A comment in a legacy code page harms nothing. Anywhere else, the intended letter would be a guess.
fn utf8(bytes: &[u8]) -> Result<String, Diagnostic> {
    if let Ok(text) = str::from_utf8(bytes) {
        return Ok(text.to_owned());
    }
    for (index, line) in bytes.split(|byte| *byte == b'\n').enumerate() {
        let Some(chunk) = line.utf8_chunks().next().filter(|chunk| !chunk.invalid().is_empty()) else { continue };
        let before = chunk.valid().trim_start();
        let unquoted_comment = before.split_once(" #").is_some_and(|(code, _)| !code.contains(['"', '\'']));
        if !before.starts_with(['#', ';']) && !unquoted_comment {
            return Err(not_text(&format!("line {} is neither UTF-8 nor UTF-16", index + 1)));
        }
    }
    Ok(String::from_utf8_lossy(bytes).into_owned())
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Diagnostic> {
    let (pairs, rest) = bytes.as_chunks();
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<String, _>>()
        .ok()
        .filter(|_| rest.is_empty())
        .ok_or_else(|| not_text("the file starts as UTF-16 but is damaged"))
}

fn not_text(message: &str) -> Diagnostic {
    Diagnostic::new(message).hint("save it as UTF-8")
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
        for bytes in marked.into_iter().chain([little, big, "\u{feff}a: ü\r\u{feff}b\n".into()]) {
            assert_eq!(decode_text(&bytes).unwrap(), "a: ü\nb\n");
        }
    }

    #[test]
    fn a_legacy_code_page_passes_only_in_comments() {
        assert!(decode_text(b"# Z\xfcrich\na: 1 # Z\xfcrich\n").is_ok());
        assert!(decode_text(b"a: 1\nb: Z\xfcrich\n").unwrap_err().message.contains("line 2"));
        assert!(decode_text(b"b: \"x # Z\xfcrich\"\n").is_err());
    }
}
