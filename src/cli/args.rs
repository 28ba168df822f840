//! The commands and their options.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Args, CommandFactory, Parser, Subcommand};

use super::certs::IssueArgs;
use super::endpoints::EndpointsArgs;
use super::init::InitArgs;
use super::restore::{DefragArgs, RecoverArgs, RestoreArgs};
use super::status::StatusArgs;
use crate::inventory::AnsibleConfig;
use crate::spec::KINDS;
use crate::version::{Arch, Version};

#[derive(Parser)]
#[command(name = "etcdform", version, about, term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a commented inventory
    Init(InitArgs),
    /// Check the inventory and show how it was read, without connecting
    Inventory,
    /// Check the hosts and clusters, changing nothing
    Doctor(super::doctor::DoctorArgs),
    /// Show what `apply` would change
    Plan(PlanArgs),
    /// Create, adopt, grow, reconfigure and repair the clusters
    Apply(ApplyArgs),
    /// Show the health of the clusters and their members
    Status(StatusArgs),
    /// Show what depends on the clusters: connections, API servers, client hosts and issued certificates
    Clients,
    /// Show the settings that clients need, or give the API servers the members
    Endpoints(EndpointsArgs),
    /// Restart the members one at a time, keeping quorum
    Restart,
    /// Roll the members to a newer etcd, one minor version at a time
    Upgrade {
        /// The release to end on [default: that of an unfinished upgrade, else etcd_version]
        #[arg(long, value_name = "VERSION")]
        to: Option<Version>,
        /// A release to pass through; repeat it for more
        #[arg(long, value_name = "VERSION", value_delimiter = ',')]
        via: Vec<Version>,
        #[command(flatten)]
        faults: KnownFaultsArg,
    },
    /// Roll the members back to an earlier patch release, or from 3.6 on by one minor version
    Downgrade {
        /// The release to end on
        #[arg(long, value_name = "VERSION")]
        to: Version,
        #[command(flatten)]
        faults: KnownFaultsArg,
    },
    /// Remove, replace, stop or start a host's members
    #[command(subcommand)]
    Member(MemberCommand),
    /// Inspect, rotate and issue certificates
    #[command(subcommand)]
    Certs(CertsCommand),
    /// Create, list, download and verify snapshots
    #[command(subcommand)]
    Backup(super::backup::BackupCommand),
    /// Download and verify release archives, to carry to an air-gapped site
    Fetch(FetchArgs),
    /// Rebuild one cluster from a snapshot, keeping its old data aside
    Restore(RestoreArgs),
    /// Rebuild each cluster that has lost its quorum from its best survivor
    Recover(RecoverArgs),
    /// Call off an unfinished restore, recovery or CA rotation, while that is still possible, and clean up after it
    Abort,
    /// Give free space back, one member at a time, and end a NOSPACE alarm
    Defrag(DefragArgs),
    /// Show what fills the database
    Usage(super::usage::UsageArgs),
    /// Read keys from a backup or from history, and put them back
    #[command(subcommand)]
    Keys(super::keys::KeysCommand),
    /// Run etcdctl against the cluster, over SSH
    Etcdctl(super::etcdctl::EtcdctlArgs),
    /// Show the members' logs, merged by time
    Logs(super::logs::LogsArgs),
    /// Show who changed what, and when
    History(super::history::HistoryArgs),
    /// Gather status, settings, logs and metrics into one archive that holds no secret
    Support(super::support::SupportArgs),
    /// Write scrape settings and alert rules for Prometheus
    Monitoring(super::monitoring::MonitoringArgs),
    /// Take etcd off the hosts, keeping its data
    Reset {
        /// Delete the data too
        #[arg(long)]
        purge: bool,
        #[command(flatten)]
        lost: super::restore::LostArg,
    },
    /// List, export or run task plans
    #[command(subcommand)]
    Playbook(PlaybookCommand),
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory, for packagers
    #[command(hide = true)]
    ManPages { dir: PathBuf },
}

#[derive(Args)]
pub struct KnownFaultsArg {
    /// Go to a release, or through one, although it is known to lose data
    #[arg(long)]
    allow_known_faults: bool,
}

impl From<&KnownFaultsArg> for crate::plan::Request {
    fn from(args: &KnownFaultsArg) -> Self {
        Self { allow_known_faults: args.allow_known_faults, ..Self::default() }
    }
}

