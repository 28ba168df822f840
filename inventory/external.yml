# Five dedicated members in three zones, behind a bastion, with a mirror and hourly backups.
all:
  vars:
    ansible_user: ops
    files_repo: https://mirror.example
    etcd_download_url: "{{ files_repo }}/etcd/etcd-v{{ etcd_version }}-linux-{{ image_arch }}.tar.gz"

bastion:
  hosts:
    jump.example:

etcd:
  hosts:
    store1: {ip: 192.0.2.21, etcd_labels: {zone: a}}
    store2: {ip: 192.0.2.22, etcd_labels: {zone: a}}
    store3: {ip: 192.0.2.23, etcd_labels: {zone: b}}
    store4: {ip: 192.0.2.24, etcd_labels: {zone: b}}
    store5: {ip: 192.0.2.25, etcd_labels: {zone: c}}
  vars:
    ansible_host: "{{ ip }}"
    etcd_version: 3.6.18
    etcd_data_dir: /srv/etcd
    etcd_cert_alt_names: [etcd.example]
    etcd_resources: {memory_max: 12G, io_weight: 1000}
    etcd_backup_policy:
      schedule: hourly
      max_backups: 48
      # s3:
      #   bucket: etcd-backups
      #   endpoint: https://s3.example
      #   access_key_id: "{{ lookup('env', 'AWS_ACCESS_KEY_ID') }}"
      #   secret_access_key: "{{ lookup('env', 'AWS_SECRET_ACCESS_KEY') }}"

kube_control_plane:
  hosts:
    cp[1:3].example:
