//! A time as a person writes it on the command line. Without an offset it is in UTC.

use std::fmt;
use std::str::FromStr;

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo};

use crate::units::{DAY, Timestamp};

#[derive(Clone, Debug)]
pub struct Moment {
    words: String,
    meaning: Meaning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Meaning {
    Fixed(Timestamp),
    SecondsAgo(i64),
    /// Negative for yesterday.
    SinceMidnight(i64),
}

impl Moment {
    pub fn time(&self, now: Timestamp) -> Timestamp {
        match self.meaning {
            Meaning::Fixed(time) => time,
            Meaning::SecondsAgo(seconds) => now.saturating_sub(seconds).max(0),
            Meaning::SinceMidnight(seconds) => now - now.rem_euclid(DAY) + seconds,
        }
    }
}

/// `2h` is `120m`.
impl PartialEq for Moment {
    fn eq(&self, other: &Self) -> bool {
        self.meaning == other.meaning
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words)
    }
}

impl FromStr for Moment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let words = text.trim();
        let meaning = named(&words.to_lowercase()).or_else(|| span(words)).or_else(|| fixed(words));
        meaning
            .map(|meaning| Self { words: words.to_owned(), meaning })
            .ok_or("give a span such as 10m, 2h or 1d, `yesterday`, or a time in UTC such as \"2026-01-31 08:00\"")
    }
}

fn named(words: &str) -> Option<Meaning> {
    let (midnight, clock) = match words.split_once(' ').unwrap_or((words, "")) {
        ("now", "") => return Some(Meaning::SecondsAgo(0)),
        ("yesterday", "") => return Some(Meaning::SecondsAgo(DAY)),
        ("today", "") => return Some(Meaning::SinceMidnight(0)),
        ("yesterday", clock) => (-DAY, clock),
        ("today", clock) => (0, clock),
        _ => return None,
    };
    // The parser would drop an offset without a word.
    let clock: Time = Some(clock.trim()).filter(|clock| !clock.contains(['+', '-', '[']))?.parse().ok()?;
    Some(Meaning::SinceMidnight(midnight + clock.duration_since(Time::midnight()).as_secs()))
}

fn span(words: &str) -> Option<Meaning> {
    // The parser would take 14:30:00 for fourteen and a half hours.
    let words = Some(words).filter(|words| !words.contains(':'))?;
    let span: Span = words.trim_end_matches("ago").trim_end().parse().ok()?;
    Some(Meaning::SecondsAgo(span.abs().to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.as_secs()))
}

fn fixed(words: &str) -> Option<Meaning> {
    // The parser would likewise drop the name of a time zone.
    let in_utc = || TimeZone::UTC.to_timestamp(words.parse::<DateTime>().ok().filter(|_| !words.contains('['))?).ok();
    words.parse::<jiff::Timestamp>().ok().or_else(in_utc).map(|time| Meaning::Fixed(time.as_second()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_people_write_it() {
        const EIGHT: Timestamp = 1_769_846_400;
        let time = |text: &str| text.parse::<Moment>().map(|moment| moment.time(EIGHT + 7200));
        for text in [
            "2026-01-31 08:00",
            "2026-01-31T08:00:00Z",
            "2026-01-31T09:00:00+01:00",
            "2026-01-31 08:00:00",
            "20260131T080000Z",
            "today 08:00",
            "120m",
            "2h",
            "-2h",
            "1h60m",
            "2 hours ago",
            "7200s",
        ] {
            assert_eq!(time(text), Ok(EIGHT), "{text}");
        }
        assert_eq!(["yesterday", "1d"].map(time), [Ok(EIGHT + 7200 - DAY); 2]);
        assert_eq!(["2026-01-31", "today"].map(time), [Ok(EIGHT - 8 * 3600); 2]);
        assert_eq!(time("Yesterday 08:00"), Ok(EIGHT - DAY));
        for text in
            ["", "10", "h", "1y", "99999999999999999999d", "2026-02-30", "today 08:00+01", "tomorrow", "14:30:00"]
        {
            assert!(time(text).is_err(), "{text}");
        }
        crate::fuzz::text(&["2 hours ago", "2026-01-31T09:00:00+01:00", "yesterday 08:00"], |text| time(text).is_ok());
    }
}
