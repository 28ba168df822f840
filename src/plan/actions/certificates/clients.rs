//! `etcd_client_certificates`: a pair and a `ca.pem` for one program on a client host.

use std::collections::BTreeSet;

use super::leaves::{self, Due, Leaf, Renewal};
use super::trust::{Reader, Trust};
use crate::diagnostic::Diagnostic;
use crate::etcd::users::ROOT;
use crate::host::edit::{Content, Permissions};
use crate::host::paths::Role;
use crate::observe::{EntryKind, HostFacts};
use crate::pki::Request;
use crate::plan::draft::Draft;
use crate::plan::{Issue, KeySource, PairFile};
use crate::refusal::Refusal;
use crate::secret::Secret;
use crate::spec::{ClientCertificate, Host, Spec};

pub(super) fn install(draft: &mut Draft<'_>, host: &Host, trust: &Trust, renewal: Renewal) -> Result<(), Refusal> {
    for wanted in &host.client_certificates {
        let facts = draft.host(&host.name)?;
        if let Some(problem) = obstacle(wanted, facts, trust) {
            let message = format!("{} gets no certificate {}, since {}", host.name, wanted.name, problem.message);
            draft.leave_undone(Diagnostic { message, ..problem });
            continue;
        }
        let (leaf, ca_file) = (decide(draft, host, wanted, trust, renewal)?, wanted.ca_file());
        let bundle = trust.text_for(draft.given, facts, &ca_file, Reader::Program);
        let is_changed = !leaf.replaced_files().is_empty() || facts.text(&ca_file) != Some(&bundle);
        if matches!(leaf, Leaf::Issued { .. }) {
            surprise(draft.given.spec, wanted).into_iter().for_each(|warning| draft.warn(warning));
        }
        draft.edit(&host.name, |files| {
            if is_changed && host.client_reload_command.is_some() {
                files.amend_record("a reload is due", |record| record.reloaded_for = None);
            }
            files.dir_if_missing(&wanted.dir);
            files.file(&ca_file, Content::Generated(Secret::new(bundle)), Permissions::root(0o644));
            leaf.install(files);
        });
    }
    Ok(())
}

/// etcd takes the common name for the user, so a slip in it gives the program every right, or none.
fn surprise(spec: &Spec, wanted: &ClientCertificate) -> Option<Diagnostic> {
    let (auth, user) = (spec.auth.as_ref().filter(|auth| auth.enabled)?, wanted.common_name.as_ref()?);
    let what = match auth.users.get(user) {
        own if user == ROOT || own.is_some_and(|own| own.is_admin) => "may use every key",
        Some(_) => return None,
        None => "is not in etcd_auth",
    };
    let message = format!("the certificate {} logs in as {user}, who {what}", wanted.name);
    Some(Diagnostic::new(message).hint("if that is not meant, correct its `name` or `common_name`"))
}

fn obstacle(wanted: &ClientCertificate, facts: &HostFacts, trust: &Trust) -> Option<Diagnostic> {
    const ELSEWHERE: &str = "give it a `dir` of its own, which etcdform then makes";
    let problem = |message: String, hint: &str| Some(Diagnostic::new(message).hint(hint));
    if !facts.users.contains(&wanted.owner) {
        return problem(format!("it has no user {}", wanted.owner), "install the program first, or correct `owner`");
    }
    if let Some(group) = wanted.group.as_ref().filter(|group| !facts.groups.contains(*group)) {
        return problem(format!("it has no group {group}"), "install the program first, or correct `group`");
    }
    // Whoever can write there could lead root's writes to another file.
    let folder = facts.files.get(&wanted.dir);
    if folder.is_some_and(|dir| dir.kind != EntryKind::Dir || dir.owner != "root" || dir.mode & 0o022 != 0) {
        return problem(format!("{} is not a directory that only root can write to", wanted.dir), ELSEWHERE);
    }
    let (ca_file, certificate) = (wanted.ca_file(), wanted.pair().certificate);
    let has_our_ca = facts.certificates(&ca_file).iter().any(|ca| trust.known.contains(&ca.fingerprint()));
    let has_our_leaf = facts.certificates(&certificate).first().is_some_and(|leaf| trust.recognises(leaf));
    let foreign = [(ca_file, has_our_ca), (certificate, has_our_ca || has_our_leaf)];
    let (path, _) = foreign.iter().find(|(path, is_ours)| !is_ours && !facts.certificates(path).is_empty())?;
    problem(format!("{path} is from another CA"), &format!("move it away, or {ELSEWHERE}"))
}

fn decide(
    draft: &Draft<'_>,
    host: &Host,
    wanted: &ClientCertificate,
    trust: &Trust,
    renewal: Renewal,
) -> Result<Leaf, Refusal> {
    let (spec, pair, facts) = (draft.given.spec, wanted.pair(), draft.host(&host.name)?);
    let request = Request {
        is_unnamed: wanted.common_name.is_none(),
        ..Request::for_client(wanted.common_name.as_ref().unwrap_or(&wanted.name), spec.certificates.lifetime_days)
    };
    let mode = if wanted.group.is_some() { 0o640 } else { 0o600 };
    let key_permissions = Permissions { owner: wanted.owner.clone(), group: wanted.group.clone(), mode };
    let files = [(&pair.certificate, Permissions::root(0o644)), (&pair.key, key_permissions)];
    let [certificate_file, key_file] = files.map(|(path, permissions)| PairFile { path: path.clone(), permissions });
    let due = Due { host, role: Role::Node, pair: &pair, names: &BTreeSet::new(), trust, renewal };
    let held = due.held(facts);
    let why = due.reason(draft, facts, held.as_ref(), Some(request.common_name()));
    let Some((why, authority)) = due.with_signer(draft, why)? else {
        return Ok(Leaf::Kept([certificate_file, key_file]));
    };
    let trusted = trust.with_superiors(draft.given, &[]);
    let now = draft.given.facts.now;
    leaves::require_accepted(&authority.constraints(&trusted, now), host, Role::Node, &request.names, now)?;
    let key = held.filter(|held| due.may_keep_key(draft, facts, held)).map(|held| held.key);
    let issue = Issue {
        role: Role::Node,
        authority,
        request,
        key: key.map_or(KeySource::New(spec.certificates.key), KeySource::Kept),
        record: Some(leaves::on_record(draft, &wanted.name)),
        pair,
        certificate_file,
        key_file,
    };
    Ok(Leaf::Issued { issue: Box::new(issue), why, was_usable: false })
}
