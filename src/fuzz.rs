//! Feeds a parser seeded mutations of good input. `ETCDFORM_FUZZ_ROUNDS` sets how many.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// What parsers tend to trip over: delimiters, wide characters, and numbers at the edge of their types.
const FRAGMENTS: &str = "{{ }} {% %} {# [ ] { } ( ) : , - ' \" \\ \n \r \t \0 # = * & ! | > < . / @ % ~ ? ; é 😀 \u{feff} \
    0 -1 1e999 65536 4294967296 9223372036854775807 -9223372036854775808 18446744073709551616 null <<: !!str !vault";

/// `accepts` must take every sample, turn some mutation down, and never panic.
pub fn bytes(samples: &[&[u8]], mut accepts: impl FnMut(&[u8]) -> bool) {
    let rounds = std::env::var("ETCDFORM_FUZZ_ROUNDS").map_or(1000, |rounds| rounds.parse().unwrap());
    let fragments: Vec<&str> = FRAGMENTS.split(' ').chain([" "]).collect();
    let (mut chance, mut refused) = (Rng::with_seed(8), 0);
    samples.iter().for_each(|sample| assert!(accepts(sample), "refused {}", sample.escape_ascii()));
    for sample in samples.iter().cycle().take(rounds) {
        let mut input = sample.to_vec();
        (0..chance.u8(1..=4)).for_each(|_| mutate(&mut input, &fragments, &mut chance));
        let accepted = catch_unwind(AssertUnwindSafe(|| accepts(&input)));
        refused += usize::from(!accepted.unwrap_or_else(|_| panic!("panicked on {}", input.escape_ascii())));
    }
    assert!(refused > 0, "every mutation was accepted");
}

pub fn text(samples: &[&str], mut accepts: impl FnMut(&str) -> bool) {
    let samples: Vec<&[u8]> = samples.iter().map(|sample| sample.as_bytes()).collect();
    bytes(&samples, |input| accepts(&String::from_utf8_lossy(input)));
}

fn mutate(input: &mut Vec<u8>, fragments: &[&str], chance: &mut Rng) {
    let start = chance.usize(..=input.len());
    let span = start..input.len().min(start + chance.usize(1..=12));
    let fragment = fragments[chance.usize(..fragments.len())].as_bytes();
    let (span, new) = match chance.u8(..7) {
        0 => (span, Vec::new()),
        1 => (start..start, fragment.to_vec()),
        2 => (span, fragment.to_vec()),
        3 => (start..start, input.iter().skip(chance.usize(..=input.len())).take(40).copied().collect()),
        4 => (start..start, fragment.repeat(chance.usize(2..300))),
        // In place, so that the offsets of a binary format still lead somewhere.
        5 => (span.clone(), vec![[0, 1, 0x7f, 0xff][chance.usize(..4)]; span.len()]),
        _ => (start..span.end.min(start + 1), vec![chance.u8(..)]),
    };
    input.splice(span, new);
}
