# shellcheck shell=sh disable=SC3013
# Prints a member's log, with each line's time. MODE is `once` or `follow`, and SINCE is in seconds since 1970.

# log_of_unit MODE SINCE MOST_LINES UNIT
log_of_unit() {
  if [ "$1" = follow ]; then
    journalctl -q --no-pager --all -o short-unix --since "@$2" -u "$4" --follow --no-tail
  else
    journalctl -q --no-pager -n 0 -u "$4" || fail 'its journal cannot be read'
    journalctl -q --no-pager --all -o short-unix --since "@$2" -u "$4" | tail -n "$3"
  fi
}

# log_of_container MODE SINCE MOST_LINES ID
log_of_container() {
  [ "$1" = follow ] && follow=true || follow=false
  docker logs --timestamps --since "$2" --tail "$3" --follow="$follow" "$4" 2>&1
}

# log_in_files MODE SINCE MOST_LINES PATTERN: each start of a container has a file of its own.
log_in_files() {
  IFS='
'
  # shellcheck disable=SC2012,SC2086 # A pattern, whose files are wanted by age.
  all() { ls -Ltr $1 2>/dev/null | while read -r file; do [ ! -f "$file" ] || printf '%s\n' "$file"; done; }
  files=$(all "$4")
  [ -n "$files" ] || fail 'it logs neither to the journal nor to a file'
  newest=${files##*"$IFS"}
  # Those that were rotated have a further ending.
  for file in $(all "$4.*") $files; do
    [ "$1" = once ] || [ "$file" != "$newest" ] || continue
    [ "$(stat -L -c %Y "$file")" -ge "$2" ] || continue
    case $file in *.gz) gzip -cd "$file" ;; *) cat "$file" ;; esac
  done | tail -n "$3"
  [ "$1" = follow ] || return 0
  while :; do
    current=$newest
    tail -n "$3" -F "$current" 2>/dev/null &
    while [ -z "$newest" ] || [ "$newest" = "$current" ]; do
      sleep 1
      newest=$(all "$4" | tail -n 1)
    done
    kill $!
  done
}
