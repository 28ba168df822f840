//! Reads the list of removed members from a running member's database. No call of etcd's gives it.

use std::future::ready;
use std::ops::Range;

use super::{DataFiles, Fleet};
use crate::diagnostic::Diagnostic;
use crate::etcd::Id;
use crate::etcd::bolt::{self, Fetch, Header, ReadAt};
use crate::host::paths::Storage;
use crate::snapshot;
use crate::spec::Kind;

/// A busy member may reuse a page between two reads of its file. A snapshot holds still, but is the whole database.
pub async fn observe(fleet: &Fleet, kind: &'static Kind, host: &str, storage: &Storage) -> Option<Vec<Id>> {
    const TRIES_IN_PLACE: usize = 8;
    let files = DataFiles { fleet, host, storage };
    for _ in 0..TRIES_IN_PLACE {
        if let Some(removed) = read(&|range| Box::pin(files.part(range))).await {
            return Some(removed);
        }
    }
    let file = snapshot::read_live(fleet, kind, host, ()).await.ok()?.0.file;
    let part = |range: Range<u64>| {
        let mut bytes = vec![0; range.end.min(file.size()).saturating_sub(range.start) as usize];
        file.read_at(&mut bytes, range.start).map(|()| bytes).map_err(|error| Diagnostic::new(error.to_string()))
    };
    read(&|range| Box::pin(ready(part(range)))).await
}

async fn read<'a>(fetch: &Fetch<'a>) -> Option<Vec<Id>> {
    let header = Header::newer(&fetch(0..Header::BYTES_OF_BOTH).await.ok()?)?;
    let keys = bolt::keys(&header, &|range| fetch(range), b"members_removed").await.ok()??;
    keys.into_iter().map(|key| Id::try_from(String::from_utf8(key).ok()?).ok()).collect()
}
