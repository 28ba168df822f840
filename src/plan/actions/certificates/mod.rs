//! The CA and the leaf certificates on every host.

mod ca_rotation;
mod clients;
mod copies;
pub mod inspection;
mod leaves;
mod links;
mod revoke;
mod rotation;
mod shared_key;
mod trial;
mod trust;
mod way_back;

pub(super) use revoke::revoke;
pub(super) use rotation::rotate_ca;
pub use trust::{Issuer, issuer};
pub(super) use way_back::{forget_rotation, require_way_back};

use self::leaves::Renewal;
use self::trust::{Reader, Trust};
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::host::edit::{Content, Permissions};
use crate::host::paths::Role;
use crate::host::record::Operation;
use crate::observe::HostFacts;
use crate::plan::actions::{api_servers, users};
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Consequence};
use crate::refusal::{Reason, Refusal};
use crate::secret::Secret;
use crate::site::veto::Disputed;
use crate::site::{ClusterState, Liveness};
use crate::spec::{ClientTls, Host};

/// Issues what is missing, about to expire, from the wrong issuer or short of an address.
pub(super) fn issue(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    draft.clusters()?;
    if draft.given.spec.certificates.managed && draft.site.clusters.iter().any(ClusterState::needs_certificates) {
        require_needed_ca_keys(draft)?;
        // A host's copy of the CA's key goes only once the one in etcd_ca_dir is known to be the same.
        let has_copy = |host: &Host| draft.hosts.get(&host.name).is_some_and(|facts| facts.has(&host.layout.ca().key));
        if draft.given.request.prune_keys && draft.given.spec.hosts.iter().any(has_copy) {
            trust::local_authority(draft.given)?;
        }
        let trust = Trust::establish(draft, trust::NewCa::IfBootstrapping)?;
        mind_superior_cas(draft, &trust);
        // Before too, since etcdform logs in with an admin certificate as soon as it is issued.
        users::admit_newcomers(draft);
        install(draft, &trust, Renewal::AsNeeded)?;
        users::admit_newcomers(draft);
    } else if let Some(host) = draft.given.spec.hosts.iter().find(|host| !host.client_certificates.is_empty()) {
        let refusal = require_managed(draft).err().map(|refusal| *refusal.diagnostic);
        let unmet = format!("so {} gets none of its etcd_client_certificates", host.name);
        refusal.into_iter().for_each(|problem| draft.leave_undone(problem.detail(&unmet)));
    }
    Ok(())
}

fn mind_superior_cas(draft: &mut Draft<'_>, trust: &Trust) {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let superiors = diagnose::superior_cas(spec, facts);
    if draft.site.is_rotating_ca() || superiors.is_empty() {
        return;
    }
    if superiors.iter().any(|ca| trust.bundle.contains(ca)) {
        draft.warn(diagnose::trusts_too_much(spec, &superiors));
    } else {
        draft
            .foretell(Consequence::SuperiorCasDropped { cas: superiors.iter().map(|ca| ca.subject.clone()).collect() });
    }
}

/// Besides signing, a rotation and a copy that is missing, spare or cut short need the key. The run answers this refusal
/// by reading it.
fn require_needed_ca_keys(draft: &Draft<'_>) -> Result<(), Refusal> {
    let hosts = draft.given.spec.hosts.iter().filter_map(|host| Some((host, draft.hosts.get(&host.name)?)));
    let hosts: Vec<(&Host, &HostFacts)> = hosts.collect();
    let Some((holder, facts)) = hosts.iter().find(|(host, facts)| facts.has_unread_key(&host.layout.ca().key)) else {
        return Ok(());
    };
    let size = |host: &Host, facts: &HostFacts| facts.files.get(&host.layout.ca().key).map(|key| key.size);
    let is_in_order = |(host, own): &(&Host, &HostFacts)| match size(host, own) {
        None => !host.is_member || !host.layout.pki.is_own(),
        Some(_) if !host.is_member => !host.layout.pki.is_own() || draft.site.is_foreign(&host.name),
        held => held == size(holder, facts),
    };
    let is_rotating = matches!(draft.site.operation, Some(Operation::RotateCa(_)));
    if hosts.iter().all(is_in_order) && !is_rotating && draft.given.facts.local_ca.is_none() {
        return Ok(());
    }
    Err(Reason::Certificates
        .refuse(format!("{} on {} could not be read", holder.layout.ca().key, holder.name))
        .hint("run the command again"))
}

