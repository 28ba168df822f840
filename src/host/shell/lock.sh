# shellcheck shell=sh
# The lock is a flock on RUN_DIR/lock. Each command under it also holds a shared one on RUN_DIR/busy.

# hold_lock RUN_DIR TOKEN HOLDER EXPIRY_SECONDS BUSY_SECONDS: prints "held", and keeps the lock while lines arrive on
# standard input; or prints "taken" and who has it. TOKEN is RUN.N, for the Nth time that a run takes the lock.
hold_lock() {
  mkdir -p "$1"
  cd "$1" || exit
  umask 077
  : >>holder
  exec 8>>busy 9>>lock
  # A run that was just killed lets go within a second. This run's own lock, on a dead link, takes until it expires.
  read -r last <holder || :
  patience=2
  [ "${last%.*}" != "${2%.*}" ] || patience=$(($4 + 5))
  if ! flock -w "$patience" 9; then
    echo "taken $(tail -n 1 holder)"
    return
  fi
  # The token changes before the wait for the last holder's scripts, so that no more of them can start meanwhile.
  before=$(tail -n 1 holder)
  printf '%s\n%s\n' "$2" "$before" >holder
  if ! flock -w "$5" 8; then
    echo "taken by a command that still runs for $before"
    return
  fi
  printf '%s\n%s\n' "$2" "$3" >holder
  exec 8>&-
  echo held
  while timeout "$4" sh -c 'read -r beat' 9>&-; do :; done
}

# require_lock RUN_DIR TOKEN: the rest of the script runs only if the lock that it was sent under is still held.
# A script on a link that was given up may arrive long after the run has gone on without it.
require_lock() {
  tried=0
  flock -ns -E 75 "$1/lock" true || tried=$?
  [ "$tried" = 75 ] || outdated 'the lock has expired'
  read -r holder <"$1/holder" || :
  [ "$holder" = "$2" ] || outdated 'the lock has been taken anew'
}

# enter_lock RUN_DIR TOKEN: as require_lock, and the next holder waits until the script has ended.
enter_lock() {
  exec 8>>"$1/busy"
  flock -s 8
  require_lock "$@"
}

# hold_folder FOLDER EXPIRY_SECONDS: as hold_lock, for a run that must leave no file behind.
hold_folder() {
  exec 9<"$1"
  if flock -w 2 9; then
    echo held
    while timeout "$2" sh -c 'read -r beat' 9>&-; do :; done
  else
    echo 'taken by a backup or a defragmentation'
  fi
}
