//! OpenSSH's patterns: `*`, `?`, and `!` in lists.

pub fn matches(pattern: &str, text: &str) -> bool {
    let (pattern, text) = (pattern.as_bytes(), text.as_bytes());
    let (mut in_pattern, mut in_text) = (0, 0);
    let mut last_star = None;
    while let Some(byte) = text.get(in_text) {
        match (pattern.get(in_pattern), last_star) {
            (Some(b'*'), _) => {
                in_pattern += 1;
                last_star = Some((in_pattern, in_text));
            }
            (Some(wanted), _) if wanted == byte || *wanted == b'?' => {
                (in_pattern, in_text) = (in_pattern + 1, in_text + 1);
            }
            (_, Some((after_star, swallowed))) => {
                (in_pattern, in_text) = (after_star, swallowed + 1);
                last_star = Some((in_pattern, in_text));
            }
            (_, None) => return false,
        }
    }
    pattern.iter().skip(in_pattern).all(|byte| *byte == b'*')
}

/// True when some pattern matches and no negated one does.
pub fn list_matches<'a>(patterns: impl IntoIterator<Item = &'a str>, text: &str) -> bool {
    let mut found = false;
    for pattern in patterns {
        match pattern.strip_prefix('!') {
            Some(negated) if matches(negated, text) => return false,
            Some(_) => {}
            None => found |= matches(pattern, text),
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_whole_names() {
        for (pattern, text) in [("*", ""), ("*.example", "a.b.example"), ("10.0.?.*", "10.0.1.20"), ("a*b*c", "abbcbc")]
        {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("10.0.0.1", "10.0.0.11"), ("*.example", "example"), ("?", ""), ("a*b", "abc")] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn a_negation_wins_and_never_matches_alone() {
        assert!(list_matches(["cp*", "!cp2"], "cp1"));
        assert!(!list_matches(["cp*", "!cp2"], "cp2"));
        assert!(!list_matches(["!cp2"], "cp1"));
    }
}
