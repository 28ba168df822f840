//! A `SNAPSHOT` on the command line, and `backup get` and `backup verify`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::json;

use super::args::Common;
use super::context::{self, usage};
use super::output;
use super::token::{self, TokenCheck};
use crate::diagnostic::Diagnostic;
use crate::host::backup::files_beside;
use crate::host::backup_info::BackupOrigin;
use crate::keyspace::bootstrap::BootstrapKeys;
use crate::keyspace::encryption::Encryption;
use crate::moment::Moment;
use crate::observe::{Facts, SavedCa};
use crate::playbook;
use crate::run::drill::{self, Failed, Venue};
use crate::run::{Error, Exit, Session, latest};
use crate::site::Site;
use crate::snapshot::{self, Catalog, Located, Opener, Out, Verified, Wanted, copies, survival};
use crate::spec::KINDS;
use crate::units::list;
use crate::units::{self, bytes, count, rfc3339};

#[derive(clap::Args)]
pub struct SnapshotArgs {
    /// A local file, `latest`, a name from `backup list`, HOST:/PATH or s3://BUCKET/KEY
    #[arg(required_unless_present = "at")]
    snapshot: Option<String>,
    /// Instead of SNAPSHOT, the newest backup before this time: 2h, yesterday, or in UTC "2026-01-31 08:00"
    #[arg(long, value_name = "TIME", conflicts_with = "snapshot")]
    at: Option<Moment>,
    #[command(flatten)]
    pub identity: IdentityArg,
}

impl SnapshotArgs {
    pub fn wanted(&self) -> Wanted {
        self.at.clone().map_or_else(|| Wanted::Named(self.snapshot.clone().unwrap_or_default()), Wanted::At)
    }
}

#[derive(clap::Args, Clone)]
pub struct IdentityArg {
    /// A file with the private key that opens an encrypted backup
    #[arg(long, value_name = "FILE", env = "ETCDFORM_AGE_IDENTITY", hide_env_values = true)]
    identity: Option<std::ffi::OsString>,
}

impl IdentityArg {
    pub fn path(&self) -> Option<PathBuf> {
        self.identity.clone().filter(|path| !path.is_empty()).map(PathBuf::from)
    }
}

pub fn failed(problem: Diagnostic) -> Error {
    Exit::Failed.because(problem)
}

/// S3 must stay within reach when the hosts are gone, or have come back with new host keys.
pub async fn observe(session: &mut Session) -> Facts {
    session.expendable.extend(session.spec.hosts.iter().map(|host| host.name.clone()));
    session.observe_what_answers().await.unwrap_or_else(|error| {
        error.diagnostics.iter().for_each(output::warning);
        Facts::default()
    })
}

/// A snapshot that has been found, and the way to it.
pub struct Reached {
    pub located: Located,
    /// Absent for a local file, which needs no inventory.
    pub site: Option<(Session, Facts)>,
    identity: Option<PathBuf>,
    among: Option<Catalog>,
}

impl Reached {
    pub async fn find(
        wanted: &Wanted,
        identity: &IdentityArg,
        needs_hosts: bool,
        common: &Common,
    ) -> Result<Self, Error> {
        let (identity, text) = (identity.path(), wanted.name());
        let is_remote = wanted.can_move() || snapshot::needs_inventory(text);
        let local = (!is_remote).then(|| Located::local(Path::new(text))).transpose().map_err(usage)?;
        if let Some(located) = local.filter(|_| !needs_hosts) {
            return Ok(Self { located, site: None, identity, among: None });
        }
        let mut session = context::open(common)?;
        let facts =
            if text.starts_with("s3://") && !needs_hosts { Facts::default() } else { observe(&mut session).await };
        let cluster = common.cluster.as_deref().unwrap_or(KINDS[0].name);
        let found = latest::locate(wanted, cluster, None, &session, &facts).await.map_err(failed)?;
        found.doubt.iter().for_each(output::warning);
        if let Some(time) = wanted.moment().map(|moment| rfc3339(moment.time(units::now()))) {
            output::say(&format!("The newest backup before {time} is {}.", found.located.file_name()));
        }
        Ok(Self { located: found.located, site: Some((session, facts)), identity, among: found.among })
    }

