# shellcheck shell=sh
# Starts, stops and asks about a member's unit.

# start_unit UNIT: does not wait, since a unit of Type=notify is not started until it has a quorum.
start_unit() {
  # The start was judged by the files on the disk, and systemd may still hold a drop-in that is gone.
  [ "$(systemctl show -p NeedDaemonReload --value "$1")" != yes ] || systemctl daemon-reload
  systemctl reset-failed "$1" 2>/dev/null || :
  systemctl start --no-block "$1"
}

# start_unit_once_with UNIT FILE TEXT: FILE is the unit's last env file. It goes as soon as systemd has read it, so that
# a start after a crash does not find it.
start_unit_once_with() (
  file=$2 tries=600
  trap 'rm -f "$file"' EXIT
  trap 'exit 1' HUP INT PIPE TERM
  write_run_file "$file" "$3"
  start_unit "$1"
  while [ "$tries" != 0 ] && is_about_to_run "$1"; do
    sleep 0.05
    tries=$((tries - 1))
  done
)

is_about_to_run() {
  [ "$(systemctl show -p MainPID --value "$1")" = 0 ] || return 1
  case $(systemctl show -p Job --value "$1") in '' | 0) return 1 ;; esac
}

# stop_unit UNIT CLIENT_SOCKETS [DRAIN_SECONDS]: returns when the process is gone. CLIENT_SOCKETS is a filter for ss, or
# empty.
stop_unit() {
  hasten_stop "$@"
  # 5 is a unit that systemd does not know.
  stop_alone "$1" || [ $? = 5 ]
}

# stop_alone [OPTION] UNIT: a unit that requires this one, such as Patroni's, would stop too and not come back.
stop_alone() { systemctl stop --job-mode=ignore-requirements "$@"; }

# on_either_unit FUNCTION UNIT FORMER_UNIT RETIREMENT_FILE
on_either_unit() { if [ -e "$4" ]; then "$1" "$2"; else "$1" "$3"; fi; }

# remove_container UNIT ID CLIENT_SOCKETS: the unit is told first, or it would start the member again.
remove_container() {
  pid=$(docker inspect --type container --format '{{.State.Pid}}' "$2" 2>/dev/null) || return 0
  docker update --restart=no "$2" >/dev/null
  stop_alone --no-block "$1" || [ $? = 5 ]
  docker stop --time 60 "$2" >/dev/null 2>&1 &
  tries=500
  while [ -n "$3" ] && [ "$tries" != 0 ] && sleep 0.03 && [ -d "/proc/$pid" ]; do
    ss -tK state established "$3" >/dev/null 2>&1 || break
    tries=$((tries - 1))
  done
  wait $! || :
  docker rm --force "$2" >/dev/null 2>&1 || ! docker inspect "$2" >/dev/null 2>&1 ||
    fail "the container $2 cannot be removed"
}

# kill_unit UNIT: for members that stop together, whose leader would wait many seconds for a successor that is stopping
# too. A member's log holds every write that it acknowledged. The stop comes first, or systemd would start it again.
kill_unit() {
  stop_alone --no-block "$1"
  systemctl kill --signal=KILL "$1" 2>/dev/null || :
  stop_alone "$1"
  systemctl reset-failed "$1" 2>/dev/null || :
}

# hasten_stop UNIT CLIENT_SOCKETS [DRAIN_SECONDS]
#
# After SIGTERM etcd waits many seconds for watches, which never end. Closing its client sockets lets it finish at once
# and sends the watchers to another member. Without ss it just takes longer.
#
# At the very end it waits another second for its peers' connections. Those are closed only once it has stopped
# listening for them, by when it has handed over any lead and left raft.
hasten_stop() {
  [ -n "$2" ] || return 0
  pid=$(systemctl show -p MainPID --value "$1")
  [ "$pid" != 0 ] || return 0
  peers=$(peer_sockets "$pid") tries=500
  stop_alone --no-block "$1"
  [ -z "${3:-}" ] || sleep "$3"
  while [ "$tries" != 0 ] && sleep 0.03 && [ -d "/proc/$pid" ]; do
    ss -tK state established "$2" >/dev/null 2>&1 || break
    if [ -n "$peers" ] && listening=$(ss -Hltn "$peers" 2>/dev/null) && [ -z "$listening" ]; then
      ss -tK state established "$peers" >/dev/null 2>&1 || :
    fi
    tries=$((tries - 1))
  done
}

