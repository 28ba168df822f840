//! Reads an `EnvironmentFile` as systemd does.

use std::collections::BTreeMap;

pub type Environment = BTreeMap<String, String>;

/// A later line overrides an earlier one.
pub fn parse(text: &str) -> Environment {
    text.lines()
        .map(str::trim)
        .filter(|line| !line.starts_with(['#', ';']))
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.trim().to_owned(), unquote(value.trim())))
        .collect()
}

fn unquote(value: &str) -> String {
    if let Some(literal) = value.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')) {
        return literal.to_owned();
    }
    let quoted = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let mut characters = quoted.unwrap_or(value).chars().peekable();
    let mut text = String::new();
    while let Some(c) = characters.next() {
        let escaped = characters.next_if(|next| c == '\\' && (quoted.is_none() || "\\\"$`".contains(*next)));
        text.push(escaped.unwrap_or(c));
    }
    text
}

/// The host and port of each URL in a comma-separated list. IPv6 addresses lose their brackets.
pub fn addresses(urls: &str) -> Vec<(String, u16)> {
    urls.split(',').filter_map(address).collect()
}

pub fn address(url: &str) -> Option<(String, u16)> {
    let (host, port) = url.trim().split_once("://")?.1.trim_end_matches('/').rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?))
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
    fn urls_give_their_host_and_port() {
        assert_eq!(addresses("https://[::1]:2379,junk,http://a:1/"), [("::1".into(), 2379), ("a".into(), 1)]);
    }

    #[test]
    fn fuzzed_files_and_values() {
        crate::fuzz::text(&["# A=1\nB='x y'\nA=\"https://[::1]:2379,http://a:1\"\n"], |text| {
            let line = text.replace(char::is_control, "");
            assert_eq!(parse(&format!("A={}\n", crate::host::quote::env_value(&line)))["A"], line);
            parse(text).get("A").is_some_and(|urls| addresses(urls).len() == 2)
        });
    }
}
