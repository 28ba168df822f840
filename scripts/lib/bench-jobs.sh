# The jobs of scripts/bench. A job is a name in this list and three functions:
# JOB_prepare (not timed, run before each of the others), JOB_floor and JOB_etcdform.
all_jobs=(create no-change dry-run)

address_of() { echo "10.213.$lab.$((10 + $1))"; }

on_host() {
  ssh -F /dev/null -i "$work/key" -o UserKnownHostsFile="$work/known_hosts" -o BatchMode=yes \
    "ops@$(address_of "$1")" "$2"
}

# Calls a function with each host's number, all at once.
on_all_hosts() {
  local n pid pids=()
  for n in 1 2 3; do
    "$1" "$n" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}

blank_hosts() {
  rm -f "$work/founded"
  boot_three_hosts "$lab" "$work"
  print_inventory "$lab" "$work" >"$ETCDFORM_INVENTORY"
}

running_cluster() {
  [[ -e $work/founded ]] && return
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
  local ip members= n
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
