//! Env files, units and data folders, and whether a running member has fallen behind them.

use std::collections::BTreeSet;

use super::record;
use crate::digest::sha256;
use crate::facts::{HostFacts, Process};
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::env_file::{self, Environment};
use crate::host::paths::{self, Role};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::render::{self, Rendered};
use crate::refusal::{Reason, Refusal};
use crate::state::{ClusterState, Lifecycle, Liveness, MemberState};
use crate::units::list;

/// Writes the files that take no restart. The rest are written as part of each member's restart.
pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let clusters = draft.clusters()?;
    for state in &clusters {
        for member in draft.reachable_members(state) {
            let rendered = render::member_files(draft.given, &member, draft.host(&member.host.name)?)?;
            let in_service = member.is_established()
                && !member.held
                && (state.lifecycle == Lifecycle::Live || member.liveness != Liveness::Down);
            let waits = in_service
                && (member.liveness == Liveness::Down || !restart_reasons(draft, &member, &rendered)?.is_empty());
            if waits {
                continue;
            }
            require_installed(draft, &member)?;
            record::before_configuring(draft, state, &member);
            draft.edit(&member.host.name, |files| {
                write(files, &member, &rendered);
                if in_service {
                    forget_previous(files, &member);
                    files.delete(&member.kind.bootstrap_file(), "the member has its data");
                }
            });
        }
    }
    etcdctl_wrapper(draft)
}

/// The wrapper speaks to the first cluster unless told otherwise.
pub fn etcdctl_wrapper(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let clusters = draft.selected();
    let first =
        draft.site.clusters.first().cloned().filter(|first| clusters.iter().any(|state| state.kind == first.kind));
    for member in first.map(|first| draft.reachable_members(&first)).unwrap_or_default() {
        let (layout, wrapper) =
            (&member.host.layout, render::etcdctl_wrapper(draft.given, &member, draft.host(&member.host.name)?)?);
        draft.edit(&member.host.name, |files| {
            files.dir_if_missing(&layout.bin_dir);
            files.file(&format!("{}/etcdctl.sh", layout.bin_dir), Content::Text(wrapper), Permissions::root(0o755));
        });
    }
    Ok(())
}

/// Everything on the host that makes this member what the inventory says. The member is stopped, or needs no restart.
pub fn write(files: &mut Files<'_>, member: &MemberState, rendered: &Rendered) {
    let (kind, storage) = (member.kind, member.storage());
    let own = Permissions { owner: member.user.clone(), group: None, mode: 0o700 };
    let user_before = files.facts.service(kind).user;
    if member.is_established() && member.user != "root" && user_before.as_ref() != Some(&member.user) {
        files.push(
            Edit::HandOver { storage: storage.clone(), user: member.user.clone() },
            format!("now runs as {}", member.user),
        );
    }
    files.dir(&storage.data_dir, own.clone());
    if let Some(parent) = storage.separate_wal.as_deref().map(paths::parent).filter(|parent| !files.facts.has(parent)) {
        files.dir(parent, own);
    }
    files.file(&kind.env_file(), Content::Text(rendered.env.clone()), Permissions::root(0o640));
    files.file(&kind.unit_file(), Content::Text(rendered.unit.clone()), Permissions::root(0o644));
    files.facts.services.entry(kind.name).or_default().user = Some(member.user.clone());
    files.set_enabled(kind, !member.held);
}

pub fn forget_previous(files: &mut Files<'_>, member: &MemberState) {
    for path in [member.kind.env_file(), member.kind.unit_file()] {
        files.delete(&paths::previous(&path), "no restart is under way");
    }
}

