//! A value as a file gives it, with the place where it was written.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::diagnostic::{Diagnostic, Place};
use crate::secret::Secrets;

pub type Map = IndexMap<Arc<str>, Node>;

#[derive(Clone, Debug)]
pub struct Origin {
    pub file: Arc<str>,
    /// 0 where there are no lines, as in `-e`.
    pub line: u32,
    /// The value was encrypted, or made from one that was, so no message may show it.
    pub secret: bool,
}

impl Origin {
    pub fn new(file: &str) -> Self {
        Self { file: file.into(), line: 0, secret: false }
    }

    pub fn line(&self, line: usize) -> Self {
        Self { line: u32::try_from(line).unwrap_or(0), ..self.clone() }
    }

    pub fn place(&self) -> Place {
        Place { file: self.file.to_string(), line: (self.line > 0).then_some(self.line.into()) }
    }

    pub fn error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(message).at(self.place())
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub origin: Origin,
    pub data: Data,
}

/// Equal values are equal wherever they were written.
impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.data == other.data
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Arc<str>),
    /// Text that holds Jinja, evaluated only if it is used.
    Template(Arc<str>),
    /// An Ansible Vault envelope, opened only if it is used.
    Vault(Arc<str>),
    List(Arc<[Node]>),
    Map(Arc<Map>),
}

impl Data {
    pub fn text_or_template(text: &str) -> Self {
        let has_jinja = text.contains('{') && ["{{", "{%", "{#"].iter().any(|opening| text.contains(opening));
        if has_jinja { Self::Template(text.into()) } else { Self::Text(text.into()) }
    }
}

impl Node {
    pub fn new(origin: &Origin, data: Data) -> Self {
        Self { origin: origin.clone(), data }
    }

    pub fn as_map(&self) -> Option<&Arc<Map>> {
        match &self.data {
            Data::Map(map) => Some(map),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        self.data == Data::Null
    }

    /// Such a value counts as not set.
    pub fn is_blank(&self) -> bool {
        self.is_null() || matches!(&self.data, Data::Text(text) if text.trim().is_empty())
    }

    /// A single value as text.
    pub fn scalar(&self) -> Option<String> {
        match &self.data {
            Data::Bool(value) => Some(value.to_string()),
            Data::Int(value) => Some(value.to_string()),
            Data::Float(value) => Some(format!("{value:?}")),
            Data::Text(text) | Data::Template(text) => Some(text.to_string()),
            Data::Null | Data::Vault(_) | Data::List(_) | Data::Map(_) => None,
        }
    }

    /// Adds each value in it that came from a vault.
    pub fn note_secrets(&self, secrets: &mut Secrets) {
        match &self.data {
            Data::Map(map) => map.values().for_each(|value| value.note_secrets(secrets)),
            Data::List(items) => items.iter().for_each(|item| item.note_secrets(secrets)),
            _ if self.origin.secret => {
                let text = self.scalar().unwrap_or_default();
                secrets.add(&text);
                secrets.add(text.trim());
            }
            _ => {}
        }
    }

    /// What kind of value this is, for a message.
    pub fn kind(&self) -> &'static str {
        match self.data {
            Data::Null => "empty",
            Data::Bool(_) => "true or false",
            Data::Int(_) | Data::Float(_) => "a number",
            Data::Text(_) | Data::Template(_) | Data::Vault(_) => "text",
            Data::List(_) => "a list",
            Data::Map(_) => "a mapping",
        }
    }

    /// Whether it is the same for every host and hides nothing.
    pub fn is_constant(&self) -> bool {
        match &self.data {
            Data::Template(_) | Data::Vault(_) => false,
            Data::List(items) => items.iter().all(Self::is_constant),
            Data::Map(map) => map.values().all(Self::is_constant),
            _ => true,
        }
    }

    pub fn to_json(&self) -> serde_json::Value {
        match &self.data {
            Data::Null | Data::Vault(_) => serde_json::Value::Null,
            Data::Bool(value) => (*value).into(),
            Data::Int(value) => (*value).into(),
            Data::Float(value) => (*value).into(),
            Data::Text(text) | Data::Template(text) => text.as_ref().into(),
            Data::List(items) => items.iter().map(Self::to_json).collect(),
            Data::Map(map) => map.iter().map(|(key, value)| (key.to_string(), value.to_json())).collect(),
        }
    }
}
