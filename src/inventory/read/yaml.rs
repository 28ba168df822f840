//! YAML and JSON as Ansible reads them: YAML 1.1 scalars, merge keys, `!vault` and `!unsafe`.
//!
//! This works on the parser's events, because serde cannot give each value's line, tag and quoting together.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::json;
use crate::diagnostic::Diagnostic;
use crate::inventory::limits;
use crate::inventory::node::{Data, Map, Node, Origin};

pub fn parse(text: &str, origin: &Origin, warnings: &mut Vec<Diagnostic>) -> Result<Node, Diagnostic> {
    if let Some(document) = json::parse(text, origin) {
        return Ok(document);
    }
    let mut options = Options::default();
    options.set_emit_comments(false);
    options.block_scalar_eof_without_line_feed = true;
    let parser = Parser::new_from_str_with_options(text, options);
    Builder { parser, text, origin, warnings, anchors: HashMap::new(), keys: HashSet::new(), values: 0, deepest: 0 }
        .document()
}

struct Anchor {
    node: Node,
    values: usize,
    height: usize,
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    origin: &'a Origin,
    warnings: &'a mut Vec<Diagnostic>,
    anchors: HashMap<usize, Anchor>,
    /// Every host repeats the same names, which can share their memory.
    keys: HashSet<Arc<str>>,
    values: usize,
    deepest: usize,
}

#[derive(Clone, Copy, Default)]
struct Context {
    depth: usize,
    /// Inside `!unsafe`, where Jinja is plain text.
    verbatim: bool,
}

impl<'a> Builder<'a> {
    fn document(&mut self) -> Result<Node, Diagnostic> {
        let mut document = Node::new(self.origin, Data::Null);
        loop {
            match self.next()? {
                (Event::StreamEnd { .. }, _) => return Ok(document),
                (event, origin) if event.is_node() => {
                    let node = self.node(event, origin, Context::default())?;
                    if document.is_null() {
                        document = node;
                    } else if !node.is_null() {
                        let error = node.origin.error("a second YAML document starts here");
                        return Err(error.hint("remove the `---` above, or move what follows to another file"));
                    }
                }
                _ => {}
            }
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, Origin), Diagnostic> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, self.origin.line(span.start.line()))),
            Some(Err(error)) => Err(self.syntax_error(&error)),
            None => Err(self.origin.error("the file ends too early")),
        }
    }

    fn syntax_error(&self, error: &ScanError) -> Diagnostic {
        let number = error.marker().line();
        let line = self.text.lines().nth(number.saturating_sub(1)).unwrap_or_default();
        let stray =
            self.text.lines().take(number).enumerate().find_map(|(index, line)| Some((index + 1, pasted(line)?)));
        let hint = if let Some((number, hint)) = stray {
            return self.origin.line(number).error("this is not valid YAML").hint(hint);
        } else if line.trim_start_matches(' ').starts_with('\t') {
            "indent with spaces, not tabs"
        } else if line.contains(": {{") || line.contains("- {{") {
            QUOTE_TEMPLATES
        } else {
            "check the indentation, colons and quotes on this line and the one above"
        };
        self.origin.line(number).error(format!("this is not valid YAML: {}", error.info())).hint(hint)
    }

    fn count(&mut self, values: usize, depth: usize, origin: &Origin) -> Result<(), Diagnostic> {
        self.values += values;
        self.deepest = self.deepest.max(depth);
        if depth > limits::NESTING {
            let message = format!("values are nested deeper than the limit of {} levels", limits::NESTING);
            return Err(origin.error(message).hint("flatten this value"));
        }
        if self.values > limits::VALUES {
            let message = format!("with its aliases expanded, the file passes the limit of {} values", limits::VALUES);
            return Err(origin.error(message).hint("put shared values in a group's `vars`"));
        }
        Ok(())
    }

    fn node(&mut self, event: Event<'a>, origin: Origin, outer: Context) -> Result<Node, Diagnostic> {
        let (values_before, deepest_before) = (self.values, std::mem::take(&mut self.deepest));
        self.count(1, outer.depth, &origin)?;
        let anchor = event.anchor_id();
        let tag = event.tag().map(|tag| tag_name(tag, &origin)).transpose()?;
        let inner = Context { depth: outer.depth + 1, verbatim: outer.verbatim || tag == Some("unsafe") };
        let data = match event {
            Event::Scalar { value, style, .. } => match tag {
                Some("vault" | "vault-encrypted") => Data::Vault(value.as_ref().into()),
                Some("int" | "float" | "bool" | "null") => plain(&value).unwrap_or(Data::Text(value.as_ref().into())),
                _ => (matches!(style, ScalarStyle::Plain { .. }) && tag != Some("str"))
                    .then(|| plain(&value))
                    .flatten()
                    .unwrap_or_else(|| {
                        if inner.verbatim { Data::Text(value.as_ref().into()) } else { Data::text_or_template(&value) }
                    }),
            },
            Event::SequenceStart { .. } => self.sequence(inner)?,
            Event::MappingStart { .. } => self.mapping(inner)?,
            Event::Alias { anchor_id, .. } => {
                let Some(Anchor { node, values, height }) = self.anchors.get(&anchor_id) else {
                    return Err(origin.error("this alias is inside its own anchor").hint("remove the alias"));
                };
                let data = node.data.clone();
                self.count(*values, outer.depth + height, &origin)?;
                data
            }
            _ => return Err(origin.error("a value is missing here")),
        };
        let node = Node { origin, data };
        if let Some(id) = anchor {
            let (values, height) = (self.values - values_before, self.deepest - outer.depth);
            self.anchors.insert(id, Anchor { node: node.clone(), values, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn sequence(&mut self, context: Context) -> Result<Data, Diagnostic> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => return Ok(Data::List(items.into())),
                (event, origin) => items.push(self.node(event, origin, context)?),
            }
        }
    }

    fn mapping(&mut self, context: Context) -> Result<Data, Diagnostic> {
        let (mut own, mut merged) = (Map::new(), Map::new());
        loop {
            let (event, origin) = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                break;
            }
            let merges = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = self.key(event, &origin, context)?;
            // A value is reported at its key's line, where a person looks for it.
            let (event, _) = self.next()?;
            let value = self.node(event, origin.clone(), context)?;
            if merges {
                merge(&mut merged, &value)?;
            } else if let Some(earlier) = own.insert(key.clone(), value) {
                let message = format!("`{key}` replaces the one on line {}", earlier.origin.line);
                self.warnings.push(origin.error(message).hint("keep only one of them"));
            }
        }
        if !merged.is_empty() {
            merged.extend(own);
            own = merged;
        }
        Ok(json::mapping(own))
    }

    fn key(&mut self, event: Event<'a>, origin: &Origin, context: Context) -> Result<Arc<str>, Diagnostic> {
        if let (Some((text, _)), None) = (event.scalar(), event.anchor_id()) {
            let key = self.keys.get(text).cloned().unwrap_or_else(|| text.into());
            self.keys.insert(key.clone());
            return Ok(key);
        }
        let key = self.node(event, origin.clone(), context)?;
        key.scalar().map(Arc::from).ok_or_else(|| origin.error("a name is expected here").hint(QUOTE_TEMPLATES))
    }
}

