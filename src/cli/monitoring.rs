//! `monitoring`: a folder of files for Prometheus.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::args::Common;
use super::context::usage;
use super::look::Look;
use super::snapshot::failed;
use super::{certs, output};
use crate::diagnostic::Diagnostic;
use crate::etcd::access::Accounts;
use crate::etcd::users::ROOT;
use crate::host::issued::Issued;
use crate::monitoring::{self, CLIENT_NAME, RUNBOOK};
use crate::observe::{Keys, accounts};
use crate::pki::{self, Credential};
use crate::plan::certificates;
use crate::run::{Error, Exit};
use crate::units::list;

#[derive(clap::Args)]
pub struct MonitoringArgs {
    /// The directory to fill
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Where Prometheus will find that directory [default: where it is now]
    #[arg(long, value_name = "DIR")]
    installed_at: Option<String>,
    /// Where the alerts link to [default: runbook.md in that directory]
    #[arg(long, value_name = "URL")]
    runbook_url: Option<String>,
}

struct File {
    name: String,
    text: String,
    mode: u32,
}

fn public(name: &str, text: impl Into<String>) -> File {
    File { name: name.to_owned(), text: text.into(), mode: 0o644 }
}

pub async fn write(args: &MonitoringArgs, common: &Common) -> Result<Exit, Error> {
    let here = std::path::absolute(&args.out).ok().filter(|path| path.is_dir() || !path.exists());
    let here = here.ok_or_else(|| {
        usage(Diagnostic::new(format!("{} is not a directory", args.out.display())).hint("--out names a directory"))
    })?;
    let folder = args.installed_at.clone().unwrap_or_else(|| here.to_string_lossy().into_owned());
    let (folder, look) = (folder.trim_end_matches('/'), Look::with_keys(common, Keys::CA).await?);
    let outcome = write_for(&look, (&here, folder), args, common).await;
    look.close(outcome).await
}

/// `here` is where the files go, and `folder` where Prometheus will find them.
async fn write_for(
    look: &Look<'_>,
    (here, folder): (&Path, &str),
    args: &MonitoringArgs,
    common: &Common,
) -> Result<Exit, Error> {
    let (targets, mut warnings) = monitoring::targets(&look.clusters(), &look.facts);
    let scrape = monitoring::scrape_settings(&look.session.spec.site, &targets, folder);
    let runbook = args.runbook_url.clone().unwrap_or_else(|| format!("file://{folder}/runbook.md"));
    let mut files = vec![
        public("scrape.yml", &scrape),
        public("rules.yml", monitoring::rules(&runbook)),
        public("runbook.md", RUNBOOK),
        public("standalone.yml", format!("{scrape}global:\n  evaluation_interval: 15s\nrule_files: [rules.yml]\n")),
    ];
    // The first two are common names in a folder of Prometheus's.
    let is_foreign = |file: &&File| {
        let first_line = |text: &str| text.lines().next().map(str::to_owned);
        std::fs::read_to_string(here.join(&file.name)).is_ok_and(|text| first_line(&text) != first_line(&file.text))
    };
    let mut foreign = files.iter().find(is_foreign).map(|file| file.name.clone());
    if foreign.is_none() && targets.iter().any(|target| target.is_tls) {
        let open = clusters_open_to_prometheus(look).await;
        let pems = client_files(look, (here, &open), common, &mut warnings)?;
        let is_ours = here.join("runbook.md").exists();
        foreign = pems.iter().find(|file| !is_ours && here.join(&file.name).exists()).map(|file| file.name.clone());
        files.extend(pems);
    }
    if let Some(name) = foreign {
        let problem =
            Diagnostic::new(format!("{} exists, and etcdform did not write it", args.out.join(name).display()));
        return Err(Exit::Refused.because(problem.hint("choose a directory of its own")));
    }
    if !common.dry_run {
        let own = files.iter().filter(|file| file.name == format!("{CLIENT_NAME}.pem"));
        let mut all = own.flat_map(|file| pki::Certificate::parse_all(&file.text));
        if let Some(leaf) = all.next() {
            let issued = Issued { name: CLIENT_NAME.to_owned(), host: None, leaf, chain: all.collect() };
            certs::put_on_record(&look.session, &look.facts, &issued).await?;
        }
        save(here, &files)
            .map_err(|error| failed(Diagnostic::new(format!("cannot write in {}: {error}", args.out.display()))))?;
    }
    warnings.iter().for_each(output::warning);
    let paths: Vec<String> =
        files.iter().map(|file| args.out.join(&file.name).to_string_lossy().into_owned()).collect();
    if common.json {
        return Ok(output::json(&json!({"files": paths, "targets": targets, "warnings": warnings})));
    }
    Ok(output::result(&format!(
        "{}\n{}Name scrape.yml under `scrape_config_files` and rules.yml under `rule_files`, or try them first with\n  prometheus --config.file={folder}/standalone.yml\n",
        if common.dry_run { "Would write" } else { "Wrote" },
        paths.iter().map(|path| format!("  {path}\n")).collect::<String>()
    )))
}

