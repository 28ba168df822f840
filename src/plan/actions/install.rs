//! The service user and the etcd programs.

use crate::facts::{Entry, EntryKind};
use crate::host::edit::Permissions;
use crate::plan::draft::Draft;
use crate::plan::{Change, Op, Origin, Release};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::spec::Host;
use crate::units::bytes;
use crate::version::{Arch, Version};

/// More than any release takes once unpacked.
const ROOM_FOR_RELEASE: u64 = 128 << 20;

pub fn users(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for state in draft.clusters()? {
        for member in draft.reachable_members(&state) {
            draft.edit(&member.host.name, |files| files.user(&member.user));
        }
    }
    Ok(())
}

pub fn releases(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let clusters = draft.clusters()?;
    for state in &clusters {
        for member in draft.reachable_members(state) {
            release(draft, &member.host, member.version)?;
        }
    }
    if !clusters.is_empty() {
        link_tools(draft);
    }
    Ok(())
}

/// Puts a release on a host beside any others. No member's version changes.
pub fn release(draft: &mut Draft<'_>, host: &Host, version: Version) -> Result<(), Refusal> {
    let (layout, facts) = (&host.layout, draft.host(&host.name)?);
    if [Tool::Etcd, Tool::Etcdctl].into_iter().all(|tool| facts.has(&layout.tool(version, tool))) {
        return Ok(());
    }
    if let Some(free) = facts.free.get(&layout.releases_dir()).filter(|free| **free < ROOM_FOR_RELEASE) {
        let message =
            format!("{} on {} has {} free, too little for etcd {version}", layout.bin_dir, host.name, bytes(*free));
        return Err(Reason::UnfitHost.refuse(message).hint(format!("free {}", bytes(ROOM_FOR_RELEASE))));
    }
    let is_loose = |tool: &Tool| facts.files.get(&layout.linked_tool(*tool)).is_some_and(Entry::is_plain_file);
    let loose: Vec<Tool> = Tool::ALL.into_iter().filter(is_loose).collect();
    let (origin, tools, why) = if facts.loose_version == Some(version)
        && loose.starts_with(&[Tool::Etcd, Tool::Etcdctl])
    {
        let copies = loose.iter().map(|tool| layout.linked_tool(*tool)).collect();
        (Origin::Copies(copies), loose, format!("etcd {version}, copied from {}", layout.bin_dir))
    } else {
        let unknown =
            || Reason::UnfitHost.refuse(format!("etcd has no release for {}, which {} is", facts.machine, host.name));
        let arch = Arch::named(&facts.machine).ok_or_else(unknown)?;
        let tools = Tool::ALL.into_iter().filter(|tool| tool.is_in(version)).collect();
        (
            Origin::Archive { arch, host_has_gzip: facts.tools.contains("gzip") },
            tools,
            format!("etcd {version} for {arch}"),
        )
    };
    let dir = layout.release_dir(version);
    draft.edit(&host.name, |files| {
        let planned = |kind| Entry::planned(kind, &Permissions::root(0o755));
        for folder in [layout.bin_dir.clone(), layout.releases_dir(), dir.clone()] {
            files.facts.files.entry(folder).or_insert_with(|| planned(EntryKind::Dir));
        }
        files.facts.files.extend(tools.iter().map(|tool| (layout.tool(version, *tool), planned(EntryKind::File))));
    });
    draft.queue(&host.name, Change { host: host.name.clone(), why, op: Op::Release(Release { version, dir, origin }) });
    Ok(())
}

/// Points the programs in `bin_dir` at the newest release that a host's members run.
pub fn link_tools(draft: &mut Draft<'_>) {
    for host in draft.reachable_hosts() {
        let members: Vec<_> = draft.site.clusters.iter().filter_map(|state| state.member(&host.name)).collect();
        let Some(version) = members.iter().map(|member| member.version).max() else { continue };
        // A unit that is not etcdform's starts `bin_dir/etcd`, and must not be handed another version by it.
        if members.iter().any(|member| member.foreign_unit && member.version != version) {
            continue;
        }
        draft.edit(&host.name, |files| {
            for tool in Tool::ALL {
                let target = host.layout.tool(version, tool);
                if files.facts.has(&target) {
                    files.link(&host.layout.linked_tool(tool), &target);
                }
            }
        });
    }
}
