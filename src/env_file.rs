//! Reads an `EnvironmentFile` as systemd does.

use std::collections::BTreeMap;

pub type Environment = BTreeMap<String, String>;

/// A later line overrides an earlier one.
pub fn parse(text: &str) -> Environment {
    let (mut variables, mut rest) = (Environment::new(), text);
    while !rest.is_empty() {
        rest = rest.trim_start();
        let (line, after) = rest.split_once(['\n', '\r']).unwrap_or((rest, ""));
        let assignment = rest.split_once('=').filter(|_| line.contains('=') && !line.starts_with(['#', ';']));
        rest = match assignment {
            Some((name, value)) => {
                let mut characters = value.chars();
                variables.insert(name.trim().to_owned(), read_value(&mut characters));
                characters.as_str()
            }
            None => after,
        };
    }
    variables
}

/// Quotes count only before any bare text, and may span lines.
fn read_value(characters: &mut std::str::Chars<'_>) -> String {
    let (mut value, mut is_bare, mut kept) = (String::new(), false, 0);
    while let Some(c) = characters.next() {
        match c {
            '\n' | '\r' => break,
            ' ' | '\t' => {
                value.extend(is_bare.then_some(c));
                continue;
            }
            '\'' if !is_bare => value.extend(characters.take_while(|c| *c != '\'')),
            '"' if !is_bare => read_double_quoted(characters, &mut value),
            _ => {
                is_bare = true;
                value.extend(if c == '\\' { characters.next().filter(|c| *c != '\n') } else { Some(c) });
            }
        }
        kept = value.len();
    }
    value.truncate(kept);
    value
}

fn read_double_quoted(characters: &mut std::str::Chars<'_>, value: &mut String) {
    while let Some(c) = characters.next().filter(|c| *c != '"') {
        match (c == '\\').then(|| characters.next()).flatten() {
            Some('\n') => {}
            Some(escaped @ ('\\' | '"' | '$' | '`')) => value.push(escaped),
            other => value.extend([c].into_iter().chain(other)),
        }
    }
}

/// The host and port of each URL in a comma-separated list. IPv6 addresses lose their brackets.
pub fn addresses(urls: &str) -> Vec<(String, u16)> {
    urls.split(',').filter_map(address).collect()
}

pub fn address(url: &str) -> Option<(String, u16)> {
    let (host, port) = url.trim().split_once("://")?.1.trim_end_matches('/').rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?))
}

/// `text` with one address in the place of another, wherever that stands whole.
pub fn with_address(text: &str, old: std::net::IpAddr, new: std::net::IpAddr) -> String {
    let is_part = |c: char| c.is_ascii_hexdigit() || c == '.' || c == ':' && old.is_ipv6();
    let (old, new) = (old.to_string(), new.to_string());
    let replace = |piece: &str| match piece.strip_prefix(&old).filter(|rest| !rest.starts_with(is_part)) {
        Some(rest) => format!("{new}{rest}"),
        None => piece.to_owned(),
    };
    text.split_inclusive(|c| !is_part(c)).map(replace).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_quotes_and_repeats_read_as_in_systemd() {
        let read = parse("# A=1\r\nA=2\n B = 'x y' \nC=\"a\\nb\\\"\"\nA=3\nnoise\n");
        assert_eq!(read, [("A", "3"), ("B", "x y"), ("C", "a\\nb\"")].map(|(k, v)| (k.into(), v.into())).into());
    }

    #[test]
    fn a_value_may_span_lines() {
        let read = parse("A=a,\\\nb \"c\" \nB='x\nC=y'\nD=\"1\" '2' # 3\n");
        assert_eq!(
            read,
            [("A", "a,b \"c\""), ("B", "x\nC=y"), ("D", "12# 3")].map(|(k, v)| (k.into(), v.into())).into()
        );
    }

    #[test]
    fn urls_give_their_host_and_port() {
        assert_eq!(addresses("https://[::1]:2379,junk,http://a:1/"), [("::1".into(), 2379), ("a".into(), 1)]);
    }

    #[test]
    fn fuzzed_files_and_values() {
        crate::fuzz::text(&["# A=1\nB='x y'\nA=\"https://[::1]:2379,http://a:1\"\n"], |text| {
            let line = text.replace(char::is_control, "");
            assert_eq!(parse(&format!("A={}\n", crate::quote::env_value(&line)))["A"], line);
            parse(text).get("A").is_some_and(|urls| addresses(urls).len() == 2)
        });
    }
}
