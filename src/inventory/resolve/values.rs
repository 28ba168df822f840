//! The forms that single values may take. Each error says what to write instead.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use regex::Regex;
use url::Url;

use crate::inventory::jinja;
use crate::spec::https_url;
use crate::version::Version;

pub type Parsed<T> = Result<T, String>;

fn check(text: &str, valid: bool, hint: &str) -> Parsed<String> {
    if valid { Ok(text.to_owned()) } else { Err(hint.to_owned()) }
}

/// Whether `text` is letters, digits and `punctuation`, and could not be taken for an option.
pub fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

pub fn word(punctuation: &'static str) -> impl Fn(&str) -> Parsed<String> {
    move |text| check(text, is_word(text, punctuation), &format!("use only letters, digits and `{punctuation}`"))
}

pub fn line(text: &str) -> Parsed<String> {
    check(
        text,
        !text.contains(|c: char| c.is_control() && c != '\t'),
        "write it on one line, with no control character",
    )
}

pub fn script(text: &str) -> Parsed<String> {
    check(text, !text.contains('\0'), "remove the NUL character")
}

pub fn boolean(text: &str) -> Parsed<bool> {
    jinja::boolean(text).ok_or_else(|| "write true or false".to_owned())
}

/// It reaches `ssh` and a `ProxyCommand`'s shell as `%r`.
pub fn ssh_user(text: &str) -> Parsed<String> {
    word("._-@\\+:")(text)
}

pub fn one_of(choices: &'static [&'static str]) -> impl Fn(&str) -> Parsed<String> {
    move |text| {
        let text = text.to_ascii_lowercase();
        check(&text, choices.contains(&text.as_str()), &format!("write one of: {}", choices.join(", ")))
    }
}

/// Jinja's division gives `4.0` for 4.
fn whole(text: &str) -> Option<i64> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

pub fn number<T: TryFrom<i64>>(range: RangeInclusive<i64>) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let number = whole(text).filter(|number| range.contains(number)).and_then(|number| number.try_into().ok());
        number.ok_or_else(|| match range.end() {
            &i64::MAX => format!("write a whole number, {} or more", range.start()),
            end => format!("write a whole number from {} to {end}", range.start()),
        })
    }
}

pub fn count<T: TryFrom<i64>>(text: &str) -> Parsed<T> {
    number(0..=i64::MAX)(text)
}

pub fn port(text: &str) -> Parsed<u16> {
    number(1..=65535)(text)
}

pub fn retention(text: &str) -> Parsed<Option<usize>> {
    whole(text).map(|count| count.try_into().ok()).ok_or_else(|| "write a whole number; below 0 keeps all".to_owned())
}

pub fn days(least: i64) -> impl Fn(&str) -> Parsed<u32> {
    move |text| {
        let digits = ["days", "day", "d"].iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(text);
        number(least..=365_000)(digits.trim_end()).map_err(|_| format!("write a number of days from {least} to 365000"))
    }
}

/// Every unit is a power of 1024, as in Ansible and systemd.
pub fn size(text: &str) -> Parsed<u64> {
    let hint = || "write a number of bytes, or a size such as 512M or 8G".to_owned();
    let text = text.trim().to_ascii_uppercase();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let power = match unit.trim_start().trim_end_matches('B') {
        "" => 0,
        "K" | "KI" => 1,
        "M" | "MI" => 2,
        "G" | "GI" => 3,
        "T" | "TI" => 4,
        _ => return Err(hint()),
    };
    let bytes = digits.parse::<f64>().map_err(|_| hint())? * 1024_f64.powi(power);
    let exact = bytes < 2_f64.powi(53) && (power > 0 || bytes.fract() == 0.0);
    if exact { Ok(bytes as u64) } else { Err(hint()) }
}

pub fn memory(text: &str) -> Parsed<String> {
    let percentage = text.strip_suffix('%').and_then(whole).is_some_and(|share| (1..=100).contains(&share));
    if percentage || text == "infinity" {
        return Ok(text.to_owned());
    }
    let bytes = size(text).ok().filter(|bytes| *bytes >= 1 << 20);
    bytes.map(|bytes| bytes.to_string()).ok_or_else(|| "write a size such as 4G, a percentage, or infinity".to_owned())
}

fn matches(pattern: &str, text: &str) -> bool {
    Regex::new(&format!("^(?:{pattern})$")).is_ok_and(|regex| regex.is_match(text))
}

