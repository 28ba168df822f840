//! From 3.6 on, etcd reads a list of revoked certificates only as DER in version 2. With any other it refuses every
//! connection that presents a certificate.

use super::goal::Route;
use super::legacy::{leaving_v2, observed};
use crate::observe::revocation::OldForm;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};

pub fn require_readable(draft: &Draft<'_>, route: &Route) -> Result<(), Refusal> {
    let mut lists = Vec::new();
    for member in leaving_v2(route) {
        for (path, form) in observed(draft, member).old_revocation_lists {
            let form = match form {
                OldForm::Pem => "PEM",
                OldForm::FirstVersion => "version 1, which OpenSSL writes unless its CA has a `crlnumber` file",
            };
            lists.push(format!("{path} on {} is in {form}", member.host.name));
        }
    }
    if lists.is_empty() {
        return Ok(());
    }
    let cluster = route.state.kind.name;
    Err(Reason::Version
        .refuse(format!(
            "{cluster} has a revocation list that etcd 3.6 cannot read, so it would refuse every certificate"
        ))
        .details(lists)
        .hint(
            "replace each with a list of version 2 in DER, as from `openssl crl -outform DER`; that takes no restart",
        ))
}
