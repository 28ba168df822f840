//! What can go wrong during a run, and how it is put right.

use fastrand::Rng;

use crate::lab::{CERT_DIR, Host, Lab, Running};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill,
    LinkCut,
    PowerCut,
    Partition,
    FullDisk,
    Freeze,
    HungMount,
}

impl Fault {
    pub const ALL: [Self; 7] =
        [Self::Kill, Self::LinkCut, Self::PowerCut, Self::Partition, Self::FullDisk, Self::Freeze, Self::HungMount];

    /// The run is frozen meanwhile, so that the fault meets it at the step that it has reached.
    pub fn strike(self, lab: &Lab, victim: &Host, run: &Running, chance: &mut Rng) {
        run.signal("STOP");
        match self {
            Self::Kill => return run.signal("KILL"),
            Self::LinkCut => {
                victim.sh("ss -tK state established sport = :22");
                victim.firewall("tcp dport 22 reject with tcp reset");
            }
            Self::PowerCut => victim.power_off(),
            Self::Partition => lab.partition(&[victim.number]),
            Self::FullDisk => victim.fill_disk(),
            Self::Freeze => _ = victim.signal("etcd", "STOP"),
            Self::HungMount => {
                let folder =
                    chance.choice(["/var/backups", "/var/lib/etcd", CERT_DIR]).filter(|own| victim.exists(own));
                let folder = folder.unwrap_or("/var/backups");
                eprintln!("trial: {folder} hangs");
                victim.hang(folder);
            }
        }
        run.signal("CONT");
    }

    pub fn mend(self, lab: &Lab, victim: &Host) {
        match self {
            Self::Kill => {}
            Self::LinkCut | Self::Partition => lab.heal(),
            Self::PowerCut => victim.boot(),
            Self::FullDisk => victim.free_disk(),
            Self::Freeze => _ = victim.signal("etcd", "CONT"),
            Self::HungMount => victim.unhang(),
        }
    }
}
