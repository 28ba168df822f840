//! What holds for all the shell that reaches a host.

use std::path::{Path, PathBuf};
use std::process::Command;

use aws_lc_rs::digest::{SHA256, digest};
use etcdform::host::shell::SAVE_SNAPSHOT;

use crate::site::Site;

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

/// Runs `save_snapshot` with an etcdctl that saves these bytes. `programs` are scripts, by name, which are found
/// before the few real ones that it needs.
fn is_saved(snapshot: &[u8], programs: &[(&str, &str)]) -> bool {
    let site = Site::new(&[("own/etcdctl", "#!/bin/sh\ncat sent >\"$3\"\n")]);
    site.write("sent", snapshot);
    for (name, text) in programs {
        site.write(&format!("own/{name}"), format!("#!/bin/sh\n{text}\n"));
    }
    let script = format!(
        "mkdir -p bin; ln -s $(for tool in cat head tail od tr rm mv sync sleep stat sha256sum; do command -v $tool; done) bin
         set -e; chmod +x own/*; PATH=$PWD/own:$PWD/bin
         {} save_snapshot etcdctl ./a_manual.partial ./a.db null",
        SAVE_SNAPSHOT.text()
    );
    let ran = Command::new("sh").args(["-c", &script]).current_dir(site.path("")).output().unwrap();
    let said = if ran.status.success() { "" } else { "the snapshot does not match its own digest\n" };
    assert_eq!(String::from_utf8_lossy(&ran.stderr), said);
    assert_eq!(site.path("a.db").exists(), ran.status.success());
    ran.status.success()
}

#[test]
fn a_host_keeps_only_a_snapshot_that_matches_its_digest_with_or_without_a_working_openssl() {
    let sound = [&b"pages"[..], digest(&SHA256, b"pages").as_ref()].concat();
    let damaged = [b"P", &sound[1..]].concat();
    let only_openssl =
        [("openssl", r#"[ "$*" = 'dgst -sha256 -r' ] && exec bin/sha256sum --binary"#), ("sha256sum", "echo unused")];
    for programs in
        [&[][..], &[("openssl", "echo unusable >&2; exit 1")], &[("openssl", "echo welcome")], &only_openssl]
    {
        assert!(
            is_saved(&sound, programs) && !is_saved(&damaged, programs) && !is_saved(b"", programs),
            "{programs:?}"
        );
    }
}

#[test]
fn a_snapshot_may_take_long_to_arrive_and_to_be_flushed_but_may_not_stand_still() {
    let fetch = |etcdctl: &str| {
        let site = Site::new(&[("etcdctl", &format!("#!/bin/sh\n{etcdctl}\n"))]);
        let script = format!("set -e; chmod +x etcdctl\n{} fetch_snapshot ./etcdctl a 3", SAVE_SNAPSHOT.text());
        let ran = Command::new("sh").args(["-c", &script]).current_dir(site.path("")).output().unwrap();
        (ran.status.success(), String::from_utf8(ran.stdout).unwrap())
    };
    let outcomes = std::thread::scope(|scope| {
        let cases = [
            "for _ in 1 2 3 4 5 6 7 8 9 10; do head -c 512 /dev/zero >>a.part; sleep 0.5; done",
            "head -c 544 /dev/zero >a.part; sleep 5",
            "head -c 512 /dev/zero >a.part; exec sleep 600",
        ];
        cases.map(|case| scope.spawn(move || fetch(case))).map(|thread| thread.join().unwrap())
    });
    let stalled = "the member has sent nothing of its snapshot for 3 s, after 512 bytes\n".to_owned();
    assert_eq!(outcomes, [(true, String::new()), (true, String::new()), (false, stalled)]);
}
