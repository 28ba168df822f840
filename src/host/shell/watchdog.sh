# shellcheck shell=sh
# Ends a script that has run out of time, that nobody waits for any more, or whose filesystem hangs.

# start_watchdog SECONDS IS_TIED PATHS: the script's calls follow in a subshell. With 0 seconds there is no deadline.
# Unless IS_TIED is empty, the script must keep its reader, and `is_wanted` must go on succeeding. PATHS has those that
# the script names, each after a line break and before a slash.
start_watchdog() {
  # Were only the function redirected, dash would keep a copy of the script's output open for whatever it starts.
  { exec >/dev/null; watch_script "$@"; } &
  watchdog=$!
  trap 'kill "$watchdog" 2>/dev/null || :' EXIT
}

watch_script() {
  set +e
  trap '' PIPE
  read -r self _ </proc/self/stat
  read -r began _ </proc/uptime
  ticks=0 unwanted=0
  while pause 1 && kill -0 $$ 2>/dev/null; do
    ticks=$((ticks + 1))
    read -r now _ </proc/uptime
    [ "$1" = 0 ] || [ $((${now%.*}${now#*.} - ${began%.*}${began#*.})) -lt $(($1 * 100)) ] ||
      end_script "a command did not finish in $1 s"
    # sshd sends no signal when the workstation has gone, but a write fails.
    if [ -z "$2" ] || { printf '\0' >&2 && (is_wanted) 2>/dev/null; }; then unwanted=0; else unwanted=$((unwanted + 1)); fi
    # What is nearly done may finish.
    [ "$unwanted" -lt 5 ] || end_script 'its run has ended, or has lost the lock' etcdform-outdated
    [ $((ticks % 5)) != 0 ] || ! find_hung_mount "$3" 30 || end_script "the filesystem at $point gave no answer in 30 s"
  done
}

# Whatever outlives the watchdog must not hold the script's streams open.
pause() { (exec sleep "$1" 2>/dev/null) || :; }

# find_hung_mount PATHS SECONDS: leaves it in $point.
find_hung_mount() {
  while read -r _ _ _ _ point _; do
    case $1 in *"
$point/"*) hangs "$2" "$point" && return ;; esac
  done </proc/self/mountinfo
  return 1
}

# list_descendants: the script's processes in $tree, and the names of the innermost in $innermost. Their arguments may
# hold secrets.
list_descendants() {
  table='' tree='' parents=" $$ " innermost=''
  for entry in /proc/[0-9]*/stat; do
    read -r line 2>/dev/null <"$entry" || continue
    rest=${line##*) ? }
    table="$table ${rest%% *}:${line%% *}"
  done
  while [ "$parents" != ' ' ]; do
    children=' ' names=''
    for pair in $table; do
      case $parents in *" ${pair%:*} "*) ;; *) continue ;; esac
      [ "${pair#*:}" != "$self" ] || continue
      children="$children${pair#*:} "
      ! read -r name 2>/dev/null <"/proc/${pair#*:}/comm" || names="$names${names:+, }$name"
    done
    parents=$children tree=$tree$children innermost=${names:-$innermost}
  done
}

# end_script WHY [MARK]: SIGTERM comes first, on which the script tidies up.
# shellcheck disable=SC2086 # Lists of process IDs.
end_script() {
  trap '' TERM
  list_descendants
  printf '\n%s: %s, while it waited for %s\n' "${2:-etcdform-gave-up}" "$1" "${innermost:-nothing}" >&2
  exec 2>/dev/null
  kill -TERM $tree
  kill -CONT $tree
  first=$tree
  pause 2
  # A script that has ended no longer leads to what it left behind.
  if kill -0 $$; then list_descendants; fi
  kill -KILL $first $tree
  exit
}
