# shellcheck shell=sh
# The lock is a flock on RUN_DIR/lock. Each command under it also holds a shared one on RUN_DIR/busy.

# hold_lock RUN_DIR TOKEN HOLDER EXPIRY_SECONDS BUSY_SECONDS DATA_DIR...: prints "held", and keeps the lock while lines
# arrive on standard input; or prints "taken" and who has it. TOKEN is RUN.N, for the Nth time that a run takes the lock.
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
  if ! lock_folders "${6:-}" "${7:-}"; then
    echo 'taken by a backup, a defragmentation or a restore of keys'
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
  while_beating "$4"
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

# hold_folders RUN_DIR EXPIRY_SECONDS DATA_DIR...: as hold_lock, for a run that must leave no file behind.
hold_folders() {
  # The data may be in a container, with no folder on the host.
  [ -d "${3:-}" ] || [ -d "${4:-}" ] || set -- "$1" "$2" /run
  if lock_folders "${3:-}" "${4:-}"; then
    echo held
    while_beating "$2"
  elif [ -f "$1/lock" ] && ! flock -ns "$1/lock" true; then
    echo "taken $(tail -n 1 "$1/holder")"
  else
    echo 'taken by a backup, a defragmentation or a restore of keys'
  fi
}

# lock_folders FOLDER FOLDER: those that exist. Both kinds of lock take them, and so exclude each other.
lock_folders() {
  if [ -d "$1" ]; then
    exec 6<"$1"
    flock -w 2 6 || return
  fi
  [ -d "$2" ] || return 0
  exec 7<"$2"
  flock -w 2 7
}

# while_beating EXPIRY_SECONDS
while_beating() { while timeout "$1" sh -c 'read -r beat' 6<&- 7<&- 9>&-; do :; done; }

# require_record PATH SHA256...: for a host that is not locked. The rest of the script runs only if the host's record
# is one of these, where "none" stands for no record.
require_record() {
  sum=none
  [ ! -e "$1" ] || sum=$(sha256sum <"$1")
  shift
  for known; do [ "$known" != "${sum%% *}" ] || return 0; done
  outdated 'another run has changed its record'
}
