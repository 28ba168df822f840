//! Env files, units and data folders, and whether a running member has fallen behind them.

use indexmap::IndexSet;

use super::{adoption, record, revocation};
use crate::digest::sha256;
use crate::etcd::settings::{CLIENT_CRL_FILE, PEER_ALLOWED_HOSTNAME, PEER_CRL_FILE};
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths;
use crate::observe::{Digests, HostFacts, Process};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::render;
use crate::refusal::{Reason, Refusal};
use crate::runtime::{File, Tool};
use crate::site::settings;
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState};
use crate::units::list;

/// The one reason for a restart that the inventory did not give, and that can therefore wait.
pub const GUARDS_PEER_PORT: &str = "its peer port stops admitting clients' certificates";

/// Writes the files that take no restart. The rest are written as part of each member's restart.
pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let clusters = draft.clusters()?;
    for state in &clusters {
        for member in draft.reachable_members(state) {
            let rendered = render::member_files(draft.given, &member, draft.host(&member.host.name)?)?;
            let next = settings::defined_by(&member, draft.host(&member.host.name)?, &rendered);
            let problems = settings::hazard(&member, &next).into_iter().chain(settings::overridden(&member, &next));
            // An adoption takes the other unit's drop-ins away.
            if !member.is_adoptable() && !draft.host(&member.host.name)?.has_foreign_unit(member.kind) {
                problems.for_each(|problem| draft.warn(problem));
            }
            let in_service = member.is_established()
                && !member.held
                && (state.lifecycle == Lifecycle::Live || member.liveness != Liveness::Down);
            let waits = in_service
                && (member.liveness == Liveness::Down || !restart_reasons(draft, &member, &rendered)?.is_empty());
            let facts = draft.host(&member.host.name)?;
            let is_behind =
                facts.revocation_list(&member.host.layout).is_some_and(|held| held != member.admission.revoked);
            if member.liveness == Liveness::Silent && member.lacks_revocation_list(facts) {
                draft.update_member(&member, |member| member.liveness = Liveness::Serving);
            } else if is_behind {
                revocation::note_open_connections(draft, &member);
            }
            // Also beside a restart, so that it does not depend on that succeeding.
            draft.edit(&member.host.name, |files| guard(files, &member));
            // Another tool's unit is replaced only in a restart, which can go back.
            if waits || member.is_adoptable() && !in_service {
                continue;
            }
            // A pod restarts as its manifest changes, so a joiner's is written only with its start.
            let rendered =
                if member.runtime.watched_file().is_some() && member.needs_joining() { Vec::new() } else { rendered };
            require_installed(draft, &member)?;
            record::before_configuring(draft, state, &member);
            adoption::take_over(draft, state, &member)?;
            draft.edit(&member.host.name, |files| {
                // Or systemd could start it on its mended settings, behind the back of the join.
                if state.lifecycle == Lifecycle::Live && member.disk == Disk::Blank {
                    files.delete(&member.runtime.initial_cluster_path(), "its join gives it the members anew");
                }
                write(files, &member, &rendered);
                if in_service {
                    forget_previous(files, &member);
                    files.delete(&member.runtime.initial_cluster_path(), "the member has its data");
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
            files.file(&layout.wrapper(), Content::Text(wrapper), Permissions::root(0o755));
        });
    }
    Ok(())
}

/// Everything on the host that makes this member what the inventory says. The member is stopped, or needs no restart.
pub fn write(files: &mut Files<'_>, member: &MemberState, rendered: &[File]) {
    let kind = member.kind;
    if !member.gets_own_unit() {
        let changed = rendered.iter().filter(|file| files.facts.text(&file.path) != Some(&file.text));
        changed.collect::<Vec<_>>().into_iter().for_each(|file| files.runtime_file(file));
    } else {
        let user_before = files.facts.service(kind).user;
        if member.is_established() && member.user != "root" && user_before.as_ref() != Some(&member.user) {
            let hand_over = Edit::HandOver { storage: member.storage(), user: member.user.clone() };
            files.push(hand_over, format!("now runs as {}", member.user));
        }
        adoption::retire_former(files, member);
        let carried = files.facts.systemd(kind).bequest_under(files.facts, &member.spec.resources);
        carried.iter().for_each(|file| files.runtime_file(file));
        data_folders(files, member);
        rendered.iter().for_each(|file| files.runtime_file(file));
    }
    member.runtime.isolation(files.facts).iter().for_each(|isolation| files.runtime_file(&isolation.file));
    guard(files, member);
    files.facts.update_service(kind, |service| service.user = Some(member.user.clone()));
    files.set_enabled(kind, !member.held);
}

pub fn data_folders(files: &mut Files<'_>, member: &MemberState) {
    let (storage, own) = (member.storage(), Permissions { owner: member.user.clone(), group: None, mode: 0o700 });
    if member.gets_own_unit() || !files.facts.has(&storage.data_dir) {
        files.dir(&storage.data_dir, own.clone());
    }
    if let Some(parent) = storage.separate_wal.as_deref().map(paths::parent).filter(|parent| !files.facts.has(parent)) {
        files.dir(parent, own);
    }
}

fn guard(files: &mut Files<'_>, member: &MemberState) {
    member.runtime.guard().into_iter().for_each(|guard| files.guard(guard));
    revocation::write_list(files, member);
}

/// What any start needs, even one that leaves the member's own files as they are.
pub fn protect(files: &mut Files<'_>, member: &MemberState) {
    if let Some(isolation) = member.runtime.isolation(files.facts).filter(|isolation| isolation.is_urgent) {
        files.runtime_file(&isolation.file);
    }
    guard(files, member);
}

/// The files that a joiner gets only as it starts.
pub fn at_first_start(draft: &mut Draft<'_>, member: &MemberState) -> Result<Vec<File>, Refusal> {
    if member.runtime.watched_file().is_none() || member.disk == Disk::Current {
        return Ok(Vec::new());
    }
    let rendered = render::member_files(draft.given, member, draft.host(&member.host.name)?)?;
    draft.capture(&member.host.name, |files| rendered.iter().for_each(|file| files.runtime_file(file)));
    Ok(rendered)
}

pub fn are_in_place(files: &[File], facts: &HostFacts) -> bool {
    files.iter().all(|file| facts.text(&file.path) == Some(&file.text))
}

/// The process as a start with the host's files will leave it.
pub fn run_as_written(facts: &mut HostFacts, member: &MemberState) {
    let digest = |path: &str| sha256(facts.text(path).unwrap_or_default());
    let definition = facts.definition(member.kind);
    let started_with = facts.has_own_definition(member.kind).then(|| Digests {
        files: member.runtime.paths().into_iter().map(|path| (path.clone(), digest(&path))).collect(),
        ca: digest(&member.host.layout.ca().certificate),
    });
    let process =
        Process { invocation: "planned".into(), settings: definition.settings, started_with, ..Process::default() };
    facts.update_service(member.kind, |service| service.process = Some(process));
}

pub fn forget_previous(files: &mut Files<'_>, member: &MemberState) {
    for path in member.runtime.paths() {
        files.delete(&paths::previous(&path), "no restart is under way");
    }
    files.delete(&files.facts.systemd(member.kind).predecessor_path(), "no adoption is under way");
}

/// Refuses to write a unit whose user, program or certificates will not be there.
pub fn require_installed(draft: &Draft<'_>, member: &MemberState) -> Result<(), Refusal> {
    let (host, layout) = (&member.host.name, &member.host.layout);
    let facts = draft.host(host)?;
    let missing = |what: String, action: &str| {
        Err(Reason::MissingStep
            .refuse(format!("{} on {host} needs {what}", member.kind.name))
            .hint(format!("the action {action} must come first, and not be left out by a tag")))
    };
    if !facts.users.contains(&member.user) {
        return missing(format!("the user {}", member.user), "create_users");
    }
    if !member.runtime.programs().are_in_an_image() && !facts.has(&layout.tool(member.version, Tool::Etcd)) {
        return missing(format!("the release {}", member.version), "install_release");
    }
    let taken_on_trust = draft.given.facts.assumed && !draft.given.spec.certificates.managed;
    // The list is written with the member's own files.
    let mut files = member.tls_files().into_iter().filter(|path| *path != layout.revocation_list());
    match files.find(|path| !facts.has(path) && !taken_on_trust) {
        Some(path) if draft.given.spec.certificates.managed => missing(path, "issue_certificates"),
        Some(path) => Err(Reason::Certificates.refuse(format!("{path} is missing on {host}")).hint(
            match draft.given.spec.certificates.named.unmanaged {
                true => "with cert_management: none, put ca.pem and each member's certificate and key in place first",
                false => "put the CA and this member's certificates and keys in place first, or set etcd_ca_dir",
            },
        )),
        None => Ok(()),
    }
}

/// Refuses to start a newcomer whose files are not the inventory's.
pub fn require_configured(draft: &Draft<'_>, state: &ClusterState, member: &MemberState) -> Result<(), Refusal> {
    require_installed(draft, member)?;
    let facts = draft.host(&member.host.name)?;
    let rendered = render::member_files(draft.given, member, facts)?;
    if member.runtime.watched_file().is_some() || are_in_place(&rendered, facts) {
        return Ok(());
    }
    let observed = draft.observed.cluster(state.kind).and_then(|before| before.member(&member.host.name));
    if observed.is_some_and(MemberState::is_adoptable) {
        return Err(Reason::Mismatch
            .refuse(format!("{} on {} must be adopted first", state.kind.name, member.host.name))
            .hint("run `etcdform apply`"));
    }
    Err(Reason::MissingStep
        .refuse(format!("{} on {} needs its settings and unit", state.kind.name, member.host.name))
        .hint("the action configure must come first, and not be left out by a tag"))
}

/// How the running process differs from what the inventory wants. Its files may say anything.
pub fn restart_reasons(draft: &Draft<'_>, member: &MemberState, rendered: &[File]) -> Result<Vec<String>, Refusal> {
    let facts = draft.host(&member.host.name)?;
    let Some(process) = facts.service(member.kind).process else { return Ok(Vec::new()) };
    let Some(started) = &process.started_with else { return Ok(vec!["it runs under another tool's unit".into()]) };
    if let Some(step) = member.running_tls.and_then(|before| member.tls.step_from(before)) {
        return Ok(vec![step.into()]);
    }
    let mut reasons = Vec::new();
    reasons.extend(member.old_peer_url().map(|old| format!("it moves from {old} to {}", member.addresses.peer_url)));
    let next = settings::defined_by(member, facts, rendered);
    let differences = settings::differences(member, facts, &next.own_settings, &next);
    let (mut changed, mut purposes) = (Vec::new(), IndexSet::new());
    for setting in differences.iter().filter(|setting| setting.is_mended_by_restart()) {
        let is_own = setting.running.is_none() && !member.spec.settings.extra.contains_key(&setting.name);
        match setting.name.as_str() {
            PEER_ALLOWED_HOSTNAME if is_own => _ = purposes.insert(GUARDS_PEER_PORT),
            CLIENT_CRL_FILE | PEER_CRL_FILE if is_own => {
                _ = purposes.insert("it begins to refuse revoked certificates")
            }
            name => changed.push(name),
        }
    }
    reasons.extend(purposes.into_iter().map(str::to_owned));
    reasons.extend((!changed.is_empty()).then(|| format!("{} changed", list(changed))));
    let unit = rendered.iter().find(|file| file.path == member.runtime.main_path());
    let is_outdated = unit.is_some_and(|unit| started.files.get(&unit.path) != Some(&sha256(&unit.text)));
    if is_outdated && member.gets_own_unit() {
        reasons.push("its unit changed".into());
    } else if is_outdated && reasons.is_empty() {
        reasons.push("its manifest changed".into());
    }
    // A rotation under way decides for itself when members take up a new CA.
    if !draft.site.is_rotating_ca() && trusts_outdated_ca(member, facts) {
        reasons.push("the CA file changed".into());
    }
    Ok(reasons)
}

pub fn trusts_outdated_ca(member: &MemberState, facts: &HostFacts) -> bool {
    let uses_ca = |process: &Process| process.settings.keys().any(|name| name.ends_with("_TRUSTED_CA_FILE"));
    let started = facts.service(member.kind).process.filter(uses_ca).and_then(|process| process.started_with);
    started.zip(facts.text(&member.host.layout.ca().certificate)).is_some_and(|(started, ca)| started.ca != sha256(ca))
}
