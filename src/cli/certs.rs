//! `certs status`, `certs issue`, and what `certs revoke` is given.

use std::fs::{DirBuilder, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use console::{Style, style};
use serde_json::json;

use super::args::Common;
use super::context::{self, usage};
use super::output::{self, printable};
use crate::diagnostic::Diagnostic;
use crate::digest;
use crate::host::issued::Issued;
use crate::host::paths;
use crate::inventory;
use crate::observe::{Facts, Keys};
use crate::pki::{self, Certificate, Key};
use crate::plan::certificates::inspection::{self, Details, HostReport, Inspection, IssuedReport};
use crate::plan::certificates::{self, Issuer};
use crate::plan::{Given, Request, Revoking, Seed};
use crate::playbook::{self, Library};
use crate::run::{Error, Exit, Session, issued};
use crate::spec::ClientCertificate;
use crate::units::{count, rfc3339};

#[derive(clap::Args)]
pub struct IssueArgs {
    /// The certificate's common name, which is the user name where etcd's authentication is on
    #[arg(value_parser = ClientCertificate::check_name)]
    name: String,
    /// The directory for NAME.pem, NAME-key.pem and ca.pem
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// How long it lasts [default: certificates_duration]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    days: Option<u32>,
    /// Leave the common name out, as etcd's HTTP gateway requires where authentication is on
    #[arg(long)]
    no_common_name: bool,
    /// Replace files that are already there
    #[arg(long)]
    force: bool,
}

/// A name cannot hold `/`, so text with one is meant as a file.
pub(super) fn revoking(given: &str) -> Result<Revoking, Error> {
    if !Path::new(given).is_file() && !given.contains('/') {
        return Ok(Revoking::Name(given.to_owned()));
    }
    let problem = |what: &str| {
        usage(Diagnostic::new(format!("{given}: {what}")).hint("name a certificate in PEM, and not its key"))
    };
    let mut bytes = Vec::new();
    let read = std::fs::File::open(given).and_then(|file| file.take(1 << 20).read_to_end(&mut bytes));
    read.map_err(|error| problem(&error.to_string()))?;
    let text = inventory::decode_text(&bytes).map_err(|error| problem(&error.message))?;
    let mut all = Certificate::parse_all(&text).into_iter();
    let leaf = all.next().ok_or_else(|| problem("it holds no certificate"))?;
    Ok(Revoking::File { leaf: Box::new(leaf), chain: all.collect() })
}

/// Asks the planner a question about the hosts as they are.
pub(super) fn ask<T>(
    session: &Session,
    facts: &Facts,
    common: &Common,
    question: impl FnOnce(Given<'_>) -> T,
) -> Result<T, Error> {
    let templates = &Library::new(None).and_then(|library| library.templates()).map_err(usage)?;
    let request = &Request { cluster: common.cluster.clone(), ..Request::default() };
    let seed = &Seed::new(String::new());
    Ok(question(Given { spec: &session.spec, facts, baseline: facts, request, templates, seed }))
}

pub async fn status(common: &Common) -> Result<Exit, Error> {
    let mut session = context::open(common)?;
    let select = |pattern: &String| playbook::select(pattern, &session.inventory, &session.spec);
    let limit = common.limit.as_ref().map(select).transpose().map_err(usage)?;
    session.fleet.keys = Keys::CLIENTS;
    let facts = session.observe_what_answers().await;
    session.fleet.close().await;
    let wanted = |host: &str| limit.as_ref().is_none_or(|limit| limit.contains(host));
    let report = ask(&session, &facts?, common, |given| inspection::inspect(given, wanted))?;
    let printed = if common.json { output::json(&json!(report)) } else { output::result(&status_text(&report)) };
    Ok(output::ending_with(if report.healthy { Exit::Done } else { Exit::Attention }, printed))
}

const COLUMNS: [&str; 6] = ["CERTIFICATE", "STATE", "LEFT", "SERIAL", "COMMON NAME", "ISSUER"];

fn status_text(report: &Inspection) -> String {
    let attention = Style::new().yellow().bold();
    let findings: String =
        report.findings.iter().map(|finding| output::labelled("attention", &attention, finding) + "\n").collect();
    let mut parts: Vec<String> = report.hosts.iter().map(host_text).collect();
    if !report.issued.is_empty() {
        let rows: Vec<_> = report.issued.iter().map(issued_row).collect();
        parts.push(format!("{}\n{}", style("Issued to other clients").bold(), output::table(&COLUMNS, &rows)));
    }
    parts.extend((!report.uses_tls).then(|| "The members are unencrypted, and have no certificates.\n".to_owned()));
    parts.extend((!findings.is_empty()).then_some(findings));
    parts.join("\n")
}

fn issued_row(report: &IssuedReport) -> Vec<String> {
    let mut cells = row(&report.name, Some(&report.certificate), &report.problems);
    if let Some(state) = cells.get_mut(1).filter(|_| report.revoked) {
        *state = style("revoked").dim().to_string();
    }
    cells
}

fn host_text(report: &HostReport) -> String {
    let mut rows = Vec::new();
    for file in &report.files {
        let label = if ["copy", "client"].contains(&file.role) { &file.path } else { paths::file_name(&file.path) };
        rows.push(row(label, file.certificate.as_ref(), &file.problems));
    }
    for served in &report.served {
        rows.push(row(&format!("served by {}", served.cluster), served.certificate.as_ref(), &served.problems));
    }
    let table = output::table(&COLUMNS, &rows);
    let members = report.files.iter().filter(|file| file.role == "member").filter_map(|file| file.certificate.as_ref());
    let names: String = members.map(|member| format!("  member names: {}\n", member.names.join(", "))).collect();
    format!("{}\n{table}{}", style(&report.host).bold(), printable(&names))
}

fn row(label: &str, details: Option<&Details>, problems: &[String]) -> Vec<String> {
    let state = match details {
        Some(details) if details.days_left < 0 => style("expired").red(),
        _ if problems.is_empty() => style("ok").green(),
        _ => style("attention").yellow(),
    };
    let mut cells = vec![printable(label), state.to_string()];
    if let Some(details) = details {
        cells.push(usize::try_from(details.days_left).map_or_else(|_| "-".to_owned(), |days| count(days, "day")));
        cells.push(digest::short(&details.serial, 12));
        cells.extend([printable(&details.common_name), printable(&details.issuer)]);
    }
    cells
}

/// The files that `certs issue` writes.
struct Destination {
    key: PathBuf,
    certificate: PathBuf,
    ca: PathBuf,
}

pub async fn issue(args: &IssueArgs, common: &Common) -> Result<Exit, Error> {
    let to = Destination {
        key: args.out.join(format!("{}-key.pem", args.name)),
        certificate: args.out.join(format!("{}.pem", args.name)),
        ca: args.out.join("ca.pem"),
    };
    if args.out.exists() && !args.out.is_dir() {
        return Err(usage(
            Diagnostic::new(format!("{} is not a directory", args.out.display())).hint("--out names a directory"),
        ));
    }
    require_free(&to.key, args)?;
    require_free(&to.certificate, args)?;
    let mut session = context::open(common)?;
    session.fleet.keys = Keys::CA;
    let outcome = issue_from(&mut session, &to, args, common).await;
    session.fleet.close().await;
    outcome
}

pub(super) async fn put_on_record(session: &Session, facts: &Facts, issued: &Issued) -> Result<(), Error> {
    let recorded = issued::record(session, facts, issued).await;
    recorded.map(|warning| warning.iter().for_each(output::warning)).map_err(|problem| Exit::Failed.because(problem))
}

async fn issue_from(session: &mut Session, to: &Destination, args: &IssueArgs, common: &Common) -> Result<Exit, Error> {
    let (facts, policy) = (session.observe().await?, &session.spec.certificates);
    let issuer = ask(session, &facts, common, certificates::issuer)??;
    let writes_ca = must_write_ca(&to.ca, &issuer, args, policy.ca_dir.as_deref())?;

    let (days, ca) = (args.days.unwrap_or(policy.lifetime_days), &issuer.authority.certificate);
    let files: Vec<&PathBuf> = [&to.key, &to.certificate].into_iter().chain(writes_ca.then_some(&to.ca)).collect();
    let unnamed = if args.no_common_name { ", with no common name," } else { "" };
    let intent = format!("{:?}{unnamed}", (&args.name, days, ca.fingerprint(), &files));
    let digest = digest::short(&digest::sha256(intent), 16);
    if let Some(expected) = common.expect_plan.as_ref().filter(|expected| expected.trim() != digest) {
        let problem = Diagnostic::new(format!("the plan's digest is {digest}, not {expected}"));
        return Err(Exit::Refused.because(problem.hint("look at it again with --dry-run")));
    }
    if issuer.is_outgoing {
        let message = "this certificate is from the old CA, which the unfinished rotation will drop";
        output::warning(
            &Diagnostic::new(message).hint("issue it again at the rotation's next pause, or after its end"),
        );
    }
    let mut issued = None;
    if !common.dry_run {
        let failed = |problem| Exit::Failed.because(problem);
        let request = pki::Request { is_unnamed: args.no_common_name, ..pki::Request::for_client(&args.name, days) };
        let credential = Key::generate(policy.key).and_then(|key| issuer.authority.issue(&request, key, facts.now));
        let credential = credential.map_err(failed)?;
        put_on_record(session, &facts, &Issued::new(&args.name, None, &credential)).await?;
        let (key, leaf, bundle) = (credential.key.pem(), credential.certificates_pem(), pki::bundle(&issuer.trusted));
        let contents = [(key.expose(), 0o600), (leaf.as_str(), 0o644), (bundle.as_str(), 0o644)];
        save(args, files.iter().map(|path| path.as_path()).zip(contents)).map_err(failed)?;
        issued = Some(Details::of(&credential.leaf, facts.now));
    }
    if common.json {
        let files: Vec<_> = files.iter().map(|path| path.to_string_lossy()).collect();
        return Ok(output::json(&json!({"digest": digest, "files": files, "certificate": issued})));
    }
    let (verb, ending) =
        if common.dry_run { ("Would issue", format!("Digest {digest}\n")) } else { ("Issued", String::new()) };
    let files: String = files.iter().map(|path| format!("  {}\n", path.display())).collect();
    // Rounded up, or a CA made a moment ago for just as long would seem to cut it short.
    let span = match i64::from(days) > ca.days_left(facts.now) + 1 {
        _ if issuer.authority.key().is_none() => issued
            .as_ref()
            .map_or("for as long as its signer decides".to_owned(), |own| format!("until {}", own.not_after)),
        true => format!("until its CA expires at {}", rfc3339(ca.not_after)),
        false => format!("for {days} days"),
    };
    Ok(output::result(&printable(&format!(
        "{verb} {}{unnamed} {span}, from {}\n{files}{ending}",
        args.name,
        ca.label()
    ))))
}

fn require_free(path: &Path, args: &IssueArgs) -> Result<(), Error> {
    if args.force || path.symlink_metadata().is_err() {
        return Ok(());
    }
    let problem = Diagnostic::new(format!("{} already exists", path.display()));
    Err(Exit::Refused.because(problem.hint("choose another directory, or pass --force to replace it")))
}

/// Several clients may share a folder, so a `ca.pem` that is already right is no obstacle.
fn must_write_ca(path: &Path, issuer: &Issuer, args: &IssueArgs, ca_dir: Option<&Path>) -> Result<bool, Error> {
    if Certificate::parse_all(&std::fs::read_to_string(path).unwrap_or_default()) == issuer.trusted {
        return Ok(false);
    }
    let real = |folder: &Path| folder.canonicalize().ok();
    if ca_dir.and_then(real).is_some_and(|ca_dir| Some(ca_dir) == real(&args.out)) {
        let problem = Diagnostic::new(format!("{} belongs to etcd_ca_dir, and would be replaced", path.display()));
        return Err(usage(problem.hint("choose another directory")));
    }
    require_free(path, args).map(|()| true)
}

/// Stages every file before any gets its name, so that a full disk leaves an earlier pair whole.
fn save<'a>(args: &IssueArgs, files: impl Iterator<Item = (&'a Path, (&'a str, u32))>) -> Result<(), Diagnostic> {
    let cannot =
        |path: &Path, error: std::io::Error| Diagnostic::new(format!("cannot write {}: {error}", path.display()));
    DirBuilder::new().recursive(true).mode(0o700).create(&args.out).map_err(|error| cannot(&args.out, error))?;
    let stage = |text: &str, mode| {
        let mut file = tempfile::NamedTempFile::new_in(&args.out)?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all().map(|()| file)
    };
    let mut staged = Vec::new();
    for (path, (text, mode)) in files {
        staged.push((path, stage(text, mode).map_err(|error| cannot(path, error))?));
    }
    for (path, file) in staged {
        let saved = if args.force { file.persist(path) } else { file.persist_noclobber(path) };
        saved.map_err(|error| cannot(path, error.error))?;
    }
    Ok(())
}
