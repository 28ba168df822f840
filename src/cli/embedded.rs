//! A command line against any transport, with nothing printed or asked. The simulation runs the product through this.

use std::path::PathBuf;

use clap::Parser;
use serde_json::{Value, json};

use super::args::Cli;
use super::context::{self, usage};
use super::{order, status};
use crate::diagnostic::Diagnostic;
use crate::release::Store;
use crate::run::{Error, Execution, Session};
use crate::transport::Transport;

pub struct Invocation {
    cli: Cli,
    pub session: Session,
}

impl Invocation {
    /// `arguments` leave out the program's name. Downloads are kept under `cache`.
    pub fn new(arguments: &[String], transport: Box<dyn Transport>, cache: PathBuf) -> Result<Self, Error> {
        let words = ["etcdform"].into_iter().chain(arguments.iter().map(String::as_str));
        let cli = Cli::try_parse_from(words).map_err(|error| usage(Diagnostic::new(error.to_string())))?;
        let (inventory, resolved) = context::read_inventory(&cli.common)?;
        let store = Store::new(&resolved.spec.proxy, resolved.spec.retries).in_folder(cache);
        Ok(Self { cli, session: Session::new(inventory, resolved, transport, store) })
    }

    /// For a command that changes something. `nonce` is hex that no other run has.
    pub fn execution(&self, nonce: String) -> Result<Execution, Error> {
        let order = order::of(&self.cli.command, &self.cli.common)?;
        let order = order.ok_or_else(|| usage(Diagnostic::new("this command changes nothing")))?;
        Ok(Execution::new(order, nonce, "an embedded run".into()))
    }

    /// What `status --json` prints.
    pub async fn status(&mut self) -> Result<Value, Error> {
        Ok(json!(status::watch(&mut self.session, None, &self.cli.common).await?))
    }
}
