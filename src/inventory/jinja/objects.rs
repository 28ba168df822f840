//! The inventory as templates see it.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};

use indexmap::IndexMap;
use minijinja::value::{Enumerator, Object, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::language::{self, invalid};
use super::{Evaluator, Outcome};
use crate::inventory::limits;
use crate::inventory::node::{Data, Node, Origin};
use crate::inventory::read::listing::HostId;

/// One host's variables. They cannot be listed, since that would evaluate them all.
pub struct Variables {
    pub evaluator: Weak<Evaluator>,
    pub host: HostId,
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<variables>")
    }
}

impl Object for Variables {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.evaluator.upgrade()?.variable(self.host, key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::NonEnumerable
    }
}

/// What a template sees: its host's variables, and those of the login, which `hostvars` holds only if they are set.
#[derive(Debug)]
pub struct Context(pub Variables);

impl Object for Context {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let (evaluator, host, name) = (self.0.evaluator.upgrade()?, self.0.host, key.as_str()?);
        let catalog = &evaluator.catalog;
        let (alias, given) = match name {
            "ansible_host" => ("ansible_ssh_host", Some(&*catalog.hosts[host].name)),
            "ansible_user" => ("ansible_ssh_user", catalog.default_user.as_deref()),
            _ => return evaluator.variable(host, name),
        };
        evaluator.variable(host, name).or_else(|| evaluator.variable(host, alias)).or(given.map(Value::from))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::NonEnumerable
    }
}

#[derive(Debug)]
struct HostVars(Weak<Evaluator>);

impl Object for HostVars {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let host = self.0.upgrade()?.catalog.hosts.get_index_of(key.as_str()?)?;
        Some(Value::from_object(Variables { evaluator: self.0.clone(), host }))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let names = |evaluator: Arc<Evaluator>| evaluator.catalog.hosts.keys().map(Value::from).collect();
        Enumerator::Values(self.0.upgrade().map(names).unwrap_or_default())
    }
}

/// A mapping from the inventory. An entry that failed matters only if it is read.
#[derive(Debug)]
pub struct Mapping {
    evaluator: Weak<Evaluator>,
    entries: IndexMap<Arc<str>, Outcome>,
    size: usize,
}

impl Mapping {
    pub(super) fn new(evaluator: Weak<Evaluator>, entries: IndexMap<Arc<str>, Outcome>) -> Self {
        let values = entries.values().filter_map(|entry| entry.result.as_ref().ok());
        Self { size: values.map(size).fold(1, usize::saturating_add), evaluator, entries }
    }

    pub fn of(entries: impl IntoIterator<Item = (Arc<str>, Value)>) -> Value {
        let outcome = |value| Outcome { result: Ok(value), marks: Default::default() };
        Value::from_object(Self::new(
            Weak::new(),
            entries.into_iter().map(|(key, value)| (key, outcome(value))).collect(),
        ))
    }
}

impl Object for Mapping {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        // Keys are kept as text, also those written as numbers.
        let entry = match key.as_str() {
            Some(key) => self.entries.get(key)?,
            None => self.entries.get(key.as_i64()?.to_string().as_str())?,
        };
        match self.evaluator.upgrade() {
            Some(evaluator) => evaluator.deliver(entry),
            None => entry.result.clone().ok(),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.entries.keys().map(Value::from).collect())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.entries.len())
    }
}

/// The names that Ansible itself defines.
pub fn magic(evaluator: &Evaluator, host: HostId, name: &str) -> Option<Value> {
    let entry = &evaluator.catalog.hosts[host];
    let text = |path: &Path| Value::from(path.display().to_string());
    let file = || std::path::absolute(&*entry.origin.file).ok();
    Some(match name {
        "inventory_hostname" => Value::from(&entry.name),
        "inventory_hostname_short" if entry.name.parse::<std::net::IpAddr>().is_ok() => Value::from(&entry.name),
        "inventory_hostname_short" => entry.name.split('.').next()?.into(),
        "inventory_file" => text(&file()?),
        "inventory_dir" => text(file()?.parent()?),
        "playbook_dir" => text(&std::env::current_dir().ok()?),
        "group_names" => entry.group_names().iter().map(Value::from).collect(),
        "groups" => evaluator.language.groups.clone(),
        "hostvars" => Value::from_object(HostVars(evaluator.this.clone())),
        "vars" => Value::from_object(Variables { evaluator: evaluator.this.clone(), host }),
        "omit" => Value::from(()),
        "lookup" | "query" | "q" if evaluator.catalog.variable(host, name).is_none() => {
            language::lookup_function(evaluator.this.clone(), host, name != "lookup")
        }
        _ => return None,
    })
}

/// A node as it stands, with nothing evaluated.
pub fn constant(node: &Node) -> Value {
    match &node.data {
        Data::Null | Data::Vault(_) => Value::from(()),
        Data::Bool(value) => Value::from(*value),
        Data::Int(value) => Value::from(*value),
        Data::Float(value) => Value::from(*value),
        Data::Text(text) | Data::Template(text) => Value::from(text),
        Data::List(items) => items.iter().map(constant).collect(),
        Data::Map(map) => Mapping::of(map.iter().map(|(key, value)| (key.clone(), constant(value)))),
    }
}

pub fn to_node(value: &Value, origin: &Origin, depth: usize) -> Result<Node, Error> {
    if depth > limits::NESTING || (depth == 0 && size(value) > limits::TEMPLATE_OUTPUT) {
        return Err(ErrorKind::OutOfFuel.into());
    }
    let nested = |value: &Value| to_node(value, origin, depth + 1);
    let data = match value.kind() {
        ValueKind::Undefined => return Err(Error::new(ErrorKind::UndefinedError, "a part of it is undefined")),
        ValueKind::None => Data::Null,
        ValueKind::Bool => Data::Bool(value.is_true()),
        ValueKind::Number => match value.as_i64().filter(|_| value.is_integer()) {
            Some(number) => Data::Int(number),
            None => Data::Float(value.clone().try_into()?),
        },
        ValueKind::String => Data::Text(value.to_str().unwrap_or_default()),
        ValueKind::Seq | ValueKind::Iterable => {
            Data::List(value.try_iter()?.map(|item| nested(&item)).collect::<Result<_, _>>()?)
        }
        ValueKind::Map => {
            let entries = value.try_iter()?.map(|key| Ok((key.to_string().into(), nested(&value.get_item(&key)?)?)));
            Data::Map(Arc::new(entries.collect::<Result<_, Error>>()?))
        }
        _ => return Err(invalid("the result is not a plain value")),
    };
    Ok(Node::new(origin, data))
}

/// Items and bytes of text, counted no further than just past the limit.
pub fn size(value: &Value) -> usize {
    fn add(value: &Value, depth: usize, total: &mut usize) {
        let known = value.downcast_object_ref::<Mapping>().map(|mapping| mapping.size);
        let own =
            if depth > limits::NESTING { usize::MAX } else { known.or(value.as_str().map(str::len)).unwrap_or(0) };
        *total = total.saturating_add(own).saturating_add(1);
        if known.is_some() || value.as_object().is_none() {
            return;
        }
        for item in value.try_iter().into_iter().flatten() {
            if *total > limits::TEMPLATE_OUTPUT {
                return;
            }
            let item = if value.kind() == ValueKind::Map { value.get_item(&item).unwrap_or_default() } else { item };
            add(&item, depth + 1, total);
        }
    }
    let mut total = 0;
    add(value, 0, &mut total);
    total
}
