//! Jinja set up as Ansible has it.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Weak;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, UndefinedBehavior, Value};

use super::objects::{self, Mapping};
use super::{Evaluator, Failure, defaults, filters, network, rewrite};
use crate::inventory::catalog::Catalog;
use crate::inventory::limits;
use crate::inventory::node::Node;
use crate::inventory::read::listing::HostId;
use crate::inventory::read::text::expand_home;

/// A template's name is one of these and its source, so the environment compiles each source once.
const TEXT: &str = "\0text:";
const EXPRESSION: &str = "\0expression:";
const RESULT: &str = "__result";

/// What every evaluation of one inventory shares.
pub struct Language {
    environment: Environment<'static>,
    defaults: HashMap<&'static str, Node>,
    pub(super) groups: Value,
}

impl Language {
    pub fn new(catalog: &Catalog) -> Self {
        let names = |hosts: &indexmap::IndexSet<HostId>| hosts.iter().map(|host| &catalog.hosts[*host].name).collect();
        let groups = Mapping::of(catalog.groups.iter().map(|(group, hosts)| (group.clone(), names(hosts))));
        Self { environment: environment(), defaults: defaults::all(), groups }
    }

    pub fn default(&self, name: &str) -> Option<&Node> {
        self.defaults.get(name)
    }

    /// The text, and the steps that it took.
    pub(super) fn render(&self, source: &str, variables: Value) -> Result<(Value, u64), Error> {
        let mut output = Bounded(Vec::new());
        let template = self.environment.get_template(&format!("{TEXT}{source}"))?;
        let steps = template.render_captured_to(variables, &mut output)?.state().fuel_levels();
        Ok((String::from_utf8_lossy(&output.0).into(), steps.map_or(0, |(used, _)| used)))
    }

    pub(super) fn evaluate(&self, expression: &str, variables: Value) -> Result<(Value, u64), Error> {
        let captured =
            self.environment.get_template(&format!("{EXPRESSION}{expression}"))?.render_captured(variables)?;
        // Only `x if false` gets here undefined, and it prints as nothing.
        let value = captured.state().lookup(RESULT).filter(|value| !value.is_undefined()).unwrap_or_else(|| "".into());
        Ok((value, captured.state().fuel_levels().map_or(0, |(used, _)| used)))
    }
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build();
    environment.set_syntax(syntax.unwrap_or_default());
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(limits::TEMPLATE_STEPS));
    environment.set_recursion_limit(limits::NESTING);
    // Without it, an error does not say which name is undefined.
    environment.set_debug(true);
    environment.remove_global("debug");
    environment.set_auto_reload(false);
    environment.set_loader(|name| {
        let assignment = |expression: &str| {
            let code = rewrite::code(expression, true)?;
            Ok(format!(
                "{{% set {RESULT} = ({code}) %}}{{% if {RESULT} is undefined %}}{{{{ {RESULT} }}}}{{% endif %}}"
            ))
        };
        name.strip_prefix(TEXT)
            .map(rewrite::template)
            .or_else(|| name.strip_prefix(EXPRESSION).map(assignment))
            .transpose()
    });
    environment.set_formatter(
        |output, state, value| {
            if value.is_none() { Ok(()) } else { minijinja::escape_formatter(output, state, value) }
        },
    );
    environment.set_unknown_method_callback(|state, value, method, args| match (value.kind(), method, args) {
        (ValueKind::Seq | ValueKind::Iterable, "index", [wanted]) => {
            (value.try_iter()?.position(|item| item == *wanted))
                .map(Value::from)
                .ok_or_else(|| invalid(format!("`{wanted}` is not in the list")))
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    });
    environment
        .add_filter(rewrite::OR_EMPTY, |value: Value| if value.is_undefined() { Mapping::of([]) } else { value });
    environment.add_filter(rewrite::BOUNDED, |state: &State, value: Value| match objects::size(&value) {
        size @ ..=limits::TEMPLATE_OUTPUT => state.consume_fuel(size as u64 / 256).map(|()| value),
        _ => Err(ErrorKind::OutOfFuel.into()),
    });
    filters::add_to(&mut environment);
    network::add_to(&mut environment);
    environment
}

pub fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

/// `lookup`, or `query` when `as_list`.
pub fn lookup_function(evaluator: Weak<Evaluator>, host: HostId, as_list: bool) -> Value {
    Value::from_function(move |plugin: &str, term: Option<String>, options: Kwargs| -> Result<Value, Error> {
        let evaluator = evaluator.upgrade().ok_or_else(|| invalid("the inventory is closed"))?;
        let term = term.unwrap_or_default();
        let fallback = options.get::<Option<Value>>("default")?;
        let value = match plugin {
            "env" => evaluator.environment(&term).map(Value::from).or(fallback).unwrap_or_else(|| "".into()),
            "vars" => evaluator.variable(host, &term).or(fallback).unwrap_or_default(),
            "file" => match evaluator.catalog.vault.read(&expand_home(&term)) {
                Ok((text, origin)) => {
                    if origin.secret {
                        let mut progress = evaluator.progress();
                        progress.trail.marks.secret = true;
                        progress.secrets.add(&text);
                    }
                    text.trim_end().into()
                }
                Err(_) if matches!(options.get::<Option<&str>>("errors")?, Some("ignore" | "warn")) => Value::from(()),
                Err(error) => evaluator.fail(Failure::Broken(error)).unwrap_or_default(),
            },
            _ => return Err(invalid(format!("the lookup `{plugin}` is not supported; `env`, `file` and `vars` are"))),
        };
        Ok(if as_list { vec![value].into() } else { value })
    })
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > limits::TEMPLATE_OUTPUT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
