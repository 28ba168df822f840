//! Puts a client's certificate on record, so that a rotation of the CA knows whom it would shut out.

use std::time::Duration;

use futures::future::join_all;

use super::Session;
use crate::diagnostic::Diagnostic;
use crate::host::issued::Issued;
use crate::observe::Facts;
use crate::runtime::batch;
use crate::site::Site;

/// One member is enough, since `apply` copies it to the others. A cluster that is not adopted gets no file, and a warning.
pub async fn record(session: &Session, facts: &Facts, issued: &Issued) -> Result<Option<Diagnostic>, Diagnostic> {
    let hosts = Site::observed(&session.spec, facts).record_keepers(&session.spec, facts);
    if hosts.is_empty() {
        let message = format!("the certificate of {} is not on record, since the cluster is not adopted", issued.name);
        return Ok(Some(Diagnostic::new(message)));
    }
    let script = batch::script([&issued.edit()]);
    let written = join_all(hosts.iter().map(|host| session.fleet.run(host, &script, Duration::from_secs(60)))).await;
    if written.iter().any(Result::is_ok) {
        return Ok(None);
    }
    let errors = hosts
        .iter()
        .zip(written)
        .filter_map(|(host, outcome)| Some(format!("{host}: {}", outcome.err()?.diagnostic.message)));
    Err(Diagnostic::new("no member could put the certificate on record, so it was not issued")
        .details(errors)
        .hint("see `etcdform doctor`"))
}
