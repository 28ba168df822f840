# shellcheck shell=bash disable=SC2034,SC2154  # It shares its variables with scripts/bench.
# The jobs of scripts/bench that have no floor.
all_jobs+=(rotate rotate-ca remove swap hosts-1000 hosts-10000)

rotate_prepare() { running_cluster && borrow_client_files; }
rotate_etcdform() { under_load "$ETCDFORM" certs rotate --yes; }

# Without load, because the writers would not take up the new CA.
rotate_ca_prepare() { running_cluster; }
rotate_ca_etcdform() { "$ETCDFORM" certs rotate --ca --yes; }

lead_from() {
  local port etcdctl id
  for port in 2379 2383; do
    etcdctl="/usr/local/bin/etcdctl.sh --endpoints https://$(address_of "$1"):$port"
    id=$(as_root_on "$1" "$etcdctl endpoint status" | cut -d, -f2)
    as_root_on "$1" "$etcdctl,https://$(address_of 1):$port,https://$(address_of 2):$port,https://$(address_of 3):$port \
      move-leader $id"
  done >/dev/null
}

remove_prepare() {
  loadable_cluster "$etcd_version"
  lead_from 3
}
remove_etcdform() { under_load "$ETCDFORM" member remove node3 --yes; }

swap_prepare() {
  loadable_cluster "$etcd_version"
  lead_from 1
  "$checkout/scripts/hosts" "$lab" cut 3
  sed -i '/^    node3:/d' "$ETCDFORM_INVENTORY"
  boot_more 4
  list_hosts 4
}
swap_etcdform() { under_load "$ETCDFORM" apply --prune --yes; }

# Three members and many clients, each with a templated address. Nothing connects to them.
write_large_inventory() {
  local n
  {
    printf 'all:\n  vars:\n    ip: "127.{{ number // 250 }}.0.{{ number %% 250 + 1 }}"\netcd:\n  hosts:\n'
    for ((n = 1; n <= $1; n++)); do
      ((n != 4)) || printf 'etcd_clients:\n  hosts:\n'
      echo "    node$n: {number: $((n + 250))}"
    done
  } >"$work/large.yml"
}

hosts_1000_prepare() { write_large_inventory 1000; }
hosts_1000_etcdform() { noting_memory "$ETCDFORM" inventory --json --inventory "$work/large.yml"; }

hosts_10000_prepare() { write_large_inventory 10000; }
hosts_10000_etcdform() { hosts_1000_etcdform; }
