//! The filters and tests that Ansible adds to Jinja.

use std::cmp::Ordering;
use std::path::PathBuf;
use std::sync::Arc;

use aws_lc_rs::digest;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use indexmap::{IndexMap, IndexSet};
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::{Regex, RegexBuilder};

use super::language::invalid;
use super::objects::{self, Mapping};
use crate::inventory::limits;
use crate::inventory::node::Origin;
use crate::inventory::read::text::expand_home;
use crate::inventory::read::yaml;
use crate::inventory::resolve::values;

type Answer<T = Value> = Result<T, Error>;

pub fn add_to(environment: &mut Environment<'static>) {
    add_logic(environment);
    add_text(environment);
    add_patterns(environment);
    add_collections(environment);
}

/// Ansible's words for true and false.
pub fn boolean(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "y" | "t" | "1" | "1.0" => Some(true),
        "false" | "no" | "off" | "n" | "f" | "0" | "0.0" => Some(false),
        _ => None,
    }
}

pub fn defined(value: &Value) -> Answer<&Value> {
    if value.is_undefined() {
        Err(Error::new(ErrorKind::UndefinedError, "a filter's input is undefined"))
    } else {
        Ok(value)
    }
}

fn add_logic(environment: &mut Environment<'static>) {
    environment.add_filter("bool", |value: String| boolean(&value).unwrap_or(false));
    // minijinja's own takes no keywords.
    for name in ["default", "d"] {
        environment.add_filter(name, |value: Value, rest: Rest<ValueOrKwargs>| -> Answer {
            let rest = rest.into_values();
            let (given, options): (&[Value], Kwargs) = from_args(&rest)?;
            let other = given.first().cloned().or(options.get("default_value")?).unwrap_or_else(|| "".into());
            let if_false = given.get(1).cloned().or(options.get("boolean")?).is_some_and(|flag| flag.is_true());
            options.assert_all_used()?;
            Ok(if value.is_undefined() || if_false && !value.is_true() { other } else { value })
        });
    }
    environment.add_filter("mandatory", |value: Value, _: Option<Value>, _: Kwargs| defined(&value).cloned());
    environment.add_filter("ternary", |value: Value, yes: Value, no: Value, none: Option<Value>| -> Answer {
        Ok(none.filter(|_| value.is_none()).unwrap_or(if defined(&value)?.is_true() { yes } else { no }))
    });
    environment.add_test("truthy", |value: Value| defined(&value).map(Value::is_true));
    environment.add_test("falsy", |value: Value| defined(&value).map(|value| !value.is_true()));
    for name in ["version", "version_compare"] {
        environment.add_test(name, compare_versions);
    }
}

fn compare_versions(value: String, other: String, operator: Option<&str>, options: Kwargs) -> Answer<bool> {
    let parts = |version: &str| -> Vec<Result<u64, String>> {
        let parts = version.trim_start_matches('v').split(['.', '-', '+']);
        parts.map(|part| part.parse().map_err(|_| part.to_owned())).collect()
    };
    let order = parts(&value).cmp(&parts(&other));
    let holds: fn(Ordering) -> bool = match operator.or(options.get("operator")?).unwrap_or("eq") {
        "==" | "=" | "eq" => Ordering::is_eq,
        "!=" | "<>" | "ne" => Ordering::is_ne,
        "<" | "lt" => Ordering::is_lt,
        "<=" | "le" => Ordering::is_le,
        ">" | "gt" => Ordering::is_gt,
        ">=" | "ge" => Ordering::is_ge,
        other => return Err(invalid(format!("`{other}` does not compare versions"))),
    };
    // `version_type` and `strict` would order pre-releases otherwise.
    if options.args().any(|name| name != "operator")
        && [&value, &other].iter().any(|v| parts(v).iter().any(Result::is_err) || v.contains(['-', '+']))
    {
        return Err(invalid("only versions of numbers and dots can be compared with `version_type` or `strict`"));
    }
    Ok(holds(order))
}

