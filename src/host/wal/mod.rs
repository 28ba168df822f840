//! etcd's write-ahead log: whose it is, how far it reaches, and the records that make a recovery keep all of it.

pub mod restored;

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::etcd::Id;

/// Enough for the checksum record and the metadata record that open every file.
pub const HEAD_BYTES: usize = 128;
const LONGEST_RECORD: usize = 64 << 20;
const FRAME_HEADER: usize = 8;

/// The kinds of record.
const METADATA: i64 = 1;
const ENTRY: i64 = 2;
const STATE: i64 = 3;
const CHECKSUM: i64 = 4;
const SNAPSHOT: i64 = 5;

#[derive(Message)]
struct Record {
    #[prost(int64, tag = "1")]
    kind: i64,
    /// Of the data of all records so far.
    #[prost(uint32, tag = "2")]
    crc: u32,
    #[prost(bytes = "vec", tag = "3")]
    data: Vec<u8>,
}

#[derive(Message)]
struct Metadata {
    #[prost(uint64, tag = "1")]
    member: u64,
    #[prost(uint64, tag = "2")]
    cluster: u64,
}

/// Without data it changes nothing.
#[derive(Clone, Message)]
#[prost(skip_debug)]
struct Entry {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(uint64, tag = "2")]
    term: u64,
    #[prost(uint64, tag = "3")]
    index: u64,
    #[prost(bytes = "vec", tag = "4")]
    data: Vec<u8>,
}

#[derive(Message)]
struct ConfChange {
    #[prost(int32, tag = "2")]
    kind: i32,
    #[prost(uint64, tag = "3")]
    member: u64,
}

#[derive(Clone, Copy, Message)]
struct HardState {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(uint64, tag = "2")]
    vote: u64,
    #[prost(uint64, tag = "3")]
    commit: u64,
}

#[derive(Message)]
struct Snapshot {
    #[prost(uint64, tag = "1")]
    index: u64,
    #[prost(uint64, tag = "2")]
    term: u64,
    /// From 3.5 on.
    #[prost(bytes = "vec", tag = "3")]
    voters: Vec<u8>,
}

/// Its data is a client's request, which may hold any secret.
impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "entry {} of term {}", self.index, self.term)
    }
}

impl Entry {
    fn empty(term: u64, index: u64) -> Self {
        Self { term, index, ..Self::default() }
    }

    fn removes(&self, member: u64) -> bool {
        const CONF_CHANGE: i32 = 1;
        const REMOVE_NODE: i32 = 1;
        self.kind == CONF_CHANGE
            && ConfChange::decode(&self.data[..])
                .is_ok_and(|change| (change.kind, change.member) == (REMOVE_NODE, member))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub member: Id,
    pub cluster: Id,
}

/// From the head of any of the log's files, with etcd stopped or running.
pub fn owner(mut log: &[u8]) -> Option<Owner> {
    loop {
        let (header, rest) = log.split_first_chunk()?;
        let (length, padding) = frame(*header)?;
        let record = Record::decode(rest.get(..length)?).ok()?;
        if record.kind == METADATA {
            let Metadata { member, cluster } = Metadata::decode(&record.data[..]).ok()?;
            return Some(Owner { member: Id(member), cluster: Id(cluster) });
        }
        log = rest.get(length + padding..)?;
    }
}

/// A record's length is in the low 56 bits of its frame's header, and the top byte gives its padding.
fn frame(header: [u8; FRAME_HEADER]) -> Option<(usize, usize)> {
    let length = usize::try_from(u64::from_le_bytes(header) & (u64::MAX >> 8)).ok()?;
    let padding = if header[7] & 0x80 == 0 { 0 } else { usize::from(header[7] & 7) };
    (1..LONGEST_RECORD).contains(&length).then_some((length, padding))
}

/// An entry's place in the log. Raft orders logs by that of their last entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub term: u64,
    pub index: u64,
}

/// What one or more consecutive files of a log hold.
#[derive(Clone, Debug, Default)]
pub struct Log {
    member: u64,
    state: Option<HardState>,
    last_entry: Option<Position>,
    snapshot: Position,
    /// The entries from the member's own removal on.
    since_removal: Vec<Entry>,
    /// Where the last whole record of the last file ends, and the checksum up to there.
    end: u64,
    crc: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("its log is damaged")]
    Damaged,
    #[error("its log says that it was removed from the cluster")]
    Removed,
    #[error("its database is far ahead of its log, so the two are not from the same time")]
    FarBehindDatabase,
}

/// Why the reading of a file ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Unwritten space follows.
    OfRecords,
    OfInput,
}

/// Records to write at `offset` of the log's last file, in place of whatever follows there.
pub struct Amendment {
    pub offset: u64,
    pub records: Vec<u8>,
    /// The log ended before the last entry that the database has applied.
    pub fills_a_gap: bool,
}

