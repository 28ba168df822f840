//! Keeps docs/cli.md equal to what the program's help says.

use regex::Regex;

use crate::site::Site;

const INTRODUCTION: &str = "\
# Command line

This page lists every command, option and exit code. To see the same for one command, with examples, ask for its help:

```sh
etcdform restore --help
```

Results go to stdout, progress and logs to stderr. At a terminal, a command that changes anything shows its plan and asks
once. Without a terminal it goes ahead, but one that removes, replaces, restores or changes a version or the CA needs `--yes`.

| Exit | Meaning |
|---|---|
| 0 | Done, or nothing to do |
| 1 | Failed, or stopped after changes began |
| 2 | Bad usage or inventory. Nothing was changed |
| 3 | Refused as unsafe, or locked by another run. Nothing was changed |
| 4 | Changes are pending (`plan --exit-code`), or something needs attention (`status`, `doctor`, `certs status`) |
| 5 | Paused until clients have their new certificates, or have left plain HTTP |
| 130 | Interrupted with Ctrl-C |

Each command names the options under `etcdform` that it uses. It refuses `--cluster`, `--limit` and the options for changes
unless it uses them. It always accepts the other inventory, SSH and output options. A command that shows a plan also takes
`--format markdown`.
";

fn describe(site: &Site, command: &[&str], page: &mut String) {
    let ran = site.run(&[command, &["--help"]].concat());
    assert_eq!(ran.code, Some(0), "{}", ran.stderr);
    // The first section explains the common options, so the others only name those that they use.
    let is_common =
        |section: &str| ["Inventory:", "Changes:", "SSH:", "Output:"].iter().any(|title| section.starts_with(title));
    let option = Regex::new(r"(?m)^ {2,6}(?:-\w, )?(--[a-z-]+)").unwrap();
    let mut sections: Vec<&str> = ran.stdout.split("\n\n").collect();
    let common =
        sections.extract_if(.., |section| !command.is_empty() && is_common(section)).collect::<Vec<_>>().join("\n");
    let used: Vec<String> = option.captures_iter(&common).map(|found| format!("`{}`", &found[1])).collect();
    let lines: Vec<String> = sections.join("\n\n").lines().map(|line| line.trim_end().to_owned()).collect();
    *page += &format!("\n## {}\n\n```\n{}\n```\n", [&["etcdform"], command].concat().join(" "), lines.join("\n"));
    if !used.is_empty() {
        *page += &format!("\nIt also uses {}.\n", used.join(", "));
    }

    let listed = sections.iter().filter_map(|section| section.strip_prefix("Commands:\n")).flat_map(str::lines);
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for name in names.filter(|name| !["", "help"].contains(name)) {
        describe(site, &[command, &[name]].concat(), page);
    }
}

#[test]
fn the_command_line_reference_is_current() {
    let mut page = INTRODUCTION.to_owned();
    describe(&Site::new(&[]), &[], &mut page);
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cli.md");
    if std::env::var_os("ETCDFORM_UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(page.contains("## etcdform member remove"));
    assert_eq!(std::fs::read_to_string(path).unwrap(), page, "set ETCDFORM_UPDATE_DOCS=1 to rewrite it");
}

#[test]
fn the_list_of_findings_has_every_code_once_and_no_other() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/disasters.md")).unwrap();
    let tables = page.split("\n| Code |").skip(1).flat_map(|table| table.lines().take_while(|line| !line.is_empty()));
    let mut listed: Vec<&str> = tables.filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
    let codes = serde_json::json!(etcdform::diagnostic::finding::Code::ALL);
    let mut known: Vec<&str> = codes.as_array().unwrap().iter().map(|code| code.as_str().unwrap()).collect();
    listed.sort_unstable();
    known.sort_unstable();
    assert_eq!(listed, known);
}
