# An Ansible inventory, with Kubespray's variable names.
# `etcdform inventory` checks it, and `etcdform plan --offline` previews the work. Neither connects anywhere.

all:
  vars:
    # Your SSH agent and ~/.ssh/config are used. Any user but root needs sudo.
    # ansible_user: ops
    # ansible_ssh_private_key_file: ~/.ssh/id_ed25519

# The members. Three survive the loss of one host, and five the loss of two.
# `ansible_host` is where SSH connects. `ip` is where etcd listens, by default the address of the default route.
etcd:
  hosts:
    cp1: {ansible_host: cp1.example, ip: 192.0.2.11}
    cp2: {ansible_host: cp2.example, ip: 192.0.2.12}
    cp3: {ansible_host: cp3.example, ip: 192.0.2.13}
  vars:
    # A second cluster on the same hosts, which keeps Kubernetes events out of the first.
    etcd_events_cluster_enabled: false

    # Left out, a cluster keeps the version that it runs. `etcdform upgrade` changes it.
    # etcd_version: 3.6.18

    # etcd_data_dir: /var/lib/etcd
    # etcd_quota_backend_bytes: 8G
    # etcd_metrics_port: 2381
    # etcd_cert_alt_ips: [192.0.2.10]
    # etcd_backup_policy: {schedule: hourly, max_backups: 48}

# Hosts that get a client certificate, as do those in a group `kube_control_plane`.
etcd_clients:
  hosts:
    # api1: {ansible_host: api1.example}

# A jump host for all the others.
bastion:
  hosts:
    # jump: {ansible_host: jump.example}