impl Log {
    /// Takes in the next file. A record that a power cut tore ends it, as it does for etcd.
    pub async fn read(&mut self, mut file: impl AsyncRead + Unpin) -> Result<End, Flaw> {
        let (mut header, mut body) = ([0; FRAME_HEADER], Vec::new());
        self.end = 0;
        let end = loop {
            if file.read_exact(&mut header).await.is_err() {
                break End::OfInput;
            }
            if header == [0; FRAME_HEADER] {
                break End::OfRecords;
            }
            let (length, padding) = frame(header).ok_or(Flaw::Damaged)?;
            body.resize(length + padding, 0);
            if file.read_exact(&mut body).await.is_err() {
                break End::OfInput;
            }
            let start = self.end + FRAME_HEADER as u64;
            match body.get(..length).and_then(|record| self.take(record)) {
                Some(()) => self.end = start + body.len() as u64,
                None if is_torn(start, &body) => break End::OfRecords,
                None => return Err(Flaw::Damaged),
            }
        };
        self.state.map(|_| end).ok_or(Flaw::Damaged)
    }

    fn take(&mut self, record: &[u8]) -> Option<()> {
        let Record { kind, crc, data } = Record::decode(record).ok()?;
        if kind != CHECKSUM && crc != crc32c::crc32c_append(self.crc, &data) {
            return None;
        }
        match kind {
            CHECKSUM => {}
            METADATA => self.member = Metadata::decode(&data[..]).ok()?.member,
            STATE => self.state = Some(HardState::decode(&data[..]).ok()?),
            SNAPSHOT => {
                let Snapshot { index, term, .. } = Snapshot::decode(&data[..]).ok()?;
                self.snapshot = Position { term, index };
            }
            ENTRY => self.take_entry(Entry::decode(&data[..]).ok()?),
            _ => return None,
        }
        self.crc = crc;
        Some(())
    }

    /// An entry replaces any of the same index, and all that came after that.
    fn take_entry(&mut self, entry: Entry) {
        self.last_entry = Some(Position { term: entry.term, index: entry.index });
        self.since_removal.truncate(self.since_removal.partition_point(|earlier| earlier.index < entry.index));
        if !self.since_removal.is_empty() || entry.removes(self.member) {
            self.since_removal.push(entry);
        }
    }

    pub fn has_entries(&self) -> bool {
        self.last_entry.is_some()
    }

    /// The last entry that it records as committed. A member writes that down later than it acknowledges a write.
    pub fn committed(&self) -> u64 {
        self.state.map_or(0, |state| state.commit)
    }

    /// A snapshot from the leader stands for every entry up to it, once it is committed.
    pub fn last(&self) -> Position {
        let last = self.last_entry.unwrap_or_default();
        if self.snapshot.index <= self.committed() { last.max(self.snapshot) } else { last }
    }

    /// What the log needs so that `--force-new-cluster` keeps every entry. `applied` is the database's last.
    ///
    /// That flag drops all beyond the commit mark, so the mark is moved to the end. A power cut can also leave the
    /// database ahead of the log. The flag then writes a log with a hole, on which etcd never starts again, or in
    /// later releases refuses. So the log gets an empty entry for each that the database already has.
    pub fn amendment(&self, applied: u64) -> Result<Amendment, Flaw> {
        const MOST_MISSING: u64 = 1_000_000;
        let (state, last) = (self.state.ok_or(Flaw::Damaged)?, self.last());
        let commit = last.index.max(applied).max(state.commit);
        if commit - last.index > MOST_MISSING {
            return Err(Flaw::FarBehindDatabase);
        }
        // A member stops as it applies its own removal. One that is not known to be committed is left out.
        let mut entries = self.since_removal.clone();
        if let Some(removal) = entries.first_mut() {
            if removal.index <= state.commit.max(applied) {
                return Err(Flaw::Removed);
            }
            *removal = Entry::empty(removal.term, removal.index);
        }
        entries.extend((last.index..commit).map(|before| Entry::empty(last.term, before + 1)));
        // The entries of a new term are written before the term itself.
        let state = HardState { term: state.term.max(last.term), commit, ..state };
        let (mut records, mut crc) = (Vec::new(), self.crc);
        for entry in &entries {
            append(&mut records, &mut crc, ENTRY, entry);
        }
        append(&mut records, &mut crc, STATE, &state);
        Ok(Amendment { offset: self.end, records, fills_a_gap: commit > last.index })
    }
}

/// Whether some disk sector of a record that begins at `offset` was never written.
fn is_torn(offset: u64, record: &[u8]) -> bool {
    const SECTOR: u64 = 512;
    let (first, rest) = record.split_at(record.len().min((SECTOR - offset % SECTOR) as usize));
    [first].into_iter().chain(rest.chunks(SECTOR as usize)).any(|sector| sector.iter().all(|byte| *byte == 0))
}

