# shellcheck shell=bash disable=SC2034  # Its variables are for the scripts.
# Shared by the scripts. Source it; it runs nothing.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# Images, etcd archives, tools and the hosts' disks. Checkouts share it.
export ETCDFORM_LAB_HOME=${ETCDFORM_LAB_HOME:-/var/cache/etcdform-lab}
cache=$ETCDFORM_LAB_HOME
export PATH=$PATH:/usr/sbin:/sbin

die() {
  echo "error: $*" >&2
  exit 1
}

# sudo drops the environment, so what the scripts and tests read is passed by name.
as_root() {
  if ((EUID == 0)); then
    "$@"
    return
  fi
  local name kept=()
  for name in $(compgen -e); do
    case $name in
      PATH | CI | ETCDFORM_* | GOPROXY | *_proxy | *_PROXY) kept+=("$name=${!name}") ;;
    esac
  done
  sudo env "${kept[@]}" "$@"
}

# Where cargo puts a profile's binary.
built_binary() {
  echo "${CARGO_TARGET_DIR:-$checkout/target}/$1/etcdform"
}
