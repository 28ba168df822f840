//! A member in a virtual machine, where a power cut loses the page cache and SELinux enforces its policy.

use super::operation::Operation;
use super::trial::run_again;
use crate::lab::{Host, Lab, V3_5, have, wait_until};

/// Each cut comes just after the machine has reported a step as done, when a missing flush costs the most.
const CUTS: [(Operation, &str); 3] = [
    (Operation::Upgrade, r"^node3: (restart|upgrade) etcd\b.* done"),
    (Operation::RotateCa, r"^node3: .*member-node3.* done"),
    (Operation::Restore, r"^node3: replace-data etcd\b.* done"),
];

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_power_cuts_that_lose_the_page_cache() {
    if !have(&["vm", V3_5]) {
        return;
    }
    let mut lab = Lab::new(2);
    lab.add_hosts_with_image(1, "vm");
    lab.inventory.members(&[1, 2, 3]).set("etcd_election_timeout", 5000);
    let machine = lab.host(3);
    assert_eq!(machine.sh("getenforce; stat -fc %T /sys/fs/cgroup"), "Enforcing\ncgroup2fs");

    for (operation, step) in CUTS {
        let (proof, command) = (operation.arrange(&mut lab), operation.command());
        let mut run = lab.spawn(&format!("{command} --yes"));
        run.wait_for_line(step);
        run.signal("STOP");
        cut_power(&machine);
        run.signal("CONT");
        let first = run.finish();
        eprintln!("{first}");
        machine.boot();
        if !first.ok() {
            run_again(&lab, &command);
        }

        // A run that has succeeded has left nothing in the cache either.
        machine.sh("echo text >/root/unflushed");
        cut_power(&machine);
        machine.boot();
        assert_eq!(machine.try_sh("cat /root/unflushed").stdout, "", "the page cache survived");
        lab.assert_healthy();
        proof(&lab);
        lab.run("plan --exit-code").succeeds();
    }
    assert_eq!(denials(&machine), "");
    // A denial would have been seen.
    assert!(!machine.try_sh("runcon system_u:system_r:sshd_t:s0 true").ok());
    wait_until("the denial is logged", || !denials(&machine).is_empty());
}

/// The cut may take the end of the audit log with it, so that is read first.
#[track_caller]
fn cut_power(machine: &Host) {
    assert_eq!(denials(machine), "");
    machine.power_off();
}

fn denials(machine: &Host) -> String {
    machine.sh("sed -n /denied/p /var/log/audit/audit.log")
}
