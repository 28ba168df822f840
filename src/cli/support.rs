//! `support`: one archive for a ticket. Nothing in it is a private key, a password or a stored value.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::join_all;
use serde_json::{Value, json};

use super::args::Common;
use super::context::usage;
use super::look::Look;
use super::snapshot::failed;
use super::{certs, output, status};
use crate::diagnostic::Diagnostic;
use crate::env_file::Environment;
use crate::etcd::http::METRICS_PAGE;
use crate::logs;
use crate::observe::Keys;
use crate::plan::certificates::inspection;
use crate::run::{Error, Exit, history};
use crate::secret::{HIDDEN, Secrets};
use crate::units::{Timestamp, count, rfc3339};

#[derive(clap::Args)]
pub struct SupportArgs {
    /// The archive to write
    #[arg(long, value_name = "FILE.tar.gz")]
    out: PathBuf,
    /// How far back the logs go, as for `logs`
    #[arg(long, value_name = "T", default_value = "24h", value_parser = super::logs::since)]
    since: Timestamp,
}

#[derive(Default)]
struct Bundle {
    files: Vec<(String, String)>,
    /// What could not be gathered. A sick cluster is the very one that needs a bundle.
    missing: Vec<Diagnostic>,
}

impl Bundle {
    fn add_json(&mut self, name: &str, value: Result<Value, Error>) {
        match value {
            Ok(value) => self.files.push((name.to_owned(), format!("{value:#}\n"))),
            Err(error) => self.missing.extend(error.diagnostics),
        }
    }
}

pub async fn gather(args: &SupportArgs, common: &Common) -> Result<Exit, Error> {
    if args.out.symlink_metadata().is_ok() {
        return Err(usage(
            Diagnostic::new(format!("{} already exists", args.out.display())).hint("choose another name"),
        ));
    }
    let mut look = Look::with_keys(common, Keys::CLIENTS).await?;
    let mut bundle = Bundle::default();
    let report = status::watch(&mut look.session, None, common).await.map(|report| json!(report));
    let report = report.map(|report| without_quoted_secrets(report, &look.session.spec.secrets));
    bundle.add_json("findings.json", report.as_ref().map(|report| report["findings"].clone()).map_err(Clone::clone));
    bundle.add_json("status.json", report);
    let inspect = certs::ask(&look.session, &look.facts, common, |given| {
        json!(inspection::inspect(given, |host| look.scope.covers(host)))
    });
    bundle.add_json("certificates.json", inspect);
    let (runs, unread) = history::read(&look.session, &look.facts).await;
    bundle.add_json("history.json", Ok(json!(runs)));
    bundle.missing.extend(unread);
    add_members(&mut bundle, &look, args.since).await;
    look.close(()).await;

    let Bundle { mut files, missing } = bundle;
    let about = json!({"etcdform": env!("CARGO_PKG_VERSION"), "made": rfc3339(look.facts.now), "missing": missing});
    files.push(("about.json".into(), format!("{about:#}\n")));
    if !common.dry_run {
        let unwritable = |error| failed(Diagnostic::new(format!("cannot write {}: {error}", args.out.display())));
        save(&args.out, &files, look.facts.now).map_err(unwritable)?;
    }
    missing.iter().for_each(output::warning);
    let names: Vec<&String> = files.iter().map(|(name, _)| name).collect();
    if common.json {
        return Ok(output::json(
            &json!({"saved": (!common.dry_run).then_some(args.out.to_string_lossy()), "files": names, "missing": missing}),
        ));
    }
    Ok(output::result(&format!(
        "{} {} to {}.\nIt holds no private key, password or stored value, but it does name hosts, addresses and some etcd keys.\n",
        if common.dry_run { "Would save" } else { "Saved" },
        count(names.len(), "file"),
        args.out.display()
    )))
}

/// Findings quote the members' logs.
fn without_quoted_secrets(value: Value, secrets: &Secrets) -> Value {
    let clean = |value| without_quoted_secrets(value, secrets);
    match value {
        Value::String(text) => logs::redacted(&text, secrets).into(),
        Value::Array(items) => items.into_iter().map(clean).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, clean(value))).collect(),
        plain => plain,
    }
}

fn shown(settings: &Environment, secrets: &Secrets) -> BTreeMap<String, String> {
    let own = settings.iter().filter(|(name, _)| {
        name.starts_with("ETCD") || name.starts_with("GO") || name.to_uppercase().ends_with("_PROXY")
    });
    own.map(|(name, value)| (name.clone(), if secrets.hide_found(name, value) { HIDDEN } else { value }.to_owned()))
        .collect()
}

async fn add_members(bundle: &mut Bundle, look: &Look<'_>, since: Timestamp) {
    let (fleet, secrets, members) = (&look.session.fleet, &look.session.spec.secrets, look.members());
    let pages = join_all(members.iter().map(|member| fleet.page(member.kind, &member.host.name, METRICS_PAGE)));
    let (pages, (mut entries, unread)) =
        tokio::join!(pages, logs::read(fleet, &look.facts, &members, (since, logs::Level::Debug)));
    bundle.missing.extend(unread);
    entries.iter_mut().for_each(|entry| entry.redact(secrets));
    let lines = entries.iter().map(|entry| console::strip_ansi_codes(&super::logs::line(entry, 0)).into_owned());
    bundle.files.push(("logs.txt".into(), lines.collect()));
    for (member, page) in members.iter().zip(pages) {
        let (cluster, host) = (member.kind.name, &member.host.name);
        let folder = format!("{cluster}/{}", host.replace(['/', '\\'], "_").trim_start_matches('.'));
        match page {
            Ok(page) => bundle.files.push((format!("{folder}/metrics.txt"), page)),
            Err(error) => {
                bundle.missing.push(Diagnostic::new(format!("{cluster} on {host} gives no metrics: {error}")))
            }
        }
        let Some(facts) = look.facts.hosts.get(host) else { continue };
        let running = facts.service(member.kind).process.map(|process| shown(&process.settings, secrets));
        let settings = json!({
            "running": running,
            "next_start": shown(&facts.definition(member.kind).settings, secrets),
            "host": {"machine": facts.machine, "systemd": facts.systemd_version, "clock_skew": facts.clock_skew, "free_bytes": facts.free},
        });
        bundle.add_json(&format!("{folder}/settings.json"), Ok(settings));
    }
}

fn save(path: &Path, files: &[(String, String)], now: Timestamp) -> io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut archive =
        tar::Builder::new(GzEncoder::new(tempfile::NamedTempFile::new_in(folder)?, Compression::default()));
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(now.unsigned_abs());
        archive.append_data(&mut header, format!("etcdform-support/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?.persist_noclobber(path)?;
    Ok(())
}
