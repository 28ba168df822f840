//! The options of `restore`, `recover` and `defrag`.

use clap::Args;

use super::snapshot::SnapshotArgs;
use crate::plan::Request;

#[derive(Args)]
pub struct RestoreArgs {
    #[command(flatten)]
    snapshot: SnapshotArgs,
    /// Accept a backup that another cluster made
    #[arg(long)]
    from_other_cluster: bool,
    /// Make a new CA if no member has one any more
    #[arg(long)]
    new_ca: bool,
    /// Accept a member's member/snap/db, which has no checksum
    #[arg(long)]
    raw_database: bool,
    /// Also bring back the keys under leases of 15 minutes or less, which hands locks back to their holders of then
    #[arg(long)]
    keep_leases: bool,
    /// Go on although the API servers lack a key that some objects are encrypted with
    #[arg(long)]
    ignore_encryption_keys: bool,
    #[command(flatten)]
    lost: LostArg,
}

#[derive(Args)]
pub struct RecoverArgs {
    #[command(flatten)]
    lost: LostArg,
    /// End a split brain: keep the cluster that serves on this host, and join the other hosts to it
    #[arg(long, value_name = "HOST", conflicts_with = "lost")]
    keep: Option<String>,
}

#[derive(Args)]
pub struct LostArg {
    /// The members to go on without; they must stay off or be wiped
    #[arg(long, value_name = "HOST,...", value_delimiter = ',')]
    lost: Vec<String>,
}

#[derive(Args)]
pub struct DefragArgs {
    /// Skip members with less than this share of their database free
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = percent)]
    threshold: u8,
}

fn percent(text: &str) -> Result<u8, &'static str> {
    text.trim_end_matches('%').parse().ok().filter(|share| *share <= 100).ok_or("give a whole number from 0 to 100")
}

impl From<&RestoreArgs> for Request {
    fn from(args: &RestoreArgs) -> Self {
        let RestoreArgs {
            snapshot,
            from_other_cluster,
            new_ca,
            raw_database,
            keep_leases,
            ignore_encryption_keys,
            lost,
        } = args;
        Self {
            snapshot: Some(snapshot.wanted()),
            identity: snapshot.identity.path(),
            from_other_cluster: *from_other_cluster,
            new_ca: *new_ca,
            raw_database: *raw_database,
            keep_leases: *keep_leases,
            ignore_encryption_keys: *ignore_encryption_keys,
            ..lost.into()
        }
    }
}

impl From<&RecoverArgs> for Request {
    fn from(args: &RecoverArgs) -> Self {
        Self { keep: args.keep.clone(), ..(&args.lost).into() }
    }
}

impl From<&LostArg> for Request {
    fn from(args: &LostArg) -> Self {
        let hosts = args.lost.iter().map(|host| host.trim().to_owned());
        Self { lost: hosts.filter(|host| !host.is_empty()).collect(), ..Self::default() }
    }
}

impl From<&DefragArgs> for Request {
    fn from(args: &DefragArgs) -> Self {
        Self { defrag_threshold: args.threshold, ..Self::default() }
    }
}
