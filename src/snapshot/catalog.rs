//! Lists the backups, and finds the snapshot that a person named.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use futures::future::join_all;

use super::copies::{Judged, Verdict, judge};
use super::read::Reach;
use super::s3::Bucket;
use super::{IN_A_FOLDER, Label, Located, Own, Source, distribution, latest, s3};
use crate::diagnostic::Diagnostic;
use crate::host::backup::{Mark, is_in_future};
use crate::host::shell::SNAPSHOTS;
use crate::observe::{Facts, Fleet};
use crate::script::call;
use crate::spec::{Cluster, Host, Spec};
use crate::units::Timestamp;

const LISTING_DEADLINE: Duration = Duration::from_secs(60);
const LATEST: &str = "latest";
const FORMS: &str = "give a local file, `latest`, a name from `etcdform backup list`, HOST:/PATH or s3://BUCKET/KEY";

/// Every copy of every backup that etcdform named.
#[derive(Debug, Default)]
pub struct Catalog {
    /// Oldest first, and a host's copy before the one in S3.
    pub backups: Vec<Located>,
    /// The names of those from just before a restore, which hold what somebody chose to replace.
    pub undoing: BTreeSet<String>,
    /// The names of those from just before a change of version.
    pub before_upgrade: BTreeSet<String>,
    /// The hosts and buckets that could not be read.
    pub unread: Vec<Diagnostic>,
    /// The clusters whose buckets are among them.
    pub unread_buckets: BTreeSet<&'static str>,
    /// How many could.
    pub places_read: usize,
}

impl Catalog {
    pub fn copies_of(&self, name: &str) -> Vec<&Located> {
        self.backups.iter().filter(|copy| copy.file_name() == name).collect()
    }

    /// The first copy that is the file that was saved, and anything else that is wrong with it.
    async fn sound_copy(
        &self,
        first: &Located,
        spec: &Spec,
        fleet: &Fleet,
    ) -> Result<(Located, Option<Diagnostic>), Diagnostic> {
        let judged = judge(&self.copies_of(first.file_name()), spec, fleet).await;
        let rank = |one: &&Judged| match &one.verdict {
            Verdict::Whole => 0,
            Verdict::Flawed(flaw) if !flaw.is_of_data() => 1,
            Verdict::Unread(_) | Verdict::Gone => 2,
            Verdict::Flawed(_) => 3,
        };
        match judged.iter().min_by_key(rank) {
            Some(best @ Judged { copy, verdict: Verdict::Flawed(flaw), .. }) => {
                Ok((best.readable()?.clone(), Some(flaw.of(copy).into())))
            }
            best => Ok((best.map_or(first, |best| &best.copy).clone(), None)),
        }
    }
}

pub async fn list(spec: &Spec, fleet: &Fleet, facts: &Facts) -> Catalog {
    let (on_hosts, in_s3) = tokio::join!(
        join_all(spec.members().map(|host| on_host(host, fleet, facts))),
        join_all(spec.clusters.iter().map(|cluster| in_s3(spec, fleet, cluster))),
    );
    let unread = spec.clusters.iter().zip(&in_s3).filter(|(_, listing)| matches!(listing, Some(Err(_))));
    let mut catalog =
        Catalog { unread_buckets: unread.map(|(cluster, _)| cluster.name()).collect(), ..Catalog::default() };
    for listing in on_hosts.into_iter().chain(in_s3.into_iter().flatten()) {
        match listing {
            Ok(found) => {
                catalog.places_read += 1;
                let marked = |mark: Mark| found.iter().filter_map(move |located| mark.of(located.file_name()));
                catalog.undoing.extend(marked(Mark::Undo).map(str::to_owned));
                catalog.before_upgrade.extend(marked(Mark::Upgrade).map(str::to_owned));
                catalog.backups.extend(found.into_iter().filter(|located| located.label.is_some()));
            }
            Err(problem) => catalog.unread.push(problem),
        }
    }
    catalog.backups.sort_by_key(|located| located.label.as_ref().map(|label| (label.created, label.revision)));
    catalog
}

