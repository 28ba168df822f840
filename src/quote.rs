//! The one place where text becomes a word of a shell script, an env file or a unit.

fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:,=@+".contains(c))
}

pub fn shell(text: &str) -> String {
    if is_plain(text) && !text.contains('=') { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn shell_words(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    words.into_iter().map(|word| shell(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// A value that systemd and a shell read alike.
pub fn env_value(text: &str) -> String {
    if is_plain(text) { text.to_owned() } else { double_quoted(text, &['\\', '"', '$', '`']) }
}

/// A word of a unit setting, or the program of a command line.
pub fn unit_word(text: &str) -> String {
    if is_plain(text) { text.to_owned() } else { double_quoted(&text.replace('%', "%%"), &['\\', '"']) }
}

/// An argument of a unit's command line, where systemd also expands `$`.
pub fn unit_argument(text: &str) -> String {
    unit_word(&text.replace('$', "$$"))
}

fn double_quoted(text: &str, special: &[char]) -> String {
    let escaped = text.chars().flat_map(|c| special.contains(&c).then_some('\\').into_iter().chain([c]));
    format!("\"{}\"", escaped.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::env_file;

    const AWKWARD: [&str; 8] = ["", "a b", "it's", "\"$HOME\"", "`id`;#", "50% \\n", "a=b", " é* "];

    fn printed_by_sh(script: &str) -> String {
        String::from_utf8(std::process::Command::new("sh").args(["-c", script]).output().unwrap().stdout).unwrap()
    }

    #[test]
    fn text_reaches_a_shell_and_an_env_file_unchanged() {
        for text in AWKWARD {
            assert_eq!(printed_by_sh(&format!("printf %s {}", shell(text))), text);
            assert_eq!(printed_by_sh(&format!("X={}\nprintf %s \"$X\"", env_value(text))), text);
            assert_eq!(env_file::parse(&format!("X={}\n", env_value(text)))["X"], text);
        }
    }

    #[test]
    fn systemd_expands_nothing_in_a_quoted_argument() {
        assert_eq!(unit_argument("/a b/%i/$X/\"q\""), r#""/a b/%%i/$$X/\"q\"""#);
    }
}
