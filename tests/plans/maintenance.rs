//! `restart`, `backup create`, `defrag` and `reset`.

use crate::harness::{On, Story};

plans! {
    restart: Story::founded(3) => "restart";
    restart_a_lone_member: Story::founded(1) => "restart";
    restart_a_lone_member_with_downtime: Story::founded(1) => "restart --allow-downtime";
    restart_with_a_member_stopped: Story::founded(3).stop("host3") => "restart";
    restart_with_a_member_off: Story::founded(3).power_off("host3") => "restart";
    restart_five_with_a_member_off: Story::founded(5).power_off("host3") => "restart";
    restart_killed_with_a_member_stopped: Story::founded(3).kill_during("restart", On::call("stop_unit|kill_unit").host("host2")).stop("host2") => "restart";
    backup: Story::founded(3) => "backup create";
    backup_with_a_member_off: Story::founded(3).power_off("host2") => "backup create";
    backup_without_a_quorum: Story::founded(3).stop("host2").stop("host3") => "backup create";
    backup_of_blank_hosts: Story::blank(3) => "backup create";
    defrag: Story::founded(3) => "defrag";
    defrag_below_the_threshold: Story::founded(3) => "defrag --threshold 90";
    defrag_under_nospace: Story::founded(3).fill() => "defrag";
    defrag_with_a_member_off: Story::founded(3).power_off("host3") => "defrag";
    reset: Story::founded(3) => "reset";
    reset_and_purge: Story::founded(3) => "reset --purge";
    reset_with_a_member_off: Story::founded(3).power_off("host3") => "reset";
    reset_blank_hosts: Story::blank(3) => "reset";
}
