//! Each changing command under write load, hit by a fault at one of its steps. Running it again must finish the job.

mod fault;
mod machine;
mod operation;
mod trial;

use fastrand::Rng;

use crate::lab::{Lab, V3_5, have};
use fault::Fault;
use operation::Operation;
use trial::Trial;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

fn prepare(operation: Operation) -> Option<(Lab, Rng)> {
    let seed = setting("ETCDFORM_FAULT_SEED").unwrap_or(1) << 8 | operation as u64;
    (operation != Operation::Upgrade || have(&[V3_5])).then(|| (Lab::with_disks_in_memory(3), Rng::with_seed(seed)))
}

/// Random steps, with the faults in turn. Each operation begins with another fault.
fn sample(operation: Operation) {
    let Some((mut lab, mut chance)) = prepare(operation) else { return };
    let trials = setting("ETCDFORM_FAULT_TRIALS").unwrap_or(1) as usize;
    for fault in Fault::ALL.into_iter().cycle().skip(operation as usize).take(trials) {
        let mut pick = chance.fork();
        let step = Box::new(move |steps| pick.usize(1..=steps));
        assert!(Trial { operation, fault, step, chance: chance.fork() }.run(&mut lab), "no fault struck");
    }
}

/// One fault at every step.
fn sweep(operation: Operation, fault: Fault) {
    const MOST_STEPS: usize = 200;
    let Some((mut lab, mut chance)) = prepare(operation) else { return };
    let first = setting("ETCDFORM_FAULT_STEP").unwrap_or(1) as usize;
    // A step gets the same victim, whichever step the sweep began at.
    let seed = chance.u64(..) ^ (fault as u64) << 8;
    let mut strikes = |step| {
        let chance = Rng::with_seed(seed ^ step as u64);
        Trial { operation, fault, step: Box::new(move |_| step), chance }.run(&mut lab)
    };
    let past_the_end = (first..MOST_STEPS).find(|&step| !strikes(step));
    assert!(past_the_end.is_some_and(|step| step > first));
}

macro_rules! sweep_with {
    ($operation:ident, $($name:ident: $fault:ident),*) => {$(
        #[test]
        #[ignore = "needs root and test hosts"]
        fn $name() {
            super::sweep(super::Operation::$operation, super::Fault::$fault);
        }
    )*};
}

macro_rules! put_through_faults {
    ($($name:ident: $operation:ident),*) => {$(
        mod $name {
            #[test]
            #[ignore = "needs root and test hosts"]
            fn sample() {
                super::sample(super::Operation::$operation);
            }

            sweep_with!(
                $operation, sweep_kill: Kill, sweep_link_cut: LinkCut, sweep_power_cut: PowerCut,
                sweep_partition: Partition, sweep_full_disk: FullDisk, sweep_freeze: Freeze,
                sweep_hung_mount: HungMount
            );
        }
    )*};
}

put_through_faults!(
    create: Create, grow: Grow, reconfigure: Reconfigure, replace: Replace,
    rotate_leaves: RotateLeaves, rotate_ca: RotateCa, upgrade: Upgrade, restore: Restore
);
