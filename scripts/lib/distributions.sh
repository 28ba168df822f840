# shellcheck shell=bash disable=SC2154,SC2034 # scripts/others sets and reads these variables.
# Stand-ins for k3s, RKE2 and k0s: real etcd with their folders, certificates, units, processes and logs.

real_etcd=/opt/lab/etcd/v3.6.17/bin/etcd

make_rancher_files() {
  make_ca server-ca.crt server-ca.key etcd-server-ca@1
  make_leaf client.crt client.key etcd-client
  for n; do make_leaf "server-$n.crt" "server-$n.key" etcd-server "$(names_of "$n"),IP:127.0.0.1"; done
  make_ca peer-ca.crt peer-ca.key etcd-peer-ca@1
  for n; do make_leaf "peer-$n.crt" "peer-$n.key" etcd-peer "$(names_of "$n"),IP:127.0.0.1"; done
}

# place N FOLDER FROM TO: a certificate and its key.
place() { for ending in crt key; do write "$1" "$2/$4.$ending" 600 <"$pki/$3.$ending"; done; }

rancher_server() {
  local n=$1 tls=$root/server/tls/etcd stem
  for stem in server-ca peer-ca client; do place "$n" "$tls" "$stem" "$stem"; done
  place "$n" "$tls" "server-$n" server-client
  place "$n" "$tls" "peer-$n" peer-server-client
  echo "K10$(printf %064d 0)::server:pass:word" | write "$n" "$root/server/token" 600
  write "$n" "$root/server/db/etcd/config" 600 <<END
advertise-client-urls: $(client_url "$n")
client-transport-security:
  cert-file: $tls/server-client.crt
  client-cert-auth: true
  key-file: $tls/server-client.key
  trusted-ca-file: $tls/server-ca.crt
data-dir: $root/server/db/etcd
election-timeout: 2000
heartbeat-interval: 200
initial-advertise-peer-urls: $(peer_url "$n")
initial-cluster: $(listed named_peer)
listen-client-http-urls: https://127.0.0.1:2382
listen-client-urls: https://127.0.0.1:2379,$(client_url "$n")
listen-metrics-urls: http://127.0.0.1:2381
listen-peer-urls: https://127.0.0.1:2380,$(peer_url "$n")
log-outputs: [stderr]
name: $name_prefix$n
peer-transport-security:
  cert-file: $tls/peer-server-client.crt
  client-cert-auth: true
  key-file: $tls/peer-server-client.key
  trusted-ca-file: $tls/peer-ca.crt
END
}

# unit N NAME, with the lines of its [Service] on standard input.
unit() {
  { echo '[Service]' && cat && printf 'Restart=always\nRestartSec=2\n[Install]\nWantedBy=multi-user.target\n'; } |
    write "$1" "/etc/systemd/system/$2.service"
  start "$1" "$2"
}

# Nothing in the process names its settings, and its journal has other lines than etcd's.
start_k3s() {
  rancher_server "$1"
  on "$1" cp "$real_etcd" /usr/local/bin/k3s-server
  unit "$1" k3s <<END
StandardInput=file:$root/server/db/etcd/config
ExecStartPre=/bin/echo time="now" level=info msg="Starting k3s"
ExecStart=/usr/local/bin/k3s-server --config-file /dev/stdin
END
}

# In a static pod's cgroup, with its log where the kubelet keeps one.
start_rke2() {
  local pod logs
  pod=$(printf %032d "$1") logs=/var/log/pods/kube-system_etcd-node$1_$pod/etcd
  rancher_server "$1"
  write "$1" /usr/local/bin/rke2 755 <<END
#!/bin/sh
mkdir -p $logs
systemd-run --quiet --scope --slice kubepods-burstable-pod$pod.slice --unit cri-containerd-$(printf %064d "$1").scope \\
  $real_etcd --config-file=$root/server/db/etcd/config 2>&1 |
  while read -r line; do printf '%s stderr F %s\n' "\$(date -u +%FT%T.%NZ)" "\$line"; done >>$logs/0.log
END
  echo ExecStart=/usr/local/bin/rke2 | unit "$1" rke2-server
}

make_k0s_files() {
  make_ca ca.crt ca.key etcd-ca
  make_leaf client.crt client.key apiserver-etcd-client IP:127.0.0.1
  make_leaf server.crt server.key etcd-server DNS:localhost,IP:127.0.0.1
  for n; do make_leaf "peer-$n.crt" "peer-$n.key" "$(address "$n")" "IP:$(address "$n")"; done
}

# A child of the controller under another user, which serves clients on loopback alone. The controller quotes its log.
start_k0s() {
  local n=$1 tls=$root/pki/etcd
  place "$n" "$tls" ca ca
  place "$n" "$tls" server server
  place "$n" "$tls" "peer-$n" peer
  place "$n" "$root/pki" client apiserver-etcd-client
  on "$n" sh -ec "useradd --system etcd; cp /bin/dash /usr/local/bin/k0s; install -D $real_etcd $root/bin/etcd
    install -d -o etcd -m 700 $root/etcd; touch $tls/jwt.pub; chown etcd $tls/*"
  write "$n" /etc/k0s/controller <<END
chroot --userspec=etcd:0 / $root/bin/etcd --name=$name_prefix$n --data-dir=$root/etcd \\
  --listen-client-urls=https://127.0.0.1:2379 --advertise-client-urls=https://127.0.0.1:2379 \\
  --listen-peer-urls=$(peer_url "$n") --initial-advertise-peer-urls=$(peer_url "$n") --initial-cluster=$(listed named_peer) \\
  --client-cert-auth=true --trusted-ca-file=$tls/ca.crt --cert-file=$tls/server.crt --key-file=$tls/server.key \\
  --peer-client-cert-auth=true --peer-trusted-ca-file=$tls/ca.crt --peer-cert-file=$tls/peer.crt \\
  --peer-key-file=$tls/peer.key 2>&1 |
  sed -u 's/[\\\\"]/\\\\&/g; s/.*/time="now" level=info msg="&" component=etcd stream=stderr/'
END
  echo ExecStart=/usr/local/bin/k0s /etc/k0s/controller | unit "$n" k0scontroller
}

in_distribution() {
  local n ca_file=server-ca.crt root=${DATA_DIR:-/var/lib/rancher/$kind}
  scheme=https days=365
  boot debian12
  if [[ $kind == k0s ]]; then
    ca_file=ca.crt root=${DATA_DIR:-/var/lib/k0s}
    make_k0s_files "$@"
  else
    make_rancher_files "$@"
  fi
  at_once "start_$kind" "$@"
  for n; do
    for file in "$ca_file:ca.crt" client.crt:client.crt client.key:client.key; do
      write "$n" "/root/${file#*:}" 600 <"$pki/${file%:*}"
    done
    write "$n" /root/ctl 755 <<END
#!/bin/sh
exec ${real_etcd}ctl --cacert /root/ca.crt --cert /root/client.crt --key /root/client.key --endpoints https://127.0.0.1:2379 "\$@"
END
    wait_until "node$n serves" on "$n" /root/ctl --command-timeout 2s endpoint health
  done
}
