# shellcheck shell=sh disable=SC2154
# A static-pod API server, and kubeadm's ConfigMap behind it. Goes with pod.sh, which sets the variables.

# use_api_server URL KUBECONFIG PATH SHUTDOWN_SECONDS: comes before the other functions here.
use_api_server() {
  server_url=$1 kubeconfig=$2 PATH=$PATH:$3 shutdown_seconds=$4
  forget_inherited
  command -v kubectl >/dev/null || fail 'kubectl is not installed'
}

kube() { kubectl --server "$server_url" --request-timeout 5s --cache-dir= "$@" 8>&- 7>&-; }

# is_ready: asks as the kubelet does, since the administrator's certificate may have expired. Leaves the reply in $said.
is_ready() {
  # Without a user name kubectl would ask for one. The server ignores it.
  said=$(kube --kubeconfig /dev/null --insecure-skip-tls-verify --username - --password - get --raw /readyz 2>&1) && return
  case $said in *Unauthorized* | *Forbidden* | *'logged in'*) ;; *) return 1 ;; esac
  said=$(kube --kubeconfig "$kubeconfig" get --raw /readyz 2>&1)
}

show_readiness() { if is_ready; then echo ready; fi; }

# await_api_server SECONDS: false once the time is up, or the process is gone.
await_api_server() {
  deadline=$(($(date +%s) + $1))
  until is_ready; do
    if ! find_pod; then
      said=$(show_pod_log kube-apiserver | tail -n 3)
      return 1
    fi
    [ "$(date +%s)" -lt "$deadline" ] || return 1
    sleep 1
  done
}

# let_shut_down: gives an API server the time that it asks for, in which it serves on and only /readyz fails, and 3 s for
# the last requests. Its manifest stays meanwhile, since the kubelet's SIGTERM would be a second one, which ends it at once.
let_shut_down() {
  if [ "$shutdown_seconds" = 0 ] || [ ! -e "$manifest" ] || ! find_pod; then return 0; fi
  kill -TERM "$pid" 2>/dev/null || return 0
  timeout $((shutdown_seconds + 3)) tail --pid "$pid" --sleep-interval 0.02 --follow /dev/null || :
}

# cycle_api_server RESUMER_TEXT CLIENT_SOCKETS [FILE]: stops it, and starts it on that manifest or on its own.
cycle_api_server() {
  resume_at_boot "$1"
  let_shut_down
  stop_pod "$2" '' 60 600
  [ $# = 2 ] || mv -fT "$3" "$parked"
  start_pod
}

# restart_api_server RESUMER_TEXT CLIENT_SOCKETS SECONDS RUN_DIR [TEXT]: returns when it is ready. With TEXT, that
# becomes its manifest, and the old one comes back if it is not. This runs to its end even if etcdform is killed.
restart_api_server() {
  mkdir -p "$4"
  exec 7>>"$4/api-server"
  flock -w $((400 + 2 * shutdown_seconds)) 7 || fail 'an earlier run is still restarting the API server'
  if [ $# = 4 ]; then
    cycle_api_server "$1" "$2"
    await_api_server "$3" || fail 'the API server is not ready:' "$(gist_of_reply)"
    return
  fi
  current=$manifest old=$parked.old new=$parked.new
  [ -e "$current" ] || current=$parked
  cp -pT "$current" "$old"
  cp -pT "$current" "$new"
  printf %s "$5" >"$new" || fail "cannot write $new: its disk may be full"
  sync -d "$old" "$new"
  cycle_api_server "$1" "$2" "$new"
  if await_api_server "$3"; then
    rm "$old"
    return
  fi
  why=$(gist_of_reply) outcome='it has its previous manifest back, and is ready again'
  cycle_api_server "$1" "$2" "$old"
  await_api_server "$3" || outcome='it has its previous manifest back, but is not ready with that either'
  fail 'the API server did not become ready:' "$why" "$outcome"
}

# The checks that fail, or else the end of what was said.
gist_of_reply() {
  printf '%s\n' "$said" | grep -oE '\[-\][^\\]*' | head -n 5 | grep . || printf '%s\n' "$said" | tail -n 3 | cut -c -400
}

# show_kubeadm_config: a line of words about kubeadm and the nodes, and then the ClusterConfiguration, if there is one.
# The three are asked side by side.
show_kubeadm_config() {
  { show_kubeadm_version & show_machines && wait; } 2>/dev/null </dev/null | {
    # The dot keeps the last line break.
    configuration=$(kube --kubeconfig "$kubeconfig" get --namespace kube-system configmap kubeadm-config \
      --ignore-not-found --output 'jsonpath={.data.ClusterConfiguration}' </dev/null && echo .) || exit
    printf '%s\n%s' "$(tr '\n' ' ')" "${configuration%.}"
  }
}

show_kubeadm_version() {
  kubeadm=$(command -v kubeadm) && only_root_wrote "$kubeadm" && timeout 5 "$kubeadm" version --output short 8>&-
}

# Cluster API annotates the node of each of its machines.
show_machines() {
  if kube --kubeconfig "$kubeconfig" get --raw '/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane' |
    grep -qF '"cluster.x-k8s.io/machine":'; then
    echo machines
  fi
}

# patch_kubeadm_config JSON_PATCH
patch_kubeadm_config() {
  printf %s "$1" |
    kube --kubeconfig "$kubeconfig" patch --namespace kube-system configmap kubeadm-config --type json --patch-file /dev/stdin
}
