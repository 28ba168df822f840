//! The command line: the only place that prints.

pub mod fetch;
pub mod init;
pub mod inventory;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::diagnostic::Diagnostic;
use crate::inventory::{Gathered, Inventory, Sources};

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[arg(short, long, global = true, env = "ETCDFORM_INVENTORY", default_value = "inventory.yml")]
    inventory: Vec<PathBuf>,
    #[arg(short, long, global = true)]
    extra_vars: Vec<String>,
    #[arg(long, global = true)]
    vault_password_file: Vec<PathBuf>,
    #[arg(short, long, global = true)]
    user: Option<String>,
    #[arg(long, global = true)]
    private_key: Option<PathBuf>,
    #[arg(short = 'b', long = "become", global = true)]
    force_become: bool,
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented inventory
    Init(init::InitArgs),
    /// Check the inventory, and show how it was read
    Inventory,
}

pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(text) => std::io::stdout().write_all(text.as_bytes()).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        Err(errors) => {
            errors.iter().for_each(|error| eprintln!("error: {error}"));
            ExitCode::from(2)
        }
    }
}

fn run(cli: Cli) -> Result<String, Vec<Diagnostic>> {
    if let (Command::Init(args), Some(path)) = (&cli.command, cli.inventory.first()) {
        return init::write(args, path).map_err(|error| vec![error]);
    }
    let inventory = Inventory::load(&Sources {
        paths: cli.inventory,
        extra_vars: cli.extra_vars,
        vault_password_files: cli.vault_password_file,
        user: cli.user,
        private_key: cli.private_key,
        force_become: cli.force_become,
    })?;
    let resolved = inventory.resolve(&Gathered::new())?;
    resolved.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    Ok(inventory::report(&inventory, &resolved, cli.json))
}
