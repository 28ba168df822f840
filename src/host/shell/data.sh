# shellcheck shell=sh
# A member's data folder. Where a function takes SEPARATE_WAL, that is empty unless the log has a folder of its own.

# set_data_aside DATA_DIR SEPARATE_WAL
set_data_aside() { set_aside "$@"; }

# purge_data DATA_DIR SEPARATE_WAL: only what etcd and etcdform put there, since the folder may be a mount point or shared.
purge_data() {
  [ -z "$2" ] || rm -rf --one-file-system "$2" "$2".set-aside-* "$2.staging"
  rm -rf --one-file-system "$1/staging" "$1/member" "$1"/set-aside-*
  rmdir "$1" 2>/dev/null || :
}

# require_no_log WAL_DIR
require_no_log() {
  for log in "$1"/*.wal; do
    [ ! -e "$log" ] || outdated "$1 holds a member's log, which was not there when the plan was made"
  done
}

# free_bytes FOLDER
free_bytes() { echo $(($(stat -f -c '%a * %S' "$1"))); }

# used_bytes FOLDER...: prints the total, a tab and a word.
used_bytes() { du -sbc "$@" | tail -n 1; }

# list_raft_snapshots MEMBER_DIR
list_raft_snapshots() { ls "$1"/snap/*.snap 2>/dev/null || :; }

# read_raft_snapshot MEMBER_DIR: the beginning of the last one, or nothing.
read_raft_snapshot() {
  for file in "$1"/snap/*.snap; do :; done
  [ ! -f "$file" ] || dd if="$file" iflag=nofollow bs=4M count=1 status=none
}

# read_database MEMBER_DIR START LENGTH
read_database() { dd if="$1/snap/db" iflag=nofollow,skip_bytes skip="$2" bs="$3" count=1 status=none; }

# read_log WAL_DIR NUMBER: the file that has this number from the end, or else the first.
read_log() {
  number=$2
  set -- "$1"/*.wal
  [ $# -le "$number" ] || shift $(($# - number))
  exec dd if="$1" iflag=nofollow bs=64k status=none
}

# mark_log WAL_DIR: prints the name of the last file, and how many of its bytes are not zero. etcd only appends, into
# space that is all zeros, so that says where the log ends now.
mark_log() {
  for log in "$1"/*.wal; do :; done
  [ -f "$log" ] || fail "$1 holds no log"
  printf '%s %s' "${log##*/}" "$(dd if="$log" iflag=nofollow bs=1M status=none | tr -d '\0' | wc -c)"
}

# read_log_since WAL_DIR FILE COUNT MOST: what has come after such a mark, without its zero bytes.
read_log_since() {
  [ -f "$1/$2" ] || fail "$1/$2 is gone"
  is_reached=''
  for log in "$1"/*.wal; do
    [ "${log##*/}" != "$2" ] || is_reached=yes
    [ -z "$is_reached" ] || dd if="$log" iflag=nofollow bs=1M status=none
  done | tr -d '\0' | tail -c "+$(($3 + 1))" | head -c "$4"
}

# check_v2 ETCDUTL MEMBER_DIR WAL_DIR SCRATCH_PREFIX: safe beside a running member. etcdutl deletes and renames files
# that it takes for leftovers, so it is given a folder of links.
check_v2() {
  recheck "$1"
  forget_inherited
  links=$(mktemp -d "$4.XXXXXX")
  trap 'rm -rf "$links"' EXIT
  mkdir -p "$links/member/snap"
  for file in "$2"/snap/*.snap; do [ ! -f "$file" ] || ln -s "$file" "$links/member/snap/"; done
  "$1" check v2store --data-dir "$links" --wal-dir "$3" 2>&1 </dev/null || :
}

# time_syncs FOLDER COUNT: appends to a file that has no name any more, so that an interruption leaves nothing. It goes
# beside the folder where that is the same disk, since the folder itself is the service user's.
time_syncs() {
  folder=$1
  while [ ! -d "$folder/" ]; do folder=${folder%/*}; done
  cd -P "$folder/" || exit
  if [ "$(stat -c %u .)" != 0 ] || [ -d member ]; then [ "$(stat -c %d .)" != "$(stat -c %d ..)" ] || cd ..; fi
  probe=$(mktemp -u .etcdform-fsync.XXXXXXXXXX)
  umask 077
  set -C
  exec 3>"$probe"
  rm -f "$probe"
  for _ in $(seq "$2"); do
    said=$(LC_ALL=C dd if=/dev/zero bs=2300 count=1 conv=fdatasync 2>&1 >&3) || fail "$said"
    echo "$said"
  done
}
