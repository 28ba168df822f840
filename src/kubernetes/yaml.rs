//! Changes a YAML document by single lines where it can, so that comments, order and quoting stay.

use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Document {
    text: String,
    value: Value,
}

/// A change to the line that holds a scalar, as a list item or as the value of a key.
pub(super) enum Line<'a> {
    Replace { old: &'a str, new: &'a str },
    Remove(&'a str),
    Append { after: &'a str, new: &'a str },
    Renumber { old: &'a str, new: u64 },
}

fn read(text: &str) -> Option<Value> {
    serde_saphyr::from_str(text.trim_start_matches('\u{feff}')).ok()
}

/// Why a text is no manifest.
pub struct Flaw {
    pub line: Option<u64>,
    pub what: &'static str,
    pub correction: &'static str,
}

/// What keeps the kubelet from reading a text as YAML. The parser's own message could quote a secret.
pub(super) fn flaw(text: &str) -> Option<Flaw> {
    let text = text.trim_start_matches('\u{feff}');
    if let Some(line) = line_with_tab(text) {
        return Some(Flaw { line: Some(line), what: "is indented with a tab", correction: "indent it with spaces" });
    }
    let line = serde_saphyr::from_str::<Value>(text).err()?.location().map(|place| place.line());
    Some(Flaw {
        line,
        what: "is not valid YAML",
        correction: "correct the indentation or quoting there, or just above",
    })
}

/// The kubelet refuses such a line, which some parsers take for more of the line before.
fn line_with_tab(text: &str) -> Option<u64> {
    let has_tab = |line: &str| line.trim_start_matches(' ').starts_with('\t') && line.trim_start().starts_with("- ");
    (1..).zip(text.lines()).find(|(_, line)| has_tab(line)).map(|(number, _)| number)
}

/// Quoted unless every version of YAML reads it as text.
fn scalar(text: &str) -> String {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "-_./:,;#=@+".contains(c);
    let is_text = text.starts_with("--") || text.starts_with(char::is_alphabetic) && text.contains('/');
    if is_text && text.chars().all(is_safe) && !text.ends_with(':') {
        text.into()
    } else {
        Value::from(text).to_string()
    }
}

/// What comes before the scalar, if the line holds this one.
fn opening<'a>(line: &'a str, wanted: &str) -> Option<&'a str> {
    let starts = [line.find("- ").filter(|at| line.trim_start().len() == line.len() - at), line.find(": ")];
    starts.into_iter().flatten().find_map(|at| {
        let (opening, rest) = line.split_at_checked(at + 2)?;
        let is_wanted =
            |value: Value| value == wanted || value.as_u64().is_some_and(|number| wanted.parse() == Ok(number));
        (rest.contains(wanted.get(..2).unwrap_or(wanted)) && is_wanted(read(rest)?)).then_some(opening)
    })
}

impl Line<'_> {
    /// The text with the change made, once for each line that it could be meant for.
    fn attempts(&self, text: &str) -> Vec<String> {
        let (Self::Replace { old, .. }
        | Self::Remove(old)
        | Self::Append { after: old, .. }
        | Self::Renumber { old, .. }) = self;
        let lines: Vec<&str> = text.split_inclusive('\n').collect();
        let attempt = |(index, line): (usize, &&str)| {
            let (opening, ending) = (opening(line, old)?, if line.ends_with("\r\n") { "\r\n" } else { "\n" });
            let written = |new: &str| format!("{opening}{}{ending}", scalar(new));
            let changed = match self {
                Self::Replace { new, .. } => written(new),
                Self::Remove(_) => String::new(),
                Self::Renumber { new, .. } => format!("{opening}{new}{ending}"),
                Self::Append { new, .. } => format!("{}{ending}{}", line.trim_end_matches(['\r', '\n']), written(new)),
            };
            Some([lines.get(..index)?.concat(), changed, lines.get(index + 1..)?.concat()].concat())
        };
        lines.iter().enumerate().filter_map(attempt).collect()
    }
}

impl Document {
    /// `None` unless it is a mapping.
    pub fn parse(text: &str) -> Option<Self> {
        Some(Self {
            text: text.to_owned(),
            value: read(text).filter(|value| value.is_object() && line_with_tab(text).is_none())?,
        })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn value(&self) -> &Value {
        &self.value
    }

    /// Makes `change`. The text is written anew unless `line` alone has the very same effect on it.
    pub fn change(&mut self, line: Option<Line<'_>>, change: impl FnOnce(&mut Value)) {
        let before = self.value.clone();
        change(&mut self.value);
        if self.value == before {
            return;
        }
        let by_line = line.map(|line| line.attempts(&self.text)).unwrap_or_default();
        let mut texts = by_line.into_iter().chain(std::iter::once_with(|| rewritten(&self.value)).flatten());
        let faithful = texts.find(|text| read(text).as_ref() == Some(&self.value));
        // JSON is YAML too.
        self.text = faithful.unwrap_or_else(|| format!("{:#}\n", self.value));
    }
}

fn rewritten(value: &Value) -> Option<String> {
    serde_saphyr::to_string(value).ok()
}

/// The value at the end of these keys, with whatever mappings lead there.
pub(super) fn entry<'a>(mut value: &'a mut Value, keys: &[&str]) -> &'a mut Value {
    for key in keys {
        if !value.is_object() {
            *value = Value::Object(Default::default());
        }
        value = &mut value[*key];
    }
    value
}

/// Sets or removes the item of this name in a list of `name` and `value` pairs.
pub(super) fn set_named(list: &mut Value, name: &str, value: Option<String>) {
    let mut items = list.as_array().cloned().unwrap_or_default();
    let place = items.iter().position(|item| item["name"] == name).unwrap_or(items.len());
    items.retain(|item| item["name"] != name);
    if let Some(value) = value {
        items.insert(place.min(items.len()), serde_json::json!({"name": name, "value": value}));
    }
    *list = items.into();
}

/// The pairs of such a list that have a value of their own.
pub(super) fn named(list: &Value) -> impl Iterator<Item = (&str, &str)> {
    list.as_array().into_iter().flatten().filter_map(|item| item["name"].as_str().zip(item["value"].as_str()))
}
