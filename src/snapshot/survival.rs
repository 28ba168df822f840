//! Finds a cluster's newest backup in the place that would outlive it: the bucket, or without one the members' disks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;

use super::catalog::{self, Catalog};
use super::copies::{Flaw, Judged, Verdict, judge};
use super::s3::{self, Bucket};
use super::{Label, Located, Occasion, Source, backup_status};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::host::backup::is_in_future;
use crate::observe::jobs::{Kept, Survivor};
use crate::observe::{Facts, Fleet};
use crate::spec::{Cluster, S3, Spec};

/// How far back a whole backup is looked for, once the newest is not.
const MOST_JUDGED: usize = 32;

/// For each cluster with a policy. What does not answer within `deadline` is unknown.
pub async fn look(spec: &Spec, fleet: &Fleet, facts: &Facts, deadline: Duration) -> BTreeMap<&'static str, Kept> {
    let look = async |cluster: &Cluster| {
        let seeker = Seeker::of(spec, fleet, facts, cluster)?;
        let kept = tokio::time::timeout(deadline, seeker.look()).await.unwrap_or_else(|_| {
            let place = seeker.bucket.map_or("the members' backup folders".into(), |s3| format!("s3://{}", s3.bucket));
            let problem = Diagnostic::new(format!("{place} did not answer within {} s", deadline.as_secs()));
            Kept { newest: Survivor::Unknown(problem), from_the_future: Vec::new() }
        });
        Some((cluster.name(), kept))
    };
    join_all(spec.clusters.iter().map(look)).await.into_iter().flatten().collect()
}

struct Seeker<'a> {
    spec: &'a Spec,
    fleet: &'a Fleet,
    facts: &'a Facts,
    cluster: &'a Cluster,
    bucket: Option<&'a S3>,
    /// The name of the latest backup that the members say they made.
    claim: String,
    /// What the names of this installation's backups begin with.
    stem: String,
}

impl<'a> Seeker<'a> {
    fn of(spec: &'a Spec, fleet: &'a Fleet, facts: &'a Facts, cluster: &'a Cluster) -> Option<Self> {
        let policy = cluster.backup_policy.as_ref().filter(|_| cluster.managed)?;
        let claim = backup_status::claims(cluster, facts).last()?.name.clone();
        let stem = format!("{}_{}_", cluster.name(), Label::parse(&claim)?.installation);
        Some(Self { spec, fleet, facts, cluster, bucket: policy.s3.as_ref(), claim, stem })
    }

    async fn look(&self) -> Kept {
        let is_future =
            |name: &str| Label::parse(name).is_some_and(|label| is_in_future(label.created, self.facts.now));
        let first = if is_future(&self.claim) { &self.stem } else { &self.claim };
        let (copies, unread) = self.list(first).await;
        let (future, recent): (Vec<&Located>, Vec<&Located>) =
            copies.iter().partition(|copy| is_future(copy.file_name()));
        let from_the_future = future.iter().map(|copy| copy.name.clone()).collect();
        // A later backup by hand makes up for a scheduled one that is lost.
        let newest = self.surviving(&recent).first().map(|name| (*name).to_owned());
        let judged = self.judge(&recent, [newest.as_deref().unwrap_or_default(), &self.claim].into()).await;
        let mut of_newest = judged.iter().filter(|one| Some(one.copy.file_name()) == newest.as_deref());
        let whole = |name: &str| judged.iter().find(|one| one.copy.file_name() == name && self.is_good(one));
        if let Some(newest) = newest.as_deref().and_then(whole) {
            let newest = Survivor::Whole { location: whole(&self.claim).unwrap_or(newest).copy.name.clone() };
            return Kept { newest, from_the_future };
        }
        let flaw = match (of_newest.next(), unread) {
            (Some(Judged { copy, verdict: Verdict::Flawed(flaw), .. }), _) => Some(format!("{} {flaw}", copy.name)),
            (Some(Judged { copy, verdict: Verdict::Whole, .. }), _) => {
                Some(format!("{} {}", copy.name, Flaw::FailedDrill))
            }
            (Some(Judged { copy, verdict: Verdict::Gone, .. }), _) => {
                let newest = Survivor::Unknown(copy.unreadable("it was pruned meanwhile"));
                return Kept { newest, from_the_future };
            }
            (Some(Judged { verdict: Verdict::Unread(problem), .. }), _) => {
                return Kept { newest: Survivor::Unknown(problem.clone()), from_the_future };
            }
            (None, Some(problem)) => return Kept { newest: Survivor::Unknown(problem), from_the_future },
            (None, None) => None,
        };
        let (all, _) = self.list(&self.stem).await;
        let past: Vec<&Located> = all.iter().filter(|copy| !is_future(copy.file_name())).collect();
        let judged = self.judge(&past, self.surviving(&past).into_iter().take(MOST_JUDGED).collect()).await;
        let good = judged.iter().filter(|one| self.is_good(one)).max_by_key(|one| one.copy.file_name());
        let newest = Survivor::Lost { flaw, earlier: good.map(|one| one.copy.name.clone()) };
        Kept { newest, from_the_future }
    }

