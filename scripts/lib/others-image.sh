# shellcheck shell=bash disable=SC2154  # scripts/setup sets out.
# The `others` part of scripts/setup.

configure_docker() {
  # scripts/hosts keeps this folder off the overlay.
  mkdir -p "$out/var/lib/containerd"
  add_file /etc/docker/daemon.json <<'END'
{
  "data-root": "/var/lib/containerd/docker",
  "bridge": "none",
  "iptables": false,
  "ip-forward": false,
  "ip-masq": false
}
END
  add_file /usr/local/sbin/prepare-for-containers 755 <<'END'
#!/bin/sh -e
# The v1 controllers that nspawn shows read-only are this host's own groups.
for controller in $(findmnt --list --noheadings --types cgroup --options ro --output TARGET); do
  mount -o remount,bind,rw "$controller"
done
END
  add_file /etc/systemd/system/containerd.service.d/lab.conf <<'END'
[Service]
ExecStartPre=
ExecStartPre=/usr/local/sbin/prepare-for-containers
END
}

# Not derived from debian12, whose Python is deleted behind dpkg's back.
# shellcheck disable=SC2016  # mmdebstrap gives its hooks the image as $1.
build_others_image() {
  "$0" debian12 etcd-3.5.36
  build_image bookworm ,docker.io,patroni,python3,python3-etcd,postgresql \
    --dpkgopt=force-unsafe-io \
    --essential-hook='mkdir -p "$1/etc/postgresql-common/createcluster.d" &&
      echo "create_main_cluster = false" >"$1/etc/postgresql-common/createcluster.d/lab.conf"' \
    --customize-hook='chroot "$1" sh -c "mkdir /opt/debs && cd /opt/debs &&
      apt-get -qq -o APT::Sandbox::User=root download etcd-server etcd-client"'
  chroot "$out" systemctl --quiet disable containerd docker docker.socket patroni postgresql
  configure_docker
}
