//! Times, sizes and lists in the form that a person reads.

use time::OffsetDateTime;
use time::macros::format_description;

/// Seconds since 1970.
pub type Timestamp = i64;

pub const DAY: i64 = 86_400;

pub fn now() -> Timestamp {
    OffsetDateTime::now_utc().unix_timestamp()
}

pub fn moment(time: Timestamp) -> OffsetDateTime {
    OffsetDateTime::from_unix_timestamp(time).unwrap_or(OffsetDateTime::UNIX_EPOCH)
}

/// `2026-01-31T08:00:00Z`
pub fn rfc3339(time: Timestamp) -> String {
    moment(time).format(format_description!("[year]-[month]-[day]T[hour]:[minute]:[second]Z")).unwrap_or_default()
}

/// `20260131T080000Z`, for file names.
pub fn stamp(time: Timestamp) -> String {
    rfc3339(time).replace(['-', ':'], "")
}

/// `26 hours`
pub fn age(seconds: i64) -> String {
    match seconds {
        ..120 => format!("{} s", seconds.max(0)),
        120..7200 => format!("{} minutes", seconds / 60),
        7200..172_800 => format!("{} hours", seconds / 3600),
        _ => format!("{} days", seconds / DAY),
    }
}

pub fn bytes(size: u64) -> String {
    indicatif::HumanBytes(size).to_string()
}

/// `1 member`, `2 members`, `2 directories`
pub fn count(number: usize, noun: &str) -> String {
    match noun.strip_suffix("ry") {
        _ if number == 1 => format!("1 {noun}"),
        Some(stem) => format!("{number} {stem}ries"),
        None => format!("{number} {noun}s"),
    }
}

/// Names joined by commas, cut short where a fleet's worth would fill the screen.
pub fn list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 8;
    let names: Vec<String> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if rest.len() > 1 => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
