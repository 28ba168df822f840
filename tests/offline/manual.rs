//! The manual's commands parse, and its links lead somewhere.

use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use regex::Regex;

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = std::fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages =
        docs.filter(|path| path.extension().is_some_and(|ending| ending == "md")).chain([root.join("README.md")]);
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

/// Up to the first thing that the shell would take for itself, with a value for each placeholder that needs one.
fn arguments(line: &str) -> Vec<String> {
    let words = shlex::split(line).unwrap_or_else(|| panic!("cannot split {line}"));
    let is_own = |word: &String| !["|", "&&", "||", ";"].contains(&word.as_str()) && !word.starts_with(['>', '<']);
    let filled = |word: String| match word.as_str() {
        "VERSION" => "3.6.17".to_owned(),
        "N" | "SECONDS" | "PERCENT" | "REVISION" => "7".to_owned(),
        _ => word,
    };
    words.into_iter().take_while(is_own).map(filled).collect()
}

#[test]
fn every_command_in_the_manual_parses() {
    let whole = Regex::new(r"(?m)^\s*(?:\$ |\w+=\S+ )*(etcdform .*)$").unwrap();
    let inline = Regex::new(r"`(etcdform [^`]+)`").unwrap();
    let (mut wrong, mut tried) = (Vec::new(), 0);
    for (path, text) in pages() {
        let text = text.replace("\\\n", " ");
        for (index, part) in text.split("```").enumerate() {
            let is_block = index % 2 == 1;
            let shows_output = is_block && !part.starts_with("sh\n");
            for found in if is_block { &whole } else { &inline }.captures_iter(part) {
                if shows_output && !found[0].trim_start().starts_with('$') && !path.ends_with("cli.md") {
                    continue;
                }
                tried += 1;
                let Err(error) = etcdform::cli::command_line().try_get_matches_from(arguments(&found[1])) else {
                    continue;
                };
                // A sentence may name a command without its arguments.
                let is_only_named = matches!(
                    error.kind(),
                    ErrorKind::MissingRequiredArgument | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
                );
                if error.use_stderr() && (is_block || !is_only_named) {
                    wrong.push(format!("{}: {}\n{error}", path.display(), &found[1]));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(tried > 200, "only {tried} commands were found");
}

#[test]
fn every_link_between_pages_leads_to_a_file_and_a_heading() {
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]+))?\)").unwrap();
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        kept.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    };
    let mut broken = Vec::new();
    for (path, text) in pages() {
        for found in text.split("```").step_by(2).flat_map(|prose| link.captures_iter(prose)) {
            let target = if found[1].is_empty() { path.clone() } else { path.parent().unwrap().join(&found[1]) };
            let has_heading = |wanted: &str| {
                let text = std::fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            if !target.exists() || found.get(2).is_some_and(|wanted| !has_heading(wanted.as_str())) {
                broken.push(format!("{}: {}", path.display(), &found[0]));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
