//! Renders units, env files and scripts.

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, Value};
use serde::Serialize;

use crate::diagnostic::{Diagnostic, Place};
use crate::quote;

pub struct Templates {
    environment: Environment<'static>,
    /// Where each came from, for errors.
    files: BTreeMap<&'static str, String>,
}

impl Default for Templates {
    fn default() -> Self {
        let mut environment = Environment::new();
        if let Ok(syntax) = SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build() {
            environment.set_syntax(syntax);
        }
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.add_filter("env", |value: Value| quote::env_value(&value.to_string()));
        environment.add_filter("shell", |value: Value| quote::shell(&value.to_string()));
        environment.add_filter("unit", |value: Value| quote::unit_word(&value.to_string()));
        environment.add_filter("argument", |value: Value| quote::unit_argument(&value.to_string()));
        Self { environment, files: BTreeMap::new() }
    }
}

impl Templates {
    pub fn add(&mut self, name: &'static str, text: String, file: &Path) -> Result<(), Diagnostic> {
        self.files.insert(name, file.display().to_string());
        self.environment.add_template_owned(name, text).map_err(|error| self.problem(name, &error))
    }

    pub fn render(&self, name: &str, values: &impl Serialize) -> Result<String, Diagnostic> {
        let rendered = self.environment.get_template(name).and_then(|template| template.render(Serde(values)));
        rendered.map_err(|error| self.problem(name, &error))
    }

    fn problem(&self, name: &str, error: &minijinja::Error) -> Diagnostic {
        let file = self.files.get(name).map_or(name, String::as_str).to_owned();
        let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
        Diagnostic::new(format!("{}{detail}", error.kind()))
            .at(Place { file, line: error.line().map(|line| line as u64) })
            .hint("compare it with the template that `etcdform playbook export` writes")
    }
}
