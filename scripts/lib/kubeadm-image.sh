# shellcheck shell=bash disable=SC2154  # scripts/setup sets cache, work and out.
# The `kubeadm` part of scripts/setup.

kubeadm_etcd_versions=(3.5.36 3.6.17)

# Replaces the file instead of writing to it, since it may be a hard link into debian12.
add_file() { install -D -m "${2:-644}" /dev/stdin "$out$1"; }

in_store() { "$out/usr/bin/ctr" --address "$work/containerd.sock" --namespace k8s.io "$@"; }

# Imports registry.invalid/NAME, which holds these programs and no shell. The first is its command.
import_image() {
  local name=$1 folder=$work/image loader digest
  shift
  mkdir -p "$folder/layer/usr/local/bin"
  ln "$@" "$folder/layer/usr/local/bin/"
  # conda-forge's programs use no library, but are started by the loader.
  if [[ $name == kube-* ]]; then
    loader=$(readelf --program-headers "$1" 2>/dev/null | sed -n 's/.*interpreter: \(.*\)]/\1/p')
    install -D "$loader" "$folder/layer$loader"
  fi
  tar -C "$folder/layer" -cf "$folder/layer.tar" .
  digest=$(openssl dgst -sha256 -r "$folder/layer.tar")
  cat >"$folder/config.json" <<END
{
  "os": "linux",
  "architecture": "$(dpkg --print-architecture)",
  "rootfs": {"type": "layers", "diff_ids": ["sha256:${digest%% *}"]},
  "config": {"Cmd": ["${1##*/}"], "Env": ["PATH=/usr/local/bin", "GOMAXPROCS=1"]}
}
END
  printf '[{"RepoTags": ["registry.invalid/%s"], "Config": "config.json", "Layers": ["layer.tar"]}]' "$name" \
    >"$folder/manifest.json"
  tar -C "$folder" -c config.json manifest.json layer.tar | in_store images import - >/dev/null
  rm -r "$folder"
}

# A containerd of its own unpacks the images once, so that no host has to.
fill_container_store() (
  local programs=$1 version program
  cat >"$work/containerd.toml" <<END
version = 2
root = "$out/var/lib/containerd"
state = "$work/state"
grpc.address = "$work/containerd.sock"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
  "$out/usr/bin/containerd" --config "$work/containerd.toml" --log-level error 9>&- &
  daemon=$!
  trap 'kill "$daemon"; wait' EXIT
  cc -static -Os -s -o "$work/pause" -x c - <<'END'
#include <signal.h>
#include <unistd.h>
static void leave(int number) { _exit(0); }
int main(void) {
  signal(SIGTERM, leave);
  while (1) pause();
}
END
  for _ in {1..300}; do [[ -S $work/containerd.sock ]] || sleep 0.1; done
  import_image pause:3.10.1 "$work/pause"
  version=$("$programs/kubeadm" version --output short)
  for program in kube-{apiserver,controller-manager,scheduler}; do
    import_image "$program:$version" "$programs/$program"
  done
  for version in "${kubeadm_etcd_versions[@]}"; do
    import_image "etcd:$version-0" "$cache/etcd/v$version"/bin/{etcd,etcdctl,etcdutl}
  done
)

configure_containerd() {
  add_file /etc/containerd/config.toml <<'END'
version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.invalid/pause:3.10.1"
# Lowering the score takes a capability that a host may not have.
restrict_oom_score_adj = true
disable_apparmor = true

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
END
  # Every pod is on its host's network, but a node without a CNI file is never Ready.
  add_file /etc/cni/net.d/lab.conflist <<<'{"name": "lab", "cniVersion": "1.0.0", "plugins": [{"type": "loopback"}]}'
  add_file /usr/local/sbin/prepare-for-pods 755 <<'END'
#!/bin/sh -e
# The v1 controllers that nspawn shows read-only are this host's own groups.
for controller in $(findmnt --list --noheadings --types cgroup --options ro --output TARGET); do
  mount -o remount,bind,rw "$controller"
done
# The kubelet insists on a kernel log, and on these values. The kernel is shared, so it gets stand-ins.
ln -sf /dev/null /dev/kmsg
pretend() {
  echo "$2" >"/run/sysctl-${1##*/}"
  mount --bind "/run/sysctl-${1##*/}" "/proc/sys/$1"
}
pretend kernel/keys/root_maxbytes 25000000
pretend kernel/keys/root_maxkeys 1000000
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0
END
  add_file /etc/systemd/system/containerd.service.d/lab.conf <<'END'
[Service]
ExecStartPre=
ExecStartPre=/usr/local/sbin/prepare-for-pods
END
}

# kubeadm writes the files that this unit names. Until then it stays down, instead of failing in a loop.
configure_kubelet() {
  add_file /etc/systemd/system/kubelet.service <<'END'
[Unit]
Description=kubelet
Wants=containerd.service
After=containerd.service
ConditionPathExists=/var/lib/kubelet/config.yaml
StartLimitIntervalSec=0

[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
END
  mkdir -p "$out/etc/kubernetes/manifests"
}

build_kubeadm_image() {
  local programs=$cache/tools/kubernetes/bin
  "$0" debian12 kubernetes "${kubeadm_etcd_versions[@]/#/etcd-}"
  bootstrap --variant=extract --include=containerd,runc bookworm "$work/debian"
  cp -al "$cache/images/debian12" "$out"
  ln "$work"/debian/usr/bin/{containerd,containerd-shim-runc-v2,ctr} "$work/debian/usr/sbin/runc" \
    "$programs"/kube{adm,ctl,let} "$out/usr/bin/"
  cp "$work/debian/lib/systemd/system/containerd.service" "$out/etc/systemd/system/"
  configure_containerd
  configure_kubelet
  chroot "$out" systemctl --quiet enable containerd kubelet
  fill_container_store "$programs"
}
