//! An API server that cannot decrypt one object cannot list its kind, and never becomes ready.

use crate::diagnostic::Diagnostic;
use crate::keyspace::encryption::Sample;
use crate::kubernetes::encryption::{Configuration, configuration_path};
use crate::observe::{HostFacts, Offered};
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::runtime::static_pod::ApiServer;
use crate::site::ClusterState;
use crate::site::api_servers::Listing;
use crate::units::{count, list};

pub(super) fn require_readable(draft: &mut Draft<'_>, state: &ClusterState, offered: &Offered) -> Result<(), Refusal> {
    let (mut faults, mut is_checked) = (Vec::new(), false);
    for (host, facts) in &draft.given.facts.hosts {
        let Some(configuration) = Listing::of(host, facts, state).and_then(|_| configuration_on(facts)) else {
            continue;
        };
        is_checked = true;
        let fault = |sample: &Sample| {
            let why = configuration.why_unreadable(&sample.kind, &sample.key, &sample.value.0)?;
            Some(format!("{host}: {why}, for {} of {}", count(sample.objects, "object"), sample.kind))
        };
        faults.extend(offered.encryption.samples().filter_map(fault));
    }
    let needed = offered.encryption.keys();
    if !is_checked && !needed.is_empty() {
        let message = format!("the objects in {} need these encryption keys: {}", offered.name, list(&needed));
        let hint = "no API server's configuration could be read here, so make sure that each has them";
        draft.warn(Diagnostic::new(message).hint(hint));
    }
    if faults.is_empty() {
        return Ok(());
    }
    let problem =
        Diagnostic::new(format!("the API servers could not read every object in {}", offered.name)).details(faults);
    if draft.given.request.ignore_encryption_keys {
        draft.warn(problem.hint("they are ready only once those objects are deleted, with `etcdform etcdctl -- del`"));
        return Ok(());
    }
    Err(Reason::Mismatch.because(problem.hint(
        "add what is missing to each API server's --encryption-provider-config, after what is there; if a key is lost for good, pass --ignore-encryption-keys",
    )))
}

/// `None` if that cannot be told.
fn configuration_on(facts: &HostFacts) -> Option<Configuration> {
    match configuration_path(&ApiServer::manifest(facts)?) {
        Some(path) => Configuration::parse(facts.text(&path)?),
        None => Some(Configuration::default()),
    }
}
