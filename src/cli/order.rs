//! From a command line to the playbook that it runs, and what it asks of that.

use super::args::{ApplyArgs, CertsCommand, Command, Common, MemberCommand, PlaybookCommand};
use super::backup::BackupCommand;
use super::context::usage;
use super::keys::KeysCommand;
use crate::plan::Request;
use crate::playbook::{Action, Filter, Library};
use crate::run::history::Author;
use crate::run::{Error, Order};

/// `None` for a command that changes nothing.
pub fn of(command: &Command, common: &Common) -> Result<Option<Order>, Error> {
    if let Command::Endpoints(args) = command {
        args.check().map_err(usage)?;
    }
    let about = |host: &String| Request { subject: Some(host.clone()), ..Request::default() };
    let (name, request) = match command {
        Command::Plan(args) => ("apply", applying(&args.apply)),
        Command::Apply(args) => ("apply", applying(args)),
        Command::Endpoints(args) if args.apply => ("endpoints", Request { sets_endpoints: true, ..Request::default() }),
        Command::Restart => ("restart", Request::default()),
        Command::Upgrade { to, via, faults } => ("upgrade", Request { to: *to, via: via.clone(), ..faults.into() }),
        Command::Downgrade { to, faults } => ("downgrade", Request { to: Some(*to), ..faults.into() }),
        Command::Member(MemberCommand::Remove { host }) => ("member-remove", about(host)),
        Command::Member(MemberCommand::Replace { host }) => ("member-replace", about(host)),
        Command::Member(MemberCommand::Stop { host }) => ("member-stop", about(host)),
        Command::Member(MemberCommand::Start { host }) => ("member-start", about(host)),
        Command::Certs(CertsCommand::Revoke { certificate, no_replace }) => (
            "certs-revoke",
            Request {
                revoking: Some(super::certs::revoking(certificate)?),
                no_replace: *no_replace,
                ..Request::default()
            },
        ),
        Command::Certs(CertsCommand::Rotate { ca: false, .. }) => ("certs-rotate", Request::default()),
        Command::Certs(CertsCommand::Rotate { ca: true, clients_reloaded }) => {
            ("certs-rotate-ca", Request { clients_reloaded: *clients_reloaded, ..Request::default() })
        }
        Command::Backup(BackupCommand::Create { out }) => {
            out.iter().try_for_each(|out| super::snapshot::prepare(out, common))?;
            ("backup-create", Request { out: out.clone(), ..Request::default() })
        }
        Command::Restore(args) => ("restore", args.into()),
        Command::Keys(KeysCommand::Restore(args)) => ("keys-restore", args.into()),
        Command::Recover(args) => ("recover", args.into()),
        Command::Abort => ("abort", Request::default()),
        Command::Defrag(args) => ("defrag", args.into()),
        Command::Reset { purge, lost } => ("reset", Request { purge: *purge, ..lost.into() }),
        Command::Playbook(PlaybookCommand::Run { .. }) => ("", Request::default()),
        _ => return Ok(None),
    };
    let library = Library::new(common.playbook_dir.clone()).map_err(usage)?;
    let playbook = match command {
        Command::Playbook(PlaybookCommand::Run { file }) => Library::playbook_at(file),
        _ => library.playbook(name),
    };
    let playbook = playbook.map_err(usage)?;
    let rebuilds = playbook.holds(|action| matches!(action, Action::Restore | Action::Recover));
    let Common { cluster, allow_downtime, no_snapshot, limit, tags, skip_tags, .. } = common.clone();
    Ok(Some(Order {
        finishing: rebuilds.then(|| library.playbook("apply")).transpose().map_err(usage)?,
        playbook,
        author: Author { user: String::new(), command: common.line.clone() },
        templates: library.templates().map_err(usage)?,
        filter: Filter { limit, tags, skip_tags },
        request: Request { cluster, allow_downtime, no_snapshot, ..request },
    }))
}

fn applying(args: &ApplyArgs) -> Request {
    let ApplyArgs { prune, prune_keys, new_cluster, clients_have_logins } = *args;
    Request { prune, prune_keys, new_cluster, clients_have_logins, ..Request::default() }
}

/// Whether it goes ahead only with `--yes` where no one can be asked.
pub fn needs_consent(order: &Order) -> bool {
    order.request.prune || order.playbook.holds(Action::needs_consent)
}
