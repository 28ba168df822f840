#!/bin/sh
# Written by etcdform: keeps a member that has lost its data from starting.
#
#   guard.sh once|always MANIFEST PARKED DATA_DIR WAL_DIR PERMIT
#
# Without data etcd founds a cluster of its own or, with --initial-cluster-state=existing, comes back under its old ID
# with its votes forgotten. So this parks the manifest, and `etcdform apply` then joins the member afresh, for which it
# writes the file PERMIT. If the data was only on a disk that is mounted late, the manifest is put back. This ends once
# its own file is gone, as after `kubeadm reset`.
manifest=$2 parked=$3 data_dir=$4 wal_dir=$5 permit=$6
held=${parked%.parked}.held note=$parked.mounts

has_log() {
  for log in "$wal_dir"/*.wal; do [ ! -e "$log" ] || return 0; done
  return 1
}

would_start_empty() {
  if [ ! -e "$manifest" ] || [ -e "$permit" ] || has_log; then return 1; fi
  # A manifest that names another folder was moved to restored data by hand.
  grep -qE -e "$(pattern "$data_dir")" "$manifest"
}

# The path as a whole value after `path:`.
pattern() { printf 'path"?: *["'\'']?%s/?(["'\'',}[:space:]]|$)' "$(printf %s "$1" | sed 's/[][\\.*^$+?(){}|]/\\&/g')"; }

# A member that still runs may hold the last copy of the data, so it is left to end by itself.
running_member() {
  for comm in /proc/[0-9]*/comm; do
    read -r name 2>/dev/null <"$comm" || continue
    case $name in etcd*) ;; *) continue ;; esac
    pid=${comm#/proc/}
    pid=${pid%/comm}
    if grep -qs kubepods "/proc/$pid/cgroup" && readlink "/proc/$pid/fd"/* | grep -qE '/member/snap/db \(deleted\)$'; then
      return 0
    fi
  done
  return 1
}

# The mounts that the two folders are on, or would be made on.
mounts() {
  for folder in "$data_dir" "$wal_dir"; do
    until [ -e "${folder:-/}" ]; do folder=${folder%/*}; done
    findmnt --noheadings --output TARGET,SOURCE --target "${folder:-/}"
  done
}

# Only data that arrives with a mount is whole. Any other may still be on its way, in a copy that a person has begun.
resume_once_mounted() {
  now=$(mounts)
  [ "$now" != "$(cat "$note")" ] || return 0
  if ! has_log || [ ! -e "$data_dir/member/snap/db" ]; then
    printf '%s\n' "$now" >"$note"
  elif rm "$note" && [ ! -e "$held" ] && mv -nT "$parked" "$manifest"; then
    echo "the data is mounted now, so $manifest is back"
  fi
}

while [ -e "$0" ]; do
  # A permit is for one start, even if the run that wrote it was killed.
  if [ -e "$permit" ] && has_log; then rm -f "$permit"; fi
  [ ! -e "$note" ] || resume_once_mounted
  if would_start_empty; then
    if running_member; then tail --pid "$pid" --sleep-interval 0.05 --follow /dev/null; fi
    before=$(mounts)
    if would_start_empty && mv -fT "$manifest" "$parked"; then
      printf '%s\n' "$before" >"$note"
      echo "$wal_dir holds no log, so $manifest was moved to $parked; run \`etcdform apply\`"
      # A kubelet that has not reached an API server since it started ignores that a manifest is gone.
      [ "$1" = once ] || systemctl try-restart --no-block kubelet.service
    fi
  fi
  [ "$1" = always ] || exit 0
  sleep 0.25
done
