//! Whether each copy of a backup is the file that was saved, judged without downloading it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use futures::StreamExt;
use futures::future::join_all;
use tokio::io::AsyncReadExt;

use super::s3::Bucket;
use super::{ANOTHER_COPY, Located, Opener, Source};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::{Code, Finding};
use crate::host::backup::{Mark, ca_beside, files_beside};
use crate::host::backup_info::Info;
use crate::host::paths;
use crate::host::shell::SNAPSHOTS;
use crate::observe::Fleet;
use crate::script::call;
use crate::spec::Spec;

const DEADLINE: Duration = Duration::from_secs(20);
const REQUESTS_AT_ONCE: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flaw {
    Empty,
    /// `of` is absent where only its size, which no snapshot has, gives it away.
    Short {
        size: u64,
        of: Option<u64>,
    },
    Other,
    /// The CA or the policy's files are not beside it as they were saved.
    Parted(&'static str),
    /// They never were.
    LacksFiles,
    FailedDrill,
}

impl Flaw {
    /// Otherwise the keys may still be restored from it.
    pub fn is_of_data(&self) -> bool {
        !matches!(self, Self::Parted(_) | Self::LacksFiles | Self::FailedDrill)
    }

    pub fn of(&self, copy: &Located) -> Finding {
        Code::BackupDamaged.for_person(format!("{} {self}", copy.name), ANOTHER_COPY)
    }

    /// What a listing shows. `largest` is the size of the backup's largest copy.
    pub fn by_size(copy: &Located, largest: u64) -> Option<Self> {
        // Four of the smallest pages.
        const SMALLEST: u64 = 4 * 512;
        let (size, is_plain) = (copy.size, copy.label.as_ref().is_some_and(|label| !label.is_encrypted));
        if size == 0 {
            return Some(Self::Empty);
        }
        // Whole pages and a digest.
        let is_odd = |size| size < SMALLEST || is_plain && size % 512 != Info::ENDING_BYTES;
        let of = Some(largest).filter(|largest| size < *largest && !is_odd(*largest));
        (is_odd(size) || of.is_some()).then_some(Self::Short { size, of })
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.write_str("is empty"),
            Self::Short { size, of: Some(of) } => write!(f, "is truncated or replaced: it has {size} of {of} bytes"),
            Self::Short { size, of: None } => write!(f, "is truncated: no whole snapshot has {size} bytes"),
            Self::Other => f.write_str("is not the file that was saved under this name"),
            Self::Parted(what) => write!(f, "has lost {what} saved beside it"),
            Self::LacksFiles => f.write_str("was made without some of the policy's files"),
            Self::FailedDrill => f.write_str("failed a restore drill"),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Whole,
    Flawed(Flaw),
    /// It was pruned after the listing.
    Gone,
    Unread(Diagnostic),
}

#[derive(Clone, Debug)]
pub struct Judged {
    pub copy: Located,
    pub verdict: Verdict,
    /// From any copy of the backup. Absent for those of earlier releases.
    pub info: Option<Info>,
}

/// What one place holds of a backup.
#[derive(Clone, Debug, Default)]
struct Sample {
    size: u64,
    /// Empty if it is not known.
    ending: String,
    ca_size: Option<u64>,
    files_size: Option<u64>,
    info: Option<Info>,
}

impl Sample {
    fn differs_from(&self, size: u64, ending: &str) -> bool {
        self.size != size || self.ending != ending && !self.ending.is_empty() && !ending.is_empty()
    }
}

type Sampled = Result<Option<Sample>, Diagnostic>;

/// In the order given, in which a host's copy of a backup comes before the bucket's.
pub async fn judge(copies: &[&Located], spec: &Spec, fleet: &Fleet) -> Vec<Judged> {
    let (on_hosts, in_buckets) = tokio::join!(on_hosts(copies, fleet), in_buckets(copies, spec, fleet));
    let samples: BTreeMap<&str, Sampled> = on_hosts.into_iter().chain(in_buckets).collect();
    let sample_of = |copy: &Located| samples.get(copy.name.as_str()).cloned().unwrap_or(Ok(None));
    let judge = |copy: &&Located| {
        let same = copies.iter().filter(|other| other.file_name() == copy.file_name());
        let all: Vec<Sample> = same.filter_map(|other| sample_of(other).ok().flatten()).collect();
        let verdict = match sample_of(copy) {
            Ok(Some(sample)) => flaw(copy, &sample, &all).map_or(Verdict::Whole, Verdict::Flawed),
            Ok(None) => Verdict::Gone,
            Err(problem) => Verdict::Unread(problem),
        };
        Judged { copy: (*copy).clone(), verdict, info: all.into_iter().find_map(|sample| sample.info) }
    };
    copies.iter().map(judge).collect()
}

/// What was noted as the backup was made decides. Failing that, its first copy of a possible size does.
fn flaw(copy: &Located, sample: &Sample, all: &[Sample]) -> Option<Flaw> {
    let sized = |size| Located { size, ..copy.clone() };
    let Some(info) = all.iter().find_map(|other| other.info.as_ref()) else {
        let model = all.iter().find(|other| Flaw::by_size(&sized(other.size), 0).is_none()).unwrap_or(sample);
        let differs = sample.differs_from(model.size, &model.ending);
        // Any size is possible for an encrypted one, so the model may itself be the one that was cut short.
        let is_encrypted = copy.label.as_ref().is_some_and(|label| label.is_encrypted);
        let whole = all.iter().map(|other| other.size).max().filter(|_| is_encrypted).unwrap_or(model.size);
        return Flaw::by_size(&sized(sample.size), whole).or(differs.then_some(Flaw::Other));
    };
    let is_parted = |saved: Option<u64>, found| saved.is_some() && saved != found;
    match sample.size {
        0 => Some(Flaw::Empty),
        size if size < info.size => Some(Flaw::Short { size, of: Some(info.size) }),
        _ if sample.differs_from(info.size, &info.ending) => Some(Flaw::Other),
        _ if is_parted(info.ca_size, sample.ca_size) => Some(Flaw::Parted("the CA that was")),
        _ if is_parted(info.files_size, sample.files_size) => Some(Flaw::Parted("the files that were")),
        _ if info.failed_drill => Some(Flaw::FailedDrill),
        _ => info.lacks_files.then_some(Flaw::LacksFiles),
    }
}

/// One round trip for each host.
async fn on_hosts<'c>(copies: &[&'c Located], fleet: &Fleet) -> Vec<(&'c str, Sampled)> {
    let mut folders: BTreeMap<(&str, &str), Vec<&Located>> = BTreeMap::new();
    for copy in copies {
        if let Source::Host { host, path } = &copy.source {
            folders.entry((host, paths::parent(path))).or_default().push(copy);
        }
    }
    let ask = async |((host, folder), own): ((&str, &str), Vec<&'c Located>)| {
        let script = call!(SNAPSHOTS, "describe_backups", folder).with(own.iter().map(|copy| copy.file_name()));
        let reply = fleet.run_for_text(host, &script, DEADLINE).await;
        let sample = |copy: &'c Located| {
            let sampled = match &reply {
                Ok(reply) => Ok(reply.lines().find_map(|line| described(line, copy.file_name()))),
                Err(error) => Err(copy.unreadable(&error.diagnostic.message)),
            };
            (copy.name.as_str(), sampled)
        };
        own.into_iter().map(sample).collect::<Vec<_>>()
    };
    join_all(folders.into_iter().map(ask)).await.concat()
}