fn append(file: &mut Vec<u8>, crc: &mut u32, kind: i64, content: &impl Message) {
    let data = content.encode_to_vec();
    *crc = crc32c::crc32c_append(*crc, &data);
    let record = Record { kind, crc: *crc, data }.encode_to_vec();
    let padding = record.len().next_multiple_of(FRAME_HEADER) - record.len();
    let top = if padding == 0 { 0 } else { 0x80 | padding as u64 };
    file.extend((record.len() as u64 | top << 56).to_le_bytes());
    file.extend(record);
    file.resize(file.len() + padding, 0);
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    const OWN: u64 = 7;

    #[derive(Clone)]
    struct File(Vec<u8>, u32);

    impl File {
        fn new() -> Self {
            Self(Vec::new(), 0).with(METADATA, &Metadata { member: OWN, cluster: 9 })
        }

        fn with(mut self, kind: i64, content: &impl Message) -> Self {
            append(&mut self.0, &mut self.1, kind, content);
            self
        }

        fn entries(self, term: u64, indexes: std::ops::RangeInclusive<u64>) -> Self {
            let entry = |index| Entry { data: vec![b'x'; 600], ..Entry::empty(term, index) };
            indexes.fold(self, |file, index| file.with(ENTRY, &entry(index)))
        }

        fn committing(self, term: u64, commit: u64) -> Self {
            self.with(STATE, &HardState { term, vote: 0, commit })
        }

        fn removing(self, member: u64, index: u64) -> Self {
            let data = ConfChange { kind: 1, member }.encode_to_vec();
            self.with(ENTRY, &Entry { kind: 1, term: 2, index, data })
        }
    }

    fn read(file: &[u8]) -> Result<Log, Flaw> {
        let mut log = Log::default();
        block_on(log.read(file)).map(|_| log)
    }

    fn amended(file: &[u8], applied: u64) -> Result<Log, Flaw> {
        let Amendment { offset, records, .. } = read(file)?.amendment(applied)?;
        read(&[&file[..offset as usize], &records].concat())
    }

    fn reach(log: &Log) -> (u64, u64, u64) {
        (log.committed(), log.last().term, log.last().index)
    }

    #[test]
    fn the_metadata_record_names_the_owner_and_a_cut_file_names_none() {
        let head = hex::decode(concat!(
            "0400000000000084",
            "0804100000000000",
            "0b00000000000085",
            "080110071a0508ac0210090000000000"
        ))
        .unwrap();
        assert_eq!(owner(&head), Some(Owner { member: Id(300), cluster: Id(9) }));
        assert!((0..35).all(|length| owner(&head[..length]).is_none()));
        assert_eq!(owner(&[0; HEAD_BYTES]), None);
        crate::fuzz::bytes(&[&head], |head| owner(head).is_some());
    }

    #[test]
    fn every_whole_entry_is_committed_and_a_torn_one_ends_the_log() {
        let file = File::new().entries(2, 4..=5).committing(2, 4).entries(2, 6..=7).0;
        assert_eq!(reach(&read(&file).unwrap()), (4, 2, 7));
        assert_eq!(reach(&amended(&[&file[..], &[0; 64]].concat(), 4).unwrap()), (7, 2, 7));
        let cut = &file[..file.len() - 600];
        for torn in [cut, &[cut, &[0; 600]].concat()] {
            assert_eq!(reach(&amended(torn, 4).unwrap()), (6, 2, 6));
        }
        crate::fuzz::bytes(&[&file], |file| amended(file, 9).is_ok());
    }

    #[test]
    fn a_changed_byte_is_damage_and_not_the_end() {
        let mut file = File::new().committing(2, 3).entries(2, 4..=7).0;
        file[900] ^= 1;
        assert_eq!(read(&file).err(), Some(Flaw::Damaged));
        assert_eq!(read(&File::new().entries(2, 4..=7).0).err(), Some(Flaw::Damaged));
    }

    #[test]
    fn a_later_term_and_a_committed_snapshot_replace_entries() {
        let stale = File::new().committing(2, 3).entries(2, 4..=9);
        let overwritten = amended(&stale.clone().entries(3, 5..=6).0, 3).unwrap();
        assert_eq!((reach(&overwritten), overwritten.state.unwrap().term), ((6, 3, 6), 3));
        let sent = stale.with(SNAPSHOT, &Snapshot { index: 8, term: 3, voters: Vec::new() });
        assert_eq!(reach(&read(&sent.0).unwrap()), (3, 2, 9));
        assert_eq!(reach(&read(&sent.committing(3, 8).0).unwrap()), (8, 3, 8));
    }

    #[test]
    fn a_log_is_filled_up_to_its_database() {
        let file = File::new().entries(2, 4..=5).committing(2, 4).0;
        assert_eq!(reach(&amended(&file, 8).unwrap()), (8, 2, 8));
        assert_eq!([5, 8].map(|applied| read(&file).unwrap().amendment(applied).unwrap().fills_a_gap), [false, true]);
        assert_eq!(amended(&file, 1 << 40).err(), Some(Flaw::FarBehindDatabase));
    }

    #[test]
    fn the_members_own_removal_is_left_out_unless_it_is_committed() {
        let removing = |member| File::new().committing(2, 3).removing(member, 4).entries(2, 5..=6);
        let kept = amended(&removing(OWN).0, 3).unwrap();
        assert_eq!((reach(&kept), kept.since_removal.len()), ((6, 2, 6), 0));
        assert_eq!(amended(&removing(OWN).committing(2, 4).0, 3).err(), Some(Flaw::Removed));
        assert!(amended(&removing(OWN + 1).committing(2, 4).0, 3).is_ok());
    }
}