    /// Turns to the copy that a disaster would need, unless a person named a copy.
    async fn turn_to_survivor(&mut self, is_latest: bool) -> Result<(), Diagnostic> {
        let (Some((session, _)), Some(catalog)) = (&self.site, &self.among) else { return Ok(()) };
        let found = (self.located.clone(), is_latest);
        let (located, doubt) = survival::copy_to_prove(found, catalog, &session.spec, &session.fleet).await?;
        doubt.iter().for_each(output::warning);
        self.located = located;
        Ok(())
    }

    /// What the backup says of where it came from, which must be true of this copy.
    async fn origin(&self) -> Result<Option<BackupOrigin>, Diagnostic> {
        let Some((session, _)) = self.site.as_ref().filter(|_| self.located.label.is_some()) else { return Ok(None) };
        let judged = copies::judge(&[&self.located], &session.spec, &session.fleet).await.pop();
        judged.as_ref().map(copies::Judged::readable).transpose()?;
        Ok(judged.and_then(|judged| judged.info?.origin))
    }

    pub fn opener(&self) -> Opener<'_> {
        Opener::new(self.site.as_ref().map(|(session, _)| (&*session.spec, &session.fleet)), self.identity.as_deref())
    }

    pub async fn close<T>(&self, outcome: T) -> T {
        if let Some((session, _)) = &self.site {
            session.fleet.close().await;
        }
        outcome
    }
}

/// Checks the place, and keeps standard output free if the snapshot goes there.
pub fn prepare(out: &Out, common: &Common) -> Result<(), Error> {
    if *out == Out::Stdout {
        output::send_results_to_stderr();
        if common.json {
            return Err(usage(Diagnostic::new("--json and `--out -` both need standard output").hint("leave one out")));
        }
    }
    out.check().map_err(usage)
}

pub async fn get(args: &SnapshotArgs, out: &Out, common: &Common) -> Result<Exit, Error> {
    prepare(out, common)?;
    let reached = Reached::find(&args.wanted(), &args.identity, false, common).await?;
    let (located, opener) = (&reached.located, reached.opener());
    if common.dry_run {
        let told = match common.json {
            true => output::json(&json!({"location": located.name, "saved": null})),
            false => output::result(&format!("{} would be saved to {out}\n", output::printable(&located.name))),
        };
        return reached.close(Ok(told)).await;
    }
    let saved = async {
        let stored = opener.stored(located).await?;
        let ca = if stored.is_encrypted { opener.stored_ca(located).await? } else { None };
        let files = if stored.is_encrypted { opener.stored_beside(located, files_beside).await? } else { None };
        let stays_encrypted = stored.is_encrypted && !opener.has_identity();
        let is_decrypted = stored.is_encrypted && !stays_encrypted;
        if !stays_encrypted && out.to_string().ends_with(".age") {
            return Err(Diagnostic::new(format!("{out} would not be encrypted, although its name says so")).hint(
                "choose another name; to keep a backup encrypted, give no identity and unset ETCDFORM_AGE_IDENTITY",
            ));
        }
        if !stays_encrypted && snapshot::is_named_as_packed(&out.to_string()) {
            return Err(Diagnostic::new(format!("{out} would be a plain snapshot, although its name says otherwise"))
                .hint("choose a name such as etcd.db"));
        }
        if stays_encrypted {
            out.save_as_stored(&located.name, stored).await?;
        } else {
            out.save(&opener.read(located, stored, ()).await?.0.file, &[])?;
        }
        let [ca, files] = [&ca, &files].map(|stored| stored.as_ref().map(|(_, bytes)| &bytes[..]));
        Ok((stays_encrypted, is_decrypted, [out.save_ca(ca)?, out.save_beside(files_beside, files)?]))
    };
    let (is_encrypted, is_decrypted, beside) = reached.close(saved.await).await.map_err(failed)?;
    let [ca, files] = beside.map(|out| out.map(|out| out.to_string()));
    if common.json {
        let saved = out.to_string();
        return Ok(output::json(
            &json!({"location": located.name, "saved": saved, "encrypted": is_encrypted, "ca": ca, "files": files}),
        ));
    }
    let plain = if is_decrypted { "decrypted and verified" } else { "verified" };
    let state = if is_encrypted { "still encrypted, and so not verified" } else { plain };
    let ca = ca.map(|ca| format!("Its CA is in {ca}, encrypted\n")).unwrap_or_default();
    let files =
        files.map(|files| format!("Its files are in {files}: `age -d -i IDENTITY {files} | tar -x` unpacks them\n"));
    let files = files.unwrap_or_default();
    Ok(output::result(&output::printable(&format!("Saved {} to {out}, {state}\n{ca}{files}", located.name))))
}

