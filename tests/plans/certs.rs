//! `certs rotate`, with and without the CA.

use crate::harness::{On, Story};

fn half_rotated() -> Story {
    Story::founded(3)
        .run("certs rotate --ca")
        .kill_during("certs rotate --ca --clients-reloaded", On::call("start_unit").host("host2"))
}

plans! {
    rotate: Story::founded(3) => "certs rotate";
    rotate_with_a_member_off: Story::founded(3).power_off("host3") => "certs rotate";
    rotate_without_a_quorum: Story::founded(3).stop("host2").stop("host3") => "certs rotate";
    rotate_ca: Story::founded(3) => "certs rotate --ca";
    rotate_ca_with_a_member_off: Story::founded(3).power_off("host3") => "certs rotate --ca";
    rotate_ca_with_a_refused_login: Story::founded(3).then(|world| world.host("host3").refuses_login = true) => "certs rotate --ca";
    rotate_ca_with_a_client_off: Story::founded(3).power_off("client") => "certs rotate --ca";
    rotate_ca_on_a_lone_member: Story::founded(1) => "certs rotate --ca";
    rotate_ca_killed_between_restarts: half_rotated() => "certs rotate --ca";
    apply_during_a_rotation: half_rotated() => "apply";
    upgrade_during_a_rotation: half_rotated() => "upgrade --to 3.7.1";
    rotate_ca_before_clients_reloaded: Story::founded(3).run("certs rotate --ca") => "certs rotate --ca";
    rotate_ca_after_clients_reloaded:
        Story::founded(3).run("certs rotate --ca") => "certs rotate --ca --clients-reloaded";
}