pub fn duration(text: &str) -> Parsed<String> {
    let is_amount = |amount: &str| amount.starts_with(|c: char| c.is_ascii_digit()) && amount.parse::<f64>().is_ok();
    let amounts = ["ns", "us", "ms", "s", "m", "h"].iter().fold(text.to_owned(), |text, unit| text.replace(unit, "|"));
    let valid = amounts.strip_suffix('|').is_some_and(|amounts| amounts.split('|').all(is_amount));
    check(text, valid || text == "0", "write a duration such as 5s, 30m or 1h30m")
}

pub fn hours_or_duration(text: &str) -> Parsed<String> {
    let hours = count::<u64>(text).map(|hours| hours.to_string());
    hours.or_else(|_| duration(text)).map_err(|_| "write a number of hours, or a duration such as 30m".to_owned())
}

pub fn version(text: &str) -> Parsed<Version> {
    let version: Version = text.parse().map_err(|_| format!("write all three parts, such as {}", Version::DEFAULT))?;
    if version < Version::OLDEST_SUPPORTED || version.major != 3 {
        return Err(format!("etcdform runs etcd 3, from {} on", Version::OLDEST_SUPPORTED));
    }
    Ok(version)
}

fn unbracket(text: &str) -> &str {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text)
}

pub fn ip(text: &str) -> Parsed<IpAddr> {
    unbracket(text).parse().map_err(|_| match text.parse::<ipnet::IpNet>() {
        Ok(_) => "write a single IP address, not a network or a prefix length".to_owned(),
        Err(_) => "write an IP address, such as 192.0.2.1 or 2001:db8::1".to_owned(),
    })
}

/// An address at which one particular host can be found.
pub fn own_ip(text: &str) -> Parsed<IpAddr> {
    ip(text).and_then(|ip| match ip.is_unspecified() || ip.is_multicast() {
        true => Err("write one of the host's own addresses".to_owned()),
        false => Ok(ip),
    })
}

pub fn is_dns_name(text: &str) -> bool {
    let is_label = |label: &str| is_word(label, "-_") && label.len() <= 63;
    let is_numeric = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    text.len() <= 253 && text.split('.').all(is_label) && !text.rsplit('.').next().is_some_and(is_numeric)
}

pub fn ip_or_name(text: &str) -> Parsed<String> {
    if ip(text).is_ok() {
        return own_ip(text).map(|ip| ip.to_string());
    }
    let name = text.strip_suffix('.').unwrap_or(text);
    check(name, is_dns_name(name), "write a single IP address or a DNS name, with no scheme, port or prefix length")
}

pub fn certificate_name(text: &str) -> Parsed<String> {
    let valid = ip(text).is_ok() || is_dns_name(text.strip_prefix("*.").unwrap_or(text));
    check(text, valid, "write a DNS name, such as etcd.example.com or *.example.com")
}

pub fn host_and_port(text: &str) -> Parsed<(String, u16)> {
    let parts = text.rsplit_once(':').filter(|(host, _)| host.starts_with('[') || !host.contains(':'));
    let parts = parts.and_then(|(host, number)| Some((ip_or_name(host).ok()?, port(number).ok()?)));
    parts.ok_or_else(|| "write HOST:PORT, with an IPv6 address in brackets".to_owned())
}

pub fn member_url(text: &str) -> Parsed<String> {
    let rest = text.strip_prefix("https://").and_then(|rest| host_and_port(rest.trim_end_matches('/')).ok());
    rest.map(|(host, port)| https_url(&host, port))
        .ok_or_else(|| "write https://HOST:PORT, with an IPv6 address in brackets".to_owned())
}

/// With its port.
pub fn listen_url(text: &str) -> Parsed<(String, u16)> {
    let text = text.trim_end_matches('/');
    let listener =
        text.strip_prefix("http://").or(text.strip_prefix("https://")).and_then(|rest| rest.rsplit_once(':'));
    listener
        .filter(|(host, _)| host.starts_with('[') == host.contains(':'))
        .filter(|(host, _)| ip(host).is_ok() || is_dns_name(host))
        .and_then(|(_, number)| Some((text.to_owned(), port(number).ok()?)))
        .ok_or_else(|| "write a URL such as http://0.0.0.0:2381".to_owned())
}

pub fn url(schemes: &'static [&'static str]) -> impl Fn(&str) -> Parsed<Url> {
    move |text| {
        let url = line(text).ok().and_then(|text| Url::parse(&text).ok()).filter(|url| schemes.contains(&url.scheme()));
        url.ok_or_else(|| format!("write a URL that starts with {}://", schemes.join(":// or ")))
    }
}