struct Verdict {
    verified: Verified,
    is_encrypted: bool,
    /// Kubernetes' own, which its objects need.
    encryption_keys: BTreeSet<String>,
    bootstrap_keys: BootstrapKeys,
    ca: Option<SavedCa>,
    files: Option<Vec<String>>,
    origin: Option<BackupOrigin>,
    drill: Option<Drilled>,
}

struct Drilled {
    venue: Venue,
    counted_keys: bool,
    seconds: f32,
}

pub async fn verify(
    args: &SnapshotArgs,
    restores: bool,
    token_file: Option<&Path>,
    common: &Common,
) -> Result<Exit, Error> {
    let wanted = args.wanted();
    let mut reached = Reached::find(&wanted, &args.identity, restores, common).await?;
    if let Err(problem) = reached.turn_to_survivor(snapshot::is_latest(wanted.name())).await {
        return reached.close(Err(failed(problem))).await;
    }
    let verdict = match &reached.site {
        Some((session, facts)) if restores => with_drill(&reached, session, facts, common).await,
        _ => check(&reached).await.map_err(failed),
    };
    let reported = async {
        let verdict = verdict?;
        let snapshot = (reached.located.name.as_str(), &verdict.bootstrap_keys);
        let token = token::check(snapshot, token_file, reached.site.as_ref(), common).await.map_err(failed)?;
        Ok(report(&reached.located, &verdict, token, common))
    };
    reached.close(reported.await).await
}

async fn check(reached: &Reached) -> Result<Verdict, Diagnostic> {
    let (located, opener) = (&reached.located, reached.opener());
    let (stored, origin) = tokio::join!(opener.stored(located), reached.origin());
    let (stored, origin) = (stored?, origin?);
    let is_encrypted = stored.is_encrypted;
    let visitors = (Encryption::default(), BootstrapKeys::default());
    let (verified, (encryption, bootstrap_keys)) = opener.read(located, stored, visitors).await?;
    let ca = if is_encrypted { opener.saved_ca(located).await? } else { None };
    let files = if is_encrypted { opener.saved_files(located).await? } else { None };
    Ok(Verdict {
        verified,
        is_encrypted,
        encryption_keys: encryption.keys(),
        bootstrap_keys,
        ca,
        files,
        origin,
        drill: None,
    })
}

async fn with_drill(reached: &Reached, session: &Session, facts: &Facts, common: &Common) -> Result<Verdict, Error> {
    let (located, site) = (&reached.located, Site::observed(&session.spec, facts));
    let named = common.cluster.as_deref().or(located.label.as_ref().map(|label| label.cluster.as_str()));
    let state = site.clusters.iter().find(|state| Some(state.kind.name) == named).or(site.clusters.first());
    let state = state.ok_or_else(|| usage(Diagnostic::new("the inventory has no cluster")))?;
    let limit = common.limit.as_ref().map(|pattern| playbook::select(pattern, &session.inventory, &session.spec));
    let limit = limit.transpose().map_err(usage)?;
    let venue =
        drill::venue(state, facts, |host| limit.as_ref().is_none_or(|hosts| hosts.contains(host))).map_err(failed)?;
    let verdict = check(reached).await;
    if common.dry_run {
        output::say(&format!("A scratch etcd {} would be started on {}.", venue.version, venue.host));
        return verdict.map_err(failed);
    }
    let inside = verdict.as_ref().map(|verdict| verdict.verified.contents.members.clone()).unwrap_or_default();
    let held = async {
        let verdict = verdict.map_err(|problem| match snapshot::is_flaw(&problem) {
            true => Failed::Snapshot(problem),
            false => Failed::Drill(problem),
        })?;
        output::say(&format!("Starting a scratch etcd {} on {} ...", venue.version, venue.host));
        let began = Instant::now();
        let counted_keys = venue.hold(session, state, (&located.name, &verdict.verified)).await?;
        Ok(Verdict { drill: Some(Drilled { venue, counted_keys, seconds: began.elapsed().as_secs_f32() }), ..verdict })
    };
    let held = held.await;
    if !matches!(held, Err(Failed::Drill(_))) {
        drill::record(session, (state, facts), (located, &inside), held.is_ok()).await.iter().for_each(output::warning);
    }
    held.map_err(|(Failed::Snapshot(problem) | Failed::Drill(problem))| failed(problem))
}