    /// The copies that do not sort before `first`, and why the surviving place, or a part of it, could not be read.
    async fn list(&self, first: &str) -> (Vec<Located>, Option<Diagnostic>) {
        let Self { spec, fleet, facts, cluster, stem, .. } = self;
        let hosts = spec.members().filter(|host| cluster.member(&host.name).is_some());
        let in_bucket = async {
            let (settings, name) = (self.bucket?, cluster.name());
            let folder = s3::folder(settings, &spec.site, name);
            Some(async { Bucket::new(settings, &spec.proxy, fleet)?.list_from(&folder, stem, first).await }.await)
        };
        let (on_hosts, in_bucket) =
            tokio::join!(join_all(hosts.map(|host| catalog::on_host(host, fleet, facts))), in_bucket);
        let unread = match &in_bucket {
            Some(listing) => listing.as_ref().err(),
            None => on_hosts.iter().find_map(|listing| listing.as_ref().err()),
        };
        let (unread, all) = (unread.cloned(), on_hosts.into_iter().chain(in_bucket).flatten().flatten());
        let is_wanted = |copy: &Located| copy.file_name().starts_with(stem) && copy.file_name() >= first;
        (all.filter(|copy| copy.label.is_some() && is_wanted(copy)).collect(), unread)
    }

    fn survives(&self, copy: &Located) -> bool {
        matches!(copy.source, Source::S3 { .. }) == self.bucket.is_some() && !is_before_change(copy)
    }

    /// The names, newest first.
    fn surviving<'c>(&self, copies: &[&'c Located]) -> Vec<&'c str> {
        let names: BTreeSet<&str> =
            copies.iter().filter(|copy| self.survives(copy)).map(|copy| copy.file_name()).collect();
        names.into_iter().rev().collect()
    }

    /// The surviving copies of `names`. The others only serve for comparison.
    async fn judge(&self, copies: &[&Located], names: BTreeSet<&str>) -> Vec<Judged> {
        let chosen: Vec<&Located> = copies.iter().copied().filter(|copy| names.contains(copy.file_name())).collect();
        let mut judged = judge(&chosen, self.spec, self.fleet).await;
        judged.retain(|one| self.survives(&one.copy));
        judged
    }

    fn is_good(&self, one: &Judged) -> bool {
        let failed = backup_status::drills(self.cluster, self.facts).last_failed;
        matches!(one.verdict, Verdict::Whole) && failed.is_none_or(|drill| drill.name != one.copy.file_name())
    }
}

/// Such a snapshot is never uploaded, and is pruned by other rules.
fn is_before_change(copy: &Located) -> bool {
    copy.label.as_ref().is_some_and(|label| label.occasion == Occasion::Change)
}

/// The copy that `backup verify` judges in place of `found`: the bucket's, if the policy has one. For `latest` it passes
/// over snapshots from before a change. The second value warns if only a member has a copy.
pub async fn copy_to_prove(
    (found, is_latest): (Located, bool),
    catalog: &Catalog,
    spec: &Spec,
    fleet: &Fleet,
) -> Result<(Located, Option<Diagnostic>), Diagnostic> {
    let Some(label) = &found.label else { return Ok((found, None)) };
    let has_bucket = spec.cluster(&label.cluster).is_some_and(|cluster| cluster.bucket().is_some());
    let is_in_bucket = |copy: &Located| matches!(copy.source, Source::S3 { .. });
    let is_earlier = |copy: &&Located| {
        copy.label.as_ref().is_some_and(|other| {
            (&other.cluster, &other.installation) == (&label.cluster, &label.installation)
                && other.created <= label.created
        })
    };
    let backup = match has_bucket && is_latest && is_before_change(&found) {
        true => catalog.backups.iter().rev().filter(is_earlier).find(|copy| !is_before_change(copy)).unwrap_or(&found),
        false => &found,
    };
    let judged = judge(&catalog.copies_of(backup.file_name()), spec, fleet).await;
    let (one, doubt) = match judged.iter().find(|one| is_in_bucket(&one.copy)) {
        Some(one) => (Some(one), None),
        None if is_latest && catalog.unread_buckets.contains(label.cluster.as_str()) => {
            return Err(Diagnostic::new("the bucket cannot be read, and only its copy would outlive the hosts")
                .details(catalog.unread.iter().map(|problem| &problem.message))
                .hint(format!("mend that, or to verify the member's copy, name {}", backup.name)));
        }
        None if has_bucket && is_latest => {
            let message = format!("the bucket has no copy of the latest backup, {}", backup.file_name());
            let task = format!("run `etcdform backup create`; to verify the member's copy, name {}", backup.name);
            return Err(Code::BucketEmptied.for_person(message, task).into());
        }
        None => {
            let doubt = Diagnostic::new("this is a member's copy, which would not outlive the hosts");
            (judged.iter().find(|one| one.copy.name == backup.name), has_bucket.then_some(doubt))
        }
    };
    match one {
        Some(Judged { copy, verdict: Verdict::Flawed(flaw), .. }) => Err(flaw.of(copy).into()),
        one => Ok((one.map_or(backup, |one| &one.copy).clone(), doubt)),
    }
}