/// Refuses to write a unit whose user, program or certificates will not be there.
pub fn require_installed(draft: &Draft<'_>, member: &MemberState) -> Result<(), Refusal> {
    let (host, layout) = (&member.host.name, &member.host.layout);
    let (facts, pair) = (draft.host(host)?, layout.leaf(Role::Member, host));
    let missing = |what: String, action: &str| {
        Err(Reason::MissingStep
            .refuse(format!("{} on {host} needs {what}", member.kind.name))
            .hint(format!("the action {action} must come first, and not be left out by a tag")))
    };
    if !facts.users.contains(&member.user) {
        return missing(format!("the user {}", member.user), "create_users");
    }
    if !facts.has(&layout.tool(member.version, "etcd")) {
        return missing(format!("the release {}", member.version), "install_release");
    }
    let taken_on_trust = draft.given.facts.assumed && !draft.given.spec.certificates.managed;
    match [layout.ca().certificate, pair.certificate, pair.key]
        .into_iter()
        .find(|path| !facts.has(path) && !taken_on_trust)
    {
        Some(path) if draft.given.spec.certificates.managed => missing(path, "issue_certificates"),
        Some(path) => Err(Reason::Certificates
            .refuse(format!("{path} is missing on {host}"))
            .hint("with cert_management: none, put ca.pem and each member's certificate and key in place first")),
        None => Ok(()),
    }
}

/// Refuses to start a newcomer whose files are not the inventory's.
pub fn require_configured(draft: &Draft<'_>, state: &ClusterState, member: &MemberState) -> Result<(), Refusal> {
    require_installed(draft, member)?;
    let facts = draft.host(&member.host.name)?;
    let rendered = render::member_files(draft.given, member, facts)?;
    if facts.text(&member.kind.env_file()) == Some(&rendered.env)
        && facts.text(&member.kind.unit_file()) == Some(&rendered.unit)
    {
        return Ok(());
    }
    Err(Reason::MissingStep
        .refuse(format!("{} on {} needs its settings and unit", state.kind.name, member.host.name))
        .hint("the action configure must come first, and not be left out by a tag"))
}

/// How the running process differs from what the inventory wants. Its files may say anything.
pub fn restart_reasons(draft: &Draft<'_>, member: &MemberState, rendered: &Rendered) -> Result<Vec<String>, Refusal> {
    let facts = draft.host(&member.host.name)?;
    let Some(process) = facts.service(member.kind).process else { return Ok(Vec::new()) };
    let Some(started) = &process.started_with else { return Ok(vec!["it runs under another tool's unit".into()]) };
    let mut reasons = Vec::new();
    reasons.extend(member.old_peer_url().map(|old| format!("it moves from {old} to {}", member.addresses.peer_url)));
    // Where the file is the same, any difference comes from a drop-in, and a restart would not change it.
    if started.env != sha256(&rendered.env) {
        let changed = changed_settings(&process, facts, member, &env_file::parse(&rendered.env));
        reasons.extend((!changed.is_empty()).then(|| format!("{} changed", list(changed))));
    }
    reasons.extend((started.unit != sha256(&rendered.unit)).then(|| "its unit changed".to_owned()));
    // A rotation under way decides for itself when members take up a new CA.
    if !draft.site.is_rotating_ca() && trusts_outdated_ca(member, facts) {
        reasons.push("the CA file changed".into());
    }
    Ok(reasons)
}

pub fn trusts_outdated_ca(member: &MemberState, facts: &HostFacts) -> bool {
    let started = facts.service(member.kind).process.and_then(|process| process.started_with);
    started.zip(facts.text(&member.host.layout.ca().certificate)).is_some_and(|(started, ca)| started.ca != sha256(ca))
}

fn changed_settings(
    process: &Process,
    facts: &HostFacts,
    member: &MemberState,
    wanted: &Environment,
) -> BTreeSet<String> {
    let written = facts.text(&member.kind.env_file()).map(env_file::parse).unwrap_or_default();
    let running = process.environment.keys().filter(|name| name.starts_with("ETCD_"));
    let names = running.chain(written.keys()).chain(wanted.keys());
    let matters = |name: &&String| !name.starts_with("ETCD_INITIAL_") && !name.starts_with("ETCDCTL_");
    names.filter(matters).filter(|name| process.environment.get(*name) != wanted.get(*name)).cloned().collect()
}