fn report(located: &Located, verdict: &Verdict, token: Option<TokenCheck>, common: &Common) -> Exit {
    let (Verified { file, sha256, contents, .. }, label) = (&verdict.verified, located.label.as_ref());
    let created = label.map(|label| rfc3339(label.created));
    let version = contents.version.map(|version| format!("{}.{}", version.major, version.minor));
    let ca = verdict.ca.as_ref().and_then(|saved| {
        let signer = saved.authority.as_ref().map(|authority| &authority.certificate);
        Some((signer.or(saved.certificates.first())?, signer.is_some()))
    });
    if common.json {
        return output::json(&json!({
            "location": located.name,
            "size": file.size(),
            "sha256": sha256,
            "revision": contents.revision(),
            "keys": contents.keys,
            "etcd_version": version,
            "created": created,
            "cluster": label.map(|label| &label.cluster),
            "installation": label.map(|label| &label.installation),
            "encrypted": verdict.is_encrypted,
            "encryption_keys": verdict.encryption_keys,
            "ca": ca.map(|(ca, has_key)| json!({"fingerprint": ca.fingerprint(), "has_key": has_key})),
            "files": verdict.files,
            "token": token,
            "origin": verdict.origin,
            "drill": verdict.drill.as_ref().map(|Drilled { venue, counted_keys, seconds }| {
                json!({"host": venue.host, "etcd_version": venue.version, "counted_keys": counted_keys, "seconds": seconds})
            }),
        }));
    }
    let drill = verdict.drill.as_ref().map(|Drilled { venue, counted_keys, seconds }| {
        let served = match counted_keys {
            true => format!("served {}", count(contents.keys as usize, "key")),
            false => "served, and asked for a login,".to_owned(),
        };
        format!("etcd {} on {} {served} after {seconds:.1} s", venue.version, venue.host)
    });
    let ca = ca.map(|(ca, has_key)| format!("{}, {} its key", ca.label(), if has_key { "with" } else { "without" }));
    let facts = [
        ("cluster", label.map(|label| format!("{} of installation {}", label.cluster, label.installation))),
        ("site", verdict.origin.as_ref().map(BackupOrigin::to_string)),
        ("created", created),
        ("revision", Some(contents.revision().to_string())),
        ("keys", Some(contents.keys.to_string())),
        ("etcd", version),
        ("size", Some(bytes(file.size()))),
        ("sha256", Some(sha256.clone())),
        ("CA", ca.or(verdict.is_encrypted.then(|| "none was saved".to_owned()))),
        ("files", verdict.files.as_ref().map(|files| count(files.len(), "file"))),
        (
            "needs",
            (!verdict.encryption_keys.is_empty())
                .then(|| format!("the API server's keys {}", list(&verdict.encryption_keys))),
        ),
        ("token", token.as_ref().map(TokenCheck::text)),
        ("drill", drill),
    ];
    let lines: String =
        facts.into_iter().filter_map(|(name, value)| Some(format!("  {name:<9} {}\n", value?))).collect();
    output::result(&output::printable(&format!("{} is intact\n{lines}", located.name)))
}
