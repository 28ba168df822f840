//! The lab itself: other tests rely on it to notice what they assert does not happen.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::lab::{Host, Lab, S3Server, have};

fn reaches(from: &Host, to: &Host) -> bool {
    from.try_sh(&format!("timeout 2 bash -c 'exec 3<>/dev/tcp/{}/22'", to.ip)).ok()
}

#[test]
#[ignore = "needs root and test hosts"]
fn hosts_are_bare_and_can_be_cut_off_rebooted_and_reimaged() {
    let lab = Lab::new(2);
    let (first, second) = (lab.host(1), lab.host(2));
    assert!(!first.try_sh("command -v python3 || command -v python || command -v openssl").ok());
    assert_eq!(first.sh("ip route show default"), "");

    lab.partition(&[1]);
    assert!(!reaches(&first, &second));
    lab.heal();
    assert!(reaches(&first, &second));

    first.write("/etc/marker", "kept");
    first.reboot();
    assert_eq!(first.read("/etc/marker"), "kept");
    first.reimage();
    assert!(!first.exists("/etc/marker"));
    assert!(reaches(&second, &first));

    lab.unchanged_by(|| first.sh("sudo -u ops sudo true"));
    for change in ["touch /etc/hostname", "chmod 600 /etc/hostname", "rm /etc/issue", "mkdir /run/etcdform"] {
        assert!(catch_unwind(AssertUnwindSafe(|| lab.unchanged_by(|| first.sh(change)))).is_err(), "{change}");
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_hosts_rclone_uploads_to_the_s3_server() {
    if !have(&["rclone"]) {
        return;
    }
    let lab = Lab::new(1);
    let server = S3Server::start(&lab.host(1));
    lab.host(1).sh(&format!(
        "rclone copy /etc/hostname :s3:{} --s3-provider Other --s3-endpoint {} --s3-access-key-id {} \
         --s3-secret-access-key {}",
        S3Server::BUCKET,
        server.endpoint,
        S3Server::ACCESS_KEY_ID,
        S3Server::SECRET_ACCESS_KEY
    ));
    assert_eq!(server.objects(), ["hostname"]);
}
