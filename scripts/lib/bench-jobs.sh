# shellcheck shell=bash disable=SC2034,SC2154  # It shares its variables with scripts/bench.
# The jobs of scripts/bench. A job is a name in this list and three functions:
# JOB_prepare (not timed, run before each of the others), JOB_etcdform and, where it has one, JOB_floor.
# Where only a part of a side counts, the side writes that part's microseconds to $work/part.
all_jobs=(create no-change dry-run upgrade grow clients-10 clients-100 planes-10 planes-100)
older_version=3.5.36

address_of() { echo "10.213.$lab.$((10 + $1))"; }

on_host() {
  local address port=22
  address=$(address_of "$1")
  [[ -z ${DELAY:-} ]] || address=127.${address#*.} port=2222
  ssh -F /dev/null -i "$work/key" -o UserKnownHostsFile="$work/known_hosts" -o BatchMode=yes -p "$port" \
    "ops@$address" "$2"
}

# Calls a function with each host's number, all at once.
on_all_hosts() {
  local n pid pids=()
  for ((n = 1; n <= ${2:-3}; n++)); do
    "$1" "$n" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}

set_variable() { sed -i "s/^  vars:$/&\n    $1: $2/" "$ETCDFORM_INVENTORY"; }

blank_hosts() {
  rm -f "$work/founded"
  boot_three_hosts "$lab" "$work"
  print_inventory "$lab" "$work" >"$ETCDFORM_INVENTORY"
  set_variable etcd_events_cluster_enabled true
  [[ -n ${DELAY:-} ]] || return 0
  sed -Ei 's/ansible_host: 10([.0-9]+)/ip: 10\1, ansible_host: 127\1, ansible_port: 2222/' "$ETCDFORM_INVENTORY"
  sed -Ei 's/^10([.0-9]+)/[127\1]:2222,&/' "$work/known_hosts"
}

boot_more() {
  "$checkout/scripts/hosts" "$lab" boot "$@"
  as_root tail -n $# "$cache/labs/$lab/known_hosts" >>"$work/known_hosts"
}

list_hosts() {
  local n
  for n; do echo "    node$n: {ansible_host: $(address_of "$n")}"; done >>"$ETCDFORM_INVENTORY"
}

# The file `founded` is empty for a plain cluster of three hosts, and otherwise says what the lab holds.
running_cluster() {
  [[ -e $work/founded && ! -s $work/founded ]] && return
  blank_hosts
  "$ETCDFORM" apply --yes >"$work/log" 2>&1 || die "$(<"$work/log")"
  touch "$work/founded"
}

# The floor finds its certificate in place, and checks nothing. Its timings are etcdform's defaults.
create_prepare() {
  blank_hosts
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=floor -days 1 \
    -addext "subjectAltName=IP:$(address_of 1),IP:$(address_of 2),IP:$(address_of 3)" \
    -keyout "$work/floor.key" -out "$work/floor.pem" 2>/dev/null
  on_all_hosts hand_over_certificate
}

hand_over_certificate() {
  tar -C "$work" -c floor.{pem,key} | "$checkout/scripts/hosts" "$lab" run "$1" tar -x -C /root
}

archive() { echo "$cache/etcd/v$etcd_version"/*.tar.gz; }

# start_command HOST CLUSTER CLIENT_PORT PEER_PORT: prints what starts a member and waits until it serves.
start_command() {
  local ip members='' n
  ip=$(address_of "$1")
  for n in 1 2 3; do members+=,etcd$n=https://$(address_of "$n"):$4; done
  echo "sudo systemd-run --quiet --unit $2 --property Type=notify /usr/local/bin/etcd --name etcd$1 \
    --data-dir /var/lib/$2 --initial-cluster ${members#,} --heartbeat-interval 250 --election-timeout 5000 \
    --{listen,initial-advertise}-peer-urls=https://$ip:$4 --{listen,advertise}-client-urls=https://$ip:$3 \
    --{,peer-}{cert,trusted-ca}-file=/root/floor.pem --{,peer-}key-file=/root/floor.key"
}

upload_and_start() {
  on_host "$1" "set -e; sudo tar -xz -C /usr/local/bin --strip-components=1
    $(start_command "$1" etcd-events 2383 2382) &
    $(start_command "$1" etcd 2379 2380)
    wait \$!" <"$(archive)"
}
create_floor() { on_all_hosts upload_and_start; }
create_etcdform() { "$ETCDFORM" apply --yes; }

log_in() { on_host "$1" true; }

no_change_prepare() { running_cluster; }
no_change_floor() { on_all_hosts log_in; }
no_change_etcdform() { "$ETCDFORM" apply --yes; }

dry_run_prepare() { running_cluster; }
dry_run_floor() { on_all_hosts log_in; }
dry_run_etcdform() { "$ETCDFORM" apply --dry-run; }

as_root_on() { "$checkout/scripts/hosts" "$lab" run "$1" sh -ec "$2"; }

# A new cluster of this version, which no other job may take for its own.
loadable_cluster() {
  local etcd_version=$1
  rm -f "$work/founded"
  running_cluster
  rm "$work/founded"
  borrow_client_files
}

borrow_client_files() {
  local tls=/etc/ssl/etcd/ssl
  as_root_on 1 "cat $tls/ca.pem" >"$work/ca.pem"
  as_root_on 1 "cat $tls/admin-node1.pem" >"$work/client.pem"
  as_root_on 1 "cat $tls/admin-node1-key.pem" >"$work/client-key.pem"
  # etcd distrusts a peer connection for its first five seconds, which a cluster in service has behind it.
  sleep 5
}

# Runs a command beside a writer and a watch on each of the first three hosts.
under_load() {
  python3 "$checkout/scripts/lib/stall.py" "$work" "$work/stall" "$(address_of 1),$(address_of 2),$(address_of 3)" "$@"
}

upgrade_prepare() {
  "$checkout/scripts/setup" "etcd-$older_version"
  loadable_cluster "$older_version"
}

# Unpacks the new programs over those that the units start.
overwrite_release() {
  on_host "$1" "sudo tar -xz -C /usr/local/bin/etcd-releases/$older_version --strip-components=1" <"$(archive)"
}

# roll_by_hand CLUSTER CLIENT_PORT: takes a snapshot, restarts the members with the leader last, and waits for the
# cluster to move to the new version. It closes each member's client sockets, or every stop would take 15 s.
roll_by_hand() {
  local n order=() etcdctl="/usr/local/bin/etcdctl.sh --endpoints https://127.0.0.1:$2"
  on_host 1 "sudo $etcdctl snapshot save /root/$1.db"
  for n in 1 2 3; do
    if on_host "$n" "sudo $etcdctl endpoint status" | awk -F', ' '{ exit $5 != "true" }'; then
      order+=("$n")
    else
      order=("$n" "${order[@]}")
    fi
  done
  for n in "${order[@]}"; do
    on_host "$n" 'sudo sh -e' <<END
systemctl stop --no-block $1
while [ "\$(systemctl show --property MainPID --value $1)" != 0 ]; do
  ss -tK state established sport = :$2
  sleep 0.03
done
systemctl start $1
timeout 60 sh -c 'until ss -Hltn sport = :$2 | grep -q .; do sleep 0.02; done'
$etcdctl --dial-timeout 30s --command-timeout 30s get health
END
  done
}

await_cluster_version() {
  on_host 1 'sudo timeout 60 sh' <<END
until journalctl --unit $1 --output cat | grep -q 'updated cluster version.*"to":"${etcd_version%.*}'; do sleep 0.1; done
END
}

upgrade_by_hand() {
  on_all_hosts overwrite_release
  roll_by_hand etcd-events 2383
  roll_by_hand etcd 2379
  await_cluster_version etcd-events
  await_cluster_version etcd
}

upgrade_floor() {
  export -f upgrade_by_hand overwrite_release roll_by_hand await_cluster_version archive on_all_hosts on_host address_of
  export lab work cache etcd_version older_version
  under_load bash -eo pipefail -c upgrade_by_hand
}

upgrade_etcdform() { under_load "$ETCDFORM" upgrade --to "$etcd_version" --yes; }

grow_prepare() {
  [[ $side != floor ]] || return 0
  loadable_cluster "$etcd_version"
  boot_more 4 5
  list_hosts 4 5
}

# Most etcd releases let the second member join only five seconds after the first.
grow_floor() { sleep 5; }
grow_etcdform() { under_load "$ETCDFORM" apply --yes; }

# A cluster with so many client hosts in a group, none of which has a certificate. Booting is slow, so runs share the hosts.
blank_clients() {
  local n last=$((3 + $1))
  if [[ $(cat "$work/founded" 2>/dev/null) != "$last hosts" ]]; then
    rm -f "$work/founded"
    running_cluster
    printf 'etcd_clients:\n  hosts:\n' >>"$ETCDFORM_INVENTORY"
    seq 4 "$last" | xargs -n 10 | while read -ra some; do boot_more "${some[@]}" </dev/null; done
    list_hosts $(seq 4 "$last")
    echo "$last hosts" >"$work/founded"
  fi
  sed -Ei "s/^(etcd_clients|kube_control_plane):/${2:-etcd_clients}:/" "$ETCDFORM_INVENTORY"
  for ((n = 4; n <= last; n++)); do as_root_on "$n" 'rm -rf /etc/ssl/etcd /var/lib/etcdform'; done
}

clients_10_prepare() { blank_clients 10; }
clients_10_floor() { on_all_hosts log_in 13; }
clients_10_etcdform() { "$ETCDFORM" apply --yes; }

clients_100_prepare() { blank_clients 100; }
clients_100_floor() { on_all_hosts log_in 103; }
clients_100_etcdform() { "$ETCDFORM" apply --yes; }

planes_10_prepare() { blank_clients 10 kube_control_plane; }
planes_10_floor() { clients_10_floor; }
planes_10_etcdform() { clients_10_etcdform; }

planes_100_prepare() { blank_clients 100 kube_control_plane; }
planes_100_floor() { clients_100_floor; }
planes_100_etcdform() { clients_100_etcdform; }