fn add_text(environment: &mut Environment<'static>) {
    environment.add_filter("b64encode", |text: String| BASE64.encode(text));
    environment.add_filter("b64decode", |text: String| {
        let bytes = BASE64.decode(text.split_whitespace().collect::<String>()).ok();
        bytes.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(|| invalid("b64decode needs encoded text"))
    });
    environment.add_filter("basename", |path: String| path.rsplit('/').next().unwrap_or_default().to_owned());
    environment.add_filter("dirname", |path: String| match path.rsplit_once('/') {
        Some(("", _)) => "/".to_owned(),
        other => other.map_or("", |(folder, _)| folder).to_owned(),
    });
    environment.add_filter("expanduser", |path: String| expand_home(&path).display().to_string());
    environment.add_filter("path_join", |parts: Vec<String>| PathBuf::from_iter(parts).display().to_string());
    environment.add_filter("quote", |text: String| {
        shlex::try_quote(&text).map(String::from).map_err(|_| invalid("a NUL cannot be quoted"))
    });
    environment.add_filter("urlencode", |text: String| {
        let encoded: String = url::form_urlencoded::byte_serialize(text.as_bytes()).collect();
        encoded.replace('+', "%20").replace("%2F", "/").replace("%7E", "~").replace('*', "%2A")
    });
    environment.add_filter("hash", |text: String, name: Option<&str>| {
        let algorithm = match name.unwrap_or("sha1") {
            "sha1" => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            "sha256" => &digest::SHA256,
            "sha512" => &digest::SHA512,
            other => return Err(invalid(format!("the hash `{other}` is not supported"))),
        };
        Ok(hex::encode(digest::digest(algorithm, text.as_bytes())))
    });
    environment.add_filter("human_to_bytes", |text: String| values::size(&text).map_err(invalid));
    // JSON is also YAML.
    for (name, pretty) in [("to_json", false), ("to_yaml", false), ("to_nice_json", true), ("to_nice_yaml", true)] {
        environment.add_filter(name, move |value: Value, _: Kwargs| -> Answer<String> {
            let json = objects::to_node(&value, &Origin::new(""), 0)?.to_json();
            Ok(if pretty { format!("{json:#}") } else { json.to_string() })
        });
    }
    for name in ["from_json", "from_yaml"] {
        environment.add_filter(name, |value: Value| -> Answer {
            let Some(text) = defined(&value)?.as_str() else { return Ok(value) };
            let node = yaml::parse(text, &Origin::new(""), &mut Vec::new()).map_err(|error| invalid(error.message))?;
            Ok(objects::constant(&node))
        });
    }
}

fn regex(state: &State, pattern: &str, options: &Kwargs) -> Answer<Regex> {
    const COMPILING: u64 = 200;
    state.consume_fuel(COMPILING)?;
    RegexBuilder::new(&pattern.replace(r"\Z", r"\z"))
        .nest_limit(limits::REGEX_NESTING)
        .case_insensitive(options.get::<Option<bool>>("ignorecase")?.unwrap_or(false))
        .multi_line(options.get::<Option<bool>>("multiline")?.unwrap_or(false))
        .build()
        .map_err(|_| invalid(format!("`{pattern}` is not a regular expression without look-around")))
}

/// Python's `\1` and `\g<name>` as the regex crate spells them.
fn replacement(python: &str) -> String {
    let mut output = String::new();
    let mut rest = python;
    while let Some((before, after)) = rest.split_once('\\') {
        output.push_str(&before.replace('$', "$$"));
        let digits = after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
        let group = after.strip_prefix("g<").and_then(|named| named.split_once('>')).unwrap_or(digits);
        rest = match group {
            ("", _) => {
                output.push(if after.starts_with('n') { '\n' } else { '\\' });
                after.strip_prefix(['n', '\\']).unwrap_or(after)
            }
            (group, rest) => {
                output.push_str(&format!("${{{group}}}"));
                rest
            }
        };
    }
    output + &rest.replace('$', "$$")
}

fn add_patterns(environment: &mut Environment<'static>) {
    environment.add_filter("regex_escape", |text: String| regex::escape(&text));
    environment.add_filter(
        "regex_replace",
        |state: &State, text: String, pattern: &str, with: Option<String>, options: Kwargs| -> Answer<String> {
            let (regex, with) = (regex(state, pattern, &options)?, replacement(&with.unwrap_or_default()));
            if regex.find_iter(&text).count().saturating_mul(with.len()) > limits::TEMPLATE_OUTPUT {
                return Err(ErrorKind::OutOfFuel.into());
            }
            Ok(regex.replacen(&text, options.get::<Option<usize>>("count")?.unwrap_or(0), with).into_owned())
        },
    );
    environment.add_filter(
        "regex_search",
        |state: &State, text: String, pattern: &str, rest: Rest<ValueOrKwargs>| -> Answer {
            let rest = rest.into_values();
            let (groups, options): (&[Value], Kwargs) = from_args(&rest)?;
            let Some(found) = regex(state, pattern, &options)?.captures(&text) else { return Ok(Value::from(())) };
            let group = |reference: &str| {
                let mut text = String::new();
                found.expand(&replacement(reference), &mut text);
                Value::from(text)
            };
            Ok(if groups.is_empty() {
                group(r"\0")
            } else {
                groups.iter().map(|name| group(&name.to_string())).collect()
            })
        },
    );
    environment.add_filter("regex_findall", |state: &State, text: String, pattern: &str, options: Kwargs| -> Answer {
        let regex = regex(state, pattern, &options)?;
        let matches = regex.captures_iter(&text).map(|found| {
            let mut groups = found.iter().map(|group| Value::from(group.map_or("", |group| group.as_str())));
            if found.len() > 2 { groups.skip(1).collect() } else { groups.nth(found.len() - 1).unwrap_or_default() }
        });
        Ok(matches.collect())
    });
    for (name, anchor) in [("match", r"\A"), ("search", ""), ("regex", "")] {
        environment.add_test(name, move |state: &State, text: String, pattern: &str, options: Kwargs| {
            regex(state, &format!("{anchor}(?:{pattern})"), &options).map(|regex| regex.is_match(&text))
        });
    }
}

