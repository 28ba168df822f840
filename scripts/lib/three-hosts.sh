# shellcheck shell=bash disable=SC2154  # common.sh sets its variables.
# What the demo and the benchmark share. Source it after common.sh.

etcd_version=3.6.17

# Prints an inventory of the first three hosts of a lab, whose `key` and `known_hosts` are in a given folder.
print_inventory() {
  local lab=$1 keys=$2
  cat <<END
all:
  vars:
    ansible_user: ops
    ansible_ssh_private_key_file: $keys/key
    ansible_ssh_common_args: -o UserKnownHostsFile=$keys/known_hosts
    etcd_version: $etcd_version
    etcd_download_url: file://$cache/etcd/v{{ etcd_version }}/etcd-v{{ etcd_version }}-linux-{{ image_arch }}.tar.gz
etcd:
  hosts:
    node1: {ansible_host: 10.213.$lab.11}
    node2: {ansible_host: 10.213.$lab.12}
    node3: {ansible_host: 10.213.$lab.13}
END
}

# Boots blank hosts, and copies what logs in to them to a folder of the user's.
boot_three_hosts() {
  local lab=$1 keys=$2 file
  "$checkout/scripts/hosts" "$lab" destroy
  "$checkout/scripts/hosts" "$lab" boot 1 2 3
  for file in key known_hosts; do
    (umask 077 && as_root cat "$cache/labs/$lab/$file" >"$keys/$file")
  done
}
