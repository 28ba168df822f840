# shellcheck shell=bash disable=SC2034,SC2154  # It shares its variables with scripts/bench.
# The jobs of scripts/bench. A job is a name in this list and three functions:
# JOB_prepare (not timed, run before each of the others), JOB_floor and JOB_etcdform.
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

blank_hosts() {
  rm -f "$work/founded"
  boot_three_hosts "$lab" "$work"
  print_inventory "$lab" "$work" >"$ETCDFORM_INVENTORY"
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

upload_and_start() {
  local ip members='' n
  ip=$(address_of "$1")
  for n in 1 2 3; do members+=,etcd$n=https://$(address_of "$n"):2380; done
  on_host "$1" "sudo tar -xz -C /usr/local/bin --strip-components=1 &&
    sudo systemd-run --quiet --unit etcd --property Type=notify /usr/local/bin/etcd --name etcd$1 \
      --data-dir /var/lib/etcd --initial-cluster ${members#,} --heartbeat-interval 250 --election-timeout 5000 \
      --{listen,initial-advertise}-peer-urls=https://$ip:2380 --{listen,advertise}-client-urls=https://$ip:2379 \
      --{,peer-}{cert,trusted-ca}-file=/root/floor.pem --{,peer-}key-file=/root/floor.key" \
    <"$(echo "$cache/etcd/v$etcd_version"/*.tar.gz)"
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

# From the first member's stop until the last one serves again, by their journals.
note_outage() {
  local n
  for n in 1 2 3; do as_root_on "$n" 'journalctl --sync; journalctl --unit etcd --output short-unix'; done | sort -n |
    awk '/Stopping etcd/ && !first { first = $1 } /ready to serve client requests/ { last = $1 }
      END { if (!first) exit 1; printf "%.0f\n", (last - first) * 1e6 }' >"$work/part"
}

upgrade_prepare() {
  "$checkout/scripts/setup" "etcd-$older_version"
  loadable_cluster "$older_version"
}

# The floor only restarts, leader last. It closes each member's client sockets, or every stop would take 15 s.
upgrade_floor() {
  local n order=() restarts=
  for n in 1 2 3; do
    if as_root_on "$n" '/usr/local/bin/etcdctl.sh endpoint status' | awk -F', ' '{ exit $5 != "true" }'; then
      order+=("$n")
    else
      order=("$n" "${order[@]}")
    fi
  done
  cat >"$work/restart" <<'END'
systemctl stop --no-block etcd
while [ "$(systemctl show --property MainPID --value etcd)" != 0 ]; do
  ss -tK state established sport = :2379
  sleep 0.03
done
systemctl start etcd
timeout 60 sh -c 'until ss -Hltn sport = :2379 | grep -q .; do sleep 0.02; done'
/usr/local/bin/etcdctl.sh --dial-timeout 30s --command-timeout 30s get health
END
  for n in "${order[@]}"; do restarts+="on_host $n 'sudo sh -e' <$work/restart; "; done
  export -f on_host address_of
  lab=$lab work=$work under_load bash -ec "$restarts"
  note_outage
}

upgrade_etcdform() {
  under_load "$ETCDFORM" upgrade --to "$etcd_version" --yes
  note_outage
}

grow_prepare() {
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
