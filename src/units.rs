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

/// Reads a duration as Go writes it, such as `1m30s`.
pub fn seconds_in(mut duration: &str) -> Option<f64> {
    const UNITS: [(&str, f64); 7] =
        [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let mut seconds = 0.0;
    while !duration.is_empty() {
        let (amount, rest) = duration.split_at_checked(duration.find(char::is_alphabetic)?)?;
        let (rest, factor) = UNITS.iter().find_map(|(unit, factor)| Some((rest.strip_prefix(unit)?, factor)))?;
        seconds += amount.parse::<f64>().ok()? * factor;
        duration = rest;
    }
    Some(seconds)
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
