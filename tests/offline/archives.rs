//! Snapshots as people keep them, packed by the programs that people use.

use std::process::Command;

use age::secrecy::ExposeSecret;
use etcdform::digest::sha256;
use etcdform::snapshot::{Located, Opener};

use crate::bolt::{self, write};
use crate::site::Site;

fn database(value: &[u8]) -> Vec<u8> {
    bolt::database(&[("key", vec![write(2, b"/k", Some(value))]), ("meta", Vec::new())])
}

/// With `kept/` as Kubespray leaves it, and its snapshot.
fn site_after(script: &str) -> (Site, Vec<u8>) {
    let (site, snapshot) = (Site::new(&[("kept/member/wal/0.wal", "log")]), bolt::sealed(&database(b"wanted")));
    site.write("kept/member/snap/db", database(b"the member's"));
    site.write("kept/snapshot.db", &snapshot);
    site.write("a.db", &snapshot);
    let status = Command::new("sh").args(["-ec", script]).current_dir(site.path("")).status().unwrap();
    assert!(status.success(), "{script}");
    (site, snapshot)
}

const PACKED: &str = "gzip <a.db >gz; zstd <a.db >zst; xz <a.db >xz; bzip2 <a.db >bz2; zip -q a.zip a.db
    tar czf tgz kept; tar cf - kept | zstd --long=31 >tzst; zip -qr - kept | cat >piped.zip; tar cf - gz | xz >nested
    for tool in gzip zstd xz bzip2; do { head -c 700 a.db | $tool; tail -c +701 a.db | $tool; } >parts.$tool; done
    tar cf member-first kept/member kept/snapshot.db; tar cf member-last kept/snapshot.db kept/member";

#[test]
#[ignore = "needs bzip2, xz, zip and zstd"]
fn a_packed_snapshot_is_read_like_a_plain_one_whatever_its_name() {
    let (site, snapshot) = site_after(PACKED);
    let key = age::pq::Identity::generate();
    site.write("key.txt", key.to_string().expose_secret());
    for name in ["tgz", "a.zip", "member-last"] {
        let encrypted = age::encrypt(&key.to_public(), &std::fs::read(site.path(name)).unwrap()).unwrap();
        site.write(&format!("{name}.age"), &encrypted);
        site.write("cut.age", &encrypted[..encrypted.len() - 1]);
        let ran = site.run(&["backup", "verify", "cut.age", "--identity", "key.txt"]);
        assert!(ran.code == Some(1) && ran.stderr.contains("does not decrypt"), "{}", ran.stderr);
    }
    let names = "gz zst xz bz2 a.zip tgz tzst piped.zip nested parts.gzip parts.zstd parts.xz parts.bzip2 member-first \
        member-last kept kept/ tgz.age a.zip.age member-last.age";
    for name in names.split(' ') {
        let ran = site.run(&["backup", "verify", name, "--identity", "key.txt"]);
        assert!(ran.stdout.contains(&sha256(&snapshot)), "{name}: {}", ran.stderr);
    }
    assert_eq!(site.run(&["keys", "get", "/k", "--from", "tgz"]).stdout, "wanted");
    assert_eq!(site.run(&["backup", "get", "zst", "--out", "got.db"]).code, Some(0));
    assert_eq!(std::fs::read(site.path("got.db")).unwrap(), snapshot);
    assert!(site.run(&["backup", "get", "gz", "--out", "got.db.gz"]).stderr.contains("would be a plain snapshot"));
}

#[tokio::test]
#[ignore = "needs bzip2, xz, zip and zstd"]
async fn a_packed_snapshot_cut_anywhere_is_damaged() {
    let (site, _) = site_after(PACKED);
    for name in ["gz", "zst", "xz", "bz2", "a.zip", "tgz", "nested"] {
        let whole = std::fs::read(site.path(name)).unwrap();
        for at in 0..whole.len() {
            site.write("cut", &whole[..at]);
            let verified = Opener::default().verify(&Located::local(&site.path("cut")).unwrap()).await;
            assert!(verified.as_ref().is_err_and(etcdform::snapshot::is_flaw), "{name} cut at {at}: {verified:?}");
        }
    }
}

#[test]
#[ignore = "needs bzip2, xz, zip and zstd"]
fn an_archive_must_hold_exactly_one_whole_snapshot() {
    for (script, said) in [
        ("tar czf it kept/member/wal", "it holds kept/member/wal/0.wal"),
        ("echo text | gzip >it", "holds no etcd snapshot"),
        ("tar czf it kept a.db", "kept/snapshot.db, a.db"),
        ("tar cf - a.db | head -c 1000 >it", "truncated"),
        ("head -c 700 a.db | gzip >it", "is truncated: it has 700"),
        ("tar czf it kept/member", "--raw-database"),
        (": >kept/snapshot.db; tar czf it kept", "is empty"),
        ("head -c 1024 a.db >kept/snapshot.db; tar czf it kept", "is truncated"),
    ] {
        let ran = site_after(script).0.run(&["backup", "verify", "it", "--json"]);
        assert!(ran.code == Some(1) && ran.stderr.contains(said), "{script}: {}", ran.stderr);
        assert!(ran.stdout.contains("backup-damaged"), "{script}: {}", ran.stdout);
    }
    let (site, _) = site_after("zip -qP word locked.zip a.db; zip -qZ bzip2 rare.zip a.db");
    for name in ["locked.zip", "rare.zip"] {
        assert!(site.run(&["backup", "verify", name]).stderr.contains("unpack it yourself"), "{name}");
    }
    assert!(site.run(&["backup", "verify", "kept/member"]).stderr.contains("has no snapshot.db"));
}

#[test]
fn a_database_that_declares_more_than_the_limit_is_refused_at_its_first_page() {
    let (site, mut snapshot) = site_after("");
    snapshot[56..64].copy_from_slice(&(1_u64 << 30).to_le_bytes());
    site.write("huge", zstd::encode_all(&snapshot[..], 1).unwrap());
    assert!(site.run(&["backup", "verify", "huge"]).stderr.contains("more than the limit of 32.00 GiB"));
}
