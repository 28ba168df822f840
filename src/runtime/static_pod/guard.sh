#!/bin/sh
# Written by etcdform: keeps a member that has lost its data from founding a cluster of its own.
#
#   guard.sh once|always MANIFEST PARKED DATA_DIR WAL_DIR
#
# kubeadm's manifest lets etcd found a cluster whenever it finds no data, and changing the manifest takes a restart. So
# this parks the manifest instead, and `etcdform apply` then joins the member afresh. It ends once this file is gone,
# as after `kubeadm reset`.
manifest=$2 parked=$3 data_dir=$4 wal_dir=$5

would_found() {
  [ -e "$manifest" ] || return 1
  for log in "$wal_dir"/*.wal; do [ ! -e "$log" ] || return 1; done
  # A manifest that names another folder was moved to restored data by hand.
  ! grep -q -e initial-cluster-state=existing "$manifest" && grep -qE -e "$(pattern "$data_dir")" "$manifest"
}

# The path as a whole value after `path:`.
pattern() { printf 'path"?: *["'\'']?%s/?(["'\'',}[:space:]]|$)' "$(printf %s "$1" | sed 's/[][\\.*^$+?(){}|]/\\&/g')"; }

# A member that still runs may hold the last copy of the data, so it is left to end by itself.
running_member() {
  for comm in /proc/[0-9]*/comm; do
    read -r name 2>/dev/null <"$comm" && [ "${name#etcd}" != "$name" ] || continue
    pid=${comm#/proc/}
    pid=${pid%/comm}
    if grep -qs kubepods "/proc/$pid/cgroup" && readlink "/proc/$pid/fd"/* | grep -qE '/member/snap/db \(deleted\)$'; then
      return 0
    fi
  done
  return 1
}

while [ -e "$0" ]; do
  if would_found; then
    if running_member; then tail --pid "$pid" --sleep-interval 0.05 --follow /dev/null; fi
    if would_found && mv -fT "$manifest" "$parked"; then
      echo "$wal_dir holds no log, so $manifest was moved to $parked; run \`etcdform apply\`"
      # A kubelet that has not reached an API server since it started ignores that a manifest is gone.
      [ "$1" = once ] || systemctl try-restart --no-block kubelet.service
    fi
  fi
  [ "$1" = always ] || exit 0
  sleep 0.25
done
