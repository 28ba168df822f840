//! `member stop`, `start`, `replace` and `remove`.

use crate::harness::{On, Story};

fn both_clusters() -> Story {
    Story::blank(3).set("etcd_events_cluster_enabled=true").run("apply")
}

fn held() -> Story {
    Story::founded(3).run("member stop host2")
}

plans! {
    stop_a_follower: Story::founded(3) => "member stop host2";
    stop_in_both_clusters: both_clusters() => "member stop host2";
    stop_again: held() => "member stop host2";
    stop_a_second_member: held() => "member stop host3";
    stop_a_second_member_with_downtime: held() => "member stop host3 --allow-downtime";
    stop_an_unknown_host: Story::founded(3) => "member stop host9";
    start_a_held_member: held() => "member start host2";
    start_a_running_member: Story::founded(3) => "member start host2";
    start_a_held_member_that_was_wiped: held().wipe("host2") => "member start host2";
    start_with_one_of_two_members_wiped: both_clusters().wipe("host2") => "member start host2";
    start_without_a_quorum: held().run("member stop host3 --allow-downtime") => "member start host2";
    replace_a_live_member: Story::founded(3) => "member replace host2";
    replace_a_wiped_member: Story::founded(3).wipe("host2") => "member replace host2";
    replace_a_member_that_is_off: Story::founded(3).power_off("host2") => "member replace host2";
    replace_while_another_is_stopped: Story::founded(3).stop("host3") => "member replace host2";
    replace_a_lone_member: Story::founded(1) => "member replace host1";
    replace_killed_after_the_removal:
        Story::founded(3).kill_during("member replace host2", On::call("etcd.remove")) => "member replace host2";
    remove_a_live_member: Story::founded(3) => "member remove host2";
    remove_in_both_clusters: both_clusters() => "member remove host2";
    remove_a_member_that_is_off: Story::founded(3).power_off("host2") => "member remove host2";
    remove_while_another_is_off: Story::founded(3).power_off("host3") => "member remove host2";
    remove_without_a_quorum: Story::founded(3).stop("host2").stop("host3") => "member remove host2";
    remove_the_last_member: Story::founded(1) => "member remove host1";
    remove_again: Story::founded(3).run("member remove host2") => "member remove host2";
    remove_killed_after_the_removal:
        Story::founded(3).kill_during("member remove host2", On::call("etcd.remove")) => "member remove host2";
    removed_host_comes_back:
        Story::founded(3).power_off("host2").run("member remove host2").power_on("host2") => "apply";
}
