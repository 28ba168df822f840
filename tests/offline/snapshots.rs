//! Snapshot files on the workstation: sound ones, damaged ones, and places where none may be saved.

use etcdform::digest::sha256;
use etcdform::snapshot::{Located, Opener};
use serde_json::{Value, json};

use crate::bolt::{self, PAGE, revision, write};
use crate::site::{Site, column};

/// Four leaves, the last with an overflow page, then their branch and the root. Two keys are left at the end.
fn database(newest: i64, compacted: i64) -> Vec<u8> {
    let mut writes: Vec<_> = (2..8).map(|at| write(at, &[b'a' + at as u8 % 3], Some(b"secret"))).collect();
    writes.extend([write(8, b"a", None), write(newest, b"b", Some(&[7; PAGE]))]);
    bolt::database(&[
        ("cluster", vec![("clusterVersion".into(), "3.5.0".into())]),
        ("key", writes),
        ("meta", vec![("finishedCompactRev".into(), revision(compacted))]),
    ])
}

fn sealed(database: Vec<u8>) -> Vec<u8> {
    bolt::sealed(&database)
}

async fn revision_of(site: &Site, bytes: &[u8]) -> Result<i64, String> {
    site.write("a.db", bytes);
    let verified = Opener::default().verify(&Located::local(&site.path("a.db")).unwrap()).await;
    verified.map(|verified| verified.contents.revision()).map_err(|flaw| flaw.message)
}

#[tokio::test]
async fn the_revision_is_that_of_the_newest_key_or_of_a_later_compaction() {
    let site = Site::new(&[]);
    assert_eq!(revision_of(&site, &sealed(database(70, 9))).await, Ok(70));
    assert_eq!(revision_of(&site, &sealed(database(70, 1 << 40))).await, Ok(1 << 40));
}

#[tokio::test]
async fn a_damaged_page_under_a_good_digest_is_named() {
    const OVERFLOW: usize = 6;
    let (site, whole) = (Site::new(&[]), database(70, 9));
    let flaw = async |change: &dyn Fn(&mut [u8])| {
        let mut file = whole.clone();
        change(&mut file);
        revision_of(&site, &sealed(file)).await.unwrap_err()
    };
    for page in (0..whole.len() / PAGE).filter(|page| *page != OVERFLOW) {
        let said = flaw(&|file| file[page * PAGE..][..PAGE].fill(0)).await;
        assert!(said.contains(&format!("is damaged: page {page} ")), "{page}: {said}");
    }
    assert!(flaw(&|file| file[3 * PAGE + 60..][..40].fill(0)).await.contains("page 3 "));
    assert!(
        flaw(&|file| file.copy_within(2 * PAGE + 8..3 * PAGE, 3 * PAGE + 8)).await.contains("page 3 has its keys out")
    );
    assert!(flaw(&|file| file[7 * PAGE + 40] = 2).await.contains("page 7 points to a page that is in use"));
    assert!(flaw(&|file| file[7 * PAGE + 40] = 99).await.contains("page 7 points past the end"));
}

#[tokio::test]
async fn a_snapshot_cut_or_flipped_anywhere_is_refused() {
    let (site, whole) = (Site::new(&[]), sealed(database(70, 9)));
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        assert!(revision_of(&site, &flipped).await.is_err(), "flipped at {at}");
        assert!(revision_of(&site, &whole[..at]).await.is_err(), "cut at {at}");
    }
}

#[tokio::test]
async fn nonsense_under_a_good_digest_is_refused_or_harmless_but_no_crash() {
    let (site, mut random) = (Site::new(&[]), fastrand::Rng::with_seed(7));
    let mut unreadable = 0;
    for _ in 0..500 {
        let mut file = database(70, 9);
        for _ in 0..4 {
            file[random.usize(..9) * PAGE + random.usize(..200)] = [0, 1, 2, 255, random.u8(..)][random.usize(..5)];
        }
        unreadable += usize::from(revision_of(&site, &sealed(file)).await.is_err());
    }
    assert!((1..500).contains(&unreadable));
}

#[tokio::test]
async fn a_file_that_shrinks_while_it_is_read_is_a_read_error() {
    let (site, whole) = (Site::new(&[]), sealed(database(70, 9)));
    site.write("a.db", &whole);
    let located = Located::local(&site.path("a.db")).unwrap();
    site.write("a.db", &whole[..PAGE]);
    assert!(Opener::default().verify(&located).await.unwrap_err().message.ends_with("it ended before its stated size"));
}

