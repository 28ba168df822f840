//! The service user and the etcd programs.

use crate::host::edit::Permissions;
use crate::observe::{Entry, EntryKind, HostFacts};
use crate::plan::draft::Draft;
use crate::plan::{Change, Op, Origin, Release};
use crate::refusal::{Reason, Refusal};
use crate::runtime::static_pod::ImagePod;
use crate::runtime::{Programs, Tool};
use crate::site::MemberState;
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
            draft.edit(&member.host.name, |files| files.delete(&ImagePod::manifest(), "a power cut left it"));
        }
    }
    if !clusters.is_empty() {
        link_tools(draft);
    }
    Ok(())
}

/// Puts a release on a host beside any others. No member's version changes.
pub fn release(draft: &mut Draft<'_>, host: &Host, version: Version) -> Result<(), Refusal> {
    let facts = draft.host(&host.name)?;
    match [Tool::Etcd, Tool::Etcdctl].into_iter().all(|tool| facts.has(&host.layout.tool(version, tool))) {
        true => Ok(()),
        false => put(draft, host, version, Need::Programs),
    }
}

/// As `release`, for a version that a member is about to run. An image may be gone although its programs are there.
pub fn runnable(draft: &mut Draft<'_>, member: &MemberState, version: Version) -> Result<(), Refusal> {
    match member.runtime.programs().are_in_an_image() && member.version != version {
        true => put(draft, &member.host, version, Need::Image),
        false => release(draft, &member.host, version),
    }
}

/// As `release`, with etcdutl. An image, or the programs of an adopted host, may have come without it.
pub fn with_etcdutl(draft: &mut Draft<'_>, member: &MemberState, version: Version) -> Result<(), Refusal> {
    let host = &member.host;
    if member.runtime.programs().are_in_an_image() {
        release(draft, host, version)?;
    }
    match draft.host(&host.name)?.has(&host.layout.tool(version, Tool::Etcdutl)) {
        true => Ok(()),
        false => put(draft, host, version, Need::Archive),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    /// From wherever they are nearest.
    Programs,
    Image,
    Archive,
}

/// Programs of this version that are on the host already, and where.
fn at_hand(
    draft: &Draft<'_>,
    host: &Host,
    facts: &HostFacts,
    version: Version,
) -> Option<(Vec<(Tool, String)>, String)> {
    let layout = &host.layout;
    let is_loose = |tool: &Tool| {
        let path = layout.linked_tool(*tool);
        facts.files.get(&path).is_some_and(Entry::is_plain_file) && facts.may_run(&path)
    };
    let loose = Tool::ALL.into_iter().filter(is_loose).map(|tool| (tool, layout.linked_tool(tool))).collect();
    let loose = (facts.loose_version == Some(version)).then(|| (loose, layout.bin_dir.clone()));
    let members = draft.observed.clusters.iter().filter_map(|state| state.member(&host.name));
    let running = members.filter(|member| member.version == version).map(|member| match member.runtime.programs() {
        Programs::Image(pod) => {
            let found = Tool::ALL.into_iter().filter_map(|tool| Some((tool, pod.running(tool)?)));
            (found.collect(), "its container".to_owned())
        }
        Programs::Releases if member.is_adoptable() => {
            (facts.programs_beside(member.kind), "the member that runs".into())
        }
        Programs::Releases if facts.setup(member.kind).is_some_and(|setup| setup.version == Some(version)) => {
            (facts.programs_beside(member.kind), "the member's former unit".into())
        }
        Programs::Releases => Default::default(),
    });
    loose.into_iter().chain(running).find(|(found, _)| matches!(found[..], [(Tool::Etcd, _), (Tool::Etcdctl, _), ..]))
}

fn put(draft: &mut Draft<'_>, host: &Host, version: Version, need: Need) -> Result<(), Refusal> {
    let (layout, facts) = (&host.layout, draft.host(&host.name)?);
    if let Some(free) = facts.free.get(&layout.releases_dir()).filter(|free| **free < ROOM_FOR_RELEASE) {
        let message =
            format!("{} on {} has {} free, too little for etcd {version}", layout.bin_dir, host.name, bytes(*free));
        return Err(Reason::UnfitHost.refuse(message).hint(format!("free {}", bytes(ROOM_FOR_RELEASE))));
    }
    let image = draft.site.clusters.iter().find_map(|state| {
        let Programs::Image(pod) = state.member(&host.name)?.runtime.programs() else { return None };
        Some(pod.image(version, state.spec.image_tag.as_deref(), &draft.given.seed.nonce))
    });
    let all = || Tool::ALL.into_iter().filter(|tool| tool.is_in(version));
    let (origin, tools, why): (_, Vec<Tool>, _) = if need == Need::Programs
        && let Some((found, place)) = at_hand(draft, host, facts, version)
    {
        let (tools, paths) = found.into_iter().unzip();
        (Origin::Copies(paths), tools, format!("etcd {version}, copied from {place}"))
    } else if need != Need::Archive
        && let Some(pod) = image
    {
        // Until an image has been seen, it is taken to hold every program.
        let is_seen = facts.has(&layout.tool(version, Tool::Etcd));
        let why = format!("etcd {version}, from the image {}, which must run here", pod.image);
        (Origin::Image(Box::new(pod)), if is_seen { Vec::new() } else { all().collect() }, why)
    } else {
        let unknown =
            || Reason::UnfitHost.refuse(format!("etcd has no release for {}, which {} is", facts.machine, host.name));
        let arch = Arch::named(&facts.machine).ok_or_else(unknown)?;
        let mut why = format!("etcd {version} for {arch}");
        if !facts.distrusted.is_empty() {
            why += "; the programs that are there are not root's alone, so they are not copied";
        }
        (Origin::Archive { arch, host_has_gzip: facts.tools.contains("gzip") }, all().collect(), why)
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
        // A unit that is not etcdform's starts `bin_dir/etcd`, and must not be handed another program by it.
        let is_other_program = draft.hosts.get(&host.name).is_some_and(|facts| {
            facts.has(&host.layout.linked_tool(Tool::Etcd)) && facts.loose_version != Some(version)
        });
        if members.iter().any(|member| member.is_adoptable() && (member.version != version || is_other_program)) {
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
