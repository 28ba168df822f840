//! Whole commands over awkward or failing SSH.

use crate::lab::{CERT_DIR, ETCD, Host, Lab};
use crate::ssh_support::{authorize, configure_sshd, logged, new_key};

#[test]
#[ignore = "needs root and test hosts"]
fn a_cluster_is_built_through_a_bastion_on_hosts_that_allow_little() {
    let mut lab = Lab::new(4);
    let [strict, guarded, bare, gate] = [1, 2, 3, 4].map(|number| lab.host(number));
    let gate_key = new_key(&lab, "gate-key", "");
    authorize(&gate, &[&gate_key]);
    configure_sshd(&gate, "MaxStartups 1");
    for member in [&strict, &guarded, &bare] {
        member.firewall(&format!("ip saddr {} drop", lab.gateway()));
        configure_sshd(member, "MaxSessions 2\nAllowTcpForwarding no");
    }
    strict.write("/etc/fish/conf.d/noise.fish", "echo welcome; echo careful >&2\n");
    strict.sh("mount -t tmpfs -o noexec tmpfs /tmp; usermod --shell /usr/bin/fish ops");
    guarded.sh("echo 'ops:p$ w' | chpasswd; echo 'ops ALL=(ALL) ALL' >/etc/sudoers.d/ops");
    bare.sh("rm /usr/bin/sudo");
    lab.inventory
        .members(&[1, 2, 3])
        .group("bastion", &[4])
        .set("ansible_become", true)
        .set_on(3, "ansible_user", "root")
        .set_on(4, "ansible_ssh_private_key_file", gate_key.to_str());

    lab.inventory.set_on(2, "ansible_become_password", "p$ w");
    lab.converge("apply").never_says("p$ w");
    lab.assert_healthy();

    configure_sshd(&gate, "MaxStartups 1");
    let given = lab.inventory.get("ansible_ssh_common_args").unwrap().as_str().unwrap().to_owned();
    let mut without_ssh = |config: &str| {
        lab.inventory.set("ansible_ssh_common_args", format!("{given} -F {config}"));
        lab.spawn_command(lab.command("plan --exit-code -vv").env("PATH", lab.home())).finish()
    };
    without_ssh("site.conf").says("site.conf cannot be read, since the ssh command is not installed");
    without_ssh("none").succeeds().never_says("p$ w");
    assert_eq!(logged(&gate, "Connection from"), 1);
}

/// Makes `program` cut the host's SSH connections the first time that its arguments match, and then run as usual.
fn drop_link_at(host: &Host, program: &str, arguments: &str) {
    let script = format!(
        "#!/bin/sh\n\
         case \"$*\" in {arguments}) if mkdir /dropped-at-{program} 2>/dev/null; then kill -KILL $(pgrep --full '^sshd: ops'); fi; esac\n\
         exec /usr/bin/{program} \"$@\"\n"
    );
    host.write(&format!("/usr/local/sbin/{program}"), script);
    host.sh(&format!("chmod +x /usr/local/sbin/{program}"));
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_run_goes_on_after_its_link_drops_in_the_middle_of_a_command() {
    let mut lab = Lab::new(3);
    drop_link_at(&lab.host(2), "tar", "*x*");
    lab.run("apply").succeeds();
    assert!(lab.host(2).exists("/dropped-at-tar"));
    lab.assert_healthy();

    let load = lab.load();
    drop_link_at(&lab.host(3), "systemctl", "*start*|*stop*");
    // The run is back, and plans again, while the member that it restarted is still out of the others' reach.
    let cut_off = "mkdir /cut-off || exit 0; nft add table inet late; \
        nft 'add chain inet late input { type filter hook input priority 0; }'; \
        nft add rule inet late input tcp sport 2380 drop; nft add rule inet late input tcp dport 2380 drop; \
        systemd-run --on-active=8 --timer-property=AccuracySec=1s nft delete table inet late";
    lab.host(3).write("/root/cut-off", cut_off);
    lab.host(3)
        .write("/etc/systemd/system/etcd.service.d/late.conf", "[Service]\nExecStartPre=+/bin/sh /root/cut-off\n");
    lab.move_leader(ETCD, 1);
    lab.inventory.set("etcd_max_wals", 7);
    lab.run("apply").succeeds();
    assert!(lab.host(3).exists("/dropped-at-systemctl"));
    load.finish();
    for member in lab.all_members() {
        assert_eq!(member.environment()["ETCD_MAX_WALS"], "7", "{member}");
    }
    lab.run("plan --exit-code").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_slow_clock_is_reported_and_a_dead_client_host_holds_up_no_other() {
    let mut lab = Lab::new(3);
    let [member, slow, dead] = [1, 2, 3].map(|number| lab.host(number));
    lab.inventory.members(&[1]).group("etcd_clients", &[2, 3]);
    // Test hosts share the kernel's clock.
    slow.write("/usr/local/sbin/date", "#!/bin/sh\nexec /usr/bin/date --date '10 minutes ago' \"$@\"\n");
    slow.sh("chmod +x /usr/local/sbin/date");
    dead.block_port(22);
    let slow_time = time::OffsetDateTime::now_utc() - time::Duration::minutes(10);

    lab.run("apply").exits(1).says("node3").says("the clock on node2").says("behind").never_says("the clock on node1");
    lab.assert_healthy();
    for pem in [slow.read(&format!("{CERT_DIR}/node-node2.pem")), member.read(&format!("{CERT_DIR}/ca.pem"))] {
        let (_, pem) = x509_parser::pem::parse_x509_pem(pem.as_bytes()).unwrap();
        assert!(pem.parse_x509().unwrap().validity().not_before.to_datetime() < slow_time);
    }

    dead.clear_firewall();
    let pids = lab.pids();
    lab.converge("apply");
    assert!(dead.exists(&format!("{CERT_DIR}/node-node3.pem")));
    assert_eq!(lab.pids(), pids);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_refused_login_or_sudo_is_reported_with_the_way_to_fix_it() {
    let lab = Lab::new(2);
    lab.host(1).write("/etc/sudoers.d/ops", "ops ALL=(ALL) ALL\n");
    authorize(&lab.host(2), &[]);

    let refused = lab.unchanged_by(|| lab.run("apply"));
    assert!(!refused.ok(), "{refused}");
    refused.says("node1").says("--ask-become-pass").says("node2").says("--private-key");
}
