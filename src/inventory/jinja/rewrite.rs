//! Turns Ansible's dialect of Jinja into minijinja's.
//!
//! - A backslash in a string inside `{{ }}` stands for itself.
//! - `a.b | default(1)` and `a.b is defined` allow `a` to be undefined too.
//! - Filters, tests and lookups may carry their collection's name.
//!
//! It also adds the limits that minijinja's fuel does not cover.

use std::sync::LazyLock;

use minijinja::Error;
use regex::Regex;

use super::language::invalid;
use crate::inventory::limits;

/// A filter that turns an undefined value into an empty mapping.
pub const OR_EMPTY: &str = "__or_empty";

/// A filter that refuses a value that has grown too large or too deep.
pub const BOUNDED: &str = "__bounded";

const COLLECTIONS: [&str; 3] = ["ansible.builtin.", "ansible.utils.", "ansible.netcommon."];

/// The inside of `source`, if it is one `{{ }}` and nothing else.
pub fn sole_expression(source: &str) -> Option<&str> {
    let inside = source.strip_prefix("{{")?;
    let (code, rest) = inside.split_at(code_length(inside, "}}")?);
    let code = code.strip_prefix('-').unwrap_or(code);
    (rest == "}}").then(|| code.strip_suffix('-').unwrap_or(code))
}

pub fn template(source: &str) -> Result<String, Error> {
    static RAW_END: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\{%[-+]?\s*endraw").ok());
    let mut output = String::new();
    let mut rest = source;
    while let Some(start) =
        rest.match_indices('{').map(|(at, _)| at).find(|at| rest[at + 1..].starts_with(['{', '%', '#']))
    {
        let (before, inside) = rest.split_at(start + 2);
        let length = match before.chars().next_back() {
            Some('{') => code_length(inside, "}}"),
            Some('%') => code_length(inside, "%}"),
            _ => inside.find("#}"),
        };
        let Some(length) = length else { break };
        let (tag, after) = inside.split_at(length);
        output.push_str(before);
        output.push_str(&match before.chars().next_back() {
            Some('{') => code(tag, true)?,
            Some('%') => bound_assignment(code(tag, false)?),
            _ => tag.to_owned(),
        });
        let raw = before.ends_with('%') && tag.trim_matches(['-', '+', ' ']) == "raw";
        let raw_end = RAW_END.as_ref().filter(|_| raw).and_then(|end| end.find(after));
        let (verbatim, next) = after.split_at(raw_end.map_or(0, |end| end.start()));
        output.push_str(verbatim);
        rest = next;
    }
    Ok(output + rest)
}

/// Repeated assignment can double a value at almost no cost in fuel.
fn bound_assignment(statement: String) -> String {
    static SET: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"(?s)^([-+]?\s*set\s[^=|]+=)(.*?)([-+]?)$").ok());
    match SET.as_ref().and_then(|set| set.captures(&statement)).map(|parts| parts.extract()) {
        Some((_, [target, value, trim])) => format!("{target} ({value})|{BOUNDED} {trim}"),
        None => statement,
    }
}

