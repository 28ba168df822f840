//! Writes a batch of files, signing any certificates among them.

use futures::future::try_join_all;

use super::wait::{Try, poll};
use super::{Cause, Failure, SCRIPT_DEADLINE, Worker};
use crate::etcd::{self, Tls, Url};
use crate::host::edit::{Content, Edit};
use crate::host::issued::Issued;
use crate::observe::Probe;
use crate::pki::{Certificate, Credential, Key};
use crate::plan::{Change, ClusterRef, Issue, KeySource, OnRecord, Op, PairFile, Trial};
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
        let records = issues.iter().zip(&credentials).flat_map(|(issue, credential)| {
            issue.record.iter().flat_map(|OnRecord { name, keepers }| {
                let issued = Issued::new(name, Some(host), credential);
                keepers.iter().map(move |keeper| self.run(keeper, batch::script([&issued.edit()]), SCRIPT_DEADLINE))
            })
        });
        try_join_all(records).await?;
        self.run(host, batch::script(&edits), SCRIPT_DEADLINE).await?;
        for (issue, credential) in issues.into_iter().zip(credentials) {
            self.fleet().adopt_credential(host, issue.role, credential, &issue.authority, self.engine.transport.now());
        }
        Ok(())
    }

    /// Puts the earlier files back if etcd will not have the new ones.
    pub(super) async fn try_certificates(
        &self,
        host: &str,
        cluster: &ClusterRef,
        trial: &Trial,
    ) -> Result<(), Failure> {
        let fleet = self.fleet();
        let link = fleet.link(host).map_err(|error| Failure::on(host, error))?;
        let shake_hands = async |url: &Url, tls: Result<Option<Tls>, etcd::Error>| {
            link.etcd_page(&url.address(), tls?.as_ref(), etcd::http::VERSION_PAGE).await.map(drop)
        };
        let accepted = poll(self.grace(), async || {
            let mut outcome = shake_hands(&trial.as_member, fleet.tls_as_member(host, true)).await;
            if let (Ok(()), Some(url)) = (&outcome, &trial.as_admin) {
                outcome = shake_hands(url, fleet.tls(host, true)).await;
            }
            let message = format!("{} on {host} cannot work with its new certificates", cluster.kind.name);
            Ok(outcome.map_or_else(|error| Try::Again(Failure::new(message).detail(error.to_string())), Try::Done))
        });
        let Err(failure) = accepted.await else { return Ok(()) };
        self.run(host, batch::script(&trial.undo), SCRIPT_DEADLINE).await?;
        Err(failure
            .detail(format!("{host} has its earlier certificates back, and no other member got new ones"))
            .hint(format!("`etcdform logs --limit {host}` shows etcd's objection")))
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

/// Off the async threads, since an RSA key can take a second, and a signer longer.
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
