//! `apply`: bootstrap, growing, shrinking, reconfiguring and repairing.

use crate::harness::{On, Story};

const EVENTS: &str = "etcd_events_cluster_enabled=true";
const SETTING: &str = "etcd_max_wals=9";

fn all_wiped() -> Story {
    Story::founded(3).wipe("host1").wipe("host2").wipe("host3")
}

plans! {
    blank_hosts: Story::blank(3) => "apply";
    blank_hosts_with_both_clusters: Story::blank(3).set(EVENTS) => "apply";
    blank_hosts_with_one_off: Story::blank(3).power_off("host3") => "apply";
    nothing_to_do: Story::founded(3) => "apply";
    second_cluster_enabled: Story::founded(3).set(EVENTS) => "apply";
    hosts_reordered: Story::founded(3).members(&[3, 1, 2]) => "apply";
    grow_from_one: Story::founded(1).members(&[1, 2, 3]) => "apply";
    grow_with_a_member_off: Story::founded(3).power_off("host3").members(&[1, 2, 3, 4]) => "apply";
    changed_setting: Story::founded(3).set(SETTING) => "apply";
    changed_setting_on_a_lone_member: Story::founded(1).set(SETTING) => "apply";
    changed_setting_with_a_member_stopped: Story::founded(3).stop("host3").set(SETTING) => "apply";
    changed_setting_with_a_member_off: Story::founded(3).power_off("host3").set(SETTING) => "apply";
    changed_setting_with_a_member_held: Story::founded(5).run("member stop host2").set(SETTING) => "apply";
    changed_version: Story::blank(3).set("etcd_version=3.5.37").run("apply").set("etcd_version=3.6.18") => "apply";
    member_stopped: Story::founded(3).stop("host2") => "apply";
    member_wiped: Story::founded(3).wipe("host2") => "apply";
    member_reimaged: Story::founded(3).reimage("host2") => "apply";
    client_reimaged: Story::founded(3).reimage("client") => "apply";
    client_off: Story::founded(3).power_off("client") => "apply";
    majority_stopped: Story::founded(3).stop("host2").stop("host3") => "apply";
    majority_off: Story::founded(3).power_off("host2").power_off("host3") => "apply";
    majority_wiped: Story::founded(3).wipe("host2").wipe("host3") => "apply";
    every_events_member_wiped: Story::blank(1).set("etcd_events_cluster_enabled=true").run("apply").then(|world| world.wipe("host1", "etcd-events")) => "apply";
    every_member_wiped: all_wiped() => "apply";
    every_member_wiped_and_a_new_cluster_asked_for: all_wiped() => "apply --new-cluster";
    every_member_reimaged: Story::founded(3).reimage("host1").reimage("host2").reimage("host3") => "apply";
    host_left_the_inventory: Story::founded(4).members(&[1, 2, 3]) => "apply";
    prune_a_host_that_is_off: Story::founded(4).power_off("host4").members(&[1, 2, 3]) => "apply --prune";
    prune_a_live_host: Story::founded(4).members(&[1, 2, 3]) => "apply --prune";
    prune_and_grow: Story::founded(3).power_off("host3").members(&[1, 2, 4]) => "apply --prune";
    prune_on_blank_hosts: Story::blank(3) => "apply --prune";
    killed_after_the_first_founder: Story::blank(3).kill_during("apply", On::call("start_unit").host("host1")) => "apply";
    killed_after_the_last_founder: Story::blank(3).kill_during("apply", On::call("start_unit").host("host3")) => "apply";
    killed_after_adding_a_learner:
        Story::founded(3).members(&[1, 2, 3, 4]).kill_during("apply", On::call("etcd.add_learner")) => "apply";
    killed_after_starting_a_learner:
        Story::founded(3).members(&[1, 2, 3, 4]).kill_during("apply", On::call("start_unit").host("host4")) => "apply";
    killed_with_a_member_stopped: Story::founded(3).set(SETTING).kill_during("apply", On::call("stop_unit|kill_unit").host("host2")).stop("host2") => "apply";
    killed_between_restarts: Story::founded(3).set(SETTING).kill_during("apply", On::call("start_unit").host("host2")) => "apply";
}
