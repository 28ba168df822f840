//! `restore` and `recover`.

use crate::harness::{On, Story};

fn backed_up() -> Story {
    Story::founded(3).back_up()
}

fn all_reimaged() -> Story {
    backed_up().reimage("host1").reimage("host2").reimage("host3")
}

fn half_restored() -> Story {
    backed_up().kill_during("restore $SNAPSHOT", On::call("stop_unit|kill_unit").host("host3"))
}

fn majority_wiped() -> Story {
    Story::founded(3).wipe("host2").wipe("host3")
}

fn majority_off() -> Story {
    Story::founded(3).power_off("host2").power_off("host3")
}

plans! {
    restore_over_a_live_cluster: backed_up() => "restore $SNAPSHOT";
    restore_after_a_majority_was_wiped: backed_up().wipe("host2").wipe("host3") => "restore $SNAPSHOT";
    restore_with_a_member_off: backed_up().power_off("host3") => "restore $SNAPSHOT";
    restore_with_a_refused_login: backed_up().stop("host3").then(|world| world.host("host3").refuses_login = true) => "restore $SNAPSHOT";
    restore_without_a_lost_member: backed_up().power_off("host3") => "restore $SNAPSHOT --lost host3";
    restore_on_reimaged_hosts: all_reimaged() => "restore $SNAPSHOT";
    restore_on_reimaged_hosts_with_a_new_ca: all_reimaged() => "restore $SNAPSHOT --new-ca";
    restore_killed_after_a_stop: half_restored() => "restore $SNAPSHOT";
    restore_killed_after_a_launch: backed_up().kill_during("restore $SNAPSHOT", On::call("start_unit_once_with").nth(2)) => "restore $SNAPSHOT";
    restore_with_a_member_held: backed_up().run("member stop host3") => "restore $SNAPSHOT";
    abort_with_nothing_unfinished: Story::founded(3) => "abort";
    abort_after_the_stop_of_a_restore: half_restored() => "abort";
    abort_after_the_launch_of_one_member: backed_up().kill_during("restore $SNAPSHOT", On::call("start_unit_once_with")) => "abort";
    abort_after_a_restore_has_served: backed_up().kill_during("restore $SNAPSHOT", On::call("start_unit_once_with").nth(3)) => "abort";
    abort_during_a_recovery: majority_wiped().kill_during("recover", On::call("mark_staged")) => "abort";
    abort_during_a_rotation: Story::founded(3).run("certs rotate --ca") => "abort";
    apply_during_a_restore: half_restored() => "apply";
    apply_with_only_blank_hosts_and_a_refused_login: majority_wiped().then(|world| world.host("host1").refuses_login = true) => "apply";
    recover_with_one_member_off: Story::founded(3).power_off("host3") => "recover";
    recover_a_live_cluster: Story::founded(3) => "recover";
    recover_after_a_majority_was_wiped: majority_wiped() => "recover";
    recover_with_a_majority_stopped: Story::founded(3).stop("host2").stop("host3") => "recover";
    recover_with_a_majority_off: majority_off() => "recover";
    recover_without_the_lost_members: majority_off() => "recover --lost host2,host3";
    recover_without_a_survivor: majority_wiped().wipe("host1") => "recover";
    recover_killed_after_the_stop: majority_wiped().kill_during("recover", On::call("stop_unit|kill_unit").host("host1")) => "recover";
    apply_during_a_recovery: majority_wiped().kill_during("recover", On::call("stop_unit|kill_unit").host("host1")) => "apply";
}
