//! Scenarios, each with the plan or refusal that it leads to. After a change that is meant,
//! `INSTA_UPDATE=always cargo test --test plans` writes the snapshots again; review their diff.

/// One test and one snapshot for each `name: story => command;`.
macro_rules! plans {
    ($($name:ident: $story:expr => $command:literal;)*) => {$(
        #[test]
        fn $name() {
            let mut story = $story;
            let [first, again] = [(); 2].map(|()| story.attempt(concat!($command, " --dry-run")).json);
            assert_eq!(first["digest"], again["digest"], "the digest covers something that each run draws anew");
            let plan = crate::outline::outline($command, &first);
            let name = format!("{}-{}", module_path!().trim_start_matches("plans::"), stringify!($name));
            insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
                insta::assert_snapshot!(name, plan);
            });
        }
    )*};
}

mod adoption;
mod apply;
mod certs;
mod disaster;
mod kubeadm;
mod maintenance;
mod member;
mod outline;
mod status;
mod text;
mod version;
// The simulation uses all of it, and is checked for dead code.
#[allow(dead_code, unused_imports)]
#[path = "../simulation/harness/mod.rs"]
mod harness;