#[test]
fn verify_needs_no_inventory_and_says_what_is_wrong_with_a_file() {
    let (site, whole) = (Site::new(&[]), sealed(database(70, 9)));
    site.write("a.db", &whole);
    let ran = site.run(&["backup", "verify", "a.db"]);
    assert!(ran.code == Some(0) && ran.stdout.contains(&sha256(&whole)), "{}{}", ran.stdout, ran.stderr);
    let found: Value = serde_json::from_str(&site.run(&["backup", "verify", "a.db", "--json"]).stdout).unwrap();
    assert_eq!([&found["keys"], &found["revision"], &found["etcd_version"]], [&json!(2), &json!(70), &json!("3.5")]);
    for (bytes, flaw) in [
        (&b""[..], "is empty"),
        (b"<html>", "is not an etcd snapshot"),
        (b"\x1f\x8b\x08", "does not unpack to its end"),
        (&whole[..PAGE], "has 512 of 4640 bytes"),
        (&whole[..9 * PAGE], "has no checksum"),
        (&[&whole[..], b"\n"].concat(), "is damaged"),
    ] {
        site.write("a.db", bytes);
        let ran = site.run(&["backup", "verify", "a.db"]);
        assert!(ran.code == Some(1) && ran.stderr.contains(flaw), "{flaw}: {}", ran.stderr);
    }
    assert_eq!(site.run(&["backup", "verify", "missing.db"]).code, Some(2));
}

/// The site has no inventory, so nothing could be dialled even if the check were missed.
#[test]
fn a_snapshot_is_never_saved_over_something_else() {
    let site = Site::new(&[("notes.txt", "mine"), ("folder/file", "")]);
    for (out, why) in [("notes.txt", "is not a snapshot"), ("folder", "is a directory"), ("no/a.db", "does not exist")]
    {
        let ran = site.run(&["backup", "create", "--out", out]);
        assert!(ran.code == Some(2) && ran.stderr.contains(why), "{out}: {}", ran.stderr);
    }
}

#[test]
fn an_encrypted_snapshot_opens_only_whole_and_with_its_own_identity() {
    use age::secrecy::ExposeSecret;
    let (site, plain) = (Site::new(&[]), sealed(database(70, 9)));
    let [own, other] = [(); 2].map(|()| age::pq::Identity::generate());
    site.write("own.txt", format!("\u{feff}# created today\r\n{} \r\n\r\n", own.to_string().expose_secret()));
    site.write("other.txt", other.to_string().expose_secret());
    site.write("public.txt", own.to_public().to_string());
    let encrypted = age::encrypt(&own.to_public(), &plain).unwrap();
    site.write("a.db.age", &encrypted);
    site.write("armored", age::encrypt_and_armor(&own.to_public(), &plain).unwrap());
    site.write("cut.db.age", &encrypted[..encrypted.len() - 9]);
    site.write("head.db.age", &encrypted[..40]);

    let key = own.to_string();
    for (file, identity, why) in [
        ("a.db.age", "", "pass --identity"),
        ("a.db.age", "other.txt", "was not encrypted for any key in other.txt"),
        ("a.db.age", "public.txt", "age-keygen"),
        ("a.db.age", "missing.txt", "cannot use the identity missing.txt"),
        ("a.db.age", key.expose_secret(), "not the key itself"),
        ("cut.db.age", "own.txt", "is truncated or damaged"),
        ("head.db.age", "own.txt", "is truncated or damaged"),
    ] {
        let ran = site.run_with(&[("ETCDFORM_AGE_IDENTITY", identity)], &["backup", "verify", file]);
        assert!(ran.code == Some(1) && ran.stderr.contains(why), "{why}: {}", ran.stderr);
        assert!(!ran.stderr.contains(key.expose_secret()));
    }
    for (file, identity, expected) in
        [("a.db.age", "own.txt", &plain), ("armored", "own.txt", &plain), ("a.db.age", "", &encrypted)]
    {
        let ran = site.run(&["backup", "get", file, "--identity", identity, "--out", "got.db"]);
        assert_eq!(ran.code, Some(0), "{}", ran.stderr);
        assert!(std::fs::read(site.path("got.db")).unwrap() == *expected, "{file} with {identity}");
    }
    assert_eq!(site.run(&["backup", "get", "cut.db.age", "--identity", "own.txt", "--out", "cut.db"]).code, Some(1));
    assert!(!site.path("cut.db").exists());
}

#[test]
fn usage_and_keys_read_a_snapshot_at_any_revision_that_it_still_holds() {
    let site = Site::new(&[]);
    let writes = [
        write(2, b"/registry/pods/shop/a", Some(&[1; 1000])),
        write(3, b"/registry/pods/shop/a", Some(&[2; 100])),
        write(4, b"/registry/example.test/widgets/shop/w", Some(b"hunter2")),
        write(5, b"/service/db/leader", Some(b"one")),
        write(6, b"/registry/example.test/widgets/shop/w", None),
    ];
    let compacted = vec![("finishedCompactRev".into(), revision(2))];
    site.write("a.db", sealed(bolt::database(&[("key", writes.into()), ("meta", compacted)])));
    let run = |line: &str| site.run(&format!("{line} --from a.db").split(' ').collect::<Vec<_>>());
    let json = |line: &str| serde_json::from_str::<Value>(&run(&format!("{line} --json")).stdout).unwrap();

    let usage = json("usage");
    let names = ["resources", "namespaces", "prefixes", "most_history"].map(|list| column(&usage[list], "/name"));
    let churning = ["/registry/pods/shop/a", "/registry/example.test/widgets/shop/w"];
    assert_eq!(json!(names), json!([["pods", "widgets.example.test"], ["shop"], ["/service/db/"], churning]));
    let parts: u64 = ["live", "history", "free", "overhead"].iter().map(|part| usage[part].as_u64().unwrap()).sum();
    assert_eq!((&usage["size"], &usage["keys"]), (&json!(parts), &json!(2)));
    assert!((1000..1100).contains(&usage["most_history"][0]["history"].as_u64().unwrap()));
    assert!(run("usage").stdout.contains("█") && !run("usage").stdout.contains("hunter2"));

    let now = json("keys list --namespace shop");
    assert_eq!((column(&now["keys"], "/key"), &now["revision_before_deletion"]), (json!([churning[0]]), &json!(5)));
    assert_eq!(run(&format!("keys get {} --at-revision 5", churning[1])).stdout, "hunter2");
    assert!(run("keys list --at-revision 1").stderr.contains("compacted"));
    assert!(run("keys list --at-revision 7").stderr.contains("has not reached"));
}

