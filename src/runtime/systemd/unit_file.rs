//! Reads the syntax of units, drop-ins and systemd's own settings.

/// The settings of one section in order, with continued lines joined.
pub fn settings(text: &str, section: &str) -> Vec<(String, String)> {
    let (mut found, mut is_inside, mut line) = (Vec::new(), false, String::new());
    let parts = text.trim_start_matches('\u{feff}').lines().map(str::trim).chain([""]);
    for part in parts.filter(|part| !part.starts_with(['#', ';'])) {
        if let Some(continued) = part.strip_suffix('\\') {
            line = format!("{line}{continued} ");
            continue;
        }
        let whole = std::mem::take(&mut line) + part;
        if let Some(name) = whole.strip_prefix('[') {
            is_inside = name.strip_suffix(']') == Some(section);
        } else if let Some((key, value)) = whole.split_once('=').filter(|_| is_inside) {
            found.push((key.trim().to_owned(), value.trim().to_owned()));
        }
    }
    found
}

/// systemd quotes much as a shell does, but `#` starts no comment.
pub fn words(value: &str) -> Vec<String> {
    const HASH: &str = "\u{0}";
    let split = shlex::split(&value.replace('#', HASH));
    let split = split.unwrap_or_else(|| value.split_whitespace().map(str::to_owned).collect());
    split.into_iter().map(|word| word.replace(HASH, "#")).collect()
}

/// The `NAME=VALUE` words of a setting such as `Environment`.
pub fn assignments(value: &str) -> impl Iterator<Item = (String, String)> {
    words(value).into_iter().filter_map(|word| word.split_once('=').map(|(name, value)| (name.into(), value.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: &str = "[Unit]\nA=0\n[Service]\r\n  A = 1 \\\n# aside\n 2\n;B=3\nEnvironment=\"X=a b\" Y=#c junk\nC=\\";

    #[test]
    fn lines_continue_past_comments_and_other_sections_are_left_out() {
        let read = settings(UNIT, "Service");
        assert_eq!((read.len(), words(&read[0].1)), (3, vec!["1".to_owned(), "2".to_owned()]));
        assert_eq!(
            assignments(&read[1].1).collect::<Vec<_>>(),
            [("X".into(), "a b".into()), ("Y".into(), "#c".into())]
        );
    }

    #[test]
    fn fuzzed_units() {
        crate::fuzz::text(&[UNIT], |text| settings(text, "Service").iter().any(|(_, v)| assignments(v).count() > 0));
    }
}
