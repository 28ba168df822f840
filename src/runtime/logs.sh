# shellcheck shell=sh disable=SC3013
# Prints a member's log, with each line's time. MODE is `once` or `follow`, and SINCE is in seconds since 1970.
# Only the lines that match WANTED, if that is not empty, count towards MOST_LINES.

# last_lines MOST_LINES WANTED: a line that a container runtime has split is judged whole.
last_lines() {
  if [ -z "$2" ]; then
    tail -n "$1"
  else
    LC_ALL=C sed -n -E -e :more -e '/(^|\n)([^ ]* std(out|err) P |\{"log":[^[:cntrl:]]*[^n]","stream")[^[:cntrl:]]*$/{$!{N;bmore' \
      -e '};}' -e "/$2/p" | tail -n "$1"
  fi
}

# log_of_unit MODE SINCE MOST_LINES WANTED UNIT
log_of_unit() {
  if [ "$1" = follow ]; then
    journalctl -q --no-pager --all -o short-unix --since "@$2" -u "$5" --follow --no-tail --merge
  else
    journalctl -q --no-pager -n 0 -u "$5" || fail 'its journal cannot be read'
    journalctl -q --no-pager --all -o short-unix --since "@$2" -u "$5" | last_lines "$3" "$4"
  fi
}

# log_of_container MODE SINCE MOST_LINES WANTED ID
log_of_container() {
  if [ "$1" = follow ]; then
    docker logs --timestamps --since "$2" --follow "$5" 2>&1
  else
    docker logs --tail 0 "$5" >/dev/null
    docker logs --timestamps --since "$2" "$5" 2>&1 | last_lines "$3" "$4"
  fi
}

# log_in_files MODE SINCE MOST_LINES WANTED PATTERN: each start of a container has a file of its own.
log_in_files() {
  IFS='
'
  # shellcheck disable=SC2012,SC2086 # A pattern, whose files are wanted by age.
  all() { ls -Ltr $1 2>/dev/null | while read -r file; do [ ! -f "$file" ] || printf '%s\n' "$file"; done; }
  files=$(all "$5")
  [ -n "$files" ] || fail 'it logs neither to the journal nor to a file'
  newest=${files##*"$IFS"}
  # Those that were rotated have a further ending.
  for file in $(all "$5.*") $files; do
    [ "$1" = once ] || [ "$file" != "$newest" ] || continue
    [ "$(stat -L -c %Y "$file")" -ge "$2" ] || continue
    case $file in *.gz) gzip -cd "$file" ;; *) cat "$file" ;; esac
  done | last_lines "$3" "$4"
  [ "$1" = follow ] || return 0
  [ -z "$4" ] && backlog=$3 || backlog=+1
  while :; do
    current=$newest
    tail -n "$backlog" -F "$current" 2>/dev/null &
    while [ -z "$newest" ] || [ "$newest" = "$current" ]; do
      sleep 1
      newest=$(all "$5" | tail -n 1)
    done
    kill $!
  done
}
