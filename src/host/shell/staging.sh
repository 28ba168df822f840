# shellcheck shell=sh
# Makes a member's new data in DATA_DIR/staging, and swaps it in. The service user owns that folder, so the work is
# done as that user.

# use_staging USER DATA_DIR SEPARATE_WAL: comes before the other functions here.
use_staging() {
  user=$1 data_dir=$2 wal=$3 staging=$2/staging
  forget_inherited
  export ETCDCTL_API=3
}

clear_staging() { rm -rf --one-file-system "$staging" ${wal:+"$wal.staging"}; }

# Saves standard input.
receive_snapshot() {
  as_user "$user" mkdir "$staging"
  # shellcheck disable=SC2016 # For the inner shell.
  as_user "$user" sh -c 'cat >"$1"' sh "$staging/snapshot.db"
}

# check_received SHA256
check_received() {
  sum=$(as_user "$user" sha256sum "$staging/snapshot.db")
  sum=${sum#\\}
  [ "${sum%% *}" = "$1" ] || fail 'the snapshot changed after it was verified'
}

# check_digest DIGEST: of the last 32 bytes.
check_digest() {
  [ "$(as_user "$user" tail -c 32 "$staging/snapshot.db" | od -An -v -tx1 | tr -d ' \n')" = "$1" ] ||
    fail 'the snapshot changed after it was verified'
}

# snapshot_tool TOOL ARGUMENT...: leaves the output in $said.
snapshot_tool() {
  tool=$1
  shift
  said=$(as_user "$user" "$tool" snapshot "$@" 2>&1 </dev/null) || fail "$(printf '%s\n' "$said" | tail -n 3 | cut -c -400)"
}

# check_pages TOOL: `snapshot status` walks every page, and fails if any is lost, shared or out of order.
check_pages() {
  said=$(as_user "$user" "$1" snapshot status "$staging/snapshot.db" 2>&1 </dev/null) ||
    fail 'the database is damaged:' "$(printf '%s\n' "$said" | head -n 3 | cut -c -400)"
}

# A start changes the data, so it is tried on a copy.
copy_for_trial() {
  as_user "$user" cp -a --reflink=auto "$staging/data" "$staging/trial"
  [ -z "$wal" ] || as_user "$user" cp -aT "$wal.staging" "$staging/trial/member/wal"
}

delete_trial() { as_user "$user" rm -r "$staging/trial"; }

# unpack_snapshot TOOL FLAG...
unpack_snapshot() {
  tool=$1
  shift
  snapshot_tool "$tool" restore "$staging/snapshot.db" "$@"
  as_user "$user" rm "$staging/snapshot.db"
}

copy_own_data() {
  as_user "$user" mkdir -p "$staging/data"
  # A link that was copied as a link would lead the recovery's writes to the original.
  as_user "$user" cp -aL "$data_dir/member" "$staging/data/"
  [ -z "$wal" ] || as_user "$user" cp -aLT "$wal/." "$wal.staging"
}

# amend_log WAL_DIR OFFSET: ends the last file there, and appends standard input.
amend_log() {
  for log in "$1"/*.wal; do :; done
  # Not with dd's own seek, which empties the file if the offset is less than a block.
  as_user "$user" truncate -s "$2" "$log"
  as_user "$user" dd of="$log" oflag=nofollow,append bs=64k conv=notrunc,fdatasync status=none
}

# add_raft_snapshot NAME: saves standard input.
add_raft_snapshot() { as_user "$user" dd of="$staging/data/member/snap/$1" conv=excl status=none; }

# patch_database OFFSET: writes standard input there.
patch_database() {
  as_user "$user" dd of="$staging/data/member/snap/db" oflag=nofollow,seek_bytes seek="$1" conv=notrunc status=none
}

mark_staged() {
  # One by one: flushing the whole filesystem would wait for all that others have written to it.
  for path in "$staging"/data/member/*/* "$staging"/data/member/* "$staging/data/member" "$staging/data" "$data_dir"; do
    [ ! -e "$path" ] || sync -d "$path"
  done
  [ -z "$wal" ] || sync -f "$wal.staging"
  as_user "$user" touch "$staging/ready"
  sync -d "$staging"
}

# find_set_aside MARK: leaves the folders that have this mark in $old_member and $old_wal, or nothing.
find_set_aside() {
  old_member='' old_wal=''
  for path in "$data_dir"/set-aside-*-"$1"; do [ ! -d "$path" ] || old_member=$path; done
  for path in ${wal:+"$wal".set-aside-*-"$1"}; do [ ! -d "$path" ] || old_wal=$path; done
}

# read_set_aside MARK LENGTH: the head of the log that has this mark, or nothing.
read_set_aside() {
  find_set_aside "$1"
  [ -n "$wal" ] || old_wal=${old_member:+$old_member/wal}
  [ -n "$old_wal" ] || return 0
  for log in "$old_wal"/*.wal; do :; done
  [ ! -e "$log" ] || dd if="$log" iflag=nofollow,nonblock bs="$2" count=1 status=none
}

# put_back_data MARK [restored]: undoes swap_data, or as much of it as was done, and leaves the new data for
# clear_staging. `restored` says that the member has the new data. The log goes first and comes last, as there.
put_back_data() {
  find_set_aside "$1"
  if [ -n "$wal" ] && [ -e "$wal" ] && [ -n "${2:-}$old_wal" ]; then
    mv -T "$wal" "$wal.staging"
    sync -d "${wal%/*}/"
  fi
  [ ! -e "$data_dir/member" ] || [ -z "${2:-}$old_member" ] || mv -T "$data_dir/member" "$staging"
  [ -z "$old_member" ] || mv -T "$old_member" "$data_dir/member"
  sync -d "$data_dir"
  if [ -n "$old_wal" ]; then
    mv -T "$old_wal" "$wal"
    sync -d "${wal%/*}/"
  fi
}

# swap_data MARK: after a power cut it carries on where it was. The log comes last: without it etcd sees no data.
swap_data() {
  [ -e "$staging/ready" ] || fail 'no new data is staged'
  if [ -d "$staging/data/member" ]; then
    # Only the member's own data gets the mark, and not what an interrupted swap left in its place.
    find_set_aside "$1"
    [ -z "$old_member" ] || set -- ''
    set_aside "$data_dir" "$wal" "$1"
    as_user "$user" mv -T "$staging/data/member" "$data_dir/member"
    sync -d "$data_dir"
  fi
  if [ -n "$wal" ] && [ -d "$wal.staging" ]; then
    as_user "$user" mv -T "$wal.staging" "$wal"
    sync -f "$wal"
  fi
}