/// Those whose keys Prometheus' certificate would read. One certificate opens both, but the metrics need no user.
async fn clusters_open_to_prometheus(look: &Look<'_>) -> Vec<&'static str> {
    let mut open = Vec::new();
    for state in &look.site.clusters {
        let seen = accounts::read(&look.session.fleet, &look.facts, state.kind, &[]).await.and_then(Result::ok);
        let is_shut = |seen: Accounts| {
            seen.is_enabled && !seen.has_role(CLIENT_NAME, ROOT) && seen.rights_of(CLIENT_NAME).is_empty()
        };
        open.extend((!seen.is_some_and(is_shut)).then_some(state.kind.name));
    }
    open
}

/// None while the pair in the folder is still good, since one that is replaced stays valid.
fn client_files(
    look: &Look<'_>,
    (folder, open): (&Path, &[&str]),
    common: &Common,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<File>, Error> {
    let (policy, now) = (&look.session.spec.certificates, look.facts.now);
    let [certificate, key] = [format!("{CLIENT_NAME}.pem"), format!("{CLIENT_NAME}-key.pem")];
    let issuer = match certs::ask(&look.session, &look.facts, common, certificates::issuer)? {
        Ok(issuer) => issuer,
        Err(refusal) if look.facts.has_closed_ca_key() => return Err(refusal.into()),
        Err(refusal) => {
            warnings.push(
                refusal
                    .diagnostic
                    .hint(format!("put ca.pem, {certificate} and {key} from your own CA into the directory")),
            );
            return Ok(Vec::new());
        }
    };
    let is_ca_dir = policy
        .ca_dir
        .as_ref()
        .and_then(|dir| dir.canonicalize().ok())
        .is_some_and(|dir| Some(dir) == folder.canonicalize().ok());
    if is_ca_dir {
        return Err(usage(
            Diagnostic::new("that directory is etcd_ca_dir, whose ca.pem would be replaced").hint("choose another"),
        ));
    }
    let mut files = vec![public("ca.pem", pki::bundle(&issuer.trusted))];
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap_or_default();
    let is_good = |held: Credential| {
        held.leaf.is_signed_by(&issuer.authority.certificate)
            && !look.site.revoked.contains(&held.leaf.serial)
            && (held.leaf.days_left(now) > policy.renew_before_days.into()
                || held.leaf.ends_with_its_ca(&issuer.trusted))
    };
    let leak = (!open.is_empty()).then(|| {
        let variables = look.clusters().into_iter().map(|state| format!("{}metrics_port", state.kind.variable_prefix));
        Diagnostic::new(format!("a certificate for Prometheus can read and write the keys of {}", list(open))).hint(
            format!(
                "set {}, or turn on etcd_auth with no user {CLIENT_NAME}; then run `etcdform apply`",
                list(variables)
            ),
        )
    });
    if Credential::parse(&read(&certificate), &read(&key)).is_some_and(is_good) {
        warnings.extend(leak);
        return Ok(files);
    }
    if let Some(leak) = leak {
        return Err(Exit::Refused.because(leak));
    }
    let pair =
        (!common.dry_run).then(|| issuer.authority.issue_client(CLIENT_NAME, policy.key, policy.lifetime_days, now));
    let texts =
        pair.transpose().map_err(failed)?.map(|pair| [pair.certificates_pem(), pair.key.pem().expose().to_owned()]);
    let [leaf, secret] = texts.unwrap_or_default();
    files.extend([public(&certificate, leaf), File { name: key, text: secret, mode: 0o600 }]);
    Ok(files)
}

fn save(folder: &Path, files: &[File]) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    for File { name, text, mode } in files {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(std::fs::Permissions::from_mode(*mode))?;
        file.persist(folder.join(name))?;
    }
    Ok(())
}
