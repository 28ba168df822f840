//! The commands that are put through faults: how each is made necessary, and what shows that it was done.

use crate::certs_support::let_a_day_pass;
use crate::certs_support::{ClientFiles, on_disk};
use crate::lab::{BOTH, ETCD, Lab, V3_5, V3_6};
use crate::member_support::{copies_set_aside, ids, own_ids};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Create,
    Grow,
    Reconfigure,
    Replace,
    RotateLeaves,
    RotateCa,
    Upgrade,
    Restore,
}

pub type Proof = Box<dyn FnOnce(&Lab)>;

impl Operation {
    pub fn command(self) -> String {
        match self {
            Self::Create | Self::Grow | Self::Reconfigure => "apply".into(),
            Self::Replace => "member replace node3".into(),
            Self::RotateLeaves => "certs rotate".into(),
            Self::RotateCa => "certs rotate --ca --clients-reloaded".into(),
            Self::Upgrade => format!("upgrade --to {V3_6}"),
            Self::Restore => "restore saved.db".into(),
        }
    }

    /// Gives the command work to do, on blank hosts or on what its last trial left.
    pub fn arrange(self, lab: &mut Lab) -> Proof {
        let is_founded = lab.host(1).member(ETCD).pid().is_some();
        match self {
            Self::Create | Self::Upgrade if is_founded => lab.reimage(&[1, 2, 3]),
            Self::Grow if is_founded => {
                lab.inventory.members(&[1, 2, 3]);
                lab.run("apply --prune --yes").succeeds();
                lab.reimage(&[4]);
            }
            Self::Grow => drop(lab.add_hosts(1)),
            _ => {}
        }
        if self == Self::Upgrade {
            lab.inventory.set("etcd_version", V3_5);
        }
        if self != Self::Create {
            lab.run("apply --yes").succeeds();
        }
        match self {
            // For these two, healthy clusters of the inventory's members are all the proof.
            Self::Create => Box::new(Lab::assert_healthy),
            Self::Grow => {
                lab.inventory.members(&[1, 2, 3, 4]);
                Box::new(Lab::assert_healthy)
            }
            Self::Reconfigure => reconfigure(lab),
            Self::Replace => replace(lab),
            Self::RotateLeaves => rotate_leaves(lab),
            Self::RotateCa => {
                let_a_day_pass(lab);
                let old = ClientFiles::current(lab).kept(lab);
                Box::new(move |lab| old.assert_refused(lab))
            }
            Self::Upgrade => {
                lab.inventory.unset("etcd_version");
                Box::new(|lab| lab.all_members().iter().for_each(|member| assert_eq!(member.status().version, V3_6)))
            }
            Self::Restore => restore(lab),
        }
    }
}

fn reconfigure(lab: &mut Lab) -> Proof {
    let wals = lab.inventory.get("etcd_max_wals").and_then(|value| value.as_u64()).unwrap_or(5) + 1;
    lab.inventory.set("etcd_max_wals", wals);
    Box::new(move |lab| {
        for member in lab.all_members() {
            assert_eq!(member.environment()["ETCD_MAX_WALS"], wals.to_string(), "{member}");
        }
    })
}

fn replace(lab: &Lab) -> Proof {
    let host = lab.host(3);
    // Earlier trials' copies would fill the disk.
    host.sh("rm -rf /var/lib/etcd*/set-aside-*");
    let replaced = own_ids(&host);
    Box::new(move |lab| {
        assert!(replaced.iter().all(|id| !ids(&lab.host(1)).contains(id)));
        assert!(BOTH.into_iter().all(|cluster| copies_set_aside(&host.member(cluster)) > 0));
    })
}

fn rotate_leaves(lab: &Lab) -> Proof {
    let serials = |lab: &Lab| -> Vec<String> {
        lab.hosts().iter().flat_map(|host| ["member", "admin"].map(|role| on_disk(host, role).serial)).collect()
    };
    let old = serials(lab);
    Box::new(move |lab| {
        assert!(serials(lab).iter().all(|serial| !old.contains(serial)));
        ClientFiles::current(lab).assert_accepted(lab);
    })
}

fn restore(lab: &Lab) -> Proof {
    lab.hosts().iter().for_each(|host| drop(host.sh("rm -rf /var/lib/etcd/set-aside-*")));
    let first = lab.host(1).member(ETCD);
    first.put("/restored", "before");
    std::fs::remove_file(lab.home().join("saved.db")).ok();
    lab.run("backup create --cluster etcd --out saved.db").succeeds();
    first.put("/restored", "after");
    let served = first.status().revision;
    Box::new(move |lab| {
        for member in lab.members(ETCD) {
            assert_eq!(member.get("/restored"), "before", "{member}");
            assert!(member.status().revision > served && copies_set_aside(&member) > 0, "{member}");
        }
    })
}
