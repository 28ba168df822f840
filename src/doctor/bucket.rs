//! Whether the bucket has, byte for byte, what the members say they uploaded.

use futures::future::join_all;

use super::{Check, Exam};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::snapshot::{self, BackupStatus, copies};
use crate::spec::Cluster;

/// A larger backup is left to `backup verify`.
const LARGEST_READ: u64 = 1 << 30;

enum Outcome {
    NothingUploaded,
    Whole { is_read: bool },
    Fault(Finding),
}

pub(super) async fn check(exam: &Exam<'_>) -> Check {
    let outcomes = join_all(exam.clusters.iter().map(|state| examine(exam, &state.spec))).await;
    let (mut faults, mut unread, mut read) = (Vec::new(), Vec::new(), Vec::new());
    for outcome in outcomes {
        match outcome {
            Ok(Outcome::NothingUploaded) => {}
            Ok(Outcome::Whole { is_read }) => read.push(is_read),
            Ok(Outcome::Fault(finding)) => faults.push(finding),
            Err(problem) => {
                unread
                    .push(Code::BucketUnreadable.of(problem.detail("a restore from this machine would fail likewise")));
            }
        }
    }
    let passed = match read.contains(&false) {
        true => "the bucket has the latest backup, going by its size and its ending",
        false => "the bucket has the latest backup, byte for byte",
    };
    // The members may well reach a bucket that this machine cannot.
    let is_only_unread = faults.is_empty();
    let check = Check::new("bucket", passed, faults.into_iter().chain(unread))
        .skipped_if(read.is_empty(), "no backup has been uploaded to S3");
    if is_only_unread { check.into_warning() } else { check }
}

async fn examine(exam: &Exam<'_>, cluster: &Cluster) -> Result<Outcome, Diagnostic> {
    let Some(objects) = snapshot::in_s3(exam.spec, exam.fleet, cluster).await.transpose()? else {
        return Ok(Outcome::NothingUploaded);
    };
    let Some(status) = BackupStatus::of(cluster, exam.facts) else { return Ok(Outcome::NothingUploaded) };
    if let Some(finding) = status.loss(cluster, exam.facts) {
        return Ok(Outcome::Fault(finding));
    }
    if let Some(why) = status.unconfirmed {
        return Err(Diagnostic::new(why));
    }
    // What `latest` would mean once the hosts are gone, which may be a later backup by hand.
    let Some(good) = status.last_good.and_then(|good| snapshot::Label::parse(&good.name)) else {
        return Ok(Outcome::NothingUploaded);
    };
    let is_own = |label: &snapshot::Label| {
        label.installation == good.installation && !crate::host::backup::is_in_future(label.created, exam.facts.now)
    };
    let newest =
        objects.iter().filter(|copy| copy.label.as_ref().is_some_and(is_own)).max_by_key(|copy| copy.file_name());
    let Some(copy) = newest.filter(|copy| copy.size <= LARGEST_READ) else {
        return Ok(Outcome::Whole { is_read: false });
    };
    for judged in copies::judge(&[copy], exam.spec, exam.fleet).await {
        let Some(is_same) = judged.is_as_saved(exam.spec, exam.fleet).await? else { continue };
        if is_same {
            return Ok(Outcome::Whole { is_read: true });
        }
        let message = format!("the latest backup of {} could not be restored", cluster.name());
        let finding =
            Code::BackupDamaged.finding(message, Remedy::command(["backup", "create", "--cluster", cluster.name()]));
        return Ok(Outcome::Fault(
            finding.detail(format!("{}, or a file beside it, has changed since it was saved", copy.name)),
        ));
    }
    Ok(Outcome::Whole { is_read: false })
}
