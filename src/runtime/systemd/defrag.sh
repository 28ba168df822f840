# shellcheck shell=sh disable=SC2153,SC2154
# The scheduled defragmentation. It goes with job.sh, and `defrag_policy.rs` sets $threshold and $data_dir.
#
# Every member's timer fires at each tick, and the members take turns under a lock in etcd.

lock=/etcdform/defrag/lock

# Leaves the share that is free in $free. etcdctl 3.4 shows the size in use only in JSON.
is_due() {
  json=$(ask endpoint status -w json 2>/dev/null) || fail 'the member gives no status'
  in_use=${json##*'"dbSizeInUse":'}
  in_use=${in_use%%[!0-9]*}
  read_status
  free=$(((size - ${in_use:-$size}) * 100 / size))
  [ "$free" -ge "$threshold" ] && return
  echo "only $free% of the database is free, and the threshold is $threshold%"
  return 1
}

# Sets $others to the IDs of the other voters that serve, and succeeds if they are a quorum by themselves.
can_be_spared() {
  listed=$(ask member list 2>/dev/null) || return
  voters=0 serving=0 others='' own=$(printf %x "$member")
  while read -r id _ _ _ urls is_learner; do
    [ "$is_learner" != true ] || continue
    voters=$((voters + 1))
    [ "${id%,}" != "$own" ] || continue
    # The URL of one that never started is empty, and another's may be on loopback. Both would lead to this member.
    said=$(ETCDCTL_ENDPOINTS=${urls%%,*} "$etcdctl" endpoint status -w fields 2>/dev/null </dev/null) || continue
    [ "$(printf %x "$(field MemberID)")" = "${id%,}" ] || continue
    ETCDCTL_ENDPOINTS=${urls%%,*} "$etcdctl" endpoint health >/dev/null 2>&1 </dev/null || continue
    serving=$((serving + 1)) others="$others ${id%,}"
  done <<END
$listed
END
  [ $((serving * 2)) -gt "$voters" ]
}

# move_leader ID: with flags, since before 3.5.6 this command rejects its own environment.
move_leader() (
  set -- "$1" --endpoints "$ETCDCTL_ENDPOINTS"
  [ -z "${ETCDCTL_CERT:-}" ] || set -- "$@" --cacert "$ETCDCTL_CACERT" --cert "$ETCDCTL_CERT" --key "$ETCDCTL_KEY"
  unset ETCDCTL_ENDPOINTS ETCDCTL_CACERT ETCDCTL_CERT ETCDCTL_KEY ETCDCTL_DIAL_TIMEOUT
  ask move-leader "$@"
)

hand_over() {
  for other in $others; do
    [ "$member" = "$leader" ] || return 0
    echo "handing the lead over to member $other"
    why=$(move_leader "$other" 2>&1) || :
    read_status
  done
  [ "$member" != "$leader" ] || fail "no other member took the lead: $(gist "$why")"
}

# While descriptor 8 is open, a run of etcdform waits before it changes anything. Fails if one is under way.
keep_runs_away() {
  exec 8>>"${run%/*}/busy"
  flock -s 8
  { flock -ns 9 && printf '%s\n' - "the timer that defragments $cluster" >"${run%/*}/holder"; } 9>>"${run%/*}/lock"
}

defragment() {
  is_due || return 0
  room=$(($(stat -f -c '%a * %S' "$data_dir")))
  # etcd writes a second copy of what is in use, and older releases die if that fills the disk.
  [ "$room" -ge $((in_use + in_use / 10)) ] || fail "no room: $data_dir has $(numfmt --to=iec-i "$room")B free"
  if ! keep_runs_away; then
    echo 'skipped, since etcdform is changing the cluster'
    return
  fi
  patience=$(($(date +%s) + 20))
  until can_be_spared; do
    if [ "$(date +%s)" -ge "$patience" ]; then
      echo 'skipped, since the others would have no quorum meanwhile'
      return
    fi
    sleep 2
  done
  read_status
  hand_over
  before=$size
  said=$("$etcdctl" --command-timeout 30m defrag 2>&1) || fail "the member did not defragment: $(gist "$said")"
  # The next member's turn comes only once this one has caught up.
  ask endpoint health >/dev/null 2>&1 || :
  read_status
  echo "defragmented: $(numfmt --to=iec-i "$before")B became $(numfmt --to=iec-i "$size")B"
}

turn() {
  echo begun >"$run/turn"
  defragment
  echo over >"$run/turn"
}

run() {
  rm -f "$run/error" "$run/turn"
  if ! is_running; then
    echo "skipped, since $cluster is not running here"
    return
  fi
  is_due || return 0
  case $json in *NOSPACE*) fail 'etcd is out of space and grants no lock, so run: etcdform defrag' ;; esac
  # etcd grants a lock in the order of asking, so this puts the leader last.
  [ "$member" != "$leader" ] || sleep 10
  # The member that renews the lock's lease is the one that pauses.
  "$etcdctl" lock --ttl 300 "$lock" -- /bin/sh "$0" turn 2>"$run/lock" || :
  [ "$(cat "$run/turn" 2>/dev/null)" != over ] || return 0
  [ -s "$run/error" ] || gist "$(cat "$run/lock")" >"$run/error"
  fail "$(cat "$run/error")"
}

main() {
  case ${1:-} in
    run | turn) "$@" ;;
    record) note_result ;;
    *) echo "to defragment this member now, run: systemctl start $service" >&2; exit 2 ;;
  esac
}
