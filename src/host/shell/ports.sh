# shellcheck shell=sh
# Opens ports on which etcd does not listen yet.

# listen_on ADDRESS:PORT...: until standard input ends. Prints "Listening on" for each, or nothing if it has no means to.
listen_on() {
  command -v systemd-socket-activate >/dev/null || return 0
  for address; do
    set -- "$@" -l "$address"
    shift
  done
  set +e
  # Once a connection arrives it becomes `sleep`, which keeps the sockets. The kernel answers the rest.
  SYSTEMD_LOG_TARGET=console SYSTEMD_LOG_LEVEL=info timeout 60 systemd-socket-activate "$@" sleep 60 2>&1 </dev/null &
  exec >/dev/null 2>&1
  timeout 60 cat
  # Its whole process group: a `timeout` that has only just forked exits without passing the signal on.
  kill -s TERM -- "$!" "-$!"
  wait
}
