# shellcheck shell=sh
# Works on a running member's connections.

# hold_requests TABLE PORT...: for two seconds at most, drops what arrives at these ports, so that TCP sends it again
# later. The kernel ends that by itself, whatever becomes of this run. Programs on this host are spared, etcdform's own
# tunnels among them, except for an API server.
hold_requests() {
  command -v nft >/dev/null || return 0
  table=$1 held='' spared=0 filter=''
  shift
  for port; do held="${held:+$held, }$port timeout 2s" filter="${filter:+$filter or }dport = :$port"; done
  open=$(ss -Htnp state established "( $filter )")
  while read -r _ _ own _ users; do
    case $users in '' | *'(("kube-apiserver",'*) ;; *) spared="$spared, ${own##*:}" ;; esac
  done <<END
$open
END
  nft -f - <<END
add table inet $table
delete table inet $table
table inet $table {
  set held { type inet_service; flags timeout; elements = { $held }; }
  chain input { type filter hook input priority -10; tcp dport @held tcp sport != { $spared } drop; }
}
END
}

# release_requests TABLE
release_requests() { nft delete table inet "$1" 2>/dev/null || :; }

# Without this option of the kernel, `ss -K` does nothing and does not say so.
require_closing() {
  { cat "/boot/config-$(uname -r)" || gzip -dc /proc/config.gz; } 2>/dev/null | grep -qx CONFIG_INET_DIAG_DESTROY=y
}

# hang_up_on FILTER: for a quarter of a second, closes the connections that match this filter for ss.
hang_up_on() {
  for _ in 1 2 3 4 5; do
    ss -tK state established "$1" >/dev/null 2>&1 || :
    sleep 0.05
  done
}
