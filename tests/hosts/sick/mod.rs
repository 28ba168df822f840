//! Sick clusters, mended by a driver that only does what the findings tell it to.

mod certificates;
mod data;
mod disks;
mod network;

use std::cell::Cell;

use crate::lab::{ETCD, Lab, Member};

/// Runs a case on 3.6, and in the sweeps on 3.5 too. The tests of `broken` and `others` keep 3.5 in every run.
macro_rules! on_both_versions {
    ($($case:ident),*) => {$(
        mod $case {
            #[test]
            #[ignore = "needs root and test hosts"]
            fn sweep_on_3_5() {
                if crate::lab::have(&[crate::lab::V3_5]) {
                    super::$case(crate::lab::V3_5);
                }
            }

            #[test]
            #[ignore = "needs root and test hosts"]
            fn on_3_6() {
                super::$case(crate::lab::V3_6);
            }
        }
    )*};
}
use on_both_versions;

/// A lab with one cluster, and the writes that it has acknowledged.
struct Ward {
    lab: Lab,
    writes: Cell<u32>,
}

impl Ward {
    fn new(mut lab: Lab, version: &str) -> Self {
        lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_version", version);
        Self { lab, writes: Cell::new(0) }
    }

    fn write(&self, through: &Member) {
        let number = self.writes.replace(self.writes.get() + 1);
        through.put(&format!("/acknowledged/{number}"), "yes");
    }

    fn follower(&self) -> Member {
        let leader = self.lab.leader(ETCD).host.number;
        self.lab.members(ETCD).into_iter().find(|member| member.host.number != leader).unwrap()
    }

    /// As `Lab::cure`. Then every member must take writes and hold all earlier ones.
    #[track_caller]
    fn cure(&self, cause: &str, person: impl Fn()) {
        self.lab.cure(cause, |_| person());
        for member in self.lab.members(ETCD) {
            self.write(&member);
            let keys = member.etcdctl("get --prefix --keys-only /acknowledged/");
            assert_eq!(keys.split_whitespace().count(), self.writes.get() as usize, "{member}");
        }
        self.lab.assert_healthy();
    }
}

fn nobody() {
    panic!("a command should have been enough");
}