pub fn sha256(text: &str) -> Parsed<String> {
    let text = text.to_ascii_lowercase();
    let digits = text.strip_prefix("sha256:").unwrap_or(&text);
    let valid = digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    check(digits, valid, "write the archive's SHA-256 as 64 hex digits, with or without `sha256:`")
}

/// A folder on a host.
pub fn path(text: &str) -> Parsed<String> {
    if text.contains(" #") {
        return Err("put the comment on a line of its own".to_owned());
    }
    let parts: Vec<&str> = text.split('/').filter(|part| !["", "."].contains(part)).collect();
    let valid =
        text.starts_with('/') && !parts.is_empty() && !parts.contains(&"..") && !text.contains(char::is_control);
    check(&format!("/{}", parts.join("/")), valid, "write an absolute path below /, on one line and with no `..`")
}

/// A folder that etcdform gives an owner and a mode, and may move aside.
pub fn own_folder(text: &str) -> Parsed<String> {
    const SHARED: &str = "/bin /boot /dev /etc /etc/kubernetes /etc/pki /etc/ssl /etc/ssl/certs /etc/ssl/private /home /lib \
        /lib64 /media /mnt /opt /proc /root /run /sbin /srv /sys /tmp /usr /usr/bin /usr/lib /usr/local /var /var/lib \
        /var/lib/etcdform /var/log /var/tmp";
    let path = path(text)?;
    check(
        &path,
        !SHARED.split(' ').any(|shared| shared == path),
        &format!("give etcd a directory of its own, such as {path}/etcd"),
    )
}

pub fn account(text: &str) -> Parsed<String> {
    let valid = is_word(text, "._-") && text.len() <= 32 && !text.starts_with('.');
    check(text, valid, "write a user or group name of up to 32 letters, digits and `._-`")
}

/// The shape of a systemd calendar expression. The host's systemd has the last word.
pub fn calendar(text: &str) -> Parsed<String> {
    const SHORTHAND: &str = "minutely|hourly|daily|weekly|monthly|quarterly|semiannually|yearly|annually";
    const DAY: &str = "(mon|tue|wed|thu|fri|sat|sun)[a-z]*";
    const FIELD: &str = r"[0-9*][0-9*.,/]*";
    let moment = format!("{FIELD}[-~]{FIELD}([-~]{FIELD})?( +{FIELD}(:{FIELD}){{1,2}})?|{FIELD}(:{FIELD}){{1,2}}");
    let days = format!(r"{DAY}((,|\.\.|-){DAY})*,?");
    let pattern = format!("({SHORTHAND}|{days}|({days} +)?({moment}))( +[a-z][a-z0-9_+/-]*)?");
    let hint = "write a systemd calendar expression, such as hourly, daily or `*-*-* 02:30`, not a cron line";
    check(text, matches(&pattern, &text.to_ascii_lowercase()), hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024() {
        for (text, bytes) in
            [("8G", 8 << 30), ("8 GiB", 8 << 30), ("1.5m", 3 << 19), ("2147483648", 1 << 31), ("4.0", 4)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for bad in ["", "G", "-1", "8X", "1.5", "1,5G", "99999999999T", "1e9"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn paths_are_absolute_and_tidy() {
        assert_eq!(path("//data/./etcd/").unwrap(), "/data/etcd");
        for bad in ["data", "/", "/a/../b", "/a\nb", "~/etcd"] {
            assert!(path(bad).is_err(), "{bad}");
        }
        assert!(own_folder("/var/lib/").is_err());
    }

    #[test]
    fn schedules_are_calendar_expressions() {
        for good in
            ["hourly", "daily UTC", "*:0/15", "Mon..Fri 02:30", "*-*-* *:*:0/5", "Sat *-*-1..7 4:00 Europe/Oslo"]
        {
            assert!(calendar(good).is_ok(), "{good}");
        }
        for bad in ["0 * * * *", "@daily", "every hour", "hourly\nExecStart=/bin/x", "5m", "%h"] {
            assert!(calendar(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn durations_are_those_that_etcd_reads() {
        assert!(["5s", "1h30m", "1.5h", "250ms", "0"].iter().all(|good| duration(good).is_ok()));
        assert!(["5", "1d", "s", "5 s", "-5s", "5s5", "5ss"].iter().all(|bad| duration(bad).is_err()));
    }
}