# peer_sockets PID: prints a filter for the sockets on which the process accepts its peers, or nothing.
peer_sockets() {
  tr '\0' '\n' 2>/dev/null <"/proc/$1/environ" | while IFS='=' read -r name url; do
    [ "$name" = ETCD_LISTEN_PEER_URLS ] || continue
    url=${url%%,*}
    case $url in
      *://0.0.0.0:[0-9]* | *://"[::]":[0-9]*) echo "( sport = :${url##*:} )" ;;
      *://?*:[0-9]*) echo "( src ${url#*://} )" ;;
    esac
  done
}

require_stopped() { [ "$(systemctl show -p MainPID --value "$1")" = 0 ] || fail "$1 is running again"; }

show_unit() { systemctl show -p SubState -p Job "$1"; }

# show_intake UNIT PEER_PORT: whichever of the two this host can tell.
show_intake() {
  cat "/proc/$(systemctl show -p MainPID --value "$1")/io" 2>/dev/null || :
  ss -Htin state established "( sport = :$2 or dport = :$2 )" 2>/dev/null || :
}

# await_crash UNIT: waits up to 2 s for the end of a process that systemd has started again after a crash.
await_crash() {
  [ "$(systemctl show -p NRestarts --value "$1")" != 0 ] || return 0
  pid=$(systemctl show -p MainPID --value "$1") tries=20
  while [ "$tries" != 0 ] && [ -d "/proc/$pid" ] && sleep 0.1; do tries=$((tries - 1)); done
}

# show_log UNIT: the end of the log of its latest start. journald cannot tell the unit of a process that is already
# gone, so its last words are found by its ID.
show_log() {
  id=$(systemctl show -p InvocationID --value "$1") pid=$(systemctl show -p ExecMainPID --value "$1")
  journalctl --sync 2>/dev/null || :
  if [ -n "$id" ]; then
    set -- -b "_SYSTEMD_INVOCATION_ID=$id" + "INVOCATION_ID=$id" + "_PID=$pid" SYSLOG_IDENTIFIER=etcd
  else
    set -- -u "$1"
  fi
  # The reason for a crash stands above the stack of every goroutine.
  journalctl -q --no-pager -o cat -n 3000 "$@"
}

# write_run_file PATH TEXT
write_run_file() {
  mkdir -p "${1%/*}"
  printf %s "$2" >"$1"
}

# stop_if_running UNIT
stop_if_running() { systemctl stop "$1" 2>/dev/null || :; }

# run_alone UNIT USER [NAME=VALUE...] ETCD FLAG...: runs etcd, cut off from every network and from systemd's own
# environment, until it has applied its whole log. systemd expands $ in these arguments.
run_alone() {
  unit=$1 user=$2 since=$(date +%s)
  shift 2
  # The unit is no child of the script, and would outlive one that is ended.
  trap 'systemctl stop --no-block "$unit" 2>/dev/null; exit 124' TERM
  # shellcheck disable=SC2016 # For systemd.
  if systemd-run --quiet --collect --unit "$unit" -p Type=notify -p PrivateNetwork=yes -p UMask=0077 \
    -p TimeoutStartSec=1200 --uid "$user" env -i 'NOTIFY_SOCKET=${NOTIFY_SOCKET}' "$@" 2>/dev/null &&
    systemctl -q is-active "$unit"; then
    systemctl stop "$unit"
    return
  fi
  echo 'etcd does not start on this data, which may be damaged or from a later version:' >&2
  journalctl --sync 2>/dev/null || :
  journalctl -q --no-pager -o cat --since "@$since" "_SYSTEMD_UNIT=$unit" | while IFS= read -r line; do
    case $line in 'goroutine '*) break ;; '{"level":"info"'*) ;; *) printf '%s\n' "${line%%,\"stacktrace\"*}" ;; esac
  done | tail -n 6 | cut -c -400 >&2
  exit 1
}
