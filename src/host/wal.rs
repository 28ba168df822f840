//! Reads whose data a folder holds from the head of a write-ahead log file, with etcd stopped or running.

use crate::etcd::Id;

/// Enough for the checksum record and the metadata record that open every file.
pub const HEAD_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub member: Id,
    pub cluster: Id,
}

pub fn owner(mut log: &[u8]) -> Option<Owner> {
    const METADATA: u64 = 1;
    loop {
        let (header, rest) = log.split_first_chunk::<8>()?;
        let (length, padding) = frame(*header)?;
        let record = rest.get(..length)?;
        if field(record, 1)?.0 == METADATA {
            let metadata = field(record, 3)?.1;
            return Some(Owner { member: Id(field(metadata, 1)?.0), cluster: Id(field(metadata, 2)?.0) });
        }
        log = rest.get(length + padding..)?;
    }
}

/// A record's length is in the low 56 bits of its frame's header, and the top byte gives its padding.
pub fn frame(header: [u8; 8]) -> Option<(usize, usize)> {
    let length = usize::try_from(u64::from_le_bytes(header) & (u64::MAX >> 8)).ok()?;
    Some((length, if header[7] & 0x80 == 0 { 0 } else { usize::from(header[7] & 7) }))
}

/// What a record says about how far the log reaches.
pub enum Mark {
    Entry(u64),
    Committed(u64),
    Other,
}

pub fn mark(record: &[u8]) -> Option<Mark> {
    const ENTRY: u64 = 2;
    const STATE: u64 = 3;
    let index = || Some(field(field(record, 3)?.1, 3)?.0);
    match field(record, 1)?.0 {
        ENTRY => index().map(Mark::Entry),
        STATE => Some(Mark::Committed(index().unwrap_or(0))),
        _ => Some(Mark::Other),
    }
}

/// A protobuf field's number or, for a length-delimited one, its length and bytes.
fn field(mut message: &[u8], wanted: u64) -> Option<(u64, &[u8])> {
    loop {
        let (tag, value) = (varint(&mut message)?, varint(&mut message)?);
        let length = if tag & 7 == 2 { usize::try_from(value).ok()? } else { 0 };
        let (bytes, rest) = message.split_at_checked(length)?;
        if tag >> 3 == wanted {
            return Some((value, bytes));
        }
        message = rest;
    }
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let (byte, rest) = bytes.split_first()?;
        *bytes = rest;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
