//! Whether the bucket still has what the members say they uploaded.

use futures::future::join_all;

use super::{Check, Exam};
use crate::diagnostic::finding::{Code, Remedy};
use crate::site::ClusterState;
use crate::snapshot::{self, BackupStatus, Label};

pub(super) async fn check(exam: &Exam<'_>) -> Check {
    let list = async |state: &&ClusterState| {
        Some((state.spec.clone(), snapshot::in_s3(exam.spec, exam.fleet, &state.spec).await?))
    };
    let listings: Vec<_> = join_all(exam.clusters.iter().map(list)).await.into_iter().flatten().collect();
    let (mut emptied, mut unread, mut compared) = (Vec::new(), Vec::new(), 0);
    for (cluster, listing) in &listings {
        let name = cluster.name();
        let objects = match listing {
            Ok(objects) => objects,
            Err(problem) => {
                unread.push(
                    Code::BucketUnreadable
                        .of(problem.clone().detail("a restore from this machine would fail likewise")),
                );
                continue;
            }
        };
        let Some(good) = BackupStatus::of(cluster, exam.facts).and_then(|status| status.last_good) else { continue };
        let Some(last) = Label::parse(&good.name) else { continue };
        compared += 1;
        let stands_in = |label: &Label| label.installation == last.installation && label.created >= last.created;
        if !objects.iter().filter_map(|object| object.label.as_ref()).any(stands_in) {
            let finding = Code::BucketEmptied.finding(
                format!("the bucket has lost the latest backup of {name}"),
                Remedy::command(["backup", "create", "--cluster", name]),
            );
            emptied
                .push(finding.detail(format!("{} was uploaded; see whether a lifecycle rule deletes it", good.name)));
        }
    }
    // The members may well reach a bucket that this machine cannot.
    let is_only_unread = emptied.is_empty();
    let check = Check::new("bucket", "the bucket has the latest backup", emptied.into_iter().chain(unread))
        .skipped_if(compared == 0, "no backup has been uploaded to S3");
    if is_only_unread { check.into_warning() } else { check }
}
