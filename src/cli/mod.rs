//! The command line: the only place that prints.

mod args;
mod backup;
mod certs;
mod change;
mod context;
mod doctor;
mod endpoints;
mod fetch;
mod init;
mod inventory;
mod output;
mod playbook;
mod preview;
mod progress;
mod prometheus;
mod restore;
mod status;
mod terminal;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::args::{ApplyArgs, CertsCommand, Cli, Command, Common, MemberCommand, PlaybookCommand};
use self::change::Order;
use crate::diagnostic::Diagnostic;
use crate::plan::Request;
use crate::run::{Error, Exit};

pub fn main() -> ExitCode {
    let Cli { command, common } = Cli::parse();
    output::start_logging(common.verbose);
    let outcome = match tokio::runtime::Runtime::new() {
        Ok(runtime) => {
            let outcome = runtime.block_on(run(command, &common));
            runtime.shutdown_background();
            outcome
        }
        Err(error) => Err(Exit::Failed.because(Diagnostic::new(format!("cannot start: {error}")))),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| output::fail(&error, common.json)) as u8)
}

async fn run(command: Command, common: &Common) -> Result<Exit, Error> {
    let order = |playbook, request| Order::built_in(common, playbook, request);
    let about = |host| Request { subject: Some(host), ..Request::default() };
    let order = match command {
        Command::Init(args) => return context::init(&args, common),
        Command::Inventory => return context::show_inventory(common),
        Command::Status(args) => return status::show(&args, common).await,
        Command::Doctor => return doctor::run(common).await,
        Command::Endpoints(args) => return endpoints::show(&args, common).await,
        Command::Backup(command) => return backup::run(command, common).await,
        Command::Certs(CertsCommand::Status) => return certs::status(common).await,
        Command::Certs(CertsCommand::Issue(args)) => return certs::issue(&args, common).await,
        Command::Fetch(args) => return context::fetch(&args, common).await,
        Command::Playbook(PlaybookCommand::List) => return playbook::list(common),
        Command::Playbook(PlaybookCommand::Export { dir }) => return playbook::export(&dir, common),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "etcdform", &mut script);
            return Ok(output::result(&String::from_utf8_lossy(&script)));
        }
        Command::ManPages { dir } => {
            let written = std::fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(Cli::command(), &dir));
            let failed =
                |error| Exit::Failed.because(Diagnostic::new(format!("cannot write {}: {error}", dir.display())));
            return written.map(|()| Exit::Done).map_err(failed);
        }
        Command::Plan(args) => return change::plan(order("apply", applying(&args.apply))?, &args, common).await,

        Command::Apply(args) => order("apply", applying(&args))?.needing_consent(args.prune),
        Command::Restart => order("restart", Request::default())?,
        Command::Upgrade { to, via } => order("upgrade", Request { to, via, ..Request::default() })?,
        Command::Downgrade { to } => order("downgrade", Request { to: Some(to), ..Request::default() })?,
        Command::Member(MemberCommand::Remove { host }) => order("member-remove", about(host))?,
        Command::Member(MemberCommand::Replace { host }) => order("member-replace", about(host))?,
        Command::Member(MemberCommand::Stop { host }) => order("member-stop", about(host))?,
        Command::Member(MemberCommand::Start { host }) => order("member-start", about(host))?,
        Command::Certs(CertsCommand::Rotate { ca: false, .. }) => order("certs-rotate", Request::default())?,
        Command::Certs(CertsCommand::Rotate { ca: true, clients_reloaded }) => {
            order("certs-rotate-ca", Request { clients_reloaded, ..Request::default() })?
        }
        Command::Restore(args) => order("restore", args.into())?,
        Command::Recover(args) => order("recover", args.into())?,
        Command::Defrag(args) => order("defrag", args.into())?,
        Command::Reset { purge } => order("reset", Request { purge, ..Request::default() })?,
        Command::Playbook(PlaybookCommand::Run { file }) => Order::from_file(&file)?,
    };
    change::run(order, common).await
}

fn applying(args: &ApplyArgs) -> Request {
    Request { prune: args.prune, prune_keys: args.prune_keys, new_cluster: args.new_cluster, ..Request::default() }
}
