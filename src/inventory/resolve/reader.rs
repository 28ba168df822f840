//! Reads typed values for a host, and collects every mistake instead of stopping at the first.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::values::Parsed;
use crate::diagnostic::{Diagnostic, Place, nearest};
use crate::inventory::catalog::{Catalog, Entry};
use crate::inventory::jinja::{DEFAULT_ORIGIN, Evaluator, Failure};
use crate::inventory::node::{Data, Node};
use crate::inventory::read::listing::HostId;
use crate::inventory::{Inventory, Reading};
use crate::secret::Secrets;

const HIDDEN: &str = "<secret>";

pub struct Run<'a> {
    pub inventory: &'a Inventory,
    pub evaluator: Arc<Evaluator>,
    pub needs_facts: Cell<bool>,
    pub warnings: RefCell<IndexSet<Diagnostic>>,
    pub secrets: RefCell<Secrets>,
    errors: RefCell<IndexMap<Diagnostic, IndexSet<HostId>>>,
    readings: RefCell<IndexMap<(String, serde_json::Value, Place), IndexSet<HostId>>>,
}

impl<'a> Run<'a> {
    pub fn new(inventory: &'a Inventory, evaluator: Arc<Evaluator>) -> Self {
        let (needs_facts, warnings, secrets, errors, readings) = Default::default();
        Self { inventory, evaluator, needs_facts, warnings, secrets, errors, readings }
    }

    pub fn catalog(&self) -> &'a Catalog {
        &self.inventory.catalog
    }

    pub fn scope(&'a self, host: HostId) -> Scope<'a> {
        Scope { run: self, host }
    }

    pub fn error(&self, error: Diagnostic) {
        self.errors.borrow_mut().entry(error).or_default();
    }

    pub fn has_errors(&self) -> bool {
        !self.errors.borrow().is_empty()
    }

    /// `value` if nothing was wrong, and otherwise each mistake once, in file order.
    pub fn finish<T>(&self, value: T) -> Result<T, Vec<Diagnostic>> {
        let with_hosts = |(error, hosts): (Diagnostic, IndexSet<HostId>)| {
            let mut names: Vec<&str> = hosts.iter().take(3).map(|host| &*self.catalog().hosts[*host].name).collect();
            let more = format!("and {} more", hosts.len() - names.len());
            names.extend((hosts.len() > names.len()).then_some(more.as_str()));
            if names.is_empty() { error } else { error.detail(format!("for {}", names.join(", "))) }
        };
        let mut errors: Vec<_> = self.errors.take().into_iter().map(with_hosts).collect();
        errors.sort_by_key(|error| error.place.clone().map(|place| (place.file, place.line)));
        if errors.is_empty() { Ok(value) } else { Err(errors) }
    }

    pub fn readings(&self) -> Vec<Reading> {
        let name = |host: HostId| self.catalog().hosts[host].name.to_string();
        let reading = |((variable, value, place), hosts): (_, IndexSet<_>)| Reading {
            variable,
            value,
            place,
            hosts: hosts.into_iter().map(name).collect(),
        };
        self.readings.take().into_iter().map(reading).collect()
    }
}

/// One host's view of the variables.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub run: &'a Run<'a>,
    pub host: HostId,
}

enum Found<'a> {
    Unset,
    /// Set, but it failed or waits for facts.
    Open,
    Value(Field<'a>),
}

