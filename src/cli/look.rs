//! What the commands that only look have in common: the hosts as they are, within `--cluster` and `--limit`.

use super::args::Common;
use super::context::{self, usage};
use crate::diagnostic::Diagnostic;
use crate::doctor::Scope;
use crate::observe::{Facts, Keys};
use crate::playbook;
use crate::run::{Error, Exit, Session};
use crate::site::{ClusterState, MemberState, Site};

pub struct Look<'a> {
    pub session: Session,
    pub facts: Facts,
    pub site: Site,
    pub scope: Scope<'a>,
}

impl<'a> Look<'a> {
    pub async fn take(common: &'a Common) -> Result<Self, Error> {
        Self::with_keys(common, Keys::default()).await
    }

    pub async fn with_keys(common: &'a Common, keys: Keys) -> Result<Self, Error> {
        let mut session = context::open(common)?;
        session.fleet.keys = keys;
        let scope = scope(&session, common)?;
        let facts = session.observe().await?;
        let site = Site::observed(&session.spec, &facts);
        Ok(Self { session, facts, site, scope })
    }

    /// For hosts that have been observed already.
    pub fn of(session: Session, facts: Facts, common: &'a Common) -> Result<Self, Error> {
        let (scope, site) = (scope(&session, common)?, Site::observed(&session.spec, &facts));
        Ok(Self { session, facts, site, scope })
    }

    pub fn clusters(&self) -> Vec<&ClusterState> {
        self.scope.clusters(&self.site)
    }

    pub fn members(&self) -> Vec<&MemberState> {
        let members = self.clusters().into_iter().flat_map(|state| &state.members);
        members.filter(|member| self.scope.covers(&member.host.name)).collect()
    }

    /// Of the first cluster, best first. Never empty.
    pub fn readable(&self) -> Result<Vec<&MemberState>, Error> {
        let mut members = self.clusters().first().map(|state| state.readable()).unwrap_or_default();
        members.retain(|member| self.scope.covers(&member.host.name));
        if members.is_empty() {
            let within = if self.scope.hosts.is_some() { " within the limit" } else { "" };
            let problem =
                Diagnostic::new(format!("no member of {}{within} answers", self.scope.cluster.unwrap_or("etcd")));
            return Err(Exit::Failed.because(problem.hint("see `etcdform status`")));
        }
        Ok(members)
    }

    pub async fn close<T>(&self, outcome: T) -> T {
        self.session.fleet.close().await;
        outcome
    }
}

fn scope<'a>(session: &Session, common: &'a Common) -> Result<Scope<'a>, Error> {
    let limit = common.limit.as_ref().map(|pattern| playbook::select(pattern, &session.inventory, &session.spec));
    Ok(Scope { cluster: common.cluster.as_deref(), hosts: limit.transpose().map_err(usage)? })
}
