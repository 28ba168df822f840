# shellcheck shell=sh
# The history of runs: a line as each begins, and one as it ends.

# note_run PATH LINE MOST_LINES: once there are more, the older half goes.
note_run() {
  umask 077
  [ -d "${1%/*}" ] || mkdir -p "${1%/*}"
  # The break before it ends a line that a power cut left unfinished.
  printf '\n%s' "$2" >>"$1"
  if [ "$(wc -l <"$1")" -gt "$3" ]; then
    tail -n $(($3 / 2)) "$1" >"$1.new"
    mv -fT "$1.new" "$1"
  fi
}

read_history() { [ ! -f "$1" ] || tail -c 4194304 "$1"; }
