//! Reads an `ssh` command line, as in `ansible_ssh_common_args`.

use super::error::Error;

/// An ssh_config keyword in lower case, and its value.
pub type Setting = (String, String);

#[derive(Debug, Default)]
pub struct Arguments {
    /// `-F`.
    pub config_file: Option<String>,
    /// In order: as in ssh_config, the first value of a keyword counts.
    pub settings: Vec<Setting>,
}

const FLAGS: &str = "46AaCfGgKkMNnqsTtvXxYy";
const FLAGS_WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpRSWw";

impl Arguments {
    pub fn parse(words: &[String]) -> Result<Self, Error> {
        let mut arguments = Self::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let bad = |why: &str| {
                Error::unsupported(format!("the SSH argument `{word}` {why}"))
                    .hint("check ansible_ssh_common_args, and quote a value that has spaces")
            };
            let mut flags = word.strip_prefix('-').ok_or_else(|| bad("is not an option"))?.chars();
            while let Some(flag) = flags.next() {
                if FLAGS_WITH_VALUE.contains(flag) {
                    let attached = Some(flags.as_str()).filter(|value| !value.is_empty());
                    let value = attached.or_else(|| words.next().map(String::as_str));
                    arguments.add(flag, value.ok_or_else(|| bad("needs a value"))?);
                    break;
                }
                if !FLAGS.contains(flag) {
                    return Err(bad("is not an option of ssh"));
                }
                arguments.add(flag, "");
            }
        }
        Ok(arguments)
    }

    pub fn sets(&self, keyword: &str) -> bool {
        self.settings.iter().any(|(known, _)| known == keyword)
    }

    fn add(&mut self, flag: char, value: &str) {
        let (keyword, value) = match flag {
            'F' => return self.config_file = Some(value.to_owned()),
            'o' => return self.settings.extend(setting(value)),
            '4' => ("addressfamily", "inet"),
            '6' => ("addressfamily", "inet6"),
            'B' => ("bindinterface", value),
            'b' => ("bindaddress", value),
            'I' => ("pkcs11provider", value),
            'i' => ("identityfile", value),
            'J' => ("proxyjump", value),
            'l' => ("user", value),
            'p' => ("port", value),
            _ => return,
        };
        self.settings.push((keyword.to_owned(), value.to_owned()));
    }
}

/// Reads `Keyword value` or `Keyword=value`.
pub fn setting(line: &str) -> Option<Setting> {
    let (keyword, rest) = line.trim().split_once(|c: char| c == '=' || c.is_whitespace())?;
    let value = rest.trim_start().trim_start_matches('=').trim_start();
    let keyword = keyword.to_ascii_lowercase();
    let value = match keyword.as_str() {
        "proxycommand" => value.to_owned(),
        _ => shlex::split(value).map_or_else(|| value.to_owned(), |words| words.join(" ")),
    };
    Some((keyword, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Arguments, Error> {
        Arguments::parse(&shlex::split(line).unwrap())
    }

    #[test]
    fn options_are_read_in_every_spelling() {
        let arguments = parse(r#"-C -qp2222 -oUser=ops -o 'IdentityFile "a b"' -F conf -o ProxyCommand='nc "%h" 22'"#);
        let arguments = arguments.unwrap();
        let settings: Vec<_> = arguments.settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
        assert_eq!(settings, ["port=2222", "user=ops", "identityfile=a b", r#"proxycommand=nc "%h" 22"#]);
        assert_eq!(arguments.config_file.as_deref(), Some("conf"));
    }

    #[test]
    fn a_stray_word_is_not_taken_for_the_destination() {
        for (line, named) in [("-o ProxyCommand=ssh jump", "`jump`"), ("-o", "needs a value"), ("--port", "`--port`")] {
            assert!(parse(line).unwrap_err().to_string().contains(named), "{line}");
        }
    }

    #[test]
    fn fuzzed_arguments() {
        crate::fuzz::text(&[r#"-C -qp2222 -oUser=ops -o 'IdentityFile "a b"' -J me@[::1]:22 -i key -l ops"#], |line| {
            shlex::split(line).is_some_and(|words| Arguments::parse(&words).is_ok())
        });
    }
}
