# shellcheck shell=bash disable=SC2034,SC2154  # It shares its variables with scripts/bench.
# The jobs of scripts/bench that work on a snapshot of SIZE megabytes.
all_jobs+=(verify usage restore backup)
size=${SIZE:-500}
snapshot=$cache/snapshots/$size.db
programs=$cache/etcd/v$etcd_version/bin

# A real etcd writes it, once, in a network of its own.
make_snapshot() {
  [[ ! -f $snapshot ]] || return 0
  as_root mkdir -p "${snapshot%/*}"
  # shellcheck disable=SC2016 # For the inner shell.
  as_root unshare --net bash -ec '
    ip link set lo up
    "$1/etcd" --data-dir "$2.data" --unsafe-no-fsync --quota-backend-bytes 17179869184 --max-txn-ops 2000 \
      --max-request-bytes 8388608 --snapshot-count 20 --log-level fatal &
    trap "kill $!; wait; rm -rf \"$2.data\"" EXIT
    "$1/etcdctl" --dial-timeout 30s --command-timeout 30s get none
    python3 "$3" 2379 "$4"
    "$1/etcdctl" snapshot save "$2" >/dev/null 2>&1
    chmod 644 "$2"' bash "$programs" "$snapshot" "$checkout/scripts/lib/fill.py" $((size * 500))
}

# Runs a command, and notes its peak memory in KiB.
noting_memory() {
  python3 -c 'import pathlib, resource, subprocess, sys
status = subprocess.run(sys.argv[2:], check=False).returncode
pathlib.Path(sys.argv[1]).write_text(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)' "$work/memory" "$@"
}

verify_prepare() { make_snapshot && cat "$snapshot" >/dev/null; }
verify_floor() { "$programs/etcdutl" snapshot status "$snapshot"; }
verify_etcdform() { noting_memory "$ETCDFORM" backup verify "$snapshot"; }

usage_prepare() { verify_prepare; }
usage_floor() { verify_floor; }
usage_etcdform() { noting_memory "$ETCDFORM" usage --from "$snapshot"; }

# The cluster already holds as much as the snapshot does.
restore_prepare() {
  local n
  make_snapshot
  if [[ $(cat "$work/founded" 2>/dev/null) != restored ]]; then
    # The usual test hosts are stripped of OpenSSL, with which a snapshot's digest is checked sooner.
    "$checkout/scripts/setup" "${IMAGE:-with-python}"
    IMAGE=${IMAGE:-with-python} blank_hosts
    set_variable etcd_quota_backend_bytes 8G
    { "$ETCDFORM" apply --yes && "$ETCDFORM" restore "$snapshot" --yes; } >"$work/log" 2>&1 || die "$(<"$work/log")"
    echo restored >"$work/founded"
  fi
  for n in 1 2 3; do
    as_root_on "$n" 'rm -rf /var/lib/etcd/set-aside-* /var/backups/etcdform; journalctl --rotate; journalctl -q --vacuum-time 1s'
  done
  sync
  cat "$snapshot" >/dev/null
}

unpack_by_hand() {
  local members='' n
  for n in 1 2 3; do members+=,etcd$n=https://$(address_of "$n"):2380; done
  on_host "$1" "sudo sh -ec 'cd /var/lib/etcd; cat >upload.db
    etcdutl snapshot restore upload.db --data-dir new --name etcd$1 --initial-cluster ${members#,} \
      --initial-advertise-peer-urls https://$(address_of "$1"):2380 --initial-cluster-token $token
    rm upload.db; chown -R etcd: new'" <"$snapshot"
}

stop_by_hand() { on_host "$1" 'sudo systemctl stop --no-block etcd && sudo systemctl kill --signal KILL etcd; sudo systemctl stop etcd'; }

# Without etcd's initial corruption check, in which members that start together wait for each other.
start_by_hand() {
  on_host "$1" "sudo sh -ec 'cd /var/lib/etcd; mv member set-aside-by-hand; mv new/member .; rmdir new
    sed -i s/InitialCorruptCheck=true/InitialCorruptCheck=false/ /etc/etcd.env; systemctl start etcd
    sed -i s/InitialCorruptCheck=false/InitialCorruptCheck=true/ /etc/etcd.env
    /usr/local/bin/etcdctl.sh --dial-timeout 600s --command-timeout 600s get health'"
}

restore_by_hand() {
  local token=$RANDOM
  on_all_hosts unpack_by_hand
  on_all_hosts stop_by_hand
  on_all_hosts start_by_hand
}

# Prints the microseconds from the first member's stop until one serves again, and until all do, by their journals.
outage() {
  local n
  for n in 1 2 3; do as_root_on "$n" 'journalctl --sync; journalctl --unit etcd --output short-unix'; done | sort -n |
    awk '/Stopping etcd/ && !first { first = $1 } first && /ready to serve client requests/ { last = $1; if (!one) one = $1 }
      END { if (!one) exit 1; printf "%.0f %.0f\n", (one - first) * 1e6, (last - first) * 1e6 }'
}

# Reading the journals afterwards does not count.
noting_outage() {
  local start=${EPOCHREALTIME/./} whole
  "$@"
  whole=$((${EPOCHREALTIME/./} - start))
  outage >"$work/outage"
  echo $(($(cut -d' ' -f1 "$work/outage") / 1000)) >"$work/stall"
  echo "$whole" >"$work/part"
}

restore_floor() { noting_outage restore_by_hand; }
restore_etcdform() { noting_outage noting_memory "$ETCDFORM" restore "$snapshot" --yes; }

backup_prepare() { restore_prepare && rm -f "$work/backup.db"; }
backup_etcdform() { noting_memory "$ETCDFORM" backup create --cluster etcd --out "$work/backup.db" --yes; }