#[derive(Args)]
pub struct PlanArgs {
    /// Connect nowhere, and assume that every host is blank
    #[arg(long)]
    pub offline: bool,
    /// Exit with 4 if changes or an upgrade are pending
    #[arg(long)]
    pub exit_code: bool,
    #[command(flatten)]
    pub apply: ApplyArgs,
}

#[derive(Args)]
pub struct ApplyArgs {
    /// Also remove members that the inventory no longer lists, and users that etcd_auth does not name
    #[arg(long)]
    pub prune: bool,
    /// Also delete other hosts' private keys from each host
    #[arg(long)]
    pub prune_keys: bool,
    /// Bootstrap an empty cluster on blank members, although a host remembers an earlier one
    #[arg(long)]
    pub new_cluster: bool,
    /// Turn authentication on, although some connected clients are not known to have a user
    #[arg(long)]
    pub clients_have_logins: bool,
}

#[derive(Subcommand)]
pub enum MemberCommand {
    /// Take a host's members out of the clusters, set their data aside and delete their keys
    Remove {
        /// The host's name
        host: String,
    },
    /// Remove a host's members, and join them again with fresh data
    Replace {
        /// The host's name in the inventory
        host: String,
    },
    /// Stop a host's members for maintenance, and keep them down through reboots and `apply`
    Stop {
        /// The host's name in the inventory
        host: String,
    },
    /// Start a host's members, and wait until they have caught up
    Start {
        /// The host's name in the inventory
        host: String,
    },
}

#[derive(Subcommand)]
pub enum CertsCommand {
    /// Show each certificate on the hosts, the ones that members serve, and what is wrong with them
    Status,
    /// Issue a client certificate into a directory on this workstation
    Issue(IssueArgs),
    /// Shut a client certificate out; only the first use restarts the members
    Revoke {
        /// A name or serial number from `certs status`, or the certificate's file
        #[arg(value_name = "NAME|FILE")]
        certificate: String,
        /// Give the hosts that hold it no new certificate, and reload no client
        #[arg(long)]
        no_replace: bool,
    },
    /// Replace every key and leaf certificate, without a restart
    Rotate {
        /// Replace the CA too, with one rolling restart
        #[arg(long)]
        ca: bool,
        /// The clients use their new files, so the old CA may be dropped
        #[arg(long, requires = "ca")]
        clients_reloaded: bool,
    },
}

#[derive(Args)]
pub struct FetchArgs {
    /// A release to download; repeat it for more
    #[arg(long, value_name = "VERSION", required = true, value_delimiter = ',')]
    pub version: Vec<Version>,
    /// A processor to download it for; repeat it for more
    #[arg(long, default_value = "amd64", value_delimiter = ',', value_parser = arch)]
    pub arch: Vec<Arch>,
    /// The directory to fill
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
}

fn arch(name: &str) -> Result<Arch, &'static str> {
    Arch::named(name).ok_or("etcd is released for amd64, arm64, ppc64le and s390x")
}

#[derive(Subcommand)]
pub enum PlaybookCommand {
    /// Show each playbook's tasks and tags
    List,
    /// Write the built-in playbooks and templates into a directory, for use with --playbook-dir
    Export {
        /// The directory to write them into
        dir: PathBuf,
    },
    /// Run a playbook of your own
    Run {
        /// The playbook's YAML file
        file: PathBuf,
    },
}

