# shellcheck shell=sh
# Snapshot files on a host.

# lend_identity RUN_DIR CERTIFICATE KEY CAS ENDPOINT [USER PASSWORD]: gives etcdctl the identity that etcdform
# itself uses, through the environment and files in memory.
lend_identity() {
  forget_inherited
  mkdir -p "$1"
  identity=$(mktemp -d "$1/identity.XXXXXX")
  trap 'rm -rf "$identity"' EXIT
  printf %s "$2" >"$identity/cert"
  printf %s "$3" >"$identity/key"
  printf %s "$4" >"$identity/ca"
  export ETCDCTL_ENDPOINTS="$5"
  if [ "${5%%:*}" = https ]; then
    [ -z "$2" ] || export ETCDCTL_CERT="$identity/cert" ETCDCTL_KEY="$identity/key"
    # Without CAs, etcdform has just checked the member on this host by its own certificate.
    if [ -n "$4" ]; then
      export ETCDCTL_CACERT="$identity/ca"
    else
      export ETCDCTL_INSECURE_TRANSPORT=false ETCDCTL_INSECURE_SKIP_TLS_VERIFY=true
    fi
  fi
  [ $# = 5 ] || export ETCDCTL_USER="$6" ETCDCTL_PASSWORD="$7"
}

# leave_marks PATH...: empty files.
leave_marks() { (umask 077 && touch "$@"); }

# list_names FOLDER: hidden ones too.
list_names() { [ ! -d "$1" ] || ls -A "$1"; }

# list_snapshots FOLDER: prints "SIZE ./NAME" for each. A file may be pruned between the two looks at it.
list_snapshots() {
  [ -d "$1" ] || return 0
  cd "$1" || exit
  set --
  for file in ./*.db; do if [ -f "$file" ]; then set -- "$@" "$file"; fi; done
  [ $# = 0 ] || stat -L -c '%s %n' "$@" || :
}

file_size() {
  [ -f "$1" ] || fail 'there is no such file'
  stat -L -c %s "$1"
}

# read_part PATH START LENGTH
read_part() { dd bs=64K iflag=skip_bytes,count_bytes skip="$2" count="$3" status=none <"$1"; }

# read_chunks PATH CHUNK_BYTES COUNT: one chunk for each line on standard input.
read_chunks() {
  exec 3<"$1"
  left=$3
  while [ "$left" -gt 0 ] && read -r _; do
    dd bs="$2" count=1 iflag=fullblock status=none <&3
    left=$((left - 1))
  done
}
