//! Takes a member over from another tool's unit, within one restart and with a way back.

use super::remove;
use crate::diagnostic::Diagnostic;
use crate::etcd::{Url, settings};
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths::{self, STATE_DIR};
use crate::observe::HostFacts;
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::{ClusterOp, Fallback, Scope, TakeDown};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Runtime;
use crate::runtime::releases::Tool;
use crate::runtime::systemd::{Bequest, Predecessor};
use crate::secret::{HIDDEN, Secret};
use crate::site::{ClusterState, Management, MemberState, kept};
use crate::units::list;
use crate::version::Version;

/// What runs the member now, or what did before an adoption that was interrupted.
pub fn predecessor(member: &MemberState, facts: &HostFacts) -> Option<Predecessor> {
    let (runtime, service) = (facts.systemd(member.kind), facts.service(member.kind));
    if let Some(saved) = runtime.predecessor(facts).filter(|_| facts.has_own_definition(member.kind)) {
        return Some(Predecessor { former: service.former, ..saved });
    }
    // A link in the place of the unit is an alias, which enabling the former unit makes again.
    let held = |path: &str| {
        let entry = facts.files.get(path).filter(|entry| entry.link.is_none() || runtime.other_unit().is_none())?;
        Some((facts.text(path)?.to_owned(), entry.mode))
    };
    let listeners = || member.addresses.listen_client_urls.join(",");
    let carried = bequest(member, facts).drop_in.map(|file| file.path);
    replaces_unit(member, facts).then(|| Predecessor {
        files: runtime
            .adoption_paths(facts)
            .into_iter()
            .chain(carried)
            .map(|path| (path.clone(), held(&path)))
            .collect(),
        was_enabled: service.enabled,
        listen_client_urls: facts.settings(member.kind).remove(settings::LISTEN_CLIENT_URLS).unwrap_or_else(listeners),
        former: service.former.clone(),
        user: service.user.clone(),
    })
}

/// As `is_adoptable`, but also for a member without data of this cluster.
fn replaces_unit(member: &MemberState, facts: &HostFacts) -> bool {
    member.is_adoptable()
        || member.management == Management::Own && member.needs_joining() && facts.has_foreign_unit(member.kind)
}

/// Nothing once etcdform's unit is in place, since the drop-in is written before that.
fn bequest(member: &MemberState, facts: &HostFacts) -> Bequest {
    if facts.has_own_definition(member.kind) {
        return Bequest::default();
    }
    facts.systemd(member.kind).bequest(facts, &facts.service(member.kind).unit_files, &member.spec.resources)
}

/// Refuses to replace a unit that does something which etcdform's would not.
pub fn require_nothing_lost(member: &MemberState, facts: &HostFacts) -> Result<(), Refusal> {
    let obstacles = bequest(member, facts).obstacles;
    if obstacles.is_empty() {
        return Ok(());
    }
    let (cluster, host) = (member.kind.name, &member.host.name);
    let drop_ins = paths::parent(&facts.systemd(member.kind).bequest_path()).to_owned();
    Err(Reason::Mismatch
        .refuse(format!("the unit of {cluster} on {host} has settings that an adoption cannot carry over"))
        .details(obstacles.iter().map(|(key, path)| format!("{key}= in {path}")))
        .detail("under etcdform's unit they would meet other variables, a read-only file system and no privileges")
        .hint(format!("delete those lines, and put any that you still need into a file of their own in {drop_ins}")))
}

/// Keeps the limits, mounts and dependencies of the unit that is about to be replaced.
pub fn carry_over(files: &mut Files<'_>, member: &MemberState) {
    bequest(member, files.facts).drop_in.iter().for_each(|file| files.runtime_file(file));
}

/// The edits that come before the member's own files are written.
pub fn begin(files: &mut Files<'_>, member: &MemberState, predecessor: &Predecessor) {
    let saved = Secret::new(serde_json::to_string(predecessor).unwrap_or_default());
    let path = files.facts.systemd(member.kind).predecessor_path();
    files.file(&path, Content::Generated(saved), Permissions::root(0o600));
    make_way(files, member, predecessor);
}

/// Before a host's own files are written for a join or a bootstrap. There is no way back, since it was no member.
pub fn take_over(draft: &mut Draft<'_>, state: &ClusterState, member: &MemberState) -> Result<(), Refusal> {
    let (host, facts) = (&member.host.name, draft.host(&member.host.name)?);
    let Some(predecessor) = predecessor(member, facts).filter(|_| member.needs_joining()) else { return Ok(()) };
    require_nothing_lost(member, facts)?;
    let service = facts.service(member.kind);
    if service.former.is_some() && (service.process.is_some() || service.crashing) {
        let stop = ClusterOp::TakeDown(TakeDown::Kill, Scope::FormerMember(remove::former_id(draft, state, host)));
        draft.queue(host, state.change(host, "etcdform's unit takes its place", stop));
    }
    draft.edit(host, |files| make_way(files, member, &predecessor));
    Ok(())
}

fn make_way(files: &mut Files<'_>, member: &MemberState, predecessor: &Predecessor) {
    let (runtime, private) = (files.facts.systemd(member.kind), || Permissions::root(0o600));
    for (path, (text, _)) in predecessor.files.iter().filter_map(|(path, held)| Some((path, held.as_ref()?))) {
        let copy = format!("{STATE_DIR}/{}-before-adoption.{}", member.kind.name, paths::file_name(path));
        files.file(&copy, Content::Private(Secret::new(text)), private());
    }
    carry_over(files, member);
    for path in runtime.outdated_drop_ins(files.facts) {
        files.delete(&path, "it was written for the other unit, and its settings are kept");
    }
    // The link that enables a package's unit goes when the package does.
    if predecessor.was_enabled && !files.facts.files.get(&runtime.main_path()).is_some_and(|unit| unit.is_plain_file())
    {
        files.set_enabled(member.kind, false);
    }
}

