# shellcheck shell=sh
# Also part of the scheduled backup job, so it uses no function from another file.

# save_snapshot ETCDCTL PARTIAL PATH [CA CA_KEY RECIPIENT...]: etcdctl takes its endpoint and certificate from the
# environment. The file gets its name, which is left in $saved, only once it is verified, encrypted and on disk.
save_snapshot() {
  part=$2 saved=$3
  # The job's own etcdctl is never there.
  case $1 in /proc/*) recheck "$1" ;; esac
  # shellcheck disable=SC2174 # The folders above it are meant to get the usual mode.
  [ -d "${saved%/*}" ] || mkdir -p -m 700 "${saved%/*}"
  rm -f "$part" "$part.part"
  # What a power cut left is not encrypted. The lock allows no other snapshot of these two kinds at the same time.
  case $part in *_scheduled.partial) ;; *) rm -f "${part%_*}"_change.partial* "${part%_*}"_manual.partial* ;; esac
  # With its tiny heap, etcdctl would spend a fifth of its time on collecting garbage.
  if ! said=$(umask 077; ETCDCTL_API=3 GOGC=800 "$1" snapshot save "$part" 2>&1); then
    rm -f "$part" "$part.part"
    printf '%s\n' "$said" | tail -n 1 >&2
    exit 1
  fi
  stated=$(tail -c 32 "$part" | od -An -v -tx1 | tr -d ' \n')
  # OpenSSL is several times as fast as some builds of sha256sum, but a host need not have one that works.
  computed=$({ head -c -32 "$part" | openssl dgst -sha256 -r; } 2>/dev/null) || :
  [ "${computed%% *}" = "${stated:-none}" ] || computed=$(head -c -32 "$part" | sha256sum)
  if [ "${computed%% *}" != "$stated" ]; then
    rm -f "$part"
    echo 'the snapshot does not match its own digest' >&2
    exit 1
  fi
  shift 3
  if [ $# != 0 ] && ! encrypt_snapshot "$@"; then
    rm -f "$part" "$part.part" "${saved%.db.age}.ca.age"
    exit 1
  fi
  sync -d "$part"
  mv -fT "$part" "$saved"
  sync -d "${saved%/*}"
}

# encrypt_snapshot CA CA_KEY RECIPIENT...: replaces $part, and saves the CA beside $saved.
encrypt_snapshot() (
  umask 077
  PATH=$PATH:/opt/bin ca=$1 key=$2
  shift 2
  for recipient; do
    set -- "$@" -r "$recipient"
    shift
  done
  if ! command -v age >/dev/null; then
    echo 'age is not installed, so nothing can be encrypted' >&2
    exit 1
  fi
  if [ -f "$ca" ]; then
    { cat "$ca" && echo && { [ ! -f "$key" ] || cat "$key"; }; } | age "$@" >"$part.part" &&
      sync -d "$part.part" && mv -fT "$part.part" "${saved%.db.age}.ca.age" || exit
  fi
  age "$@" <"$part" >"$part.part" && mv -fT "$part.part" "$part"
)
