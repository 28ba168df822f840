# shellcheck shell=sh
# Who is connected to the members. It only reads.

# observe_connections PORT...: both ends, with the programs that have them here, and the version of any Patroni.
observe_connections() {
  filter=''
  for port; do filter="${filter:+$filter or }sport = :$port or dport = :$port"; done
  open=$(ss -Htnp state established "( $filter )")
  printf '%s\n' "$open" | sed 's/^/open /'
  for pid in $(printf '%s\n' "$open" | grep -v '"etcd"' | sed -n 's/.*,pid=\([0-9]*\),.*/\1/p' | sort -u | head -n 100); do
    if grep -qs patroni "/proc/$pid/cmdline"; then printf 'patroni %s %s\n' "$pid" "$(patroni_version "$pid")"; fi
  done
}

# patroni_version PID: from the source beside its libraries, since its program is not root's to run.
patroni_version() {
  root=/proc/$1/root
  loaded=$(sed -n 's,.* \(/[^ ]*-packages\)/.*,\1,p' "/proc/$1/maps" | head -n 1)
  case $loaded in /usr/lib/*) loaded=/usr/local/lib/none ;; esac
  for folder in "$root$loaded" "$root"/usr/local/lib/python3*/*-packages "$root"/usr/lib/python3*/*-packages; do
    [ -f "$folder/patroni/version.py" ] || continue
    head -c 10000 "$folder/patroni/version.py" | sed -n 's/^__version__ *= *.\([0-9.]*\).*/\1/p' | head -n 1
    return
  done
}

# observe_file_limit CLUSTER PID
observe_file_limit() { sed -n "s/^Max open files *\([0-9]*\) .*/limit $1 \1/p" "/proc/$2/limits" 2>/dev/null || :; }
