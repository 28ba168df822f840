//! `keys diff`, and which keys `--before-deletion` brings back.

use etcdform::keyspace::{Collector, Selection, shown};
use etcdform::run::deletion::Search;
use etcdform::snapshot::{Located, Opener};
use serde_json::{Value, json};

use crate::bolt::{self, Element, revision};
use crate::site::{Site, column};

/// A history has a word for each revision, from 2 on. `a1` writes `a`, `a*` marks it for deletion, and `-a` deletes it.
/// `-ab` deletes two at once, and `.` is some other key's write. `N` is the namespace of all the others. `|` is no
/// revision, but a compaction up to there.
fn snapshot(words: &[&str]) -> Vec<u8> {
    let (mut writes, mut at, mut compacted) = (Vec::<(char, bool, Element)>::new(), 1, 0);
    for word in words {
        if *word == "|" {
            let all = std::mem::take(&mut writes);
            let is_kept = |index: usize| !all[index].1 && all[index + 1..].iter().all(|later| later.0 != all[index].0);
            (writes, compacted) =
                ((0..all.len()).filter(|index| is_kept(*index)).map(|index| all[index].clone()).collect(), at);
            continue;
        }
        at += 1;
        let value = match word.strip_prefix('-') {
            Some(_) => None,
            None if word.ends_with('*') => Some(r#"{"metadata": {"uid": "u", "deletionTimestamp": "2026"}}"#),
            None => Some(*word),
        };
        let names = word.strip_prefix('-').unwrap_or(&word[..1]);
        for (place, name) in names.chars().enumerate() {
            let key = match name {
                'N' => "/registry/namespaces/n".to_owned(),
                '.' => "/other".to_owned(),
                _ => format!("/registry/pods/n/{name}"),
            };
            let mut element = bolt::write(at, key.as_bytes(), value.map(str::as_bytes));
            element.0[16] = place as u8;
            writes.push((name, value.is_none(), element));
        }
    }
    let writes = writes.into_iter().map(|(_, _, element)| element).collect();
    bolt::sealed(&bolt::database(&[
        ("key", writes),
        ("meta", vec![("finishedCompactRev".into(), revision(compacted))]),
    ]))
}

/// The values that would be put back. `B` in the history is a backup.
async fn found(history: &str) -> String {
    let (site, opener, words) = (Site::new(&[]), Opener::default(), history.split(' ').collect::<Vec<_>>());
    let selection = Selection { namespace: Some("n".into()), registry: "/registry".into(), ..Selection::default() };
    let up_to = |end: usize| {
        let name = format!("{end}.db");
        site.write(&name, snapshot(&words[..end].iter().copied().filter(|word| *word != "B").collect::<Vec<_>>()));
        Located::local(&site.path(name)).unwrap()
    };
    let now = up_to(words.len());
    let (_, live) =
        opener.read(&now, opener.stored(&now).await.unwrap(), Collector::new(&selection, false)).await.unwrap();
    let mut search = Search::new(&selection, &live);
    for end in (0..=words.len()).rev().filter(|end| words.get(*end).is_none_or(|word| *word == "B")) {
        if !search.is_over() {
            search.add_backup(&up_to(end), &opener).await.unwrap();
        }
    }
    let missing = search.keys.iter().filter(|(key, _)| !live.keys.contains_key(*key));
    missing.map(|(_, held)| shown(&held.value.0)).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn a_deletion_is_undone_with_the_last_value_of_each_key() {
    for (history, expected) in [
        ("a1 b1", ""),
        ("a1 a2 -a", "a2"),
        // Deleted at different times, and written or created in between.
        ("a1 b1 c1 -a -b c2 d1 -c -d", "a1 b1 c2 d1"),
        // Keys that came and went by themselves.
        ("x1 -x a1 b1 -a -b y1 -y", "a1 b1"),
        ("a1 b1 c1 -c a2 -ab", "a2 b1"),
        // Created again, by a client or by a run that was interrupted.
        ("a1 b1 c1 -a -b -c a2", "b1 c1"),
        ("x1 -x a1 b1 -ab a1 b1", ""),
        ("a1 b1 -ab a1 b1 a2 -a", "a2"),
        ("a1 a* a* -a", "a1"),
        // Kubernetes empties the namespace.
        ("N1 x1 a1 -x b1 N* a* -b y1 -y -a N* -N", "N1 a1 b1"),
        ("N1 a1 b1 c1 N* -a -b -c -N N2 a2 x1 -x", "b1 c1"),
        ("N1 a1 N* -a -N N1 a1 b1 -b", "b1"),
    ] {
        assert_eq!(found(history).await, expected, "{history}");
    }
}

#[tokio::test]
async fn a_deletion_that_was_compacted_is_undone_from_the_newest_backup_that_has_the_keys_whole() {
    for (history, expected) in [
        ("a1 B a2 b1 B -ab | B . B", "a2 b1"),
        ("a1 B a2 -a B |", "a2"),
        // The history is enough, so an older deletion stays.
        ("x1 a1 B -x | . . . -a", "a1"),
        // The compaction or a backup came in the middle of it.
        ("a1 b1 c1 B c2 -a | -b -c", "a1 b1 c2"),
        ("a1 b1 c1 B b2 -a B -b -c |", "a1 b2 c1"),
        ("N1 a1 b1 B a2 N* -a | B -b -N", "N1 a1 b1"),
        ("N1 a1 b1 B a2 N* -a B -b -N |", "N1 a2 b1"),
        // What came and went since is not the deletion.
        ("a1 b1 B -ab | . . . x1 x2 -x x3", "a1 b1"),
        ("N1 x1 N* -x -N N2 a1 B -Na |", "N2 a1"),
        ("a1 b1 c1 -abc c2 B a1 b1 -abc |", "a1 b1 c2"),
        // A second run brings back no more than the first.
        ("x1 a1 b1 B -x | -ab a1 b1", ""),
    ] {
        assert_eq!(found(history).await, expected, "{history}");
    }
}

#[test]
fn a_diff_names_the_keys_that_differ_and_shows_no_value() {
    let (site, history) = (Site::new(&[]), ["a1", "b1", "c1", "d1", "-a", "b2", "c1", "e1", "f1", "-f", "-d", "d1"]);
    site.write("old.db", snapshot(&history[..4]));
    site.write("new.db", snapshot(&history));
    let run = |line: &str| site.run(&format!("keys diff {line}").split(' ').collect::<Vec<_>>());
    let ran = run("--from old.db --to new.db --exit-code");
    let expected = "- /registry/pods/n/a\n~ /registry/pods/n/b\n+ /registry/pods/n/e\n\
        From old.db at revision 5 to new.db at revision 13:\n1 added, 1 removed, 1 changed, 2 unchanged\n";
    assert_eq!((ran.stdout.as_str(), ran.code), (expected, Some(4)), "{}", ran.stderr);

    let found: Value = serde_json::from_str(&run("--from new.db --at-revision 5 --to new.db --json").stdout).unwrap();
    assert_eq!(found["changed"], json!([{"key": "/registry/pods/n/b", "revision": 7, "size": 2, "leased": false}]));
    assert_eq!((column(&found["removed"], "/revision"), &found["from"]["revision"]), (json!([2]), &json!(5)));
    assert_eq!(run("--from old.db --to new.db --exit-code --key /registry/pods/n/c").code, Some(0));
    assert!(run("--from old.db --at-revision 9 --to new.db").stderr.contains("has not reached"));
    for line in ["--to new.db", "--at soon", "--at 2h --from old.db"] {
        assert_eq!(run(line).code, Some(2), "{line}");
    }
}
