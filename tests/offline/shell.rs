//! What holds for all the shell that reaches a host.

use std::path::{Path, PathBuf};

fn scripts(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { scripts(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|extension| extension == "sh" || extension == "j2")).collect()
}

/// Rust's coreutils take a plain `sync FILE` for a `sync` of every filesystem.
#[test]
fn every_sync_says_how_much_it_flushes() {
    let sync = regex::Regex::new(r"(?:^|[\s;(])sync(?:$|[\s;]+(\S*))").unwrap();
    let mut seen = 0;
    for path in ["src", "templates"].iter().flat_map(|name| scripts(&Path::new(env!("CARGO_MANIFEST_DIR")).join(name)))
    {
        let text = std::fs::read_to_string(&path).unwrap();
        for line in text.lines().filter(|line| !line.trim_start().starts_with('#')) {
            for call in sync.captures_iter(line) {
                let flag = call.get(1).map(|word| word.as_str());
                assert!(matches!(flag, Some("-d" | "-f")), "{}: write `sync -d` in: {line}", path.display());
                seen += 1;
            }
        }
    }
    assert!(seen > 0);
}
