//! `upgrade` and `downgrade`.

use crate::harness::{On, Story};

fn on(version: &str) -> Story {
    Story::blank(3).set(&format!("etcd_version={version}")).run("apply")
}

fn half_upgraded() -> Story {
    on("3.6.18").kill_during("upgrade --to 3.7.1", On::call("start_unit").host("host2"))
}

plans! {
    upgrade_a_patch: on("3.6.12") => "upgrade --to 3.6.18";
    upgrade_a_minor: on("3.6.18") => "upgrade --to 3.7.1";
    upgrade_from_3_5: on("3.5.37") => "upgrade --to 3.6.18";
    upgrade_two_minors: on("3.5.37") => "upgrade --to 3.7.1";
    upgrade_to_the_same: on("3.6.18") => "upgrade";
    upgrade_to_an_older_release: on("3.6.18") => "upgrade --to 3.6.12";
    upgrade_with_a_member_stopped: on("3.6.18").stop("host3") => "upgrade --to 3.7.1";
    upgrade_with_a_member_off: on("3.6.18").power_off("host3") => "upgrade --to 3.7.1";
    upgrade_killed_between_restarts: half_upgraded() => "upgrade";
    apply_during_an_upgrade: half_upgraded() => "apply";
    downgrade_during_an_upgrade: half_upgraded() => "downgrade --to 3.6.18";
    downgrade_a_patch: on("3.6.18") => "downgrade --to 3.6.12";
    downgrade_a_minor: on("3.7.1") => "downgrade --to 3.6.18";
    downgrade_two_minors: on("3.7.1") => "downgrade --to 3.5.37";
    downgrade_from_3_5: on("3.5.37") => "downgrade --to 3.4.45";
}