impl<'a> Scope<'a> {
    pub fn entry(self) -> &'a Entry {
        &self.run.catalog().hosts[self.host]
    }

    pub fn error(self, error: Diagnostic) {
        self.run.errors.borrow_mut().entry(error).or_default().insert(self.host);
    }

    /// What the inventory sets. An empty value counts as not set.
    pub fn field(self, name: &str) -> Option<Field<'a>> {
        self.first(&[name])
    }

    /// The first of `names` that the inventory sets.
    pub fn first(self, names: &[impl AsRef<str>]) -> Option<Field<'a>> {
        self.search(names, true)
    }

    /// Like [`Self::first`], for a value that is needed before any fact can be had.
    pub fn first_exact(self, names: &[&str]) -> Option<Field<'a>> {
        self.search(names, false)
    }

    pub fn get<T>(self, name: &str, parse: impl Fn(&str) -> Parsed<T>) -> Option<T> {
        self.field(name)?.parse(parse)
    }

    /// The inventory's value, or else the default that templates see too.
    pub fn field_or_default(self, name: &str) -> Option<Field<'a>> {
        match self.find(name, self.run.catalog().variable(self.host, name), true) {
            Found::Unset => self.find(name, self.run.inventory.language.default(name), true),
            found => found,
        }
        .into_field()
    }

    /// The result is a placeholder if an error was reported or facts are needed.
    pub fn or_default<T: Default>(self, name: &str, parse: impl Fn(&str) -> Parsed<T>) -> T {
        self.field_or_default(name).and_then(|field| field.parse(parse)).unwrap_or_default()
    }

    /// Where the first of `names` is set, or else where the host is listed.
    pub fn place(self, names: &[impl AsRef<str>]) -> Place {
        let node = names.iter().find_map(|name| self.run.catalog().variable(self.host, name.as_ref()));
        node.map_or(&self.entry().origin, |node| &node.origin).place()
    }

    fn search(self, names: &[impl AsRef<str>], may_wait: bool) -> Option<Field<'a>> {
        let find = |name: &str| self.find(name, self.run.catalog().variable(self.host, name), may_wait);
        names.iter().map(|name| find(name.as_ref())).find(|found| !matches!(found, Found::Unset))?.into_field()
    }

    fn find(self, name: &str, node: Option<&Node>, may_wait: bool) -> Found<'a> {
        let Some(node) = node else { return Found::Unset };
        match self.run.evaluator.resolve(self.host, name, node) {
            Ok(node) if node.is_blank() => Found::Unset,
            Ok(node) => {
                let field = Field { scope: self, name: name.to_owned(), node };
                field.record();
                Found::Value(field)
            }
            Err(Failure::NeedsFacts) if may_wait => {
                self.run.needs_facts.set(true);
                Found::Open
            }
            Err(failure) => {
                let mut error = failure.into_error(&format!("`{name}` is needed to log in, but"));
                error.place.get_or_insert_with(|| node.origin.place().into());
                self.error(error);
                Found::Open
            }
        }
    }
}

impl<'a> Found<'a> {
    fn into_field(self) -> Option<Field<'a>> {
        match self {
            Self::Value(field) => Some(field),
            Self::Unset | Self::Open => None,
        }
    }
}

/// The one value that the hosts which set `names` agree on.
pub fn agreed<'a, T: PartialEq>(
    scopes: &[Scope<'a>],
    names: &[impl AsRef<str>],
    read: impl Fn(&Field<'a>) -> Option<T>,
) -> Option<T> {
    let mut values =
        scopes.iter().filter_map(|scope| scope.first(names)).filter_map(|field| Some((read(&field)?, field)));
    let (value, first) = values.next()?;
    for (_, other) in values.filter(|(other, _)| *other != value) {
        let side = |field: &Field| {
            format!("{} has {} from {}", field.scope.entry().name, field.quoted(), field.node.origin.place())
        };
        let error = other.node.origin.error(format!("`{}` must be the same for every member", other.name));
        other.scope.run.error(error.details([side(&first), side(&other)]).hint("set it once, for the `etcd` group"));
    }
    Some(value)
}

/// An evaluated variable, or a part of one.
#[derive(Clone)]
pub struct Field<'a> {
    pub scope: Scope<'a>,
    pub name: String,
    pub node: Node,
}

impl<'a> Field<'a> {
    /// Spaces around the value are dropped.
    pub fn parse<T>(&self, parse: impl Fn(&str) -> Parsed<T>) -> Option<T> {
        self.parse_verbatim(|text| parse(text.trim()))
    }

    pub fn parse_verbatim<T>(&self, parse: impl Fn(&str) -> Parsed<T>) -> Option<T> {
        let text = self.node.scalar().ok_or_else(|| "write a single value".to_owned());
        text.and_then(|text| parse(&text)).map_err(|hint| self.reject(hint)).ok()
    }

    pub fn reject(&self, hint: impl Into<String>) {
        // A default is wrong only because of a value that it is made from, which has its own error.
        if !(self.is_default() && self.scope.run.has_errors()) {
            let value = self.quoted();
            let comment = value.contains(" #").then_some("the `#` and what follows are part of the value here");
            self.scope.error(
                self.node.origin.error(format!("`{}` cannot be {value}", self.name)).details(comment).hint(hint),
            );
        }
    }

    /// The items of a list, or of text with commas.
    pub fn list<T>(&self, parse: impl Fn(&str) -> Parsed<T>) -> Vec<T> {
        let items = match (&self.node.data, self.node.scalar()) {
            (Data::List(items), _) => items.to_vec(),
            (_, Some(text)) => {
                text.split(',').map(|item| Node::new(&self.node.origin, Data::Text(item.into()))).collect()
            }
            _ => {
                self.reject("write a list");
                Vec::new()
            }
        };
        let fields = items.into_iter().filter(|item| !item.is_blank()).map(|node| Field { node, ..self.clone() });
        fields.filter_map(|field| field.parse(&parse)).collect()
    }

