//! For `backup verify`: whether the token of k3s or RKE2 opens a snapshot.

use std::path::Path;

use serde::Serialize;

use super::args::Common;
use super::{context, snapshot::observe};
use crate::diagnostic::Diagnostic;
use crate::keyspace::bootstrap::BootstrapKeys;
use crate::observe::Facts;
use crate::run::Session;
use crate::secret::Secret;
use crate::snapshot::distribution;
use crate::units::list;

#[derive(Serialize)]
pub struct TokenCheck {
    /// The places whose token fits. Empty if there was no token to try.
    fits: Vec<String>,
    others: Vec<String>,
}

impl TokenCheck {
    pub fn text(&self) -> String {
        match (&self.fits[..], &self.others[..]) {
            ([], _) => "not checked, and a restore needs it: pass --token-file, or the servers' inventory".to_owned(),
            (fits, []) => format!("fits: {}", list(fits)),
            (fits, others) => format!("fits: {}; does not fit: {}", list(fits), list(others)),
        }
    }
}

/// `None` for a snapshot that needs none. An error if tokens were found, and none fits.
pub async fn check(
    (name, keys): (&str, &BootstrapKeys),
    file: Option<&Path>,
    site: Option<&(Session, Facts)>,
    common: &Common,
) -> Result<Option<TokenCheck>, Diagnostic> {
    let tokens = match (file, site) {
        (None, _) if keys.0.is_empty() => return Ok(None),
        (Some(_), _) if keys.0.is_empty() => {
            let problem =
                Diagnostic::new(format!("{name} holds no bootstrap data of k3s or RKE2, so no token can fit it"));
            return Err(problem.hint("check that it is from that cluster, or leave out --token-file"));
        }
        (Some(path), _) => {
            let unread = |error| Diagnostic::new(format!("cannot read {}: {error}", path.display()));
            let bytes = std::fs::read(path).map_err(unread)?;
            vec![(path.display().to_string(), Secret::new(encoding_rs::UTF_8.decode(&bytes).0))]
        }
        (None, Some((session, facts))) if !facts.hosts.is_empty() => distribution::tokens(&session.fleet, facts).await,
        (None, _) => of_inventory(common).await,
    };
    let (fitting, others): (Vec<_>, Vec<_>) = tokens.into_iter().partition(|(_, token)| keys.fit(token.expose()));
    let [fits, others] = [fitting, others].map(|tokens| Vec::from_iter(tokens.into_iter().map(|(place, _)| place)));
    if fits.is_empty() && !others.is_empty() {
        return Err(Diagnostic::new(format!("{name} is intact, but cannot be restored with the token in {}", list(others)))
            .detail("its CAs and its keys for Secrets are encrypted with another token")
            .hint("find the token that the servers had when it was taken, and check that with --token-file; then take a new snapshot"));
    }
    Ok(Some(TokenCheck { fits, others }))
}

/// A file on this machine can be verified without any inventory.
async fn of_inventory(common: &Common) -> Vec<(String, Secret)> {
    let Ok(mut session) = context::open(common) else { return Vec::new() };
    let facts = observe(&mut session).await;
    let tokens = distribution::tokens(&session.fleet, &facts).await;
    session.fleet.close().await;
    tokens
}
