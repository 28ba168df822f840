//! The Python literals and shell-like words that INI inventories are made of.

use std::sync::Arc;

use crate::inventory::limits;
use crate::inventory::node::{Data, Map, Node, Origin};

/// Splits as Python's `shlex` does, where `#` starts a comment even inside a word. `None` for an open quote.
pub fn words(line: &str) -> Option<Vec<String>> {
    let (mut words, mut word) = (Vec::new(), None::<String>);
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            '#' => break,
            '\\' => word.get_or_insert_default().push(chars.next()?),
            '\'' | '"' => {
                let word = word.get_or_insert_default();
                loop {
                    match chars.next()? {
                        end if end == c => break,
                        '\\' if c == '"' => match chars.next()? {
                            escaped @ ('"' | '\\') => word.push(escaped),
                            other => word.extend(['\\', other]),
                        },
                        other => word.push(other),
                    }
                }
            }
            _ if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    Some(words)
}

/// The value of `text`, if all of it is a Python literal. `string` makes the value for each string in it.
pub fn literal(text: &str, origin: &Origin, string: fn(&str) -> Data) -> Option<Node> {
    let mut parser = Parser { rest: text, origin, string };
    let first = parser.value(0)?;
    if parser.at_end() {
        return Some(first);
    }
    let mut tuple = vec![first];
    while parser.eat(',') && !parser.at_end() {
        tuple.push(parser.value(0)?);
    }
    parser.at_end().then(|| Node::new(origin, Data::List(tuple.into())))
}

struct Parser<'a> {
    rest: &'a str,
    origin: &'a Origin,
    string: fn(&str) -> Data,
}

impl Parser<'_> {
    fn at_end(&self) -> bool {
        self.rest.trim_start().chars().next().is_none_or(|c| c == '#')
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.rest.trim_start().strip_prefix(wanted).inspect(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<Node> {
        if depth > limits::NESTING {
            return None;
        }
        let data = if let Some(quote) = ['\'', '"'].into_iter().find(|quote| self.eat(*quote)) {
            (self.string)(&self.quoted(quote)?)
        } else if self.eat('[') {
            Data::List(self.items(']', |parser| parser.value(depth + 1))?.0.into())
        } else if self.eat('(') {
            match self.items(')', |parser| parser.value(depth + 1))? {
                (mut items, false) if items.len() == 1 => return items.pop(),
                (items, _) => Data::List(items.into()),
            }
        } else if self.eat('{') {
            let (entries, _) = self.items('}', |parser| {
                let key = parser.value(depth + 1)?.scalar().filter(|_| parser.eat(':'))?;
                Some((Arc::from(key), parser.value(depth + 1)?))
            })?;
            Data::Map(Arc::new(Map::from_iter(entries)))
        } else {
            self.atom()?
        };
        Some(Node::new(self.origin, data))
    }

    /// The items up to `close`, and whether a comma follows the last.
    fn items<T>(&mut self, close: char, item: impl Fn(&mut Self) -> Option<T>) -> Option<(Vec<T>, bool)> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') {
                return self.eat(close).then_some((items, false));
            }
        }
        Some((items, true))
    }

    fn quoted(&mut self, quote: char) -> Option<String> {
        let mut text = String::new();
        let mut chars = self.rest.chars();
        loop {
            match chars.next()? {
                end if end == quote => break,
                '\\' => match chars.next()? {
                    'n' => text.push('\n'),
                    'r' => text.push('\r'),
                    't' => text.push('\t'),
                    escaped @ ('\\' | '\'' | '"') => text.push(escaped),
                    kind @ ('x' | 'u') => {
                        let digits: String = chars.by_ref().take(if kind == 'x' { 2 } else { 4 }).collect();
                        text.push(char::from_u32(u32::from_str_radix(&digits, 16).ok()?)?);
                    }
                    other => text.extend(['\\', other]),
                },
                other => text.push(other),
            }
        }
        self.rest = chars.as_str();
        Some(text)
    }

    fn atom(&mut self) -> Option<Data> {
        let text = self.rest.trim_start();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"+-._".contains(c)).unwrap_or(text.len());
        let (word, rest) = text.split_at(end);
        self.rest = rest;
        match word {
            "True" => Some(Data::Bool(true)),
            "False" => Some(Data::Bool(false)),
            "None" => Some(Data::Null),
            _ => number(word),
        }
    }
}

fn number(word: &str) -> Option<Data> {
    let unsigned = word.strip_prefix(['+', '-']).unwrap_or(word);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') || word.ends_with('_') || word.contains("__") {
        return None;
    }
    let digits = unsigned.replace('_', "").to_ascii_lowercase();
    let magnitude = match digits.split_at_checked(2) {
        Some(("0x", rest)) => i64::from_str_radix(rest, 16).ok()?,
        Some(("0o", rest)) => i64::from_str_radix(rest, 8).ok()?,
        Some(("0b", rest)) => i64::from_str_radix(rest, 2).ok()?,
        _ if digits.contains(['.', 'e']) => return word.replace('_', "").parse().ok().map(Data::Float),
        _ => digits.parse().ok().filter(|value| *value == 0 || !digits.starts_with('0'))?,
    };
    Some(Data::Int(if word.starts_with('-') { magnitude.checked_neg()? } else { magnitude }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_whole_literals_are_converted() {
        let read = |text| literal(text, &Origin::new("test"), Data::text_or_template).map(|node| node.to_json());
        assert_eq!(
            read("{'a': [1, -2.5, None], \"b\": (True,)} # note"),
            Some(json!({"a": [1, -2.5, null], "b": [true]}))
        );
        assert_eq!(read("1,2"), Some(json!([1, 2])));
        for text in ["true", "0640", "3.5.9", "8G", "[a]", "'a' b", "{{ x }}", "", "-", "inf"] {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn words_keep_quoted_spaces_and_drop_comments() {
        assert_eq!(words(r#"a b="c \"d" e='#'f#g h"#).unwrap(), ["a", "b=c \"d", "e=#f"]);
        assert_eq!(words("a='b"), None);
    }
}
