//! No command stops a member whose certificate, key or CA file would keep it from coming back.

use crate::harness::Story;
use crate::harness::checker::CA_FILE;
use crate::harness::lies::Lie;
use crate::harness::model::disk::parent;

fn key_of(host: &str) -> String {
    format!("{}/member-{host}-key.pem", parent(CA_FILE))
}

fn with_file(story: Story, path: &str, text: &str) -> Story {
    story.then(|world| _ = world.host("host2").disk.write(path, text))
}

fn assert_is_named_and_spared(story: Story, cause: &str) {
    for command in ["restart", "restart --limit host2 --allow-downtime"] {
        let run = story.clone().attempt(command);
        assert!(run.exit == Some(3) && run.says(cause), "{run}");
    }
    let run = story.clone().attempt("status");
    assert!(run.list("findings")[0]["code"] == "certificate-unusable" && run.says(cause), "{run}");
    assert_eq!(story.mended().run("restart").serving("etcd").len(), 3);
}

#[test]
fn the_ca_file_is_missing_empty_or_anothers() {
    let founded = Story::founded(3);
    let missing = founded.clone().then(|world| world.host("host2").disk.remove(CA_FILE));
    assert_is_named_and_spared(missing, "ca.pem is missing on host2");
    assert_is_named_and_spared(with_file(founded.clone(), CA_FILE, ""), "on host2 holds no certificate");
    let foreign = founded.clone().lie("host2", Lie::ForeignCa, &founded.world);
    assert_is_named_and_spared(foreign, "on host2 is not the CA of the other members");
}

#[test]
fn a_file_is_one_that_etcdform_can_read_and_etcd_cannot() {
    let founded = Story::founded(3);
    let text = |path: &str| founded.world.hosts["host2"].disk.text(path).unwrap();
    let (key, leaf) = (key_of("host2"), key_of("host2").replace("-key", ""));
    for (path, text, cause) in [
        (CA_FILE, format!("{}{}", text(CA_FILE), text(&key)), "holds something besides certificates"),
        (CA_FILE, format!("\u{feff}{}", text(CA_FILE)), "ca.pem on host2 holds no certificate"),
        (&leaf, format!("\u{feff}{}", text(&leaf)), "member-host2.pem on host2 holds no certificate"),
    ] {
        assert_is_named_and_spared(with_file(founded.clone(), path, &text), cause);
    }
}

#[test]
fn the_key_is_roots_alone() {
    let story = Story::founded(3).then(|world| {
        let (disk, path) = (&mut world.host("host2").disk, key_of("host2"));
        let text = disk.text(&path).unwrap().to_owned();
        let node = disk.write(&path, &text);
        (node.owner, node.mode) = ("root".into(), 0o600);
    });
    assert_is_named_and_spared(story, "the user etcd may not open");
}

#[test]
fn the_pair_is_a_clients() {
    let story = Story::founded(3).then(|world| {
        let disk = &mut world.host("host2").disk;
        for path in [key_of("host2"), key_of("host2").replace("-key", "")] {
            let text = disk.text(&path.replace("member-", "admin-")).unwrap().to_owned();
            disk.write(&path, &text);
        }
    });
    assert_is_named_and_spared(story, "is not valid for a server");
}

#[test]
fn the_key_is_empty_or_anothers() {
    let founded = Story::founded(3);
    let other = founded.world.hosts["host1"].disk.text(&key_of("host1")).unwrap().to_owned();
    assert_is_named_and_spared(with_file(founded.clone(), &key_of("host2"), ""), "on host2 holds no key");
    assert_is_named_and_spared(with_file(founded, &key_of("host2"), &other), "on host2 is not the key of");
}

#[test]
fn a_paused_rotation_does_not_hide_an_empty_ca_file() {
    let story = Story::founded(3).run("certs rotate --ca");
    let run = with_file(story, CA_FILE, "").attempt("restart");
    assert!(run.exit == Some(3) && run.says("on host2 holds no certificate"), "{run}");
}

#[test]
fn a_host_with_another_clusters_files_is_blamed_only_by_a_majority() {
    let (stranger, folder) = (Story::blank(3).run("apply").world, parent(CA_FILE));
    let mut story = Story::founded(3)
        .then(|world| world.host("host2").disk.copy_from(&stranger.hosts["host2"].disk, folder, folder));
    let run = story.attempt("status");
    assert!(run.says("on host2 is not the CA") && !run.says("on host1 is not the CA"), "{run}");
    let run = story.power_off("host3").attempt("status");
    assert!(run.says("host1, host2 have different CAs") && !run.says("is not the CA"), "{run}");
}

#[test]
fn a_recovery_mends_the_survivors_files_before_it_stops_it() {
    let story = with_file(Story::founded(3).wipe("host1").wipe("host3"), CA_FILE, "");
    assert_eq!(story.run("recover").serving("etcd").len(), 3);
}
