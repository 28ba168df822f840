//! Evaluates Jinja in the values that are used, and in no others.

mod defaults;
mod facts;
mod filters;
mod language;
mod network;
mod objects;
mod rewrite;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use indexmap::IndexSet;
use minijinja::{ErrorKind, Value};

pub use self::defaults::DEFAULT_ORIGIN;
pub use self::filters::boolean;
pub use self::language::Language;
use self::objects::{Context, Mapping, Variables};
use super::catalog::Catalog;
use super::node::{Data, Node, Origin};
use super::read::listing::HostId;
use super::read::python;
use super::{Gathered, limits};
use crate::diagnostic::{Diagnostic, Place};
use crate::secret::Secrets;
use crate::version::Arch;

#[derive(Clone, Debug)]
pub enum Failure {
    /// The `default` filter can still make up for it.
    Undefined(Diagnostic),
    NeedsFacts,
    Broken(Diagnostic),
}

impl Failure {
    fn map(self, change: impl FnOnce(Diagnostic) -> Diagnostic) -> Self {
        match self {
            Self::Undefined(error) => Self::Undefined(change(error)),
            Self::Broken(error) => Self::Broken(change(error)),
            Self::NeedsFacts => Self::NeedsFacts,
        }
    }

    /// For a value that cannot be left open.
    pub fn into_error(self, what: &str) -> Diagnostic {
        match self {
            Self::Undefined(error) | Self::Broken(error) => error,
            Self::NeedsFacts => Diagnostic::new(format!("{what} uses facts that have not been gathered from the host"))
                .hint("write the value out, or use other inventory variables"),
        }
    }
}

/// The release that a download URL or checksum is wanted for, in place of the inventory's.
pub struct Release {
    pub version: String,
    pub arch: Arch,
}

/// What went into a value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Marks {
    pub secret: bool,
    /// [`Release::version`].
    pub version: bool,
    /// A bit for each of `Progress::unset`.
    unset: u64,
}

/// Only what uses the bucket needs these, so they may come from variables that are not set.
pub const S3_KEYS: [&str; 2] = ["access_key_id", "secret_access_key"];

#[derive(Clone, Debug)]
struct Outcome {
    result: Result<Value, Failure>,
    marks: Marks,
}

/// What the lookups of the running template met. minijinja's objects can only answer with a value or nothing.
#[derive(Default)]
struct Trail {
    marks: Marks,
    fatal: Option<Failure>,
    undefined: Option<Diagnostic>,
}

#[derive(Default)]
struct Progress {
    trail: Trail,
    /// The variables being evaluated, outermost first.
    stack: Vec<(HostId, String)>,
    variables: HashMap<(HostId, String), Outcome>,
    /// By the address of a node in the catalog, so that all hosts share one copy of a large table.
    constants: HashMap<usize, Value>,
    /// The environment variables that were looked up in vain.
    unset: IndexSet<String>,
    /// Why the value at a place may be empty.
    gaps: IndexSet<(Place, String)>,
    /// The vault's values that were read.
    secrets: Secrets,
    steps: u64,
    /// Once a limit on work is hit, nothing more is tried.
    exhausted: Option<Diagnostic>,
}

/// One pass over an inventory, with one set of facts. It serves one caller at a time.
pub struct Evaluator {
    catalog: Arc<Catalog>,
    language: Arc<Language>,
    facts: Gathered,
    release: Option<Release>,
    this: Weak<Self>,
    progress: Mutex<Progress>,
}