const QUOTE_TEMPLATES: &str = "put quotes around a value that starts with `{{`";

/// What to do about something that came along when the line was copied. The parser stumbles only later.
fn pasted(line: &str) -> Option<&'static str> {
    let code = line.split(['#', '"', '\'']).next().unwrap_or(line);
    if code.starts_with("```") {
        Some("remove the Markdown fence")
    } else if code.trim_start().starts_with("//") {
        Some("start a comment with `#`, not `//`")
    } else {
        code.contains(|c: char| c.is_whitespace() && !c.is_ascii())
            .then_some("replace the no-break space with an ordinary one")
    }
}

fn tag_name(tag: &Tag, origin: &Origin) -> Result<&'static str, Diagnostic> {
    ["vault", "vault-encrypted", "unsafe", "str", "int", "float", "bool", "null", "map", "seq", "binary", "timestamp"]
        .into_iter()
        .find(|name| *name == tag.suffix())
        .ok_or_else(|| {
            origin.error("this YAML tag is not known").hint("put quotes around a value that starts with `!`")
        })
}

fn merge(into: &mut Map, value: &Node) -> Result<(), Diagnostic> {
    match &value.data {
        Data::Map(map) => into.extend(map.iter().map(|(key, value)| (key.clone(), value.clone()))),
        // The first of several wins.
        Data::List(items) => items.iter().rev().try_for_each(|item| merge(into, item))?,
        _ => return Err(value.origin.error("`<<` takes a mapping").hint("write `<<: *name`")),
    }
    Ok(())
}

/// What an unquoted scalar means in YAML 1.1, unless it is text.
fn plain(text: &str) -> Option<Data> {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Some(Data::Null),
        "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => Some(Data::Bool(true)),
        "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => Some(Data::Bool(false)),
        _ if text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => number(text),
        _ => None,
    }
}

fn number(text: &str) -> Option<Data> {
    static NUMBER: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let integer = "0b[01_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]*(:[0-5]?[0-9])*";
        let exponent = "([eE][-+][0-9]+)?";
        Regex::new(&format!(r"^([-+]?({integer}|[0-9][0-9_]*\.[0-9_]*{exponent})|\.[0-9][0-9_]*{exponent})$")).ok()
    });
    if !NUMBER.as_ref()?.is_match(text) {
        return None;
    }
    let text = text.replace('_', "");
    if text.contains('.') {
        return text.parse().ok().map(Data::Float);
    }
    let digits = text.trim_start_matches(['+', '-']);
    let magnitude = match digits.split_at_checked(2) {
        Some(("0b", rest)) => i64::from_str_radix(rest, 2).ok()?,
        Some(("0x", rest)) => i64::from_str_radix(rest, 16).ok()?,
        _ if digits.starts_with('0') => i64::from_str_radix(digits, 8).ok()?,
        _ => digits.split(':').try_fold(0_i64, |sum, part| sum.checked_mul(60)?.checked_add(part.parse().ok()?))?,
    };
    Some(Data::Int(if text.starts_with('-') { -magnitude } else { magnitude }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(text: &str) -> serde_json::Value {
        parse(text, &Origin::new("test"), &mut Vec::new()).unwrap().to_json()
    }

    #[test]
    fn scalars_follow_yaml_1_1() {
        assert_eq!(
            read("[yes, Off, y, n, 0640, 089, 0x1f, 1_000, 1:30, 3.10, 3.5.9, 1e3, '7', ~, !!str 5, -5]"),
            json!([true, false, "y", "n", 416, "089", 31, 1000, 90, 3.1, "3.5.9", "1e3", "7", null, "5", -5])
        );
    }

    #[test]
    fn own_keys_beat_merged_ones_and_the_first_merge_beats_the_second() {
        let document = read("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}");
        assert_eq!(document["c"], json!({"x": 3, "y": 1, "z": 2}));
    }

    #[test]
    fn json_may_use_tabs_surrogate_pairs_and_trailing_commas() {
        assert_eq!(read("{\n\t\"a\":\t\"\\ud83d\\ude00\\/\",\n}"), json!({"a": "😀/"}));
    }
}