pub(super) async fn on_host(host: &Host, fleet: &Fleet, facts: &Facts) -> Result<Vec<Located>, Diagnostic> {
    let (name, dir) = (&host.name, host.layout.backup_dir());
    let unread =
        |problem: &Diagnostic| Diagnostic::new(format!("cannot list the backups on {name}: {}", problem.message));
    if let Some(problem) = facts.unknown.get(name) {
        return Err(unread(problem));
    }
    if let Some(hang) = facts.hosts.get(name).and_then(|observed| observed.hang_under(name, &dir)) {
        return Err(unread(hang.text()));
    }
    let script = call!(SNAPSHOTS, "list_snapshots", dir);
    let reply = fleet.run(name, &script, LISTING_DEADLINE).await.map_err(|error| unread(&error.diagnostic))?;
    let entry = |line: &str| {
        let (size, file) = line.split_once(" ./")?;
        Some(Located::new(Source::Host { host: name.clone(), path: format!("{dir}/{file}") }, size.parse().ok()?))
    };
    Ok(String::from_utf8_lossy(&reply).lines().filter_map(entry).collect())
}

/// `None` if its policy has no bucket.
pub async fn in_s3(spec: &Spec, fleet: &Fleet, cluster: &Cluster) -> Option<Result<Vec<Located>, Diagnostic>> {
    let settings = cluster.bucket()?;
    let folder = s3::folder(settings, &spec.site, cluster.name());
    Some(async { Bucket::new(settings, &spec.proxy, fleet)?.list(&folder).await }.await)
}

/// A snapshot that a person named.
pub struct Found {
    pub located: Located,
    /// Set if the backup is flawed, or `latest` may not be the newest one.
    pub doubt: Option<Diagnostic>,
    /// Set if the choice among its copies was etcdform's.
    pub among: Option<Catalog>,
}

/// Whether `text` names a snapshot that is not on this machine.
pub fn needs_inventory(text: &str) -> bool {
    !Path::new(text).exists()
        && (text == LATEST || text.contains(':') || Label::parse(text).is_some() || distribution::is_named_so(text))
}

/// Whether `text` leaves the choice of a backup to etcdform.
pub fn is_latest(text: &str) -> bool {
    text == LATEST && !Path::new(text).exists()
}

/// `text` is a local file, `latest`, the name of a listed backup, `HOST:/PATH` or `s3://BUCKET/KEY`.
pub async fn locate(text: &str, own: &Own<'_>, spec: &Spec, fleet: &Fleet, facts: &Facts) -> Result<Found, Diagnostic> {
    if let Some(found) = of_distribution(text, own, fleet, facts).await? {
        return Ok(found);
    }
    if own.before.is_none() && !is_latest(text) {
        return match named(text, spec, fleet).await? {
            Some(located) => Ok(Found { located, doubt: None, among: None }),
            None => listed(text, spec, fleet, facts).await,
        };
    }
    let catalog = list(spec, fleet, facts).await;
    let (located, flaw) = catalog.sound_copy(latest::choose(&catalog, own)?, spec, fleet).await?;
    let doubt =
        Diagnostic::new(format!("a place that cannot be read may have a newer backup than {}", located.file_name()))
            .details(catalog.unread.iter().map(|problem| &problem.message));
    Ok(Found { located, doubt: flaw.or((!catalog.unread.is_empty()).then_some(doubt)), among: Some(catalog) })
}

/// Where k3s or RKE2 takes the snapshots, `latest` and a bare name mean one of theirs.
async fn of_distribution(text: &str, own: &Own<'_>, fleet: &Fleet, facts: &Facts) -> Result<Option<Found>, Diagnostic> {
    let is_chosen = own.before.is_some() || is_latest(text);
    let is_meant = is_chosen || !text.contains([':', '/']) && !Path::new(text).exists();
    let listing = if is_meant { distribution::list(fleet, facts).await } else { None };
    let Some((all, mut unread)) = listing else { return Ok(None) };
    unread.extend(facts.unknown.keys().filter_map(|host| facts.why_unknown(host)).map(Diagnostic::new));
    let fits = |(time, one): &(Timestamp, Located)| match is_chosen {
        true => !is_in_future(*time, own.now) && own.before.is_none_or(|before| *time <= before),
        false => one.file_name() == text,
    };
    let details = || unread.iter().map(|problem| &problem.message);
    let absent =
        || Diagnostic::new("no server has such a snapshot").details(details()).hint("see `etcdform backup list`");
    let (_, located) = all.into_iter().rfind(fits).ok_or_else(absent)?;
    let doubt = Diagnostic::new("a server that cannot be read may have a newer snapshot").details(details());
    Ok(Some(Found { located, doubt: (is_chosen && !unread.is_empty()).then_some(doubt), among: None }))
}

