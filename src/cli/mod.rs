//! The command line: the only place that prints.

mod args;
mod backup;
mod bars;
mod certs;
mod change;
mod clients;
mod context;
mod discovery;
mod doctor;
pub mod embedded;
mod endpoints;
mod etcdctl;
mod fetch;
mod help;
mod history;
mod init;
mod inventory;
mod keys;
mod keys_diff;
mod kubespray_checksum;
mod logs;
mod look;
mod monitoring;
mod order;
mod output;
mod performance;
mod playbook;
pub mod preview;
mod progress;
mod prometheus;
mod restore;
mod settings;
mod snapshot;
mod status;
mod support;
mod terminal;
mod token;
mod usage;

use std::process::ExitCode;

use clap::FromArgMatches;
use clap::parser::ValueSource;

use self::args::{CertsCommand, Cli, Command, Common, PlaybookCommand};
use self::backup::BackupCommand;
pub use self::help::command_line;
use self::keys::KeysCommand;
use crate::diagnostic::Diagnostic;
use crate::run::{Error, Exit};

pub fn main() -> ExitCode {
    let matches = command_line().get_matches();
    let parsed = help::refuse_unused_options(&matches).and_then(|()| Cli::from_arg_matches(&matches));
    let Cli { command, mut common } = parsed.unwrap_or_else(|error| error.exit());
    common.add_leading(&std::env::args_os().collect::<Vec<_>>());
    common.line = history::command_line(&command_line(), &matches);
    context::read_ansible_cfg(&mut common, matches.value_source("inventory") == Some(ValueSource::DefaultValue));
    common.markdown = help::wants_markdown(&matches);
    common.json |= matches!(&command, Command::Status(args) if args.wants_json());
    output::start_logging(common.verbose);
    bars::start(common.verbose > 0);
    let outcome = match tokio::runtime::Runtime::new() {
        Ok(runtime) => {
            let outcome = runtime.block_on(run(command, &common));
            runtime.shutdown_background();
            outcome
        }
        Err(error) => Err(Exit::Failed.because(Diagnostic::new(format!("cannot start: {error}")))),
    };
    if let Some(error) = outcome.as_ref().err().filter(|_| common.markdown) {
        output::result(&preview::markdown_without_plan(error));
    }
    ExitCode::from(outcome.unwrap_or_else(|error| output::fail(&error, common.json)) as u8)
}

async fn run(command: Command, common: &Common) -> Result<Exit, Error> {
    if let Some(order) = order::of(&command, common)? {
        return match &command {
            Command::Plan(args) => change::plan(order, args, common).await,
            _ => change::run(order, common).await,
        };
    }
    match command {
        Command::Init(args) => context::init(&args, common).await,
        Command::Inventory => context::show_inventory(common),
        Command::Status(args) => status::show(&args, common).await,
        Command::Clients => clients::show(common).await,
        Command::Doctor(args) if args.performance => performance::run(args.seconds, common).await,
        Command::Doctor(_) => doctor::run(common).await,
        Command::Usage(args) => usage::show(&args, common).await,
        Command::Keys(KeysCommand::List { when, which }) => keys::list(&when, &which, common).await,
        Command::Keys(KeysCommand::Get { key, when }) => keys::get(&key, &when, common).await,
        Command::Keys(KeysCommand::Diff(args)) => keys_diff::show(&args, common).await,
        Command::Etcdctl(args) => etcdctl::run(&args, common).await,
        Command::Logs(args) => logs::show(&args, common).await,
        Command::History(args) => history::show(&args, common).await,
        Command::Support(args) => support::gather(&args, common).await,
        Command::Monitoring(args) => monitoring::write(&args, common).await,
        Command::Endpoints(args) => endpoints::show(&args, common).await,
        Command::Backup(BackupCommand::List) => backup::list(common).await,
        Command::Backup(BackupCommand::Get { snapshot, out }) => snapshot::get(&snapshot, &out, common).await,
        Command::Backup(BackupCommand::Verify { snapshot, restore, token_file }) => {
            snapshot::verify(&snapshot, restore, token_file.as_deref(), common).await
        }
        Command::Certs(CertsCommand::Status) => certs::status(common).await,
        Command::Certs(CertsCommand::Issue(args)) => certs::issue(&args, common).await,
        Command::Fetch(args) => context::fetch(&args, common).await,
        Command::Playbook(PlaybookCommand::List) => playbook::list(common),
        Command::Playbook(PlaybookCommand::Export { dir }) => playbook::export(&dir, common),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command_line(), "etcdform", &mut script);
            Ok(output::result(&String::from_utf8_lossy(&script)))
        }
        Command::ManPages { dir } => {
            let written = std::fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(command_line(), &dir));
            let failed =
                |error| Exit::Failed.because(Diagnostic::new(format!("cannot write {}: {error}", dir.display())));
            written.map(|()| Exit::Done).map_err(failed)
        }
        _ => Err(context::usage(Diagnostic::new("this command has no playbook"))),
    }
}
