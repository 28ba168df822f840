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

# refuse_calls TABLE SECONDS [ADDRESS PORT]...: each line of standard input makes this host refuse its own new
# connections to those ports, and is answered with y, or with n if that fails. The kernel ends the refusal after five
# seconds, whatever becomes of the run.
refuse_calls() {
  table=$1 seconds=$2 rules='' ports=''
  shift 2
  while [ $# != 0 ]; do
    case $1 in *:*) family=ip6 ;; *) family=ip ;; esac
    rules="$rules$family daddr $1 tcp dport $2 tcp dport @refused tcp flags & (syn | ack) == syn reject with tcp reset; "
    case "$ports" in *" $2 "*) ;; *) ports="${ports:+$ports,} $2 timeout 5s" ;; esac
    shift 2
  done
  command -v nft >/dev/null || return
  timeout "$seconds" cat | while read -r _; do
    nft -f - <<END && printf y || printf n
add table inet $table
delete table inet $table
table inet $table {
  set refused { type inet_service; flags timeout; elements = { $ports }; }
  chain output { type filter hook output priority -10; $rules}
}
END
  done || :
  release_requests "$table"
}
