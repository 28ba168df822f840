//! The frame of a host's reply. Each section states its length, so no text on the host can open another.

use std::borrow::Cow;
use std::collections::BTreeMap;

pub(super) struct Sections<'a> {
    texts: BTreeMap<&'a str, Cow<'a, str>>,
    /// All that follows the last section.
    pub archive: &'a [u8],
}

impl<'a> Sections<'a> {
    /// `None` for a reply that was cut short, or is not one.
    pub fn read(mut rest: &'a [u8]) -> Option<Self> {
        let mut texts = BTreeMap::new();
        loop {
            let (head, body) = rest.split_at(rest.iter().position(|byte| *byte == b'\n')? + 1);
            let (length, name) = str::from_utf8(head).ok()?.trim_end().split_once(' ')?;
            let (text, after) = body.split_at_checked(length.parse().ok()?)?;
            if name == "archive" {
                return Some(Self { texts, archive: after });
            }
            texts.insert(name, String::from_utf8_lossy(text));
            rest = after;
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.texts.get(name).map(Cow::as_ref)
    }

    pub fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    pub fn lines(&self, name: &str) -> std::str::Lines<'_> {
        self.text(name).lines()
    }

    /// The sections whose names begin with `stem`, each with the rest of its name.
    pub fn all<'s>(&'s self, stem: &'s str) -> impl Iterator<Item = (&'s str, &'s str)> {
        self.texts.iter().filter_map(move |(name, text)| Some((name.strip_prefix(stem)?, text.as_ref())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_looks_like_a_section_stays_text() {
        let sections = Sections::read(b"4 unit\nreal21 targets\n\n4 unit\nfake0 archive0 archive\ntar").unwrap();
        assert_eq!((sections.text("unit"), sections.archive), ("real", &b"tar"[..]));
        assert_eq!(sections.text("targets"), "\n4 unit\nfake0 archive");
    }
}
