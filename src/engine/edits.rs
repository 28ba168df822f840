//! Writes a batch of files, signing any certificates among them.

use futures::future::try_join_all;

use super::wait::{Try, poll};
use super::{Cause, Failure, SCRIPT_DEADLINE, Worker};
use crate::host::edit::{Content, Edit};
use crate::host::paths::Role;
use crate::observe::Probe;
use crate::pki::{Certificate, Credential, Key};
use crate::plan::{Change, ClusterRef, Issue, KeySource, Op, PairFile};
use crate::runtime::batch;
use crate::secret::Secret;
use crate::units::Timestamp;

impl Worker<'_> {
    pub(super) async fn edit(&self, host: &str, changes: &[Change]) -> Result<(), Failure> {
        let issues: Vec<&Issue> = changes
            .iter()
            .filter_map(|change| if let Op::Issue(issue) = &change.op { Some(&**issue) } else { None })
            .collect();
        let credentials =
            try_join_all(issues.iter().map(|issue| sign((*issue).clone(), self.engine.transport.now()))).await?;
        let mut signed = issues.iter().zip(&credentials);
        let mut edits: Vec<Edit> = Vec::new();
        for change in changes {
            match &change.op {
                Op::Issue(_) => {
                    edits.extend(signed.next().into_iter().flat_map(|(issue, credential)| files(issue, credential)))
                }
                _ => edits.extend(change.edits().iter().cloned()),
            }
        }
        self.run(host, batch::script(&edits), SCRIPT_DEADLINE).await?;
        for (issue, credential) in issues.into_iter().zip(credentials).filter(|(issue, _)| issue.role == Role::Admin) {
            self.fleet().adopt_credential(host, credential, issue.authority.certificate.clone());
        }
        Ok(())
    }

    pub(super) async fn check_served(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        issuer: &Certificate,
        replaced: Option<&Certificate>,
    ) -> Result<(), Failure> {
        let (host, name) = (&change.host, cluster.kind.name);
        poll(self.grace(), async || {
            let probe = Probe::local(self.fleet(), cluster.kind, host).await;
            let failure = Failure::new(format!("{name} on {host} does not serve its new certificate"));
            Ok(match (probe.served, probe.answer) {
                (Some(served), Ok(_)) if served.is_signed_by(issuer) && Some(&served) != replaced => Try::Done(()),
                (Some(served), Ok(_)) => {
                    Try::Again(failure.detail(format!("it shows serial {} from {}", served.serial, served.issuer)))
                }
                (_, answer) => {
                    Try::Again(failure.detail(answer.err().map(|error| error.to_string()).unwrap_or_default()))
                }
            })
        })
        .await
    }
}

/// Off the async threads, since an RSA key can take a second.
async fn sign(issue: Issue, now: Timestamp) -> Result<Credential, Failure> {
    let signed = tokio::task::spawn_blocking(move || {
        let key = match issue.key {
            KeySource::Kept(key) => key,
            KeySource::New(kind) => Key::generate(kind)?,
        };
        issue.authority.issue(&issue.request, key, now)
    });
    signed.await.map_err(|error| Failure::new(error.to_string()))?.map_err(|problem| Cause::Failed.because(problem))
}

fn files(issue: &Issue, credential: &Credential) -> Vec<Edit> {
    let write = |to: &PairFile, text| Edit::Write {
        path: to.path.clone(),
        content: Content::Generated(text),
        permissions: to.permissions.clone(),
        before: None,
    };
    let key = matches!(issue.key, KeySource::New(_)).then(|| write(&issue.key_file, credential.key.pem()));
    key.into_iter().chain([write(&issue.certificate_file, Secret::new(credential.certificates_pem()))]).collect()
}
