# shellcheck shell=sh
# Also part of the scheduled backup job, so it uses no function from another file.

# save_snapshot ETCDCTL PARTIAL PATH: etcdctl takes its endpoint and certificate from the environment.
# The file gets its name, which is left in $saved, only once it is verified and on disk.
save_snapshot() {
  part=$2 saved=$3
  # shellcheck disable=SC2174 # The folders above it are meant to get the usual mode.
  [ -d "${saved%/*}" ] || mkdir -p -m 700 "${saved%/*}"
  rm -f "$part" "$part.part"
  if ! said=$(umask 077; ETCDCTL_API=3 "$1" snapshot save "$part" 2>&1); then
    rm -f "$part" "$part.part"
    printf '%s\n' "$said" | tail -n 1 >&2
    exit 1
  fi
  computed=$(head -c -32 "$part" | sha256sum)
  stated=$(tail -c 32 "$part" | od -An -v -tx1 | tr -d ' \n')
  if [ "${computed%% *}" != "$stated" ]; then
    rm -f "$part"
    echo 'the snapshot does not match its own digest' >&2
    exit 1
  fi
  sync -d "$part"
  mv -fT "$part" "$saved"
  sync -d "${saved%/*}"
}