#[derive(Args, Clone)]
pub struct Common {
    /// An inventory file or directory; repeat it for more
    #[arg(
        short,
        long,
        global = true,
        value_name = "PATH",
        env = "ETCDFORM_INVENTORY",
        default_value = "inventory.yml",
        help_heading = "Inventory"
    )]
    pub inventory: Vec<PathBuf>,
    /// Its inventory is kept only if no other is named or at hand.
    #[arg(skip)]
    pub ansible: AnsibleConfig,
    /// The whole command, without any value that may be secret.
    #[arg(skip)]
    pub line: String,
    /// Variables as KEY=VALUE, YAML, JSON or @FILE, above all others
    #[arg(short, long, global = true, value_name = "VARS", help_heading = "Inventory")]
    pub extra_vars: Vec<String>,
    /// A file with an Ansible Vault password
    #[arg(long, global = true, value_name = "FILE", env = "ANSIBLE_VAULT_PASSWORD_FILE", help_heading = "Inventory")]
    pub vault_password_file: Vec<PathBuf>,
    /// Ask for an Ansible Vault password
    #[arg(short = 'J', long, alias = "ask-vault-password", global = true, help_heading = "Inventory")]
    pub ask_vault_pass: bool,
    /// Only this cluster
    #[arg(long, global = true, value_parser = PossibleValuesParser::new(KINDS.iter().map(|kind| kind.name)), help_heading = "Inventory")]
    pub cluster: Option<String>,
    /// Only the hosts that match this Ansible pattern
    #[arg(short, long, global = true, value_name = "PATTERN", help_heading = "Inventory")]
    pub limit: Option<String>,

    /// Show the plan and change nothing
    #[arg(long, global = true, help_heading = "Changes")]
    pub dry_run: bool,
    /// List every file operation in the plan
    #[arg(long, global = true, help_heading = "Changes")]
    pub detail: bool,
    /// `--format markdown`
    #[arg(skip)]
    pub markdown: bool,
    /// Show how each file changes
    #[arg(long, global = true, help_heading = "Changes")]
    pub diff: bool,
    /// Refuse unless the plan has this digest
    #[arg(long, global = true, value_name = "DIGEST", help_heading = "Changes")]
    pub expect_plan: Option<String>,
    /// Go ahead without asking
    #[arg(short, long, global = true, help_heading = "Changes")]
    pub yes: bool,
    /// Go ahead where a quorum cannot be kept, or is already gone
    #[arg(long, global = true, help_heading = "Changes")]
    pub allow_downtime: bool,
    /// Take no snapshot first
    #[arg(long, global = true, help_heading = "Changes")]
    pub no_snapshot: bool,
    /// Only the tasks with these tags
    #[arg(short, long, global = true, value_delimiter = ',', help_heading = "Changes")]
    pub tags: Vec<String>,
    /// Not the tasks with these tags
    #[arg(long, global = true, value_name = "TAGS", value_delimiter = ',', help_heading = "Changes")]
    pub skip_tags: Vec<String>,
    /// A directory of edited playbooks and templates
    #[arg(long, global = true, value_name = "DIR", env = "ETCDFORM_PLAYBOOK_DIR", help_heading = "Changes")]
    pub playbook_dir: Option<PathBuf>,

    /// Log in as this user, where the inventory names none
    #[arg(short, long, global = true, help_heading = "SSH")]
    pub user: Option<String>,
    /// Log in with this key, where the inventory names none
    #[arg(long, global = true, value_name = "FILE", alias = "key-file", help_heading = "SSH")]
    pub private_key: Option<PathBuf>,
    /// Use sudo, as is the default for every user but root
    #[arg(short = 'b', long = "become", global = true, help_heading = "SSH")]
    pub force_become: bool,
    /// Ask for the sudo password
    #[arg(short = 'K', long, global = true, help_heading = "SSH")]
    pub ask_become_pass: bool,
    /// Check host keys against this file
    #[arg(long, global = true, value_name = "FILE", help_heading = "SSH")]
    pub known_hosts: Option<PathBuf>,
    /// Trust and record the key of a host that is not known yet
    #[arg(long, global = true, help_heading = "SSH")]
    pub accept_new_host_keys: bool,

    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
    /// Log more; repeat it for even more
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Output")]
    pub verbose: u8,
}

impl Common {
    /// clap lets a repeated option after the command replace the same option before it, where users mean both.
    pub fn add_leading(&mut self, words: &[OsString]) {
        let is_command = |word: &OsString| Cli::command().find_subcommand(word).is_some();
        let before =
            |end: usize| Self::augment_args(clap::Command::new("")).try_get_matches_from(words.get(..end)?).ok();
        let Some(before) =
            words.iter().enumerate().skip(1).filter(|(_, word)| is_command(word)).find_map(|(end, _)| before(end))
        else {
            return;
        };
        put_first(&before, "extra_vars", &mut self.extra_vars);
        put_first(&before, "inventory", &mut self.inventory);
    }
}

fn put_first<T: Clone + PartialEq + Send + Sync + 'static>(before: &ArgMatches, name: &str, values: &mut Vec<T>) {
    let given = before.get_many::<T>(name).filter(|_| before.value_source(name) == Some(ValueSource::CommandLine));
    let given: Vec<T> = given.into_iter().flatten().cloned().collect();
    if given != *values {
        values.splice(..0, given);
    }
}