impl Evaluator {
    pub fn new(catalog: Arc<Catalog>, language: Arc<Language>, facts: Gathered, release: Option<Release>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            catalog,
            language,
            facts,
            release,
            this: this.clone(),
            progress: Mutex::default(),
        })
    }

    /// The value of `node`, which is `host`'s variable `name`, with no template or ciphertext left in it.
    pub fn resolve(&self, host: HostId, name: &str, node: &Node) -> Result<Node, Failure> {
        let data = match &node.data {
            Data::List(items) if !node.is_constant() => {
                Data::List(items.iter().map(|item| self.resolve(host, name, item)).collect::<Result<_, _>>()?)
            }
            Data::Map(map) if !node.is_constant() => {
                let entries = map.iter().map(|(key, value)| match self.resolve(host, name, value) {
                    Err(Failure::Undefined(error)) if S3_KEYS.contains(&key.as_ref()) => {
                        self.progress().gaps.insert((value.origin.place(), error.message));
                        Ok((key.clone(), Node::new(&value.origin, Data::Text("".into()))))
                    }
                    resolved => Ok((key.clone(), resolved?)),
                });
                Data::Map(Arc::new(entries.collect::<Result<_, _>>()?))
            }
            Data::Template(_) | Data::Vault(_) => return self.resolve_marked(host, name, node).0,
            constant => constant.clone(),
        };
        Ok(Node::new(&node.origin, data))
    }

    pub fn resolve_marked(&self, host: HostId, name: &str, node: &Node) -> (Result<Node, Failure>, Marks) {
        let (result, marks) = self.traced(|| {
            let value = self.value(host, name, node)?;
            let origin = Origin { secret: self.progress().trail.marks.secret, ..node.origin.clone() };
            objects::to_node(&value, &origin, 0).map_err(|error| self.failure(&error, &format!("`{name}`"), &origin))
        });
        let Progress { unset, gaps, .. } = &mut *self.progress();
        for (_, name) in (0..u64::BITS).zip(&*unset).filter(|(bit, _)| marks.unset & 1 << bit != 0) {
            gaps.insert((node.origin.place(), format!("the environment variable {name} is not set")));
        }
        (result, marks)
    }

    /// The variables that a value which was resolved there asked for in vain, each as a sentence.
    pub fn gaps_at(&self, origin: &Origin) -> Vec<String> {
        self.progress().gaps.iter().filter(|(place, _)| *place == origin.place()).map(|(_, why)| why.clone()).collect()
    }

    fn environment(&self, name: &str) -> Option<String> {
        let value = std::env::var(name).ok();
        if value.as_ref().is_none_or(String::is_empty) {
            let mut progress = self.progress();
            let (bit, _) = progress.unset.insert_full(name.to_owned());
            progress.trail.marks.unset |= u32::try_from(bit).ok().and_then(|bit| 1_u64.checked_shl(bit)).unwrap_or(0);
        }
        value
    }

    /// The text, and the vault's values that went into it.
    pub fn render(&self, host: HostId, template: &str) -> Result<(String, Secrets), Diagnostic> {
        let (result, marks) = self.traced(|| self.run(host, template, None, "the template", &Origin::new("")));
        let secrets = if marks.secret { self.progress().secrets.clone() } else { Secrets::default() };
        result.map(|text| (text.to_string(), secrets)).map_err(|failure| unplaced(failure, "the template"))
    }

    pub fn holds(&self, host: HostId, condition: &str) -> Result<bool, Diagnostic> {
        let what = format!("the condition `{}`", condition.trim());
        let expression = rewrite::sole_expression(condition.trim()).unwrap_or(condition);
        let (result, _) = self.traced(|| self.run(host, "", Some(expression), &what, &Origin::new("")));
        let value = result.map_err(|failure| unplaced(failure, &what))?;
        // `-e enabled=false` gives text, which Jinja would take for true.
        Ok(value.as_str().and_then(filters::boolean).unwrap_or_else(|| value.is_true()))
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` on a trail of its own.
    fn traced<T>(&self, work: impl FnOnce() -> Result<T, Failure>) -> (Result<T, Failure>, Marks) {
        let outer = std::mem::take(&mut self.progress().trail);
        let result = work();
        let trail = std::mem::replace(&mut self.progress().trail, outer);
        (result.and_then(|value| trail.fatal.map_or(Ok(value), Err)), trail.marks)
    }

    fn outcome(&self, host: HostId, name: &str, node: &Node) -> Outcome {
        let (result, marks) = self.traced(|| self.value(host, name, node));
        Outcome { result, marks }
    }

    /// Hands an outcome to the running template.
    fn deliver(&self, outcome: &Outcome) -> Option<Value> {
        let trail = &mut self.progress().trail;
        trail.marks.secret |= outcome.marks.secret;
        trail.marks.version |= outcome.marks.version;
        trail.marks.unset |= outcome.marks.unset;
        match &outcome.result {
            Ok(value) => Some(value.clone()),
            Err(Failure::Undefined(error)) => {
                trail.undefined = Some(error.clone());
                None
            }
            Err(fatal) => {
                trail.fatal.get_or_insert_with(|| fatal.clone());
                Some(language::invalid("a variable failed").into())
            }
        }
    }

    fn fail(&self, failure: Failure) -> Option<Value> {
        self.deliver(&Outcome { result: Err(failure), marks: Marks::default() })
    }

    /// Answers a template that names a variable.
    fn variable(&self, host: HostId, name: &str) -> Option<Value> {
        if let Some(fault) = self.catalog.hosts[host].faults().next() {
            return self.fail(Failure::Broken(fault.clone()));
        }
        if let Some(value) = self.of_release(name).or_else(|| objects::magic(self, host, name)) {
            return Some(value);
        }
        let stated = self.catalog.variable(host, name);
        match stated.filter(|node| !node.is_blank()).or_else(|| self.language.default(name)).or(stated) {
            Some(node) => self.deliver(&self.remembered(host, name, node)),
            None if !facts::is_fact(name) => None,
            None => match self.facts.get(self.catalog.hosts[host].name.as_ref()) {
                Some(network) => facts::value(network, name),
                None => self.fail(Failure::NeedsFacts),
            },
        }
    }

    fn of_release(&self, name: &str) -> Option<Value> {
        let Release { version, arch } = self.release.as_ref()?;
        match (name, arch) {
            ("etcd_version", _) => {
                self.progress().trail.marks.version = true;
                Some(version.into())
            }
            ("ansible_architecture", Arch::Amd64) => Some("x86_64".into()),
            ("ansible_architecture", Arch::Arm64) => Some("aarch64".into()),
            ("image_arch" | "host_architecture" | "ansible_architecture", _) => Some(arch.to_string().into()),
            _ => None,
        }
    }

    fn remembered(&self, host: HostId, name: &str, node: &Node) -> Outcome {
        if !matches!(node.data, Data::Template(_) | Data::List(_) | Data::Map(_)) {
            return self.outcome(host, name, node);
        }
        let key = (host, name.to_owned());
        let mut progress = self.progress();
        if let Some(outcome) = progress.variables.get(&key) {
            return outcome.clone();
        }
        let refusal = if progress.stack.contains(&key) {
            Some(format!("`{name}` is defined in terms of itself"))
        } else {
            (progress.stack.len() >= limits::TEMPLATE_DEPTH).then(|| {
                format!("`{name}` is reached through more than the limit of {} variables", limits::TEMPLATE_DEPTH)
            })
        };
        if let Some(message) = refusal {
            let error = node.origin.error(message).hint("give one of these variables a plain value");
            return Outcome { result: Err(Failure::Broken(error)), marks: Marks::default() };
        }
        progress.stack.push(key.clone());
        drop(progress);
        let outcome = self.outcome(host, name, node);
        let mut progress = self.progress();
        progress.stack.pop();
        progress.variables.insert(key, outcome.clone());
        outcome
    }

    fn value(&self, host: HostId, name: &str, node: &Node) -> Result<Value, Failure> {
        let address = std::ptr::from_ref(node).addr();
        let mut progress = self.progress();
        progress.trail.marks.secret |= node.origin.secret || matches!(node.data, Data::Vault(_));
        if let Some(constant) = progress.constants.get(&address) {
            return Ok(constant.clone());
        }
        if node.origin.secret {
            node.note_secrets(&mut progress.secrets);
        }
        drop(progress);
        self.spend(1, &format!("`{name}`"), &node.origin)?;
        match &node.data {
            Data::Template(source) => self.template(host, source, &format!("`{name}`"), &node.origin),
            Data::Vault(envelope) => (self.catalog.vault.open(envelope, name))
                .inspect(|text| self.progress().secrets.add(text))
                .map(Value::from)
                .map_err(|error| Failure::Broken(error.at(node.origin.place()))),
            Data::List(_) | Data::Map(_) if node.is_constant() => {
                let value = objects::constant(node);
                self.progress().constants.insert(address, value.clone());
                Ok(value)
            }
            Data::List(items) => items.iter().map(|item| self.value(host, name, item)).collect(),
            Data::Map(map) => {
                let entries = map.iter().map(|(key, value)| (key.clone(), self.outcome(host, name, value)));
                Ok(Value::from_object(Mapping::new(self.this.clone(), entries.collect())))
            }
            _ => Ok(objects::constant(node)),
        }
    }

    /// As in Ansible, a lone expression keeps its type, and text that spells a list or mapping becomes one.
    fn template(&self, host: HostId, source: &str, what: &str, origin: &Origin) -> Result<Value, Failure> {
        let line = source.trim_end_matches('\n');
        let expression = rewrite::sole_expression(line);
        let value = self.run(host, source, expression, what, origin)?;
        Ok(match (value.as_str(), expression) {
            (Some(text), Some(_)) if line != source && !text.ends_with('\n') => format!("{text}\n").into(),
            (Some(text), None) if text.trim_start().starts_with(['[', '{']) => {
                let spelled = python::literal(text, origin, |text| Data::Text(text.into()));
                spelled.as_ref().map_or(value, objects::constant)
            }
            _ => value,
        })
    }

    /// Evaluates `expression` if there is one, and otherwise renders `source`.
    fn run(
        &self,
        host: HostId,
        source: &str,
        expression: Option<&str>,
        what: &str,
        origin: &Origin,
    ) -> Result<Value, Failure> {
        self.spend(1, what, origin)?;
        let variables = Value::from_object(Context(Variables { evaluator: self.this.clone(), host }));
        let result = match expression {
            Some(expression) => self.language.evaluate(expression, variables),
            None => self.language.render(source, variables),
        };
        let (value, steps) = result.map_err(|error| self.failure(&error, what, origin))?;
        let size = objects::size(&value);
        if size > limits::TEMPLATE_OUTPUT {
            return Err(self.exhaust(what, origin));
        }
        self.spend(steps + size as u64 / 16, what, origin)?;
        Ok(value)
    }

    fn spend(&self, steps: u64, what: &str, origin: &Origin) -> Result<(), Failure> {
        let mut progress = self.progress();
        progress.steps += steps;
        let within_limits = progress.steps <= limits::TOTAL_STEPS && progress.exhausted.is_none();
        drop(progress);
        if within_limits { Ok(()) } else { Err(self.exhaust(what, origin)) }
    }

    fn exhaust(&self, what: &str, origin: &Origin) -> Failure {
        let error = origin
            .error(format!("{what} passes the limit on a template's work or size"))
            .hint("simplify the template, or write the value out");
        Failure::Broken(self.progress().exhausted.get_or_insert(error).clone())
    }

    fn failure(&self, error: &minijinja::Error, what: &str, origin: &Origin) -> Failure {
        let mut progress = self.progress();
        let is_undefined = error.kind() == ErrorKind::UndefinedError;
        let trail = &mut progress.trail;
        let inner =
            trail.fatal.take().or_else(|| trail.undefined.take().filter(|_| is_undefined).map(Failure::Undefined));
        let secret = trail.marks.secret;
        let stated = progress.exhausted.is_some() || ["", DEFAULT_ORIGIN].contains(&&*origin.file);
        drop(progress);
        if let Some(inner) = inner {
            return if stated {
                inner
            } else {
                inner.map(|error| error.detail(format!("used by {what} at {}", origin.place())))
            };
        }
        if matches!(error.kind(), ErrorKind::OutOfFuel | ErrorKind::WriteFailure) {
            return self.exhaust(what, origin);
        }
        // A filter's complaint may quote its input.
        let quotes_input = secret && error.kind() == ErrorKind::InvalidOperation;
        let reason = match error.detail().filter(|_| !quotes_input) {
            Some(detail) if is_undefined || error.kind() == ErrorKind::InvalidOperation => detail.to_owned(),
            Some(detail) => format!("{}: {detail}", error.kind()),
            None => error.kind().to_string(),
        };
        let diagnostic = origin.error(format!("{what} cannot be evaluated: {reason}"));
        if is_undefined {
            Failure::Undefined(diagnostic.hint("define what is missing, or give it a fallback with `| default(...)`"))
        } else {
            Failure::Broken(diagnostic.hint("correct the template, or pass the value with -e"))
        }
    }
}

/// The caller knows where its own text came from.
fn unplaced(failure: Failure, what: &str) -> Diagnostic {
    let mut error = failure.into_error(what);
    error.place.take_if(|place| place.file.is_empty());
    error
}