fn set(value: &Value) -> Answer<IndexSet<Value>> {
    Ok(defined(value)?.try_iter()?.collect())
}

fn pairs(value: &Value) -> Answer<IndexMap<Arc<str>, Value>> {
    if defined(value)?.kind() != ValueKind::Map {
        return Err(invalid(format!("a mapping is needed, not {}", value.kind())));
    }
    value.try_iter()?.map(|key| Ok((key.to_string().into(), value.get_item(&key)?))).collect()
}

fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

fn add_collections(environment: &mut Environment<'static>) {
    environment.add_filter("union", |a: Value, b: Value| -> Answer { Ok(set(&a)?.union(&set(&b)?).collect()) });
    environment
        .add_filter("intersect", |a: Value, b: Value| -> Answer { Ok(set(&a)?.intersection(&set(&b)?).collect()) });
    environment
        .add_filter("difference", |a: Value, b: Value| -> Answer { Ok(set(&a)?.difference(&set(&b)?).collect()) });
    // minijinja's own would print an undefined item as nothing.
    environment.add_filter("join", |state: &mut State, list: Value, rest: Rest<ValueOrKwargs>| -> Answer {
        let items = defined(&list)?.try_iter()?.map(|item| defined(&item).cloned()).collect::<Answer>()?;
        let arguments: Vec<Value> = [items].into_iter().chain(rest.into_values()).collect();
        Value::from_function(minijinja::filters::join).call(state, &arguments)
    });
    environment.add_test("subset", |a: Value, b: Value| -> Answer<bool> { Ok(set(&a)?.is_subset(&set(&b)?)) });
    environment.add_test("superset", |a: Value, b: Value| -> Answer<bool> { Ok(set(&a)?.is_superset(&set(&b)?)) });
    environment.add_test("contains", |state: &mut State, all: Value, one: Value| state.perform_test("in", &[one, all]));
    environment.add_filter("flatten", |state: &State, list: Value, levels: Option<usize>, options: Kwargs| -> Answer {
        let levels = levels.or(options.get("levels")?).unwrap_or(limits::NESTING).min(limits::NESTING);
        let mut flat = Vec::new();
        flatten(state, defined(&list)?, levels, &mut flat).map(|()| flat.into())
    });
    environment.add_filter("extract", |key: Value, from: Value, more: Option<Value>, options: Kwargs| -> Answer {
        let more = more.or(options.get("morekeys")?);
        let keys = match more {
            Some(keys) if is_list(&keys) => keys.try_iter()?.collect(),
            single => Vec::from_iter(single),
        };
        keys.iter().try_fold(
            from.get_item(&key)?,
            |value, key| if value.is_undefined() { Ok(value) } else { value.get_item(key) },
        )
    });
    environment.add_filter("dict2items", |map: Value| -> Answer {
        let item = |(key, value)| Mapping::of([("key".into(), Value::from(key)), ("value".into(), value)]);
        Ok(pairs(&map)?.into_iter().map(item).collect())
    });
    environment.add_filter("items2dict", |items: Vec<Value>| -> Answer {
        let pair = |item: Value| Ok((item.get_attr("key")?.to_string().into(), item.get_attr("value")?));
        items.into_iter().map(pair).collect::<Answer<Vec<_>>>().map(Mapping::of)
    });
    environment.add_filter("combine", |state: &State, maps: Rest<ValueOrKwargs>| -> Answer {
        let maps = maps.into_values();
        let (maps, options): (&[Value], Kwargs) = from_args(&maps)?;
        let recursive = options.get::<Option<Value>>("recursive")?.is_some_and(|flag| flag.is_true());
        if options.get::<Option<&str>>("list_merge")?.is_some_and(|how| how != "replace") {
            return Err(invalid("`list_merge` can only be `replace`"));
        }
        options.assert_all_used()?;
        let mut flat = Vec::new();
        flatten(state, &maps.iter().cloned().collect(), 2, &mut flat)?;
        let levels = if recursive { limits::NESTING } else { 0 };
        flat.iter().try_fold(Mapping::of([]), |base, over| combine(state, &base, over, levels))
    });
}

fn flatten(state: &State, list: &Value, levels: usize, flat: &mut Vec<Value>) -> Answer<()> {
    for item in list.try_iter()? {
        state.consume_fuel(1)?;
        if is_list(&item) && levels > 0 {
            flatten(state, &item, levels - 1, flat)?;
        } else if !item.is_none() {
            flat.push(item);
        }
    }
    Ok(())
}

fn combine(state: &State, base: &Value, over: &Value, levels: usize) -> Answer {
    let mut merged = pairs(base)?;
    for (key, value) in pairs(over)? {
        state.consume_fuel(1)?;
        let nested = merged.get(&key).filter(|old| levels > 0 && [old.kind(), value.kind()] == [ValueKind::Map; 2]);
        let value = nested.map_or(Ok(value.clone()), |old| combine(state, old, &value, levels - 1))?;
        merged.insert(key, value);
    }
    Ok(Mapping::of(merged))
}