fn described(line: &str, name: &str) -> Option<Sample> {
    let fields: Vec<&str> = line.strip_prefix(name)?.strip_prefix(' ')?.splitn(5, ' ').collect();
    let [size, ending, ca, files, info] = fields[..] else { return None };
    Some(Sample {
        size: size.parse().ok()?,
        ending: ending.strip_prefix("0x")?.to_owned(),
        ca_size: ca.parse().ok(),
        files_size: files.parse().ok(),
        info: Info::parse(info.as_bytes()),
    })
}

async fn in_buckets<'c>(copies: &[&'c Located], spec: &Spec, fleet: &Fleet) -> Vec<(&'c str, Sampled)> {
    // Making a client costs more than a request.
    let mut clients: BTreeMap<(&str, &str), Result<Bucket, Diagnostic>> = BTreeMap::new();
    let mut wanted = Vec::new();
    for copy in copies {
        if let Source::S3 { bucket, key } = &copy.source {
            let client = clients.entry((bucket, paths::parent(key)));
            wanted.push((*copy, key, client.or_insert_with(|| Bucket::holding((spec, fleet), bucket, key)).clone()));
        }
    }
    let requests = wanted
        .into_iter()
        .map(async |(copy, key, bucket)| (copy.name.as_str(), async { in_bucket(&bucket?, key, copy).await }.await));
    futures::stream::iter(requests).buffer_unordered(REQUESTS_AT_ONCE).collect().await
}

async fn in_bucket(bucket: &Bucket, key: &str, copy: &Located) -> Sampled {
    let (size, is_encrypted) = (copy.size, copy.label.as_ref().is_some_and(|label| label.is_encrypted));
    let size_of = async |own: String| if is_encrypted { bucket.size_of(&own).await } else { Ok(None) };
    let info = format!("{}/{}", paths::parent(key), Mark::Info.on(copy.file_name()));
    let (ending, info, ca_size, files_size) = tokio::try_join!(
        bucket.read_end(key, size, Info::ENDING_BYTES),
        bucket.read_small(&info, Info::LARGEST),
        size_of(ca_beside(key)),
        size_of(files_beside(key))
    )?;
    let info = info.and_then(|bytes| Info::parse(&bytes));
    Ok(ending.map(|ending| Sample { size, ending: hex::encode(ending), ca_size, files_size, info }))
}

