# shellcheck shell=bash disable=SC2154  # scripts/setup sets out and cache.
# The `vm` part of scripts/setup.

build_vm_image() {
  [[ $(dpkg --print-architecture) == amd64 ]] || die "the virtual machine is only built for amd64"
  "$0" debian12 etcd-3.6.17
  install_packages e2fsprogs qemu-system-x86
  build_image trixie ,linux-image-cloud-amd64,udev,selinux-policy-default,policycoreutils,auditd --dpkgopt=force-unsafe-io
  # Debian's policy denies these things of their own, and the test allows no denial.
  chroot "$out" systemctl --quiet mask systemd-networkd getty@tty1 serial-getty@ttyS0
  # The containers see this folder through a bind mount.
  install -D -t "$out/opt/lab/etcd/v3.6.17/bin" "$cache/etcd/v3.6.17/bin/etcdctl"
  add_file /etc/fstab <<<'/dev/vda / ext4 defaults 0 0'
}