/// For a restore onto members that have no CA left.
pub fn issue_under_new_ca(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let trust = Trust::establish(draft, trust::NewCa::ForRestore)?;
    install(draft, &trust, Renewal::AsNeeded)
}

/// `certs rotate`. It needs no etcd API, so it also works when everything has expired.
pub(super) fn rotate(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    require_managed(draft)?;
    draft.require_no_operation(|_| false)?;
    let trust = Trust::establish(draft, trust::NewCa::Never)?;
    install(draft, &trust, Renewal::Everything)?;
    check_served(draft, &trust)
}

fn require_managed(draft: &Draft<'_>) -> Result<(), Refusal> {
    let policy = &draft.given.spec.certificates;
    if !draft.site.clusters.iter().any(ClusterState::needs_certificates) {
        return Err(trust::unencrypted());
    }
    if policy.managed {
        return Ok(());
    }
    if !policy.named.unmanaged {
        return Err(Reason::Certificates
            .refuse("the members' certificates are from a CA whose key is not at hand, or from more than one")
            .hint("set etcd_ca_dir to a directory that has the key, or replace the files yourself"));
    }
    Err(Reason::Usage
        .refuse("with cert_management: none, etcdform never writes certificates")
        .hint("replace the files yourself; `etcdform apply` then restarts the members if the CA changed"))
}

/// Members first, so that no client holds a CA whose key exists nowhere.
fn install(draft: &mut Draft<'_>, trust: &Trust, renewal: Renewal) -> Result<(), Refusal> {
    // A certificate that is replaced stays valid, and could not be found again.
    super::clients::share_issued(draft);
    let (mut members, clients): (Vec<&Host>, Vec<&Host>) =
        draft.reachable_hosts().into_iter().partition(|host| host.is_member);
    if let Some(check) = trial::first(draft, &members, trust, renewal)? {
        for host in members.extract_if(.., |host| host.name == check.host) {
            install_on(draft, host, trust, renewal)?;
        }
        draft.queue(&check.host.clone(), check);
        draft.flush();
    }
    for hosts in [members, clients] {
        for host in hosts {
            if !draft.site.is_disputed(&host.name, Disputed::Ca) {
                install_on(draft, host, trust, renewal)?;
            }
        }
        draft.flush();
    }
    copies::report_foreign_keys(draft);
    let policy = &draft.given.spec.certificates;
    if let Some(warning) = trust.signing_ca(draft).and_then(|ca| diagnose::ca_expiry(ca, policy, draft.given.facts.now))
    {
        draft.warn(warning);
    }
    Ok(())
}