impl Judged {
    /// Unless it is known not to hold the data that was saved.
    pub fn readable(&self) -> Result<&Located, Diagnostic> {
        match &self.verdict {
            Verdict::Flawed(flaw) if flaw.is_of_data() => Err(flaw.of(&self.copy).into()),
            _ => Ok(&self.copy),
        }
    }

    /// Reads all of it, which needs no identity. An encrypted backup of an earlier release noted nothing to compare with.
    pub async fn is_as_saved(&self, spec: &Spec, fleet: &Fleet) -> Result<Option<bool>, Diagnostic> {
        if self.info.is_none() && self.copy.label.as_ref().is_none_or(|label| label.is_encrypted) {
            return Ok(None);
        }
        let unread = |error| self.copy.unreadable(error);
        let (mut hash, mut part) = (Context::new(&SHA256), Vec::with_capacity(super::file::CHUNK));
        let reader = self.copy.open(Some((spec, fleet))).await?;
        let mut body = reader.take(self.copy.size.saturating_sub(Info::ENDING_BYTES));
        while body.read_buf(&mut part).await.map_err(unread)? > 0 {
            hash.update(&part);
            part.clear();
        }
        body.into_inner().read_to_end(&mut part).await.map_err(unread)?;
        let noted = self.info.as_ref().map_or_else(|| hex::encode(&part), |info| info.digest.clone());
        Ok(Some(hex::encode(hash.finish()) == noted && self.has_its_own_beside(spec, fleet).await?))
    }

    async fn has_its_own_beside(&self, spec: &Spec, fleet: &Fleet) -> Result<bool, Diagnostic> {
        let Some(info) = self.info.as_ref().filter(|info| !info.beside_digest.is_empty()) else { return Ok(true) };
        let (opener, mut hash) = (Opener::new(Some((spec, fleet)), None), Context::new(&SHA256));
        for name in [ca_beside, files_beside] {
            opener.stored_beside(&self.copy, name).await?.inspect(|(_, bytes)| hash.update(bytes));
        }
        Ok(hex::encode(hash.finish()) == info.beside_digest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 20_512;

    fn sample(size: u64, ending: &str) -> Sample {
        Sample { size, ending: ending.to_owned(), ca_size: Some(9), ..Sample::default() }
    }

    fn judged(ending: &str, all: &[Sample]) -> Vec<Option<Flaw>> {
        let copy = Located::new(Source::Local(format!("etcd_aa_20260101T000000Z_r1_manual.{ending}").into()), 0);
        all.iter().map(|sample| flaw(&copy, sample, all)).collect()
    }

    #[test]
    fn a_copy_is_held_to_what_was_noted_as_it_was_made() {
        let info = Info { size: SIZE, ending: "aa".into(), ca_size: Some(9), ..Info::default() };
        let noted = Sample { info: Some(info), ..sample(SIZE, "aa") };
        let parted = Sample { ca_size: None, ..sample(SIZE, "aa") };
        let all = [noted, sample(1000, "bb"), sample(SIZE, "bb"), sample(SIZE + 4096, "aa"), sample(0, ""), parted];
        let flaws = [Flaw::Short { size: 1000, of: Some(SIZE) }, Flaw::Other, Flaw::Other, Flaw::Empty];
        let expected: Vec<_> = [None].into_iter().chain(flaws.map(Some)).collect();
        assert_eq!(judged("db.age", &all), [expected, vec![Some(Flaw::Parted("the CA that was"))]].concat());
    }

    #[test]
    fn a_backup_of_an_earlier_release_is_held_to_its_other_copies_and_to_the_form_of_a_snapshot() {
        assert_eq!(judged("db", &[sample(SIZE, "aa"), sample(SIZE, "bb")]), [None, Some(Flaw::Other)]);
        assert_eq!(judged("db", &[sample(SIZE - 1, "aa")]), [Some(Flaw::Short { size: SIZE - 1, of: None })]);
        assert_eq!(judged("db.age", &[sample(SIZE - 1, "aa")]), [None]);
        let short = Some(Flaw::Short { size: SIZE - 1, of: Some(SIZE) });
        assert_eq!(judged("db.age", &[sample(SIZE - 1, "bb"), sample(SIZE, "aa")]), [short.clone(), Some(Flaw::Other)]);
        assert_eq!(judged("db.age", &[sample(SIZE, "aa"), sample(SIZE - 1, "bb")]), [None, short]);
        assert_eq!(judged("db", &[sample(SIZE, "aa"), sample(SIZE + 4096, "bb")]), [None, Some(Flaw::Other)]);
    }

    #[test]
    fn fuzzed_descriptions() {
        let line =
            r#"a.db 5 0xab - 7 {"origin":null,"size":5,"ending":"ab","digest":"","ca_size":null,"files_size":7}"#;
        assert!(described(line, "a.db").unwrap().info.is_some());
        crate::fuzz::text(&[line], |line| described(line, "a.db").is_some());
    }
}
