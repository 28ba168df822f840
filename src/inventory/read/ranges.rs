//! A host entry such as `node[01:20].example:2222`.

use std::net::Ipv6Addr;

use crate::diagnostic::Diagnostic;
use crate::inventory::limits;

/// The names that `entry` stands for, and its port.
pub fn expand(entry: &str) -> Result<(Vec<String>, Option<u16>), Diagnostic> {
    let (pattern, port) = split_port(entry)?;
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((head, tail)) = rest.split_once('[') {
        let (bounds, tail) = tail.split_once(']').ok_or_else(|| bad_range(entry))?;
        let steps = steps(bounds, entry)?;
        if names.len().saturating_mul(steps.len()) > limits::HOSTS || entry.len() > LONGEST_ENTRY {
            return Err(too_many(entry));
        }
        names = names.iter().flat_map(|name| steps.iter().map(move |step| format!("{name}{head}{step}"))).collect();
        rest = tail;
    }
    names.iter_mut().for_each(|name| name.push_str(rest));
    Ok((names, port))
}

const LONGEST_ENTRY: usize = 300;

fn split_port(entry: &str) -> Result<(&str, Option<u16>), Diagnostic> {
    let Some((host, port)) = entry.rsplit_once(':') else { return Ok((entry, None)) };
    if port.is_empty() || !port.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok((entry, None));
    }
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let host = match bracketed {
        Some(inner) if inner.parse::<Ipv6Addr>().is_ok() || !inner.contains(':') => inner,
        // Any other colon outside a range makes it a bare IPv6 address.
        _ if host.split(['[', ']']).step_by(2).any(|part| part.contains(':')) => return Ok((entry, None)),
        _ => host,
    };
    match port.parse() {
        Ok(port) => Ok((host, Some(port))),
        Err(_) => Err(Diagnostic::new(format!("`{entry}` has no valid port")).hint("write a port from 1 to 65535")),
    }
}

fn steps(bounds: &str, entry: &str) -> Result<Vec<String>, Diagnostic> {
    const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    let (first, last, stride) = match bounds.split(':').collect::<Vec<_>>()[..] {
        [first, last] => (first, last, Some(1)),
        [first, last, stride] => (first, last, stride.parse::<usize>().ok().filter(|stride| *stride > 0)),
        _ => return Err(bad_range(entry)),
    };
    let stride = stride.ok_or_else(|| bad_range(entry))?;
    let letter = |bound: &str| LETTERS.find(bound).filter(|_| bound.len() == 1);
    if let (Some(first), Some(last)) = (letter(first), letter(last)) {
        let letters = LETTERS.get(first..=last).filter(|_| first <= last).ok_or_else(|| bad_range(entry))?;
        return Ok(letters.chars().step_by(stride).map(String::from).collect());
    }
    let first = if first.is_empty() { "0" } else { first };
    let width = if first.starts_with('0') && first.len() > 1 { first.len() } else { 0 };
    match (first.parse::<usize>(), last.parse::<usize>()) {
        (Ok(from), Ok(to)) if from <= to && (width == 0 || width == last.len()) && width < LONGEST_ENTRY => {
            if (to - from) / stride >= limits::HOSTS {
                return Err(too_many(entry));
            }
            Ok((from..=to).step_by(stride).map(|number| format!("{number:0width$}")).collect())
        }
        _ => Err(bad_range(entry)),
    }
}

fn bad_range(entry: &str) -> Diagnostic {
    Diagnostic::new(format!("`{entry}` is not a valid host range"))
        .hint("write a rising range such as node[1:3], node[01:10], node[a:c] or node[1:9:2]")
}

fn too_many(entry: &str) -> Diagnostic {
    Diagnostic::new(format!("`{entry}` passes the limit of {} hosts", limits::HOSTS)).hint("narrow the range")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_and_ports_are_told_apart() {
        let check = |entry, names: &[&str], port| {
            assert_eq!(expand(entry).unwrap(), (names.iter().map(|name| name.to_string()).collect(), port));
        };
        check("n[08:10]:22", &["n08", "n09", "n10"], Some(22));
        check("[a:b]-[1:5:4].x", &["a-1.x", "a-5.x", "b-1.x", "b-5.x"], None);
        check("2001:db8::1", &["2001:db8::1"], None);
        check("[2001:db8::1]:22", &["2001:db8::1"], Some(22));
        for bad in ["n[3:1]", "n[1]", "n[1:", "n[01:100]", "n[1:3:0]", "n[a:3]", "n:99999", "n[0:999][0:999]"] {
            assert!(expand(bad).is_err(), "{bad}");
        }
    }
}