#[test]
fn the_revision_before_a_loss_is_that_of_the_greatest_one_and_comes_before_any_finalizer() {
    let before_deletion = |writes: Vec<_>, which: &str| {
        let site = Site::new(&[]);
        site.write("a.db", sealed(bolt::database(&[("key", writes), ("meta", Vec::new())])));
        let listed = site.run(&["keys", "list", "--from", "a.db", "--json", which]);
        serde_json::from_str::<Value>(&listed.stdout).unwrap()["revision_before_deletion"].clone()
    };
    let (put, delete) = (|at, key: &[u8]| write(at, key, Some(b"x")), |at, key: &[u8]| write(at, key, None));
    let churn_then_loss = [put(2, b"a"), delete(3, b"a"), put(4, b"b"), put(5, b"c"), delete(6, b"b"), delete(7, b"c")];
    assert_eq!(before_deletion([&churn_then_loss[..], &[put(8, b"d"), delete(9, b"d")]].concat(), "--prefix="), 5);
    assert_eq!(before_deletion(vec![put(2, b"\xff"), delete(7, b"\xff")], r"--key=\xff"), 6);

    let key = b"/registry/a.test/widgets/n/w";
    let marked = |at, key: &[u8]| write(at, key, Some(br#"{"metadata": {"uid": "u", "deletionTimestamp": "2026"}}"#));
    assert_eq!(before_deletion(vec![put(2, key), marked(5, key), delete(9, key)], "--prefix="), 4);

    let space = b"/registry/namespaces/n";
    let created_again = [put(2, space), put(3, key), marked(5, space), delete(6, key), delete(7, space), put(8, space)];
    assert_eq!(before_deletion(created_again.to_vec(), "--namespace=n"), 4);
    assert_eq!(before_deletion([&created_again[..], &[put(9, key), delete(20, key)]].concat(), "--namespace=n"), 19);
    let by_hand = vec![put(2, space), put(3, key), delete(6, key), delete(7, space)];
    assert_eq!(before_deletion(by_hand, "--namespace=n"), 5);
}

#[test]
fn the_revision_before_the_deletion_of_an_encrypted_namespace_is_found_from_the_order_of_writes() {
    // A number writes the Namespace with so many bytes, and `0` deletes it. `+` writes an object, and `-` deletes it.
    let before_deletion = |history: &str| {
        let step = |(word, at): (&str, i64)| {
            let (key, size) = match word.split_at(1) {
                (sign @ ("+" | "-"), "default") => ("serviceaccounts/n/default".into(), usize::from(sign == "+")),
                (sign @ ("+" | "-"), name) => (format!("pods/n/{name}"), usize::from(sign == "+")),
                _ => ("namespaces/n".to_owned(), word.parse().unwrap()),
            };
            let value = [&b"k8s:enc:"[..], &vec![7; size]].concat();
            write(at, format!("/registry/{key}").as_bytes(), (size > 0).then_some(&value[..]))
        };
        let site = Site::new(&[]);
        let writes = history.split(' ').zip(2..).map(step).collect();
        site.write("a.db", sealed(bolt::database(&[("key", writes), ("meta", Vec::new())])));
        let listed = site.run(&["keys", "list", "--from", "a.db", "--json", "--namespace=n"]);
        serde_json::from_str::<Value>(&listed.stdout).unwrap()["revision_before_deletion"].clone()
    };
    // The revision that is wanted is the last before the bar.
    for history in [
        "10 +default +a | 25 -a -default 90 0",
        "10 +default +a +b 50 -b +a | 65 +a -default 90 -a 95 0",
        "10 +default +a 50 | 50 -a -default 90 0",
        "10 +default +a | 25 60 -a -default 90 0",
        "10 +default +a | 25 +late -a -late -default 90 0",
        "10 +default +a | 25 +a -default 90",
        "10 +default +a | 25 -a -default 90 0 10 +default",
        "10 +a 50 +b | 66 -a -b 0",
        "10 | 10 90 0",
        "10 +default +a 26 | -a",
        "10 +default 50 +a | -default -a 0",
    ] {
        let wanted = history.split(' ').position(|word| word == "|").unwrap() + 1;
        assert_eq!(before_deletion(&history.replace("| ", "")), wanted, "{history}");
    }
}