    /// The items of a list. Anything else stands for a list of one.
    pub fn items(&self) -> Vec<Field<'a>> {
        let Data::List(items) = &self.node.data else { return vec![self.clone()] };
        items.iter().map(|node| Field { node: node.clone(), ..self.clone() }).collect()
    }

    pub fn entries(&self) -> IndexMap<String, Field<'a>> {
        let Some(map) = self.node.as_map() else {
            self.reject("write a mapping, with one `name: value` a line");
            return IndexMap::new();
        };
        let field =
            |key, node: &Node| Field { scope: self.scope, name: format!("{}.{key}", self.name), node: node.clone() };
        map.iter().map(|(key, node)| (key.to_string(), field(key, node))).collect()
    }

    /// The entries named `keys`, where they are set. Any other is an error.
    pub fn record_of<const N: usize>(&self, keys: [&str; N]) -> [Option<Field<'a>>; N] {
        let mut entries = self.entries();
        let known = keys.map(|key| entries.shift_remove(key).filter(|field| !field.node.is_blank()));
        for (key, field) in entries {
            // YAML makes a name of a value that lacks the space before it, and of what follows a comma in it.
            if field.node.is_null() && keys.iter().any(|key| is_sensitive(key)) {
                let error = field.node.origin.error(format!("`{}` has an entry that is not `name: value`", self.name));
                self.scope.error(error.hint("put a space after each colon, and quotes around a value with a comma"));
                continue;
            }
            let hint = match nearest(&key, keys) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => format!("it takes {}", keys.join(", ")),
            };
            self.scope.error(field.node.origin.error(format!("`{}` has no setting `{key}`", self.name)).hint(hint));
        }
        known
    }

    fn is_default(&self) -> bool {
        &*self.node.origin.file == DEFAULT_ORIGIN
    }

    fn record(&self) {
        // A whole file may be a vault, and its `ansible_port: 22` is no reason to hide every setting that is 22.
        if !self.name.starts_with("ansible_") {
            self.node.note_secrets(&mut self.scope.run.secrets.borrow_mut());
        }
        if !self.is_default() {
            let key = (self.name.clone(), shown(&self.name, &self.node), self.node.origin.place());
            self.scope.run.readings.borrow_mut().entry(key).or_default().insert(self.scope.host);
        }
    }

    /// The value for a message.
    fn quoted(&self) -> String {
        const LONGEST: usize = 120;
        let text = match shown(&self.name, &self.node) {
            serde_json::Value::String(text) if text == HIDDEN => return "this secret value".to_owned(),
            serde_json::Value::String(text) => text,
            serde_json::Value::Array(_) | serde_json::Value::Object(_) => return self.node.kind().to_owned(),
            other => other.to_string(),
        };
        let visible = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
        let start: String = text.chars().take(LONGEST).map(visible).collect();
        format!("`{start}{}`", if text.chars().count() > LONGEST { "..." } else { "" })
    }
}

fn is_sensitive(name: &str) -> bool {
    const SENSITIVE: [&str; 10] =
        ["pass", "secret", "token", "access_key", "_args", "_proxy", "_command", "_signer", "on_success", "on_failure"];
    let lower = name.to_ascii_lowercase();
    lower != "no_proxy" && SENSITIVE.iter().any(|part| lower.contains(part))
}

/// The value with whatever is, or may well hold, a secret left out.
fn shown(name: &str, node: &Node) -> serde_json::Value {
    match &node.data {
        _ if is_sensitive(name) => HIDDEN.into(),
        Data::Map(map) => map.iter().map(|(key, value)| (key.to_string(), shown(key, value))).collect(),
        Data::List(items) => items.iter().map(|item| shown(name, item)).collect(),
        _ if node.origin.secret => HIDDEN.into(),
        Data::Text(text) => without_credentials(text).into(),
        _ => node.to_json(),
    }
}

/// A URL may carry a password before its host, and a signature after its path.
fn without_credentials(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.to_owned() };
    let rest = rest.rsplit_once('@').map_or(rest.to_owned(), |(_, rest)| format!("{HIDDEN}@{rest}"));
    match rest.split_once('?') {
        Some((path, _)) => format!("{scheme}://{path}?{HIDDEN}"),
        None => format!("{scheme}://{rest}"),
    }
}
