//! What spares the members of a new or restored cluster their waits for each other.

use std::time::Duration;

use crate::lab::{ETCD, Lab, wait_until};

/// etcd opens its peer port, and then waits for the lock on its database.
const HOLD_THE_NEW_DATABASE: &str = "
cd /var/lib/etcd
until [ -e staging/data/member/snap/db ]; do sleep 0.02; done
exec 3<staging/data/member/snap/db
until [ -e staging/ready ] || [ ! -e staging ]; do sleep 0.02; done
flock 3
until [ -e /root/go ]; do sleep 0.02; done
";

#[test]
#[ignore = "needs root and test hosts"]
fn members_that_start_together_do_not_wait_for_each_others_hashes() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    let logged =
        |text: &str| -> usize { lab.members(ETCD).iter().map(|one| one.journal().matches(text).count()).sum() };

    lab.run("apply --yes").succeeds();

    lab.run("backup create --out saved.db").succeeds();
    for host in lab.hosts() {
        host.write("/root/hold.sh", HOLD_THE_NEW_DATABASE);
        host.start_unit("hold", "sh /root/hold.sh");
    }
    let mut run = lab.spawn("restore saved.db --yes");
    let [_, _, third] = [(); 3].map(|()| run.wait_for_line("launch etcd: started"));
    let (last, earlier): (Vec<_>, Vec<_>) = lab.hosts().into_iter().partition(|host| third.starts_with(&host.name));
    for host in lab.hosts() {
        wait_until("its peer port is open", || !host.sh("ss -Hltn sport = :2380").is_empty());
    }
    let displaced = logged("closed TCP streaming connection");
    earlier.iter().for_each(|host| host.write("/root/go", ""));
    wait_until("a majority has made its check", || logged("initial corruption checking passed") == 2);
    // Longer than a waiting call lasts, and than a refusal that is not renewed.
    run.allow(Duration::from_secs(7));
    last[0].write("/root/go", "");
    run.finish().succeeds();

    assert_eq!(logged("initial corruption checking passed"), 3);
    assert_eq!(logged("context deadline exceeded") + logged("failed to publish local member"), 0);
    assert_eq!(logged("closed TCP streaming connection"), displaced, "a dead connection took a live one's place");
    lab.hosts().iter().for_each(|host| assert!(!host.sh("nft list tables").contains("etcdform")));
}
