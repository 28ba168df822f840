# shellcheck shell=sh disable=SC2154
# The scheduled backup. It goes with job.sh, save_snapshot.sh, surplus.sh and backup_drill.sh, and `backup_policy.rs` sets
# its variables.
#
# Every member's timer fires at each tick. The members then take turns under a lock in etcd, and the first to succeed
# leaves a mark there that sends the others home, if they can believe it. Passwords and keys come from the environment.

mark=/etcdform/backup/latest
owed=/etcdform/backup/owed

# next_tick SCHEDULE: a tick is known by the time of the one after it, on which members agree even if their clocks are a
# little apart.
next_tick() {
  when=$(systemd-analyze calendar "$1" | while read -r line; do
    case $line in 'Next elapse: '* | '(in UTC): '*) echo "${line#*: }" ;; esac
  done | tail -n 1)
  [ -n "$when" ] && date -d "$when" +%s 2>/dev/null
}

# A member without a quorum may be far behind, and its snapshots must not push out better ones.
await_quorum() {
  patience=$(($(date +%s) + 45))
  until said=$("$etcdctl" get "$mark" 2>&1); do
    case $said in *'permission denied'* | *'authentication failed'* | *'user name is empty'*) patience=0 ;; esac
    [ "$(date +%s)" -lt "$patience" ] || fail "the member does not serve: $(gist "$said")"
    sleep 1
  done
}

# The copies that it takes at once and one more, so that a backup cannot be what fills a disk that it shares with etcd.
check_room() {
  case $ending in *.age) copies=3 ;; *) copies=2 ;; esac
  # shellcheck disable=SC2174 # The folders above it are meant to get the usual mode.
  said=$(umask 022; mkdir -p -m 700 "$dir" 2>&1) || fail "$said"
  free=$(($(stat -f -c '%a * %S' "$dir"))) needed=$((size * copies))
  [ "$free" -ge "$needed" ] ||
    fail "no room: $dir has $(numfmt --to=iec-i "$free")B free, and a backup needs $(numfmt --to=iec-i "$needed")B"
}

# Prints this member's hash, or with --cluster that of each member that answers.
hashes() {
  said=$(ask endpoint hashkv --rev "$revision" -w fields "$@" 2>/dev/null) || :
  printf '%s\n' "$said" | while read -r name _ value; do
    case $name in '"Hash"') echo "$value" ;; esac
  done
}

# A member whose data most of the others contradict leaves the backup to them.
check_agreement() {
  own=$(hashes) agreeing=0 compared=0 others=
  for hash in $(hashes --cluster); do
    compared=$((compared + 1))
    [ "$hash" = "$own" ] || others="$others $hash"
  done
  for hash in $others; do
    agreeing=0
    for other in $others; do [ "$other" != "$hash" ] || agreeing=$((agreeing + 1)); done
    # A compaction between the two questions changes every hash, this member's too.
    if [ $((agreeing * 2)) -gt "$compared" ] && [ -n "$own" ] && [ "$(hashes)" = "$own" ]; then
      fail "a majority holds other data than this member at revision $revision; see \`etcdform doctor\`"
    fi
  done
}

# step FUNCTION ARGUMENT...: leaves its output in $said. `set -e` would not hold in a function whose failure is tested.
step() {
  set +e; said=$(set -e; "$@" 2>"$run/error"); status=$?; set -e
  [ "$status" = 0 ] || fail "the snapshot failed: $(gist "$(cat "$run/error")")"
}

save() {
  part=$partial saved=$dir/$stem$(date -u -d "@$began" +%Y%m%dT%H%M%SZ)_r$revision$ending
  step take_snapshot "$etcdctl" "$part" "$saved"
  if is_drill_due; then drill_snapshot; fi
  set -- "$(cat "$state/origin" 2>/dev/null || echo null)"
  [ -z "$recipients" ] || set -- "$@" "$ca" "$ca_key" "$files"
  while IFS= read -r recipient; do [ -z "$recipient" ] || set -- "$@" "$recipient"; done <<END
$recipients
END
  step keep_snapshot "$@"
  lacking=$(gist "$said")
  [ -z "$unfit$lacking" ] || : >"$dir/.${saved##*/}.unfit"
}

# Reads names, and prints those to delete.
surplus() {
  [ -n "$keep" ] || return 0
  surplus_of "$stem" scheduled "$(date -u -d "+$clock_slack seconds" +%Y%m%d%H%M%S)" "$keep" "$hourly" "$daily" "$weekly" "$monthly"
}

