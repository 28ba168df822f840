//! `backup verify --restore`: proves a snapshot by starting a scratch etcd on it, beside a member.

use std::time::Duration;

use futures::future::join_all;

use super::Session;
use crate::diagnostic::Diagnostic;
use crate::engine::upload;
use crate::etcd::Id;
use crate::host::drill::Drill;
use crate::observe::Facts;
use crate::runtime::Tool;
use crate::runtime::systemd::drill::{self, Programs, Served};
use crate::site::{ClusterState, MemberState, Site};
use crate::snapshot::{self, Located, Verified};
use crate::transfer::Transfer;
use crate::version::Version;

/// A member's host, with what it takes to hold a drill there.
pub struct Venue {
    pub host: String,
    pub version: Version,
    programs: Programs,
}

pub enum Failed {
    /// The snapshot is at fault.
    Snapshot(Diagnostic),
    /// The drill says nothing about it.
    Drill(Diagnostic),
}

/// A follower where there is one, since the drill takes disk and processor time.
pub fn venue(state: &ClusterState, facts: &Facts, allows: impl Fn(&str) -> bool) -> Result<Venue, Diagnostic> {
    let equipped = |member: &MemberState| {
        let facts =
            facts.hosts.get(&member.host.name).filter(|facts| facts.has_systemd && allows(&member.host.name))?;
        let tool = |tool| member.runtime.tool(facts, &member.host.layout, member.version, tool);
        let (etcd, etcdctl) = (tool(Tool::Etcd)?, tool(Tool::Etcdctl)?);
        let restoring = tool(Tool::Etcdutl).or((member.version < Version::v3(6, 0)).then(|| etcdctl.clone()))?;
        let programs = Programs { etcd, etcdctl, restoring };
        Some(Venue { host: member.host.name.clone(), version: member.version, programs })
    };
    let adopted = state.members.iter().filter(|member| !member.is_foreign() && !member.is_unadopted());
    adopted.filter_map(equipped).min_by_key(|venue| state.leader().as_ref() == Some(&venue.host)).ok_or_else(|| {
        Diagnostic::new(format!("no member of {} that answers has the programs for a drill", state.kind.name))
            .details(facts.unknown.keys().filter_map(|host| facts.why_unknown(host)))
            .hint("a drill needs a member that etcdform has set up or adopted; leave out --restore to check the pages alone")
    })
}

impl Venue {
    /// Returns whether the keys could be counted, which etcd's own authentication prevents.
    pub async fn hold(
        &self,
        session: &Session,
        state: &ClusterState,
        (name, verified): (&str, &Verified),
    ) -> Result<bool, Failed> {
        let (Verified { file, contents, .. }, Self { host, version, .. }) = (verified, self);
        let script = drill::script(state.kind, &self.programs, file.size(), contents.revision());
        let transfer = Transfer::begin(format!("to {host}: the snapshot"), Some(file.size()));
        let output = upload::send(&session.fleet, host, &script, file.reader(), |_| Ok(()), transfer).await;
        let output =
            output.map_err(|failure| Failed::Drill(*failure.within("the drill could not be held").diagnostic))?;
        let problem = match drill::read(&output) {
            Served::Denied => return Ok(false),
            Served::Keys(keys) if keys == contents.keys => return Ok(true),
            Served::Keys(keys) => {
                Diagnostic::new(format!("etcd {version} serves {keys} of the {} keys in {name}", contents.keys))
            }
            Served::Unfit(why) => {
                Diagnostic::new(format!("etcd {version} on {host} does not serve from {name}")).detail(why)
            }
        };
        let later = contents.version.filter(|made| made.series() > version.series());
        Err(Failed::Snapshot(match later {
            Some(made) => {
                problem.hint(format!("it is from etcd {}.{}, and needs that or a later one", made.major, made.minor))
            }
            None => problem.hint("use another backup; `etcdform backup list` shows them"),
        }))
    }
}

/// On every member that etcdform has a record on. Returns why not, if no member has the result. `inside` are the
/// members that the snapshot lists, by which a file is known whose name says nothing.
pub async fn record(
    session: &Session,
    (state, facts): (&ClusterState, &Facts),
    (located, inside): (&Located, &[Id]),
    is_good: bool,
) -> Option<Diagnostic> {
    let unrecorded = |why: &str| Diagnostic::new(format!("the drill is not recorded, since {why}"));
    let site = Site::observed(&session.spec, facts);
    let is_own = match &located.label {
        Some(label) => {
            label.cluster == state.kind.name && site.recorded.as_ref().is_some_and(|own| own.reads(&label.installation))
        }
        None => state.members.iter().filter_map(|member| member.id).any(|id| inside.contains(&id)),
    };
    if !is_own {
        return Some(unrecorded("the snapshot is not known to be this cluster's"));
    }
    let drill = Drill { time: session.transport.now(), name: located.file_name().to_owned() };
    let script = drill::remember(state.kind, &snapshot::drills(&state.spec, facts).after(is_good, drill));
    let hosts = state.members.iter().map(|member| &member.host.name).filter(|host| !site.is_foreign(host));
    let hosts = hosts.filter(|host| facts.hosts.get(*host).is_some_and(|facts| facts.record.is_some()));
    let written = join_all(hosts.map(|host| session.fleet.run(host, &script, Duration::from_secs(60)))).await;
    let errors = written.iter().filter_map(|outcome| Some(&outcome.as_ref().err()?.diagnostic.message));
    (!written.iter().any(Result::is_ok)).then(|| match written.is_empty() {
        true => unrecorded("the cluster is not adopted"),
        false => unrecorded("no member took it").details(errors),
    })
}
