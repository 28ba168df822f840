//! Routes to a host, and scripts and tunnels on a link, against real sshd.

use std::time::Duration;

use etcdform::spec::SshTarget;
use etcdform::ssh::{Dialer, ErrorKind, Link, Tunnel};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::lab::{Host, Lab, wait_until};
use crate::ssh_support::*;

/// Starts a service on the host's port 7 that sends back what it gets.
fn start_echo(host: &Host) {
    host.start_unit("echo", "systemd-socket-activate --listen 127.0.0.1:7 --accept --inetd cat");
    wait_until("the echo service listens", || !host.sh("ss -Hltn sport = :7").is_empty());
}

fn every_byte(size: usize) -> Vec<u8> {
    (0..=255).cycle().take(size).collect()
}

async fn assert_echoes(tunnel: &mut Tunnel) {
    let (sent, mut received) = (every_byte(1 << 20), vec![0; 1 << 20]);
    let (mut reader, mut writer) = tokio::io::split(tunnel);
    tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received)).unwrap();
    assert!(sent == received);
}

async fn assert_exact(link: &Link) {
    let input = every_byte(3 << 20);
    let output = link.run("cat; echo 'it`s \"$x\" \\!' >&2; exit 3", &input, DEADLINE).await.unwrap();
    assert_eq!((output.status, output.stderr.as_str()), (3, "it`s \"$x\" \\!\n"));
    assert!(output.stdout == input);
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn scripts_run_alike_under_noisy_profiles_and_other_shells() {
    let lab = Lab::new(1);
    let host = lab.host(1);
    host.write("/home/ops/.bashrc", "printf 'welcome'; echo careful >&2; umask 077; export LC_ALL=C.UTF-8\n");
    host.write("/etc/fish/conf.d/noise.fish", "echo welcome; echo careful >&2\n");
    // sudo warns when it cannot resolve the host's name.
    host.sh("mount -t tmpfs -o noexec tmpfs /tmp; echo '127.0.0.1 localhost' >/etc/hosts; chown ops: /home/ops/.ssh");
    host.write("/etc/sudoers.d/names", "Defaults fqdn\n");
    host.try_sh("sudo true").says("unable to resolve");

    for (shell, sh_is) in
        [("/bin/bash", "bash"), ("/bin/bash", "dash"), ("/usr/bin/fish", "dash"), ("/bin/dash", "dash")]
    {
        host.sh(&format!("usermod --shell {shell} ops; ln -sf {sh_is} /bin/sh"));
        let link = connect(&target(&lab, 1, &[])).await.unwrap();
        assert_exact(&link).await;
        let script = "set -- $SSH_CONNECTION; echo $(id -u) $3 $PWD $LC_ALL $(umask) $(command -v useradd)";
        assert_eq!(sh(&link, script).await, format!("0 {} / C 0022 /usr/sbin/useradd\n", host.ip));
        let seen = sh(&link, ": hunter2; cat /proc/[0-9]*/cmdline /proc/self/environ 2>/dev/null | tr -d '\\0'").await;
        assert!(seen.contains("etcdform") && !seen.contains("hunter2"));
    }

    host.sh("usermod --shell /usr/sbin/nologin ops");
    let link = connect(&target(&lab, 1, &[])).await.unwrap();
    assert_fails(link.run("true", b"", DEADLINE).await, ErrorKind::Login, "runs no commands");
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_local_connection_runs_scripts_and_opens_tunnels() {
    let link = connect(&SshTarget { local: true, sudo: Some(false), ..SshTarget::default() }).await.unwrap();
    assert_exact(&link).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        let (mut reader, mut writer) = listener.accept().await.unwrap().0.into_split();
        tokio::io::copy(&mut reader, &mut writer).await
    });
    assert_echoes(&mut link.tunnel("127.0.0.1", port).await.unwrap()).await;
    link.close().await;
    assert_fails(link.run("true", b"", DEADLINE).await, ErrorKind::Dropped, "lost");
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn a_lock_tunnels_and_scripts_fit_few_sessions_and_no_forwarding() {
    let lab = Lab::new(1);
    let host = lab.host(1);
    start_echo(&host);
    for settings in ["", "MaxSessions 2", "MaxSessions 2\nAllowTcpForwarding no"] {
        configure_sshd(&host, settings);
        let link = connect(&target(&lab, 1, &[])).await.unwrap();
        let lock = link.spawn("exec flock /run/held sh -c 'seq 100000; cat'").await.unwrap();
        let mut tunnels = join_all([(); 4].map(|()| link.tunnel("127.0.0.1", 7))).await;
        for _ in 0..12 {
            assert_eq!(sh(&link, "echo one").await, "one\n");
        }
        if !settings.contains("Forwarding") {
            assert_eq!(logged(&host, "Accepted publickey"), 1, "{settings}");
        }
        assert_eq!(join_all([(); 12].map(|()| sh(&link, "echo many"))).await, ["many\n"; 12]);
        for tunnel in &mut tunnels {
            assert_echoes(tunnel.as_mut().unwrap()).await;
        }
        assert_fails(link.tunnel("127.0.0.1", 9).await, ErrorKind::Refused, "127.0.0.1:9");

        // A target that hangs up ends the tunnel.
        let mut sshd = link.tunnel("127.0.0.1", 22).await.unwrap();
        sshd.write_all(b"hello\r\n").await.unwrap();
        let mut said = String::new();
        tokio::time::timeout(DEADLINE, sshd.read_to_string(&mut said)).await.unwrap().unwrap();
        assert!(said.starts_with("SSH-"), "{said}");

        assert!(!host.try_sh("flock --nonblock /run/held true").ok());
        drop((lock, tunnels));
        sh(&link, "flock /run/held true; while [ \"$(ss -Htn state established dport = :7)\" ]; do sleep 0.1; done")
            .await;
    }

    host.sh("usermod --shell /bin/dash ops; rm /usr/bin/bash");
    let link = connect(&target(&lab, 1, &[])).await.unwrap();
    assert_fails(link.tunnel("127.0.0.1", 7).await, ErrorKind::Unsupported, "no bash");
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn a_host_with_one_session_refuses_the_spare_and_needs_no_second_login() {
    let lab = Lab::new(1);
    let host = lab.host(1);
    configure_sshd(&host, "MaxSessions 1");
    let link = connect(&target(&lab, 1, &[])).await.unwrap();
    for _ in 0..5 {
        assert_eq!(sh(&link, "echo one").await, "one\n");
    }
    assert!(logged(&host, "no more sessions") > 0);
    assert_eq!(logged(&host, "Accepted publickey"), 1);
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn large_streams_pass_through_a_process_and_a_stuck_one_holds_nothing_up() {
    let lab = Lab::new(1);
    let link = connect(&target(&lab, 1, &[])).await.unwrap();

    let mut stuck = link.spawn("sleep 600").await.unwrap();
    let flood = every_byte(32 << 20);
    tokio::select! {
        _ = stuck.stdin.write_all(&flood) => panic!("input that nobody reads was buffered"),
        () = assert_exact(&link) => {}
    }

    let mut cat = link.spawn("cat; echo done >&2").await.unwrap();
    let mut echoed = Vec::new();
    let send = async { cat.stdin.write_all(&flood).await.and(cat.stdin.shutdown().await) };
    tokio::try_join!(send, cat.stdout.read_to_end(&mut echoed)).unwrap();
    let exit = cat.exit.await.unwrap();
    assert_eq!((exit.status, exit.stderr.as_str(), echoed == flood), (0, "done\n", true));

    assert_eq!(link.run("exit 4", &flood, DEADLINE).await.unwrap().status, 4);
    assert_eq!(link.run("kill -KILL $$", b"", DEADLINE).await.unwrap().status, 137);
    assert_fails(link.run("sleep 600", b"", Duration::from_millis(100)).await, ErrorKind::TimedOut, "did not finish");
    assert_eq!(sh(&link, "echo alive").await, "alive\n");
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn a_link_that_drops_is_never_taken_for_success() {
    let lab = Lab::new(1);
    let (host, target, dialer) = (lab.host(1), target(&lab, 1, &["ConnectTimeout=3"]), Dialer::new(options(), None));

    let link = dial(&dialer, &target).await.unwrap();
    let cut = "echo half; kill -KILL $(pgrep --full '^sshd: ops'); exit 0";
    assert_fails(link.run(cut, b"", DEADLINE).await, ErrorKind::Dropped, "lost");
    assert!(link.is_closed());

    let [idle, busy] = [dial(&dialer, &target).await.unwrap(), dial(&dialer, &target).await.unwrap()];
    let (waiting, mut upload) = (idle.spawn("cat").await.unwrap(), busy.spawn("cat >/dev/null").await.unwrap());
    host.block_port(22);
    let flood = every_byte(32 << 20);
    let all = async {
        tokio::join!(waiting.exit, upload.stdin.write_all(&flood), idle.tunnel("127.0.0.1", 22), dial(&dialer, &target))
    };
    let (exit, written, tunnel, redialled) = tokio::time::timeout(DEADLINE, all).await.unwrap();
    assert_fails(exit, ErrorKind::Dropped, "lost");
    assert_fails(tunnel, ErrorKind::Dropped, "lost");
    assert_fails(redialled, ErrorKind::Unreachable, "no answer");
    assert!(written.is_err() && idle.is_closed());
    assert_fails(upload.exit.await, ErrorKind::Dropped, "lost");

    host.clear_firewall();
    assert_root(dial(&dialer, &target).await).await;
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn hosts_behind_jump_hosts_are_reached_in_every_way_that_ssh_offers() {
    let lab = Lab::new(3);
    let [gate, middle, inner] = [1, 2, 3].map(|number| lab.host(number));
    for hidden in [&middle, &inner] {
        hidden.firewall(&format!("ip saddr {} reject", lab.gateway()));
    }
    let gate_key = new_key(&lab, "gate-key", "");
    authorize(&gate, &[&gate_key]);
    assert_fails(connect(&target(&lab, 3, &[])).await, ErrorKind::Unreachable, &inner.ip.to_string());

    let (home, key, known_hosts) = (lab.home(), lab.ssh_key(), lab.known_hosts());
    let (home, key, known_hosts) = (home.display(), key.display(), known_hosts.display());
    lab.write("conf.d/gate", format!("Host gate\n HostName {}\n IdentityFile {home}/gate-key\n", gate.ip));
    let config = format!(
        "Include {home}/conf.d/*\n\
         Host one\n ProxyJump gate\n\
         Host two\n ProxyJump gate,ops@{}:22\n\
         Host command\n ProxyCommand ssh -F {home}/config -W %h:%p gate\n\
         Host broken\n ProxyCommand sh -c 'echo no tunnel today >&2'\n\
         Host loop\n ProxyJump back\nHost back\n ProxyJump loop\n\
         Host one two command broken\n HostName {}\n\
         Host * !gate\n IdentityFile {key}\n\
         Host *\n User ops\n IdentityAgent none\n UserKnownHostsFile {known_hosts}\n",
        middle.ip, inner.ip
    );
    let args = vec!["-F".to_owned(), lab.write("config", config).display().to_string()];
    let alias = |name: &str| SshTarget { host: name.into(), args: args.clone(), ..SshTarget::default() };
    for (name, last_hop) in [("one", gate.ip), ("two", middle.ip), ("command", gate.ip)] {
        let link = connect(&alias(name)).await.unwrap();
        assert_eq!(sh(&link, "echo $(hostname) ${SSH_CONNECTION%% *}").await, format!("node3 {last_hop}\n"));
        assert_exact(&link).await;
    }
    assert_fails(connect(&alias("broken")).await, ErrorKind::Unreachable, "no tunnel today");
    assert_fails(connect(&alias("loop")).await, ErrorKind::Unsupported, "loop");

    let bastion = SshTarget { private_key: Some(gate_key), ..target(&lab, 1, &[]) };
    let behind = |bastion: &SshTarget| SshTarget { bastion: Some(bastion.clone().into()), ..target(&lab, 3, &[]) };
    let crowd = async |target: &SshTarget, count| Dialer::new(options(), None).connect_all(&vec![target; count]).await;
    configure_sshd(&gate, "MaxStartups 1\nMaxSessions 0");
    join_all(crowd(&behind(&bastion), 24).await.into_iter().map(assert_root)).await;
    assert_eq!(logged(&gate, "Connection from"), 1);
    join_all(crowd(&alias("command"), 6).await.into_iter().map(assert_root)).await;

    configure_sshd(&gate, "");
    for link in crowd(&behind(&target(&lab, 1, &[])), 5).await {
        assert_fails(link, ErrorKind::Login, &format!("jump host {}", gate.ip));
    }
    assert_eq!(logged(&gate, "Connection from"), 1);

    configure_sshd(&gate, "AllowTcpForwarding no");
    let (dialer, target) = (Dialer::new(options(), None), behind(&bastion));
    let before = dial(&dialer, &target).await.unwrap();
    assert_exact(&before).await;
    gate.sh("kill -KILL $(pgrep --full '^sshd: ops')");
    assert_fails(before.run("true", b"", DEADLINE).await, ErrorKind::Dropped, "lost");
    assert_root(dial(&dialer, &target).await).await;
    assert_fails(dial(&dialer, &SshTarget { port: Some(9), ..target }).await, ErrorKind::Unreachable, "refused");
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn sweep_hundreds_of_logins_share_one_bastion_connection() {
    let lab = Lab::new(2);
    configure_sshd(&lab.host(1), "");
    configure_sshd(&lab.host(2), "MaxStartups 100");
    let behind = |number| SshTarget {
        bastion: Some(target(&lab, 1, &[]).into()),
        ..target(&lab, 2, &[&format!("SetEnv=NUMBER={number}")])
    };
    let targets: Vec<_> = (0..300).map(behind).collect();
    let links = Dialer::new(options(), None).connect_all(&targets.iter().collect::<Vec<_>>()).await;
    join_all(links.into_iter().map(assert_root)).await;
    assert_eq!(logged(&lab.host(1), "Connection from"), 1);
}
