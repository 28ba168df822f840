# shellcheck shell=sh disable=SC2154,SC2034
# Part of each scheduled job's script. `timers.rs` sets its variables.

# Only the inventory's proxy and login count, not those that systemd gives to every unit.
forget_inherited() {
  for name in $(env | cut -s -d= -f1); do
    case $name in *[!A-Za-z0-9_]*) ;; ETCD* | *_proxy | *_PROXY) unset "$name" ;; esac
  done
}

# Reads the password and the keys, and makes the folder for the results.
begin_job() {
  set -a
  # shellcheck source=/dev/null
  . "$credentials"
  set +a
  # shellcheck disable=SC2174 # Its parent is /run.
  mkdir -p -m 755 "${run%/*}"
  mkdir -p "$run"
}

# A static pod runs while its manifest is there.
is_running() { if [ -n "$manifest" ]; then [ -e "$manifest" ]; else systemctl -q is-active "$member_unit"; fi; }

# gist TEXT: without the libraries' log lines, which hold the time and say nothing more.
gist() { printf '%s\n' "$1" | while read -r line; do case $line in '{'* | '') ;; *) printf '%s ' "$line" ;; esac; done; }

fail() {
  printf '%s\n' "$*" | tee "$run/error" >&2
  exit 1
}

# note NAME TEXT: in memory too, so that a full disk can be reported.
note() {
  printf '%s\n' "$2" >"$run/$1.new" && mv -f "$run/$1.new" "$run/$1"
  { cp "$run/$1" "$state/$1.new" && sync -d "$state/$1.new" && mv -f "$state/$1.new" "$state/$1"; } || :
}

# Runs as the unit stops.
note_result() {
  if [ "${SERVICE_RESULT:-}" = success ]; then
    note last "$(date +%s) ok"
  elif [ -s "$run/error" ]; then
    note last "$(date +%s) failed $(head -c 600 "$run/error" | tr '\n' ' ')"
  else
    note last "$(date +%s) failed the job ended early: ${SERVICE_RESULT:-unknown}, status ${EXIT_STATUS:-unknown}"
  fi
}

ask() { "$etcdctl" --command-timeout 20s "$@"; }

read_status() {
  said=$(ask endpoint status -w fields 2>&1) || fail "the member gives no status: $(gist "$said")"
  revision=$(field Revision) size=$(field DBSize) member=$(field MemberID) leader=$(field Leader)
}

field() { printf '%s\n' "$said" | while read -r name _ value; do [ "$name" != "\"$1\"" ] || echo "$value"; done; }
