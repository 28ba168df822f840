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

# leave_marks PATH...: empty files in the backup folder.
leave_marks() {
  # shellcheck disable=SC2174 # The folders above it are meant to get the usual mode.
  [ -d "${1%/*}" ] || mkdir -p -m 700 "${1%/*}"
  (umask 077 && touch "$@")
}

# list_names FOLDER: hidden ones too.
list_names() { [ ! -d "$1" ] || ls -A "$1"; }

# list_snapshots FOLDER: prints "SIZE ./NAME" for each, and for each mark. A file may be pruned between the two
# looks at it.
list_snapshots() {
  [ -d "$1" ] || return 0
  cd "$1" || exit
  printf '%s\0' ./*.db ./*.db.age ./.*.undo ./.*.upgrade | xargs -0 stat -L -c '%s %n' 2>/dev/null || :
}

# list_files FOLDER: as list_snapshots, whatever their names.
list_files() {
  [ -d "$1" ] || return 0
  cd "$1" || exit
  printf '%s\0' ./* | xargs -0 stat -L -c '%s %n' 2>/dev/null || :
}

# read_token FILE
read_token() { [ -f "$1" ] && head -c 65536 -- "$1"; }

# describe_backups FOLDER NAME...: prints "NAME SIZE ENDING CA_SIZE FILES_SIZE INFO" for each that is there, with a dash
# for what it lacks.
describe_backups() {
  cd "$1" || exit
  shift
  for name; do
    size=$(stat -L -c %s "$name" 2>/dev/null) || continue
    printf '%s %s 0x%s ' "$name" "$size" "$(tail -c 32 "$name" | od -An -v -tx1 | tr -d ' \n')"
    for own in "${name%.db.age}.ca.age" "${name%.db.age}.files.age"; do
      if [ -f "$own" ]; then printf '%s ' "$(stat -L -c %s "$own")"; else printf '%s ' -; fi
    done
    [ ! -f ".$name.info" ] || head -c 65536 ".$name.info" | tr -d '\n'
    echo
  done
}

# file_size PATH: prints nothing if there is no such file.
file_size() { [ ! -f "$1" ] || stat -L -c %s "$1"; }

# receive_copy ARRIVING: saves standard input in a new file. A killed run may have left that name linked to another.
receive_copy() {
  rm -f "$1"
  (umask 077 && cat >"$1")
}

# accept_copy ARRIVING PATH SHA256: gives it a second name, since the folder may be the very one that it came from.
accept_copy() {
  sum=$(sha256sum <"$1")
  [ "${sum%% *}" = "$3" ] || { rm -f "$1" && fail 'the copy differs from what was sent'; }
  sync -d "$1"
  ln -f "$1" "$2" 2>/dev/null || :
  sync -d "${2%/*}"
}

# settle_copy ARRIVING PATH: once the original is gone.
settle_copy() {
  rm -f "$2"
  mv -T "$1" "$2"
  sync -d "${2%/*}"
}

# read_chunks PATH CHUNK_BYTES COUNT: one chunk for each line on standard input.
read_chunks() {
  exec 3<"$1"
  left=$3
  while [ "$left" -gt 0 ] && read -r _; do
    dd bs="$2" count=1 iflag=fullblock status=none <&3
    left=$((left - 1))
  done
}