# Leaves rclone's output in $said.
s3() {
  doing=$1; shift
  command -v rclone >/dev/null || fail 'rclone is not installed, so nothing can be uploaded'
  # With ENV_AUTH off, rclone never looks for other keys, in a file or at a cloud's metadata address.
  export RCLONE_CONFIG=/dev/null RCLONE_S3_ENV_AUTH=false RCLONE_S3_NO_CHECK_BUCKET=true
  # Under SSE-KMS an ETag is no MD5, and rclone would take that for damage. The server still checks Content-MD5.
  export RCLONE_IGNORE_CHECKSUM=true RCLONE_S3_USE_MULTIPART_ETAG=false
  said=$(rclone --quiet --retries 1 --low-level-retries 3 --contimeout 10s --timeout 2m "$@" 2>"$run/rclone") ||
    fail "cannot $doing s3://${remote#:s3:}: $(gist "$(tail -n 2 "$run/rclone")")"
}

# Without the slash some releases of rclone first list the folder above, which keys for one prefix may not.
list_bucket() { s3 list lsf --files-only "$remote/"; }

# An empty, hidden file beside a backup says that it has yet to reach the bucket.
pending() { echo "$dir/.${1##*/}.pending"; }

# The snapshot goes last, so that the bucket never has one without the files that belong to it.
upload() {
  : >"$(pending "$1")"
  for file in "${1%.db.age}.ca.age" "${1%.db.age}.files.age" "${1%/*}/.${1##*/}.info" "${1%/*}/.${1##*/}.unfit" "$1"; do
    [ "$file" = "$1" ] || [ -f "$file" ] || continue
    s3 'upload to' copyto --no-check-dest "$file" "$remote/${file##*/}"
  done
  rm -f "$(pending "$1")"
  echo "s3://${remote#:s3:}/${1##*/}"
}

# While S3 is down every member makes a backup for the tick, and only the first is owed to the bucket.
give_up_upload() {
  if [ "$wish" = once ] && [ "$(ask get --print-value-only "$owed" 2>/dev/null)" = "$tick" ]; then
    rm -f "$(pending "$saved")"
  else
    ask put "$owed" "$tick" >/dev/null 2>&1 || :
  fi
  exit 1
}

make_up_for_missed() {
  for missed in "$dir"/".$stem"*.pending; do
    [ -e "$missed" ] || continue
    name=${missed##*/.}
    name=${name%.pending}
    # A plain one from before encryption was turned on stays out of the bucket.
    case $ending in *.age) case $name in *.age) ;; *) name=none ;; esac ;; esac
    if [ -f "$dir/$name" ]; then upload "$dir/$name"; made_up=yes; else rm -f "$missed"; fi
  done
}

tend_bucket() {
  [ -n "$remote" ] || return 0
  make_up_for_missed
  # A member that made no backup prunes only what it has just added to.
  [ -n "${saved:-}${made_up:-}" ] && [ -z "${unfit:-}${lacking:-}" ] || return 0
  list_bucket
  for name in $(printf '%s\n' "$said" | surplus); do s3 'delete from' deletefile "$remote/$name"; done
}

# A backup that fails its drill or lacks files is kept, but pushes out no other, and leaves the tick to the next member.
back_up() {
  rm -f "$run/error"
  began=$(date +%s) unfit='' undrilled=''
  read_status
  check_room
  check_agreement
  save
  echo "$saved"
  # shellcheck disable=SC2012 # Only names of a fixed form are taken.
  [ -n "$unfit$lacking" ] || ls -A "$dir" | surplus | while read -r name; do [ ! -f "$dir/$name" ] || rm "$dir/$name"; done
  [ -z "$remote" ] || (upload "$saved") || give_up_upload
  [ -z "$unfit" ] || fail "${saved##*/} failed its drill: $unfit"
  [ -z "$lacking" ] || fail "${saved##*/} lacks some of the policy's files: $lacking"
  note good "$tick $began ${saved##*/}"
  # If this fails another member makes a second backup, which is no harm.
  ask put "$mark" "$tick $began ${saved##*/} $member" >/dev/null 2>&1 || :
  tend_bucket
  [ -z "$undrilled" ] || fail "$undrilled"
  hook on_success ETCDFORM_BACKUP "${saved##*/}" || fail "the backup is made, but on_success ended with status $?"
}