/// Keeps a former unit of another name from ever starting again.
pub fn retire_former(files: &mut Files<'_>, member: &MemberState) {
    let runtime = files.facts.systemd(member.kind);
    let retirement = runtime.retirement().filter(|file| !files.facts.has(&file.path));
    if let Some((unit, retirement)) = runtime.other_unit().zip(retirement) {
        files.push(Edit::Disable(unit.clone()), format!("{} takes its place", runtime.service()));
        files.runtime_file(&retirement);
    }
}

/// `None` if the former unit must not be started again.
pub fn fallback(
    member: &MemberState,
    facts: &HostFacts,
    predecessor: &Predecessor,
    version: Version,
) -> Option<Fallback> {
    let forces = |environment: &crate::env_file::Environment| {
        environment.get(settings::FORCE_NEW_CLUSTER).is_some_and(|value| settings::is_true(value))
    };
    let mut texts = predecessor.files.iter().filter_map(|(_, held)| Some(&held.as_ref()?.0));
    let is_in_a_file = texts.any(|text| forces(&crate::env_file::parse(text)));
    if is_in_a_file || forces(&facts.settings(member.kind)) || forces(&facts.definition(member.kind).settings) {
        return None;
    }
    let runtime = facts.systemd(member.kind);
    let put_back = |(path, held): &(String, Option<(String, u32)>)| match held {
        Some((text, mode)) => Edit::Write {
            path: path.clone(),
            content: Content::Private(Secret::new(text)),
            permissions: Permissions::root(*mode),
            before: None,
        },
        None => Edit::Delete(path.clone()),
    };
    let mut edits = vec![runtime.enabling(false)];
    edits.extend(predecessor.files.iter().map(put_back));
    edits.extend(match predecessor.former.as_ref() {
        Some(former) => former.was_enabled.then(|| Edit::Enable(former.unit.clone())),
        None => predecessor.was_enabled.then(|| runtime.enabling(true)),
    });
    let user = predecessor.user.clone().filter(|user| *user != member.user);
    edits.extend(user.map(|user| Edit::HandOver { storage: member.storage(), user }));
    Some(Fallback { edits, version, client_listeners: Url::list(&predecessor.listen_client_urls) })
}

/// Says what an adoption keeps, and how the inventory could say the same.
pub fn explain(draft: &mut Draft<'_>, state: &ClusterState) {
    let concerned: Vec<&MemberState> =
        state.members.iter().filter(|member| member.is_adoptable() && draft.concerns(&member.host.name)).collect();
    let adopted = || concerned.iter();
    let Some(first) = adopted().next() else { return };
    let note =
        Diagnostic::new("this adopts members that another tool set up; their CA, names, data and version are kept");
    let layout = &first.host.layout;
    let is_kubesprays = layout.pki.given().is_none()
        && draft.hosts.get(&first.host.name).is_some_and(|facts| {
            facts.settings(state.kind).get("ETCD_TRUSTED_CA_FILE") == Some(&layout.ca().certificate)
        });
    draft.note(match is_kubesprays {
        true => note
            .detail("Kubespray's etcd role would overwrite the units and reissue the certificates")
            .hint("from now on run Kubespray with `--skip-tags etcd` and the variables from `etcdform endpoints --format kubespray`"),
        false => note.hint("from now on keep that tool from writing etcd's unit or starting it"),
    });
    let secrets = &draft.given.spec.secrets;
    let show = |name: &str, value: &str| if secrets.hide(name, value) { HIDDEN } else { value }.to_owned();
    let mut hosts: indexmap::IndexMap<Vec<String>, Vec<&String>> = indexmap::IndexMap::new();
    for (member, kept) in adopted().filter_map(|member| Some((member, &member.spec.adopted.as_ref()?.settings))) {
        hosts.entry(kept::as_variables(kept, state.kind.variable_prefix, show)).or_default().push(&member.host.name);
    }
    for (lines, hosts) in hosts.into_iter().filter(|(lines, _)| !lines.is_empty()) {
        let message = format!(
            "{} on {} keeps settings that the inventory does not name; these lines would name them",
            state.kind.name,
            list(hosts)
        );
        draft.note(Diagnostic::new(message).details(lines));
    }
    let policy = &draft.given.spec.certificates;
    if !policy.managed && !policy.named.unmanaged {
        draft.note(
            Diagnostic::new("the certificates stay yours to renew, since no single CA's key is at hand")
                .hint("set etcd_ca_dir to have etcdform issue them"),
        );
    }
}

/// Whether another tool's unit runs the member otherwise than Kubespray's does, so that etcdform could not run it as it is.
pub fn is_opaque(member: &MemberState, facts: &HostFacts) -> bool {
    let (unit, program) = (facts.definition(member.kind), member.host.layout.linked_tool(Tool::Etcd));
    replaces_unit(member, facts)
        && (facts.service(member.kind).former.is_some()
            || unit.program != Some(program)
            || !unit.own_settings.contains_key(settings::LISTEN_PEER_URLS))
}
