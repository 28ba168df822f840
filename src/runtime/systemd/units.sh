# shellcheck shell=sh
# Tells systemd about changed units, and works the scheduled backup job.

# verify_units RUN_DIR STAGED NAME [STAGED NAME...]: under their real names, in a folder that systemd does not load from.
verify_units() (
  mkdir -p "$1"
  trial=$(mktemp -d "$1/verify.XXXXXX")
  trap 'rm -rf "$trial"' EXIT
  shift
  while [ $# != 0 ]; do
    cp "$1" "$trial/$2"
    shift 2
  done
  status=0
  said=$(systemd-analyze verify --man=no --recursive-errors=no "$trial"/* 2>&1) || status=$?
  # systemd before 250 has no --recursive-errors and only warns, so there any word about the unit fails it.
  case $said in *recursive-errors*)
    status=0
    said=$(systemd-analyze verify --man=no "$trial"/* 2>&1) || :
    for unit in "$trial"/*; do case $said in *"${unit##*/}"*) status=1 ;; esac; done
    ;;
  esac
  [ "$status" = 0 ] || fail 'systemd-analyze verify rejects the unit, so it was not installed:' "$said"
)

enable_units() { systemctl -q --no-reload enable "$@"; }

# disable_unit UNIT_FILE
disable_unit() {
  # A package keeps its unit in another folder.
  [ -e "$1" ] || systemctl cat "${1##*/}" >/dev/null 2>&1 || return 0
  systemctl -q --no-reload disable "${1##*/}"
}

reload_units() { systemctl daemon-reload; }

restart_timers() { systemctl restart "$@"; }

# stop_job UNIT: 5 is a unit that systemd does not know.
stop_job() { systemctl stop "$1" || [ $? = 5 ]; }

# forget_failure UNIT: systemd goes on listing a failed unit after its file is gone.
forget_failure() { systemctl reset-failed "$1" 2>/dev/null || :; }

# prove_backup_job SERVICE RUN_DIR SEEN PROOF_FILE FILE...: runs the job, and notes the digest of the files that it ran with.
prove_backup_job() {
  service=$1 run=$2 seen=$3 proof=$4
  shift 4
  systemctl stop "$service"
  mkdir -p "${run%/*}"
  umask 077
  mkdir -p "$run"
  rm -f "$run/error"
  echo "$seen" >"$run/seen"
  if ! systemctl start "$service" 2>/dev/null; then
    [ ! -s "$run/error" ] || cat "$run/error" >&2
    fail "see \`journalctl -u $service\` there; the timer stays on, and the next \`etcdform apply\` tries again"
  fi
  cat "$@" | sha256sum >"$proof"
}

# upload_backup CREDENTIALS_FILE JOB_SCRIPT PATH: prints its s3:// address.
upload_backup() {
  forget_inherited
  set -a
  # shellcheck source=/dev/null
  . "$1"
  /bin/sh "$2" upload "$3"
}