# hook NAME VARIABLE VALUE: runs the site's command, without the job's passwords and keys.
hook() (
  [ -f "$state/$1" ] || exit 0
  for name in $(env | cut -s -d= -f1); do
    case $name in *[!A-Za-z0-9_]*) ;; ETCDCTL_* | RCLONE_*) unset "$name" ;; esac
  done
  export ETCDFORM_SITE="$site" ETCDFORM_CLUSTER="$cluster" ETCDFORM_HOST="$host" "$2=$3"
  timeout -k 5 60 /bin/sh -e "$state/$1" </dev/null
)

# Any client of etcd can write the mark, so it counts only if it names a new backup that exists. Without a bucket only
# its maker can see that, so each member believes the mark unless it is the maker, or the maker is no member.
is_tick_done() {
  read -r its_tick its_time its_name maker _ <<END
$(ask get --print-value-only "$mark")
END
  case $its_time in '' | *[!0-9]*) return 1 ;; esac
  case $its_name in */*) return 1 ;; "$stem"*"$ending") ;; *) return 1 ;; esac
  [ "$its_tick" = "$tick" ] && [ "$its_time" -le $(($(date +%s) + clock_slack)) ] || return
  case $its_name in "$stem$(date -u -d "@$its_time" +%Y%m%dT%H%M%SZ)"_*) ;; *) return 1 ;; esac
  if { read -r known_tick known_time _ <"$state/good"; } 2>/dev/null; then
    [ "$known_tick" = "$tick" ] || [ "$known_time" -lt "$its_time" ] || return
  fi
  if [ -n "$remote" ]; then
    (list_bucket && printf '%s\n' "$said" | grep -qxF -- "$its_name") 2>/dev/null
  elif [ "$maker" = "$member" ]; then
    [ -f "$dir/$its_name" ]
  else
    said=$(ask member list -w fields) && field ID | grep -qxF -- "${maker:-none}"
  fi
}

# What would stop this member from standing in is better known before it has to.
check_readiness() {
  check_room
  [ -z "$files" ] || said=$(pack_files "$files" 2>&1 >/dev/null)
  [ -z "$files" ] || [ -z "$said" ] || fail "this member could not save all of the policy's files: $(gist "$said")"
}

run() {
  rm -f "$run/error" "$run/turn"
  if ! is_running; then
    echo "$cluster is not running here, so the backup is left to the other members"
    return
  fi
  tick=$(next_tick "$schedule") || tick=0
  # The timer fires once for each tick, so a second start is a person's, and always makes a backup.
  case $(cat "$run/seen" 2>/dev/null) in "$tick" | now) wish=always ;; *) wish=once ;; esac
  echo "$tick" >"$run/seen"
  await_quorum
  "$etcdctl" lock /etcdform/backup/lock -- /bin/sh "$0" turn "$tick" "$wish" 2>"$run/lock" || :
  case $(cat "$run/turn" 2>/dev/null) in
    over) ;;
    begun) [ -s "$run/error" ] || gist "$(cat "$run/lock")" >"$run/error"; fail "$(cat "$run/error")" ;;
    *)
      # Under the NOSPACE alarm etcd grants no lock, and backups matter all the more.
      read_status
      echo "there is no lock to be had, so the backup falls to the leader: $(gist "$(cat "$run/lock")")"
      if [ "$member" = "$leader" ] || [ "$wish" = always ]; then back_up; fi ;;
  esac
}

turn() {
  tick=$1 wish=$2
  echo begun >"$run/turn"
  read_status
  if [ "$wish" = always ] || ! is_tick_done; then
    back_up
  else
    echo "another member has made this tick's backup: $its_name"
    note good "$tick $its_time $its_name"
    check_readiness
    tend_bucket
  fi
  echo over >"$run/turn"
}

main() {
  case ${1:-} in
    run | turn | scratch) "$@" ;;
    record)
      note_result
      # The job may have failed for a backup folder that hangs.
      timeout -k 1 10 rm -f "$partial" "$partial.part" || :
      [ "${SERVICE_RESULT:-}" = success ] || hook on_failure ETCDFORM_ERROR "$(cut -d' ' -f3- "$run/last")" || : ;;
    # Apart from a scheduled run that may be under way.
    upload) run=$run/by-hand; mkdir -p "$run"; "$@" ;;
    *) echo "to make a backup now, run: systemctl start $service" >&2; exit 2 ;;
  esac
}
