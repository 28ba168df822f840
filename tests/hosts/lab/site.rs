//! A lab's number, which decides its network and its folder, and the script that runs its hosts.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;

use super::assets;
use super::outcome::Outcome;

/// The rest belong to `scripts/demo` and `scripts/bench`.
const NUMBERS: RangeInclusive<u8> = 10..=250;

pub(super) struct Site {
    pub number: u8,
    pub dir: PathBuf,
    pub disks_in_memory: bool,
    /// The kernel releases it when the process dies, which is how a stale lab is told from a live one.
    _claim: File,
}

impl Site {
    pub fn allocate() -> Self {
        static SWEEP: Once = Once::new();
        SWEEP.call_once(|| {
            let used = NUMBERS.filter(|&number| folder(number).exists());
            used.filter_map(Self::claim).for_each(|stale| drop(stale.destroy()));
        });
        let site = NUMBERS.filter_map(Self::claim).find(|site| !site.dir.exists() || site.destroy().code == Some(0));
        site.expect("every lab number is in use")
    }

    fn claim(number: u8) -> Option<Self> {
        let dir = folder(number);
        let claim = fs::create_dir_all(assets::home().join("labs"))
            .and_then(|()| File::create(dir.with_extension("lock")))
            .expect("host tests need root: run them with scripts/test");
        claim.try_lock().ok()?;
        Some(Self { number, dir, disks_in_memory: false, _claim: claim })
    }

    pub fn address(&self, last: u8) -> Ipv4Addr {
        Ipv4Addr::new(10, 213, self.number, last)
    }

    pub fn script(&self, verb: &str, hosts: &[u8]) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/hosts"));
        command.arg(self.number.to_string()).arg(verb).args(hosts.iter().map(u8::to_string));
        command.env("DISK", if self.disks_in_memory { "memory" } else { "" });
        command
    }

    pub fn destroy(&self) -> Outcome {
        Outcome::of(&mut self.script("destroy", &[]))
    }
}

fn folder(number: u8) -> PathBuf {
    assets::home().join(format!("labs/{number}"))
}
