//! Host keys, user keys, passwords and sudo, against real sshd.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use etcdform::secret::Secret;
use etcdform::spec::SshTarget;
use etcdform::ssh::{Dialer, ErrorKind, Options};

use crate::lab::{Lab, Outcome, wait_until};
use crate::ssh_support::*;

struct Agent {
    process: Child,
    socket: PathBuf,
}

impl Agent {
    fn start(lab: &Lab) -> Self {
        let socket = lab.home().join("agent");
        let process = Command::new("ssh-agent").arg("-Da").arg(&socket).stdout(Stdio::null()).spawn().unwrap();
        wait_until("the agent listens", || socket.exists());
        Self { process, socket }
    }

    fn add(&self, key: &Path) {
        Outcome::of(Command::new("ssh-add").arg(key).env("SSH_AUTH_SOCK", &self.socket)).succeeds();
    }

    fn target(&self, lab: &Lab, key: Option<&Path>) -> SshTarget {
        let target = target(lab, 1, &[&format!("IdentityAgent={}", self.socket.display())]);
        SshTarget { private_key: key.map(Into::into), ..target }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

fn knowing(lab: &Lab, host: u8, file: &Path, option: &str) -> SshTarget {
    target(lab, host, &[&format!("UserKnownHostsFile={}", file.display()), option])
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn host_keys_are_matched_as_ssh_matches_them() {
    let lab = Lab::new(1);
    let (host, ip) = (lab.host(1), lab.host(1).ip);
    let (authority, stranger) = (public(&new_key(&lab, "ca", "")), public(&new_key(&lab, "stranger", "")));
    host.sh("cd /etc/ssh; for type in ecdsa rsa; do ssh-keygen -q -t $type -N '' -f ssh_host_${type}_key; done");
    let [ed25519, ecdsa, rsa] =
        ["ed25519", "ecdsa", "rsa"].map(|kind| host.read(&format!("/etc/ssh/ssh_host_{kind}_key.pub")));
    let certify = |arguments: &str| {
        keygen(
            &lab,
            &format!("-s ca -I node1 {arguments} {}", host.path("/etc/ssh/ssh_host_ed25519_key.pub").display()),
        );
        configure_sshd(&host, "HostCertificate /etc/ssh/ssh_host_ed25519_key-cert.pub");
    };
    let with = async |known: String| connect(&knowing(&lab, 1, &lab.write("known", known), "BatchMode=no")).await;

    certify(&format!("-h -n {ip}"));
    for known in [format!("{ip} {ecdsa}"), format!("10.213.*\t{rsa}"), format!("@cert-authority 10.* {authority}")] {
        assert_root(with(known).await).await;
    }
    let hashed = lab.write("hashed", format!("{ip} {ecdsa}"));
    keygen(&lab, "-H -f hashed");
    assert_root(with(fs::read_to_string(hashed).unwrap()).await).await;

    configure_sshd(&host, "HostCertificate /etc/ssh/ssh_host_ed25519_key-cert.pub");
    for (known, says) in [
        (format!("{ip} {stranger}"), "has changed"),
        (format!("{ip} {ed25519}@revoked * {ed25519}"), "is revoked"),
        (format!("@cert-authority * {authority}@revoked * {authority}"), "is revoked"),
        (format!("@cert-authority * {stranger}"), "is not known"),
    ] {
        assert_fails(with(known).await, ErrorKind::HostKey, says);
    }
    let changed = knowing(&lab, 1, &lab.write("known", format!("{ip} {stranger}")), "StrictHostKeyChecking=no");
    assert_fails(connect(&changed).await, ErrorKind::HostKey, "has changed");
    assert_eq!((logged(&host, "Connection from"), logged(&host, "publickey")), (5, 0));

    for (arguments, says) in
        [("-h -n other", "is for other"), ("-h -V -2d:-1d", "has expired"), ("", "a user's certificate")]
    {
        certify(arguments);
        assert_fails(with(format!("@cert-authority * {authority}")).await, ErrorKind::HostKey, says);
    }

    configure_sshd(&host, "KexAlgorithms ecdh-sha2-nistp256\nCiphers aes256-ctr\nHostKeyAlgorithms rsa-sha2-256");
    assert_root(with(format!("{ip} {rsa}")).await).await;
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn unknown_host_keys_follow_the_settings_and_are_one_question() {
    let lab = Lab::new(2);
    let file = lab.home().join("new folder/known");
    let targets = [1, 2].map(|host| target(&lab, host, &[&format!("UserKnownHostsFile=\"{}\"", file.display())]));
    let both = [&targets[0], &targets[1]];

    assert_fails(connect(both[0]).await, ErrorKind::HostKey, "--accept-new-host-keys");
    let (_, dialer) = Person::answering("no");
    assert_fails(dial(&dialer, both[0]).await, ErrorKind::HostKey, "SHA256:");
    assert!(!file.exists());

    let (person, dialer) = Person::answering("yes");
    let strict = knowing(&lab, 1, Path::new("/dev/null"), "StrictHostKeyChecking=yes");
    assert_fails(dial(&dialer, &strict).await, ErrorKind::HostKey, "is not known");
    for link in dialer.connect_all(&both).await {
        assert_root(link).await;
    }
    assert_eq!(person.questions(), [format!("{} {}", lab.host(1).ip, lab.host(2).ip)]);
    assert_root(connect(both[1]).await).await;

    let fresh = |name: &str, option| knowing(&lab, 1, &lab.home().join(name), option);
    assert_root(connect(&fresh("a", "StrictHostKeyChecking=accept-new")).await).await;
    assert_root(connect(&SshTarget { host_key_checking: Some(false), ..fresh("b", "HashKnownHosts=yes") }).await).await;
    let by_flag = Options { accept_new_host_keys: true, known_hosts: Some(lab.home().join("c")), ..options() };
    assert_root(dial(&Dialer::new(by_flag, None), &target(&lab, 1, &[])).await).await;
    for name in ["a", "b", "c"] {
        keygen(&lab, &format!("-F {} -f {name}", lab.host(1).ip));
    }

    let (learned, all) = (lab.home().join("learned"), lab.known_hosts());
    let relay = "exec 3<>/dev/tcp/%h/%p; cat <&3 & exec cat >&3";
    let proxy = format!("ProxyCommand=bash -c 'cp {} {}; {relay}'", all.display(), learned.display());
    assert_root(connect(&knowing(&lab, 1, &learned, &proxy)).await).await;
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn key_files_certificates_and_the_agent_log_in() {
    let lab = Lab::new(1);
    let host = lab.host(1);
    let authority = new_key(&lab, "ca", "");
    host.write("/etc/ssh/users.pub", public(&authority));
    let sshd = || configure_sshd(&host, "TrustedUserCAKeys /etc/ssh/users.pub\nPasswordAuthentication no");
    sshd();
    let with = |key: &Path| SshTarget { private_key: Some(key.into()), ..target(&lab, 1, &[]) };

    let rsa = new_key(&lab, "rsa", "-t rsa -b 2048 -m PEM");
    let ecdsa = new_key(&lab, "ecdsa", "-t ecdsa");
    let locked = new_key(&lab, "locked", "-a 1 -N 'open sesame'");
    let locked_pem = new_key(&lab, "locked-pem", "-t rsa -b 2048 -m PEM -N 'open sesame'");
    let unwanted = new_key(&lab, "unwanted", "-a 1 -N 'open sesame'");
    let signed = new_key(&lab, "signed", "");
    keygen(&lab, "-s ca -I ops -n ops signed.pub");
    authorize(&host, &[&rsa, &ecdsa, &locked, &locked_pem]);
    let from_windows = lab.write("crlf", fs::read_to_string(&ecdsa).unwrap().replace('\n', "\r\n"));
    for key in [&rsa, &ecdsa, &signed, &from_windows] {
        assert_root(connect(&with(key)).await).await;
    }

    let apart = lab.write("apart", fs::read(&signed).unwrap());
    let certificate = format!("IdentityFile={}-cert.pub", signed.display());
    assert_root(connect(&SshTarget { private_key: Some(apart), ..target(&lab, 1, &[&certificate]) }).await).await;

    assert_fails(connect(&with(&locked)).await, ErrorKind::Login, "it is encrypted");
    assert_fails(connect(&with(Path::new("/no/such/key"))).await, ErrorKind::Login, "/no/such/key: cannot read");
    fs::remove_file(locked_pem.with_extension("pub")).unwrap();
    let (person, dialer) = Person::answering("open sesame");
    for link in dialer.connect_all(&[&with(&locked), &with(&locked), &with(&locked_pem)]).await {
        assert_root(link).await;
    }
    assert_fails(dial(&dialer, &with(&unwanted)).await, ErrorKind::Login, "refused the login as ops");
    assert_eq!(person.questions().len(), 2, "{:?}", person.questions());
    assert_fails(dial(&Person::answering("wrong").1, &with(&locked)).await, ErrorKind::Login, "no passphrase unlocked");

    let agent = Agent::start(&lab);
    agent.add(&signed);
    assert_root(connect(&agent.target(&lab, None)).await).await;
    Outcome::of(Command::new("ssh-add").arg("-D").env("SSH_AUTH_SOCK", &agent.socket)).succeeds();
    (0..10).for_each(|number| agent.add(&new_key(&lab, &format!("wrong{number}"), "")));
    agent.add(&rsa);
    sshd();
    assert_root(connect(&agent.target(&lab, Some(&ecdsa))).await).await;
    assert_root(connect(&agent.target(&lab, Some(&rsa.with_extension("pub")))).await).await;
    fs::remove_file(&rsa).unwrap();
    assert_root(connect(&agent.target(&lab, Some(&rsa))).await).await;
    assert_eq!(logged(&host, "Failed publickey"), 0);
    assert_fails(connect(&agent.target(&lab, None)).await, ErrorKind::Login, "MaxAuthTries");
    assert_eq!(logged(&host, "Connection from"), 4);
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn a_password_is_sent_once_by_whichever_method_the_host_takes() {
    let lab = Lab::new(1);
    let host = lab.host(1);
    host.sh("echo 'ops:p$ w' | chpasswd");
    let with_key = |password: &str| SshTarget { password: Some(Secret::new(password)), ..target(&lab, 1, &[]) };
    let with = |password| SshTarget { private_key: None, ..with_key(password) };

    configure_sshd(&host, "KbdInteractiveAuthentication yes");
    assert_fails(connect(&with("wrong")).await, ErrorKind::Login, "tried a password");
    assert_eq!((logged(&host, "Failed password"), logged(&host, "keyboard-interactive")), (1, 0));
    assert_root(connect(&with("p$ w")).await).await;

    configure_sshd(&host, "KbdInteractiveAuthentication yes\nPasswordAuthentication no");
    assert_root(connect(&with("p$ w")).await).await;
    let (person, dialer) = Person::answering("p$ w");
    let asking = SshTarget { password: None, ..with("") };
    for link in dialer.connect_all(&[&asking, &asking]).await {
        assert_root(link).await;
    }
    assert_eq!(person.questions().len(), 1);

    for methods in ["publickey,password", "password,publickey", "publickey,keyboard-interactive"] {
        configure_sshd(&host, &format!("KbdInteractiveAuthentication yes\nAuthenticationMethods {methods}"));
        assert_root(connect(&with_key("p$ w")).await).await;
    }

    configure_sshd(&host, "GSSAPIAuthentication yes\nAuthenticationMethods gssapi-with-mic");
    assert_fails(connect(&with_key("p$ w")).await, ErrorKind::Unsupported, "GSSAPI");
}

#[tokio::test]
#[ignore = "needs root and test hosts"]
async fn sudo_works_with_or_without_a_password_or_says_why_not() {
    let lab = Lab::new(1);
    let host = lab.host(1);
    host.sh("echo 'ops:p$ w' | chpasswd");
    let sudoers = |rules: &str| host.write("/etc/sudoers.d/ops", format!("{rules}\n"));
    let link = async |password: Option<&str>| {
        connect(&SshTarget { sudo_password: password.map(Secret::new), ..target(&lab, 1, &[]) }).await.unwrap()
    };
    let cat = async |password| link(password).await.run("id -u; cat", b"input", DEADLINE).await;
    let assert_works = async |password| {
        let output = cat(password).await.unwrap();
        assert_eq!((output.stdout.as_slice(), output.stderr.as_str()), (&b"0\ninput"[..], ""));
    };

    assert_works(Some("not needed")).await;
    let unprivileged = connect(&SshTarget { sudo: Some(false), ..target(&lab, 1, &[]) }).await.unwrap();
    assert_eq!(sh(&unprivileged, "id -un").await, "ops\n");

    sudoers("Defaults lecture=always, log_input, log_output\nops ALL=(ALL) ALL");
    assert_works(Some("p$ w")).await;
    for shell in ["bash", "dash"] {
        host.sh(&format!("ln -sf {shell} /bin/sh"));
        for rule in ["NOPASSWD:ALL", "ALL"] {
            sudoers(&format!("Defaults log_input, log_output\nops ALL=(ALL) {rule}"));
            assert_works(Some("p$ w")).await;
        }
    }
    let asked = Dialer::new(Options { sudo_password: Some(Secret::new("p$ w")), ..options() }, None);
    assert_root(dial(&asked, &target(&lab, 1, &[])).await).await;
    assert_fails(cat(None).await, ErrorKind::Sudo, "--ask-become-pass");
    let wrong = link(Some("wrong")).await;
    assert_fails(wrong.run("true", b"", DEADLINE).await, ErrorKind::Sudo, "rejected the password");
    sudoers("ops ALL=(ALL) NOPASSWD:ALL");
    assert_fails(wrong.spawn("true").await, ErrorKind::Sudo, "rejected the password");

    sudoers("");
    assert_fails(cat(Some("p$ w")).await, ErrorKind::Sudo, "may not use sudo");
    assert_fails(cat(None).await, ErrorKind::Sudo, "may not use it");
    sudoers("Defaults requiretty\nops ALL=(ALL) NOPASSWD:ALL");
    assert_fails(cat(None).await, ErrorKind::Sudo, "requiretty");

    sudoers("ops ALL=(ALL) NOPASSWD:ALL");
    host.write("/etc/systemd/system/ssh.service.d/less.conf", "[Service]\nCapabilityBoundingSet=~CAP_SYS_PTRACE\n");
    host.sh("systemctl daemon-reload; systemctl restart ssh");
    assert_fails(cat(None).await, ErrorKind::Sudo, "cannot open the login's pipes");
    assert_fails(cat(Some("not needed")).await, ErrorKind::Sudo, "cannot open the login's pipes");

    host.sh("rm /usr/bin/sudo");
    assert_fails(cat(None).await, ErrorKind::Sudo, "not installed");
    assert_fails(cat(Some("p$ w")).await, ErrorKind::Sudo, "not installed");
    assert_root(connect(&SshTarget { user: Some("root".into()), sudo: Some(true), ..target(&lab, 1, &[]) }).await)
        .await;
}