fn install_on(draft: &mut Draft<'_>, host: &Host, trust: &Trust, renewal: Renewal) -> Result<(), Refusal> {
    let (layout, given) = (&host.layout, draft.given);
    let before = draft.host(&host.name)?.clone();
    let leaves = leaves::decide(draft, host, trust, renewal)?;
    let (installation, mut unknown_links) = (draft.site.installation.id.clone(), Vec::new());
    draft.edit(&host.name, |files| {
        if layout.pki.is_among_kubernetes_files() {
            [&layout.config_dir, &layout.cert_dir].into_iter().for_each(|folder| files.dir_if_missing(folder));
        } else {
            if host.is_member {
                files.user(&layout.owner);
            }
            files.group(&layout.cert_group);
            files.dir(&layout.config_dir, Permissions::root(0o755));
            files.dir(&layout.cert_dir, Permissions::root(0o755));
        }
        if files.facts.record.as_ref().is_none_or(|record| record.installation != installation) {
            files.amend_record("the installation's ID", |_| {});
        }
        let bundle = trust.text_for(given, &before, &layout.ca().certificate, Reader::on(host));
        let mut replaced: Vec<String> = Vec::new();
        replaced.extend((before.text(&layout.ca().certificate) != Some(&bundle)).then(|| layout.ca().certificate));
        replaced.extend(leaves.iter().flat_map(leaves::Leaf::replaced_files));
        unknown_links = copies::pin_unknown_links(files, host, &replaced);

        let client_files = [layout.ca().certificate, layout.leaf(Role::Node, &host.name).certificate];
        if host.client_reload_command.is_some() && client_files.iter().any(|path| replaced.contains(path)) {
            files.amend_record("a reload is due", |record| record.reloaded_for = None);
        }
        if before.has(&layout.ca().certificate) && replaced.contains(&layout.ca().certificate) {
            api_servers::note_restart_due(files, host);
        }
        let private = leaves::as_given(host, &before, &layout.ca().key, Permissions::root(0o600));
        // With its own layout the site has chosen which hosts hold the key. Only a new CA's goes to every member.
        let may_hold_key = host.is_member && (layout.pki.is_own() || replaced.contains(&layout.ca().certificate));
        match trust.key_for_members().filter(|_| may_hold_key) {
            Some(key) => files.file(&layout.ca().key, Content::Generated(key), private),
            None => files.permissions(&layout.ca().key, private),
        }
        let changes_trust = host.is_member && before.has(&layout.ca().certificate);
        let content = if changes_trust { Content::Trust } else { Content::Generated };
        files.file(
            &layout.ca().certificate,
            content(Secret::new(&bundle)),
            leaves::public(host, &before, &layout.ca().certificate),
        );
        leaves.iter().cloned().for_each(|leaf| leaf.install(files));
        copies::refresh(files, given, host, &before, trust, &replaced);
    });
    for warning in unknown_links {
        draft.warn(warning);
    }
    clients::install(draft, host, trust, renewal)?;
    // A member that could not be asked for want of a valid certificate should answer once it has one.
    if leaves.iter().any(leaves::Leaf::heals_member) && trust.is_already_trusted {
        for state in &mut draft.site.clusters {
            let silent = state.members.iter_mut().filter(|member| {
                member.host.name == host.name && member.liveness.is_in_doubt() && member.is_established()
            });
            silent.for_each(|member| member.liveness = Liveness::Serving);
        }
    }
    Ok(())
}

/// Gives keys the owner that had to wait for a restart. See `leaves::key_permissions`.
pub(super) fn settle_key_permissions(draft: &mut Draft<'_>) {
    let spec = draft.given.spec;
    for host in
        spec.members().filter(|host| spec.certificates.managed && draft.concerns(&host.name)).collect::<Vec<_>>()
    {
        let key = host.layout.leaf(Role::Member, &host.name).key;
        if draft.given.facts.hosts.get(&host.name).and_then(|facts| facts.files.get(&key)?.link.as_ref()).is_some() {
            continue;
        }
        draft.edit(&host.name, |files| {
            let permissions = leaves::key_permissions(host, Role::Member, files.facts);
            if files.facts.users.contains(&permissions.owner) {
                files.permissions(&key, permissions);
            }
        });
    }
}

/// A fresh handshake with each running member, even one whose certificate an interrupted run replaced.
fn check_served(draft: &mut Draft<'_>, trust: &Trust) -> Result<(), Refusal> {
    let Some(signer) = &trust.signer else { return Ok(()) };
    for state in draft.site.clusters.clone() {
        for member in state.members.iter().filter(|member| member.is_established() && member.liveness != Liveness::Down)
        {
            let (host, path) =
                (&member.host.name, member.host.layout.leaf(Role::Member, &member.host.name).certificate);
            if !draft.concerns(host) || member.running_tls.is_some_and(|tls| tls.client == ClientTls::Plain) {
                continue;
            }
            // Without a quorum a member that was restarted completes no handshake at all.
            if member.liveness.is_in_doubt() {
                let message =
                    format!("{} on {host} is not serving, so its certificate cannot be checked", state.kind.name);
                draft.warn(Diagnostic::new(message).hint("see `etcdform certs status`"));
                continue;
            }
            let before =
                draft.given.facts.hosts.get(host).and_then(|facts| facts.certificates(&path).into_iter().next());
            let replaced = if draft.host(host)?.is_planned(&path) { before } else { None };
            let op = ClusterOp::CheckServed { issuer: signer.certificate.clone(), replaced };
            draft.queue(host, state.change(host, "a fresh handshake must show the new certificate", op));
        }
    }
    draft.flush();
    Ok(())
}
