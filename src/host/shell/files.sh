# shellcheck shell=sh
# Changes to users, folders and files. A MODE has five digits, or chmod would keep a folder's setgid bit.

add_group() { getent group "$1" >/dev/null || groupadd -r "$1"; }

add_user() {
  add_group "$1"
  getent passwd "$1" >/dev/null || useradd -r -M -g "$1" -d /nonexistent -s /sbin/nologin "$1"
}

# make_dir PATH MODE OWNER:GROUP
make_dir() {
  ensure_dir "$1" "$2"
  own "$2" "$3" "$1/."
}

# ensure_dir PATH MODE: leaves an existing folder as it is.
ensure_dir() {
  # shellcheck disable=SC2174 # The folders above it are meant to get the usual mode.
  [ -d "$1" ] || mkdir -p -m "$2" "$1"
}

# set_permissions PATH MODE OWNER:GROUP: what a link points to is left alone.
set_permissions() { [ -L "$1" ] || own "$2" "$3" "$1"; }

# own MODE OWNER:GROUP PATH...
own() {
  mode=$1 ownership=$2
  shift 2
  chown -h "$ownership" "$@"
  chmod "$mode" "$@"
}

# begin_staging STAGED...: whichever of these files is still there when the script ends is deleted.
begin_staging() {
  staged=$(printf '%s\n' "$@")
  rm -f "$@"
  trap unstage EXIT
}

unstage() {
  set -f
  IFS='
'
  # shellcheck disable=SC2086 # One path on each line.
  rm -f $staged
  # A folder for drop-ins may have been made for them alone.
  for file in $staged; do
    case $file in /etc/systemd/*.service.d/*) rmdir "${file%/*}" 2>/dev/null || : ;; esac
  done
}

# stage STAGED PATH TEXT
stage() {
  umask 077
  set -C
  # dash says only "I/O error".
  printf %s "$3" >"$1" || fail "cannot write $2: its disk may be full"
  set +C
  umask 022
}

# stage_bytes STAGED PATH BASE64
stage_bytes() {
  stage "$1" "$2" ''
  printf %s "$3" | base64 -d >>"$1" || fail "cannot write $2: its disk may be full"
}

# check_sums TEXT: lines as sha256sum prints them.
check_sums() { printf %s "$1" | sha256sum --quiet -c >&2; }

# Without -d or -f, the sync of Rust's coreutils flushes every filesystem, and so waits for a hung NFS mount. A file's
# owner and mode reach the disk with the rename that follows.
sync_paths() { sync -d "$@"; }

# put_in_place STAGED PATH
put_in_place() { mv -fT "$1" "$2"; }

relabel_files() { relabel "$@"; }

# make_link STAGED PATH TARGET
make_link() {
  ln -sfT "$3" "$1"
  mv -fT "$1" "$2"
}

# make_links FOLDER ARCHIVE: the links in a tar archive, which is in base64. Each is renamed into place.
make_links() {
  made=$1/.links.etcdform status=0
  rm -rf "$made"
  mkdir "$made"
  printf %s "$2" | base64 -d | tar -xmof - -C "$made" && mv -f -t "$1" "$made"/* || status=$?
  rm -rf "$made"
  return "$status"
}

# make_hard_link STAGED PATH SOURCE: a copy, where the two are on different filesystems.
make_hard_link() {
  # shellcheck disable=SC3013 # dash and BusyBox have -ef.
  [ ! "$3" -ef "$2" ] || return 0
  rm -f "$1"
  ln -T "$(readlink -f "$3")" "$1" 2>/dev/null || cp -pT "$3" "$1"
  mv -fT "$1" "$2"
}

# pin_file PATH SOURCE
pin_file() { [ -e "$1" ] || ln -T "$2" "$1"; }

delete_files() { rm -f "$@"; }

delete_tree() { rm -rf --one-file-system "$1"; }

# hand_over USER FOLDER...
hand_over() {
  user=$1
  shift
  for folder; do chown -hRP "$user:" "$folder/."; done
}

rebuild_system_trust() {
  if command -v update-ca-trust >/dev/null; then
    update-ca-trust extract
  elif command -v update-ca-certificates >/dev/null; then
    update-ca-certificates >/dev/null
  fi
}

# run_command TEXT [NAME=VALUE...]: runs a site's own command, and prints the end of its output. A daemon that it starts
# would hold the lock's descriptor for good, so it does not get that. It would hold the pipe too, so a last line ends
# the reading.
run_command() {
  text=$1
  shift
  said=$({
    status=0
    site_command "$text" env "$@" 8>&- || status=$?
    printf '\netcdform-exit %s\n' "$status"
  } | LC_ALL=C sed '/^etcdform-exit [0-9]*$/q' | tail -c 16384)
  printf '%s' "${said%?etcdform-exit *}"
  return "${said##* }"
}

# run_secret_command TEXT [NAME=VALUE...]: for one that holds a secret, which it could print in any encoding.
run_secret_command() {
  run_command "$@" >/dev/null 2>&1 ||
    fail "it exited with status $?" 'its output is not shown, because the command holds a value from a vault'
}
