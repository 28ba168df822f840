//! Runs etcdform's real commands against simulated hosts, with a checker that looks after every call.

mod aborting;
mod adoption;
mod bootstrap;
mod gate;
mod generator;
mod guards;
mod harness;
mod installations;
mod interruptions;
mod kubeadm;
mod kubernetes;
mod members;
mod person;
mod pods;
mod releases;
mod remedies;
mod restoring;
mod sabotage;
mod split_brain;
mod strangers;
mod tls_files;
mod tls_move;
mod unlisted;
mod workers;
mod wrong_hosts;

use std::ops::Range;

use crate::generator::Teller;
use crate::harness::lies::Lie;

/// Seeds from here on tell of mistaken inventories.
const MISTAKES: u64 = 1000;

/// Of the others, odd seeds tell of a host that lies. `SEED=7 cargo test --test simulation stories_0` tells that story alone.
fn tell(seeds: Range<u64>) {
    let chosen = std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let mut failures = Vec::new();
    for seed in chosen.map_or(seeds, |seed| seed..seed + 1) {
        let mut teller = Teller::new(seed);
        let lie = Lie::ALL[seed as usize / 2 % Lie::ALL.len()];
        let verdict = match seed {
            MISTAKES.. => teller.tell_of_mistakes(),
            _ if seed % 2 == 0 => teller.tell_of_faults(),
            _ => teller.tell_of_a_lie(lie),
        };
        eprintln!("seed {seed}: {verdict:?}");
        if verdict.is_err() {
            failures.push((seed, teller.story.told.join("\n")));
        }
    }
    if let Some((seed, told)) = failures.iter().min_by_key(|(_, told)| told.len()) {
        panic!("{} stories ended badly; the shortest is that of seed {seed}:\n{told}", failures.len());
    }
}

/// In several tests, so that they run side by side.
macro_rules! stories {
    ($($(#[$attribute:meta])* $name:ident: $seeds:expr;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            tell($seeds);
        }
    )*};
}

stories! {
    stories_0: 0..7;
    stories_1: 7..14;
    #[ignore = "takes seconds; scripts/test runs it"]
    stories_2: 14..20;
    #[ignore = "takes seconds; scripts/test runs it"]
    stories_3: 20..26;
    mistakes_0: 1000..1004;
    #[ignore = "takes seconds; scripts/test runs it"]
    mistakes_1: 1004..1014;
    #[ignore = "takes minutes"]
    sweep_of_mistakes: 1014..1200;
    #[ignore = "takes minutes"]
    sweep_0: 26..300;
    #[ignore = "takes minutes"]
    sweep_1: 300..600;
}
