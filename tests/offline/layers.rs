//! Imports point one way: down the code map in docs/architecture.md.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// From the top down.
fn code_map() -> Vec<String> {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Code map")).unwrap();
    let cells = section.lines().filter_map(|line| line.strip_prefix("| ")?.split(" |").next());
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(str::to_owned).collect()
}

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|ending| ending == "rs").then_some(path)),
    }
}

/// The modules that a file names, apart from in its own tests.
fn imports(text: &str) -> BTreeSet<&str> {
    let code = text.split("#[cfg(test)]\nmod tests").next().unwrap();
    let paths = Regex::new(r"\bcrate::(?:(\w+)|\{([^}]*))").unwrap();
    let lists = paths.captures_iter(code).map(|found| found.get(1).or(found.get(2)).unwrap().as_str());
    lists.flat_map(|list| list.split(',')).filter_map(|path| path.trim().split("::").next()).collect()
}

#[test]
fn every_form_of_import_is_seen() {
    let text =
        "use crate::a::B;\nuse crate::{c, d::E};\nfn f() { crate::g::h() }\n#[cfg(test)]\nmod tests { use crate::i; }";
    assert_eq!(imports(text), ["a", "c", "d", "g"].into());
}

#[test]
fn a_module_imports_only_those_below_it() {
    let (order, source) = (code_map(), root().join("src"));
    let mut upward = Vec::new();
    for file in rust_files(source.clone()) {
        let path = file.strip_prefix(&source).unwrap();
        let module = path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "main", "fuzz"].contains(&module) {
            continue;
        }
        let rank = order.iter().position(|name| name == module).unwrap_or_else(|| panic!("{module} is not in the map"));
        let text = fs::read_to_string(&file).unwrap();
        let above = imports(&text).into_iter().filter(|name| order[..rank].iter().any(|higher| higher == name));
        upward.extend(above.map(|name| format!("{} imports {name}", path.display())));
    }
    assert_eq!(upward, [""; 0]);
}
