# shellcheck shell=sh
# Works on a running member's connections.

# prepare_hold TABLE PORT...: a rule that drops what arrives at the ports in its set, which is still empty. Programs on
# this host that are connected now are spared, etcdform's own tunnels among them, except for an API server.
prepare_hold() {
  table=$1 spared=0 filter=''
  shift
  for port; do filter="${filter:+$filter or }dport = :$port"; done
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
  set held { type inet_service; flags timeout; }
  chain input {
    type filter hook input priority -10
    iif lo tcp sport { $spared } accept
    tcp dport @held drop
  }
}
END
}

# hold_requests TABLE PORT...: TCP sends them again later. The kernel ends this after two seconds, whatever becomes of
# the run.
hold_requests() {
  table=$1 held=''
  shift
  for port; do held="${held:+$held, }$port timeout 2s"; done
  nft "add element inet $table held { $held }"
}

# release_requests TABLE
release_requests() { nft delete table inet "$1" 2>/dev/null || :; }

# cut_clients PORTS SPARED_ADDRESS...: closes the connections to these ports, which spaces part. Those of etcd's own
# gateway and of etcdform's timers stay.
cut_clients() {
  arriving='' leaving=''
  for port in $1; do
    arriving="${arriving:+$arriving or }sport = :$port" leaving="${leaving:+$leaving or }dport = :$port"
  done
  [ -n "$arriving" ] || return 0
  filter="( $arriving )"
  shift
  for address; do filter="$filter and not dst $address"; done
  open=$(ss -Htnp state established "( $leaving )")
  while read -r _ _ own _ users; do
    pid=${users#*,pid=}
    case $users in *'(("etcd",'*) ;; *) grep -qs '/etcdform-.*\.service' "/proc/${pid%%,*}/cgroup" || continue ;; esac
    filter="$filter and not dst $own"
  done <<END
$open
END
  before=$(ss -Htn state established "$filter" | sed 's/ *$//; s/.* / /; s/$/ /')
  [ -n "$before" ] || return 0
  ss -tK state established "$filter" >/dev/null 2>&1 || :
  if ss -Htn state established "$filter" | sed 's/$/ /' | grep -qF -e "$before"; then
    fail 'the list is in force for new connections, but this kernel cannot close the open ones' \
      'etcdform restart closes them'
  fi
}