/// `None` for the bare name of a backup.
async fn named(text: &str, spec: &Spec, fleet: &Fleet) -> Result<Option<Located>, Diagnostic> {
    let require = async |source: Source| {
        let what = if matches!(source, Source::S3 { .. }) { "object" } else { "file" };
        let absent = Diagnostic::new(format!("cannot read {source}: there is no such {what}"));
        let (inside, reach) = (source.inside(), Some((spec, fleet)));
        let found = if text.ends_with('/') { None } else { source.find(reach).await? };
        let found = if found.is_some() { found } else { inside.find(reach).await? };
        found.map(Some).ok_or(absent.hint("see `etcdform backup list`"))
    };
    if let Some(rest) = text.strip_prefix("s3://") {
        let parts = rest.split_once('/').filter(|(bucket, key)| !bucket.is_empty() && !key.is_empty());
        let (bucket, key) = parts.ok_or_else(|| Diagnostic::new(format!("{text} names no object")).hint(FORMS))?;
        return require(Source::S3 { bucket: bucket.to_owned(), key: key.to_owned() }).await;
    }
    let missing = match Located::local(Path::new(text)) {
        Err(problem) if !Path::new(text).exists() => problem,
        found => return found.map(Some),
    };
    if let Some((host, path)) = host_and_path(text, spec) {
        return require(Source::Host { host: host.name.clone(), path }).await;
    }
    Label::parse(text).map(|_| None).ok_or_else(|| missing.hint(FORMS))
}

async fn listed(name: &str, spec: &Spec, fleet: &Fleet, facts: &Facts) -> Result<Found, Diagnostic> {
    let catalog = list(spec, fleet, facts).await;
    let first = *catalog.copies_of(name).first().ok_or_else(|| {
        Diagnostic::new(format!("no host or bucket has a backup named {name}"))
            .details(catalog.unread.iter().map(|problem| &problem.message))
            .hint("see `etcdform backup list`")
    })?;
    let (located, doubt) = catalog.sound_copy(first, spec, fleet).await?;
    Ok(Found { located, doubt, among: Some(catalog) })
}

/// A host's name may itself hold colons.
fn host_and_path<'a>(text: &'a str, spec: &'a Spec) -> Option<(&'a Host, String)> {
    spec.hosts.iter().find_map(|host| {
        let path = text.strip_prefix(&host.name)?.strip_prefix(':')?;
        let in_backup_dir = Label::parse(path).map(|_| format!("{}/{path}", host.layout.backup_dir()));
        Some((host, if path.starts_with('/') { path.to_owned() } else { in_backup_dir? }))
    })
}

impl Source {
    /// `None` if there is no such file.
    pub async fn find(self, reach: Reach<'_>) -> Result<Option<Located>, Diagnostic> {
        let unread = |why: &str| Diagnostic::new(format!("cannot read {self}: {why}"));
        let size = match (&self, reach) {
            (Self::Local(path), _) => return path.exists().then(|| Located::local(path)).transpose(),
            (Self::S3 { bucket, key }, Some(reach)) => Bucket::holding(reach, bucket, key)?.size_of(key).await?,
            (Self::Host { host, path }, Some((_, fleet))) => {
                let reply = fleet.run_for_text(host, &call!(SNAPSHOTS, "file_size", path), LISTING_DEADLINE).await;
                reply.map_err(|error| unread(&error.diagnostic.message))?.trim().parse().ok()
            }
            (_, None) => return Err(unread("it is not on this machine")),
        };
        Ok(size.map(|size| Located::new(self, size)))
    }
}

impl Located {
    pub fn local(path: &Path) -> Result<Self, Diagnostic> {
        let unread = |why: String| Diagnostic::new(format!("cannot read {}: {why}", path.display()));
        let metadata = path.metadata().map_err(|error| unread(error.to_string()))?;
        if metadata.is_dir() {
            let lack =
                || unread(format!("it is a directory, and has no {IN_A_FOLDER}")).hint("name the snapshot itself");
            let inside = path.join(IN_A_FOLDER);
            return if inside.is_file() { Self::local(&inside) } else { Err(lack()) };
        }
        if !metadata.is_file() {
            return Err(unread("it is not a regular file".to_owned()).hint(FORMS));
        }
        Ok(Self::new(Source::Local(path.to_owned()), metadata.len()))
    }
}
