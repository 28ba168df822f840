# shellcheck shell=sh
# Starts a scratch etcd on a snapshot. Its unit has no network, cannot write outside its own /var/tmp, and is cleared
# away by systemd however it ends, at the next boot if need be.

# drill UNIT RUN_DIR SCRIPT: gives standard input to SCRIPT in that unit, and prints what it left in RUN_DIR/result.
drill() {
  unit=$1 run=$2
  mkdir -p "${run%/*}"
  umask 077
  # The lock is a folder's, so that no file stays behind.
  mkdir -p "$run"
  exec 7<"$run"
  flock -n 7 || fail 'another drill is running there'
  trap 'systemctl stop "$unit" 2>/dev/null || :; rm -rf "$run"' EXIT
  trap 'exit 1' HUP INT PIPE TERM
  systemctl stop "$unit" 2>/dev/null || :
  rm -f "$run"/*
  printf 'exec >"%s/output" 2>&1\n%s' "$run" "$3" >"$run/script"
  mkfifo "$run/snapshot"
  systemd-run --quiet --collect --unit "$unit" -p PrivateNetwork=yes -p PrivateTmp=yes -p ProtectSystem=strict \
    -p "ReadWritePaths=$run" -p NoNewPrivileges=yes -p RuntimeMaxSec=7200 -p KillSignal=SIGKILL -p OOMScoreAdjust=1000 \
    -p Nice=10 -p IOSchedulingClass=best-effort -p IOSchedulingPriority=7 \
    env -i "PATH=$PATH" /bin/sh "$run/script" 7<&-
  while [ ! -e "$run/begun" ] && is_active "$unit"; do sleep 0.05; done
  [ ! -e "$run/begun" ] || cat >"$run/snapshot" || :
  # Once the workstation has gone, printing fails and ends the drill.
  while is_active "$unit"; do echo && sleep 0.2; done
  [ -e "$run/result" ] || fail "$(tail -n 8 "$run/output" 2>/dev/null | cut -c -400)"
  cat "$run/result"
}

is_active() { systemctl -q is-active "$1"; }

# start_scratch RUN_DIR SIZE ETCD ETCDCTL RESTORING_TOOL REVISION: runs in the unit. Its result is the number of
# keys at REVISION, "denied" under etcd's own authentication, or "unfit" and why the snapshot could not be started.
start_scratch() {
  # Two copies at once, a third so that it cannot be what fills a disk that it shares with the member, and the logs.
  run=$1 room=$(($2 * 3 + (192 << 20))) etcd=$3 etcdctl=$4 tool=$5 revision=$6
  set -- "--quota-backend-bytes=$room" --heartbeat-interval=20 --election-timeout=200
  # The scheduled job lacks this function, and its programs are never there.
  case " $etcd $etcdctl $tool" in *' /proc/'*) recheck "$etcd" "$etcdctl" "$tool" ;; esac
  cd /var/tmp || exit
  free=$(($(stat -f -c '%a * %S' .)))
  [ "$free" -ge "$room" ] ||
    fail "/var/tmp has $(numfmt --to=iec-i "$free")B free, and the drill needs $(numfmt --to=iec-i "$room")B"
  : >"$run/begun"
  cat "$run/snapshot" >snapshot.db
  export ETCDCTL_API=3
  "$tool" snapshot restore snapshot.db --data-dir data >log 2>&1 || give_up
  rm snapshot.db
  # etcdctl would wait out its whole timeout for an etcd that has ended, so that ends the drill.
  {
    ETCD_UNSUPPORTED_ARCH=arm64 "$etcd" --data-dir data "$@" >log 2>&1 || :
    [ -e "$run/result" ] || (give_up) || kill -KILL $$
  } &
  refusals=0
  until said=$("$etcdctl" --command-timeout 10m get '' --from-key --keys-only --limit 1 --rev "$revision" -w fields 2>&1); do
    case $said in
      *'user name is empty'* | *'permission denied'*) echo denied >"$run/result" && return ;;
      *'etcdserver: '*) refusals=$((refusals + 1)) ;;
    esac
    [ "$refusals" -lt 20 ] || { printf '%s\n' "$said" >log && give_up; }
    sleep 0.1
  done
  said=${said##*'"Count" : '}
  echo "${said%%[!0-9]*}" >"$run/result"
}

give_up() {
  { echo unfit && grep -v '"level":"info"' log | head -n 6 | cut -c -400; } >"$run/result" || :
  exit 1
}

# keep_drills PATH TEXT
keep_drills() {
  (umask 077 && printf %s "$2" >"$1.new")
  sync -d "$1.new"
  mv -fT "$1.new" "$1"
}
