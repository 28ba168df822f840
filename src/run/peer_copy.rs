//! Takes a release from the members that have it, where its archive cannot be verified.
//!
//! A degraded cluster must not wait for a checksum of the programs that it already runs. Client hosts are never asked.

use std::time::Duration;

use futures::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::Session;
use crate::diagnostic::Diagnostic;
use crate::digest;
use crate::observe::{Facts, FleetError, HostFacts};
use crate::release::Archive;
use crate::runtime::{Tool, releases};
use crate::spec::{Host, ReleaseSource};
use crate::transfer::Transfer;
use crate::units::list;
use crate::version::{Arch, Version};

const HASH_DEADLINE: Duration = Duration::from_secs(60);
const READ_DEADLINE: Duration = Duration::from_secs(900);
const LARGEST_PROGRAM: u64 = 256 << 20;

/// A member's copy of the programs.
struct Holder<'a> {
    host: &'a str,
    paths: Vec<String>,
    digests: Vec<String>,
}

/// The archive, and a warning that says where it is from. `why` is what is wrong with the real one.
pub(super) async fn archive(
    session: &Session,
    facts: &Facts,
    source: &ReleaseSource,
    needs_etcdutl: bool,
    why: Diagnostic,
) -> Result<(Archive, Diagnostic), Diagnostic> {
    let mut tools: Vec<Tool> = Tool::ALL.into_iter().filter(|tool| tool.is_in(source.version)).collect();
    let mut holders = holders_of(session, facts, source, &tools).await;
    // An adopted cluster may have come without it.
    if holders.is_empty() && !needs_etcdutl {
        tools.retain(|tool| *tool != Tool::Etcdutl);
        holders = holders_of(session, facts, source, &tools).await;
    }
    if holders.is_empty() {
        return Err(why);
    }
    let alike = |holder: &Holder<'_>| holders.iter().filter(|other| other.digests == holder.digests).count();
    let Some(holder) = holders.iter().find(|holder| alike(holder) * 2 > holders.len()) else {
        let hosts = list(holders.iter().map(|holder| holder.host));
        return Err(why.detail(format!("no member's programs can stand in, since those on {hosts} differ")));
    };
    let copied = async { session.store.pack(source, read(session, holder, &tools).await?).await };
    let archive = copied.await.map_err(|problem| {
        why.clone()
            .detail(format!("the programs on {} cannot stand in: {}", holder.host, problem.message))
            .details(problem.details)
    })?;
    let message =
        format!("etcd {} is copied from {}, since its archive cannot be verified", source.version, holder.host);
    Ok((archive, Diagnostic { message, ..why }))
}

pub(super) fn may_stand_in(session: &Session, facts: &Facts, source: &ReleaseSource) -> bool {
    let has_it = |host: &Host| paths_on(host, facts.hosts.get(&host.name)?, source.version, &[Tool::Etcd]);
    session.spec.members().any(|host| has_it(host).is_some())
}

async fn holders_of<'a>(
    session: &'a Session,
    facts: &Facts,
    source: &ReleaseSource,
    tools: &[Tool],
) -> Vec<Holder<'a>> {
    let ask = async |host: &'a Host| {
        let facts = facts.hosts.get(&host.name).filter(|facts| Arch::named(&facts.machine) == Some(source.arch))?;
        let paths = paths_on(host, facts, source.version, tools)?;
        let said = session.fleet.run_for_text(&host.name, &releases::hash(&paths), HASH_DEADLINE).await.ok()?;
        let digests: Vec<String> = said.lines().filter_map(|line| Some(line.split(' ').next()?.to_owned())).collect();
        (digests.len() == paths.len()).then_some(Holder { host: &host.name, paths, digests })
    };
    join_all(session.spec.members().map(ask)).await.into_iter().flatten().collect()
}

/// In the release's folder, or where Kubespray put them.
fn paths_on(host: &Host, facts: &HostFacts, version: Version, tools: &[Tool]) -> Option<Vec<String>> {
    let installed: Vec<String> = tools.iter().map(|tool| host.layout.tool(version, *tool)).collect();
    let loose = (facts.loose_version == Some(version))
        .then(|| tools.iter().map(|tool| host.layout.linked_tool(*tool)).collect());
    [installed].into_iter().chain(loose).find(|paths| paths.iter().all(|path| facts.may_run(path)))
}

async fn read(
    session: &Session,
    holder: &Holder<'_>,
    tools: &[Tool],
) -> Result<Vec<(&'static str, Vec<u8>)>, Diagnostic> {
    let mut programs = Vec::new();
    for ((tool, path), sha256) in tools.iter().zip(&holder.paths).zip(&holder.digests) {
        let late = |_| Diagnostic::new(format!("{path} was not read in {READ_DEADLINE:?}"));
        let bytes = timeout(READ_DEADLINE, download(session, holder.host, path)).await.map_err(late)??;
        if digest::sha256(&bytes) != *sha256 {
            return Err(Diagnostic::new(format!("{path} changed while it was read")));
        }
        programs.push((tool.name(), bytes));
    }
    Ok(programs)
}

async fn download(session: &Session, host: &str, path: &str) -> Result<Vec<u8>, Diagnostic> {
    let process = session.fleet.spawn(host, &releases::read(path)).await.map_err(|error| error.diagnostic)?;
    let (transfer, mut bytes) = (Transfer::begin(format!("from {host}: {path}"), None), Vec::new());
    let mut output = process.stdout.take(LARGEST_PROGRAM);
    while let Ok(length @ 1..) = output.read_buf(&mut bytes).await {
        transfer.advance(length);
    }
    if output.limit() == 0 {
        return Err(Diagnostic::new(format!("{path} is too large to be one of etcd's programs")));
    }
    let exit = process.exit.await.map_err(|error| error.diagnostic)?;
    if exit.status == 0 { Ok(bytes) } else { Err(FleetError::exited(exit.status, &exit.stderr).diagnostic) }
}
