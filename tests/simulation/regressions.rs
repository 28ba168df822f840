//! Stories that once ended badly, told on the simulated fleet.

use etcdform::host::record::{Operation, Record};
use etcdform::plan::Request;
use etcdform::refusal::Reason;

use crate::world::Extent;
use crate::{Sabotage, Story};

impl Story {
    fn founded(members: &[usize]) -> Self {
        let mut story = Self { members: members.to_vec(), events: true, ..Self::new(0, Sabotage::None) };
        story.succeed("apply", &Request::default());
        story
    }

    /// Without the checker, since a story here may ask for a second cluster.
    fn succeed(&mut self, playbook: &str, request: &Request) {
        for change in self.plan(playbook, request).unwrap().changes() {
            self.world.apply(change, Extent::Whole).unwrap();
        }
    }

    fn record(&mut self, host: &str) -> &mut Record {
        self.world.machines.get_mut(host).unwrap().disk.record.as_mut().unwrap()
    }
}

#[test]
fn a_new_cluster_elsewhere_has_its_own_backups_and_never_takes_over_the_old_one() {
    let mut story = Story::founded(&[1, 2, 3]);
    story.members = vec![4];
    story.succeed("apply", &Request { new_cluster: true, ..Request::default() });
    assert_ne!(story.record("host1").installation.clone(), story.record("host4").installation);

    story.members = vec![1, 2, 3, 4];
    let refusal = story.plan("apply", &Request::default()).unwrap_err();
    assert!(refusal.diagnostic.message.contains("disagree about which cluster"), "{refusal:?}");
}

#[test]
fn a_host_is_not_taken_down_under_a_cluster_that_the_inventory_does_not_enable() {
    let mut story = Story::founded(&[1, 2, 3]);
    story.events = false;
    for (playbook, subject) in [("reset", None), ("member-stop", Some("host1")), ("member-remove", Some("host1"))] {
        let request = Request { subject: subject.map(str::to_owned), ..Request::default() };
        assert_eq!(story.plan(playbook, &request).unwrap_err().reason, Reason::Mismatch, "{playbook}");
        assert!(!story.plan(playbook, &Request { cluster: Some("etcd".into()), ..request }).unwrap().is_empty());
    }
}

#[test]
fn an_unfinished_upgrade_does_not_hide_a_changed_ca_file() {
    let mut story = Story::founded(&[1, 2, 3]);
    let upgrade: Operation = serde_json::from_str(UNFINISHED_UPGRADE).unwrap();
    story.record("host1").operation = Some(upgrade);
    let services = &mut story.world.machines.get_mut("host2").unwrap().disk.services;
    services.get_mut("etcd").unwrap().process.as_mut().unwrap().started_with.as_mut().unwrap().ca = "earlier".into();

    let plan = story.plan("apply", &Request::default()).unwrap();
    let restarts = plan.changes().filter(|change| change.describe().0 == "restart");
    assert_eq!(restarts.map(|change| change.host.as_str()).collect::<Vec<_>>(), ["host2"]);
}

const UNFINISHED_UPGRADE: &str = r#"{"command": "change-version", "direction": "up", "to": "3.6.14", "via": []}"#;

#[test]
fn a_client_that_calls_the_cluster_superseded_gets_no_other_founded() {
    let mut story = Story::founded(&[1, 2, 3]);
    let cluster = story.record(crate::CLIENT).cluster("etcd");
    cluster.superseded.extend(cluster.id);

    let plan = story.plan("apply", &Request::default()).unwrap();
    assert_eq!(plan.changes().find(|change| change.host != crate::CLIENT).map(|change| change.describe()), None);
}

#[test]
fn a_client_that_retires_the_ca_does_not_get_its_own_onto_the_members() {
    const CA: [&str; 2] = ["/etc/ssl/etcd/ssl/ca.pem", "/etc/ssl/etcd/ssl/ca-key.pem"];
    let (mut story, other) = (Story::founded(&[1, 2, 3]), Story::founded(&[1]));
    let real = story.world.machines["host1"].disk.certificates(CA[0]).remove(0);
    story.record(crate::CLIENT).retired_cas.insert(real.fingerprint());
    let planted = CA.map(|path| (path.to_owned(), other.world.machines["host1"].disk.files[path].clone()));
    story.world.machines.get_mut(crate::CLIENT).unwrap().disk.files.extend(planted);

    let plan = story.plan("apply", &Request::default()).unwrap();
    assert_eq!(plan.changes().find(|change| change.host != crate::CLIENT).map(|change| change.describe()), None);
}