/// Rewrites what is inside one tag.
pub fn code(source: &str, literal_backslashes: bool) -> Result<String, Error> {
    static GUARD: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"^\s*(\|\s*(default|d)\b|is\s+(not\s+)?(un)?defined\b)").ok());
    let source = COLLECTIONS.iter().fold(source.to_owned(), |source, prefix| source.replace(prefix, ""));
    let mut output = String::new();
    // The positions of the `.` and `[` that get the filter put before them.
    let mut guarded = std::collections::HashSet::new();
    let (mut at, mut operators) = (0, 0);
    while let Some(rest) = source.get(at..).filter(|rest| !rest.is_empty()) {
        let token = &rest[..token_length(rest)];
        operators += usize::from(is_operator(token));
        if operators > limits::TAG_OPERATORS {
            return Err(invalid(format!("an expression passes the limit of {} operators", limits::TAG_OPERATORS)));
        }
        if guarded.remove(&at) {
            output.extend(["|", OR_EMPTY, ")"]);
        } else if token.starts_with(is_name) && !output.trim_end().ends_with(['.', '|']) {
            let (links, end) = chain(rest, token.len());
            if GUARD.as_ref().is_some_and(|guard| guard.is_match(&rest[end..])) {
                output.push_str(&"(".repeat(links.len()));
                guarded.extend(links.into_iter().map(|link| at + link));
            }
        }
        if literal_backslashes && token.starts_with(['"', '\'']) {
            let quote = &token[..1];
            let doubled = token.replace('\\', r"\\");
            let escapes_quote = token.strip_suffix(quote).is_some_and(|open| open.contains(&format!("\\{quote}")));
            output.push_str(if escapes_quote { token } else { &doubled });
        } else {
            output.push_str(token);
        }
        at += token.len();
    }
    Ok(output)
}

fn is_operator(token: &str) -> bool {
    token.starts_with(|c| "+-*/%~|.([{<>=".contains(c)) || ["and", "or", "not", "if", "in", "is"].contains(&token)
}

fn is_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Of the string, name or single character that `text` starts with.
fn token_length(text: &str) -> usize {
    let mut chars = text.char_indices();
    match chars.next() {
        Some((_, quote @ ('"' | '\''))) => {
            while let Some((at, c)) = chars.next() {
                if c == quote {
                    return at + 1;
                } else if c == '\\' {
                    chars.next();
                }
            }
            text.len()
        }
        Some((_, c)) if is_name(c) => text.find(|c| !is_name(c)).unwrap_or(text.len()),
        other => other.map_or(0, |(_, c)| c.len_utf8()),
    }
}

/// How far it is to a `closing` that is outside strings and brackets.
fn code_length(text: &str, closing: &str) -> Option<usize> {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        let rest = text.get(at..).filter(|rest| !rest.is_empty())?;
        if depth == 0 && rest.starts_with(closing) {
            return Some(at);
        } else if rest.starts_with(['(', '[', '{']) {
            depth += 1;
        } else if rest.starts_with([')', ']', '}']) {
            depth = depth.saturating_sub(1);
        }
        at += token_length(rest);
        if depth > limits::NESTING {
            return None;
        }
    }
}

/// Where each `.name` and `[key]` after the name that ends at `at` starts, and where the last one ends.
fn chain(text: &str, mut at: usize) -> (Vec<usize>, usize) {
    let mut links = Vec::new();
    loop {
        let rest = &text[at..];
        let length = match (rest.strip_prefix('.'), rest.strip_prefix('[')) {
            (Some(name), _) if name.starts_with(is_name) && !text.starts_with(|c: char| c.is_ascii_digit()) => {
                Some(token_length(name) + 1)
            }
            (_, Some(key)) => code_length(key, "]").map(|length| length + 2),
            _ => None,
        };
        let Some(length) = length else { return (links, at) };
        links.push(at);
        at += length;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_expression_is_recognised() {
        assert_eq!(sole_expression("{{- {'a': {'b': '}}'}} -}}"), Some(" {'a': {'b': '}}'}} "));
        for source in ["{{ a }}{{ b }}", "x{{ a }}", "{{ a }} ", "{{ a", "{{ 'a }}"] {
            assert_eq!(sole_expression(source), None, "{source}");
        }
    }

    #[test]
    fn only_code_is_rewritten() {
        assert_eq!(
            template(r"ü\ a.b|d {{ a.b[c.d|d(1.5)] is defined }}{% raw %}{{ '\d' }}{% endraw %}{{ '\d' }}").unwrap(),
            r"ü\ a.b|d {{ ((a|__or_empty).b|__or_empty)[(c|__or_empty).d|d(1.5)] is defined }}{% raw %}{{ '\d' }}{% endraw %}{{ '\\d' }}"
        );
    }
}
