# shellcheck shell=sh
# Also part of the scheduled backup job, so it uses no function from another file.

# save_snapshot ETCDCTL PARTIAL PATH ORIGIN [CA CA_KEY FILES RECIPIENT...]: prints what is wrong with FILES.
save_snapshot() {
  take_snapshot "$1" "$2" "$3"
  shift 3
  keep_snapshot "$@"
}

# take_snapshot ETCDCTL PARTIAL PATH: leaves a verified snapshot in $part. etcdctl takes its endpoint and certificate
# from the environment.
take_snapshot() {
  part=$2 saved=$3
  # The job's own etcdctl is never there.
  case $1 in /proc/*) recheck "$1" ;; esac
  # shellcheck disable=SC2174 # The folders above it are meant to get the usual mode.
  [ -d "${saved%/*}" ] || mkdir -p -m 700 "${saved%/*}"
  rm -f "$part" "$part.part"
  # What a power cut left is not encrypted. The lock allows no other snapshot of these two kinds at the same time.
  case $part in *_scheduled.partial) ;; *) rm -f "${part%_*}"_change.partial* "${part%_*}"_manual.partial* ;; esac
  if ! said=$(fetch_snapshot "$1" "$part" 30 2>&1); then
    rm -f "$part" "$part.part"
    printf '%s\n' "$said" | tail -n 1 >&2
    exit 1
  fi
  [ "$(digest_of "$part")" != "$(ending_of "$part")" ] || return 0
  rm -f "$part"
  echo 'the snapshot does not match its own digest' >&2
  exit 1
}

# fetch_snapshot ETCDCTL PATH SECONDS: takes as long as it needs, but fails once nothing has arrived for SECONDS.
fetch_snapshot() (
  umask 077
  # With its tiny heap, etcdctl would spend a fifth of its time on collecting garbage.
  ETCDCTL_API=3 GOGC=800 "$1" snapshot save "$2" &
  fetcher=$! status=0
  (
    size=0 idle=0
    while [ "$idle" -lt "$3" ]; do
      sleep 1 >/dev/null 2>&1 || exit
      last=$size idle=$((idle + 1))
      size=$(stat -c %s "$2.part" 2>/dev/null) || size=0
      # The 32 bytes of the digest come last. etcdctl then flushes the file, which a slow disk may take long over.
      if [ "$size" != "$last" ] || [ $((size % 512)) = 32 ]; then idle=0; fi
    done
    echo "the member has sent nothing of its snapshot for $3 s, after $size bytes"
    kill -KILL "$fetcher"
  ) &
  watcher=$!
  wait "$fetcher" 2>/dev/null || status=$?
  kill "$watcher" 2>/dev/null || :
  return "$status"
)

ending_of() { tail -c 32 "$1" | od -An -v -tx1 | tr -d ' \n'; }

# digest_of FILE: of all but its last 32 bytes. OpenSSL is several times as fast as some builds of sha256sum, but a host
# need not have one that works.
digest_of() {
  computed=$({ head -c -32 "$1" | openssl dgst -sha256 -r; } 2>/dev/null) || computed=
  computed=${computed%% *}
  [ "${#computed}" = 64 ] || computed=$(head -c -32 "$1" | sha256sum)
  echo "${computed%% *}"
}

size_or_null() { if [ -f "$1" ]; then stat -L -c %s "$1"; else echo null; fi; }

is_set() { if [ -n "$1" ]; then echo true; else echo false; fi; }

# keep_snapshot ORIGIN [CA CA_KEY FILES RECIPIENT...]: $part gets the name $saved last, once it is encrypted and on disk
# with all that belongs to it. ORIGIN is JSON. $unfit is set if it has failed a drill.
keep_snapshot() {
  origin=$1 base=${saved%.db.age} info=${saved%/*}/.${saved##*/}.info lacking='' beside=''
  digest=$(ending_of "$part")
  shift
  if [ $# != 0 ]; then
    if ! lacking=$(encrypt_snapshot "$@"); then
      rm -f "$part" "$part.part" "$base.ca.age" "$base.files.age"
      exit 1
    fi
    digest=$(digest_of "$part") beside=$({ cat "$base.ca.age" "$base.files.age" 2>/dev/null || :; } | sha256sum)
  fi
  (
    umask 077
    printf '{"format":1,"origin":%s,"size":%s,"ending":"%s","digest":"%s",' \
      "$origin" "$(size_or_null "$part")" "$(ending_of "$part")" "$digest" >"$info" &&
      printf '"ca_size":%s,"files_size":%s,"beside_digest":"%s","lacks_files":%s,"failed_drill":%s}\n' \
        "$(size_or_null "$base.ca.age")" "$(size_or_null "$base.files.age")" "${beside%% *}" \
        "$(is_set "$lacking")" "$(is_set "${unfit:-}")" >>"$info"
  ) || { rm -f "$part" "$info" "$base.ca.age" "$base.files.age"; exit 1; }
  sync -d "$part" "$info"
  mv -fT "$part" "$saved"
  sync -d "${saved%/*}"
  printf %s "$lacking"
}

# encrypt_snapshot CA CA_KEY FILES RECIPIENT...: replaces $part, and saves the CA and FILES beside $saved. It prints what
# is wrong with FILES, which must not cost the snapshot.
encrypt_snapshot() (
  umask 077
  ca=$1 key=$2 files=$3
  shift 3
  if [ -f "$ca" ]; then
    { cat "$ca" && echo && { [ ! -f "$key" ] || cat "$key"; }; } | encrypt "$@" >"$part.part" &&
      sync -d "$part.part" && mv -fT "$part.part" "$base.ca.age" || exit
  fi
  if [ -n "$files" ]; then
    { pack_files "$files" 2>&3 | encrypt "$@" >"$part.part"; } 3>&1 &&
      sync -d "$part.part" && mv -fT "$part.part" "$base.files.age" || exit
  fi
  encrypt "$@" <"$part" >"$part.part" && mv -fT "$part.part" "$part"
)

# encrypt RECIPIENT...
encrypt() (
  PATH=$PATH:/opt/bin
  for recipient; do
    set -- "$@" -r "$recipient"
    shift
  done
  command -v age >/dev/null && exec age "$@"
  echo 'age is not installed, so nothing can be encrypted' >&2
  exit 1
)

# pack_files FILES: prints a tar of the paths, one to a line, and on standard error what it lacks. Links are followed,
# since what they lead to is lost with the host too.
pack_files() (
  left=$((64 << 20)) files=$1
  set --
  while IFS= read -r path; do
    [ -e "$path" ] || { printf '%s does not exist\n' "$path" >&2 && continue; }
    taken=$(du -sLb -- "$path" 2>/dev/null | cut -f1)
    [ "${taken:-0}" -le "$left" ] || { printf '%s would take the files past 64 MiB\n' "$path" >&2 && continue; }
    left=$((left - ${taken:-0}))
    set -- "$@" ".$path"
  done <<END
$files
END
  # 1 is a file that changed while it was read.
  tar -chC / --warning=none --transform 's,^\./,,' -T /dev/null -- "$@" || [ $? = 1 ] || echo 'tar failed' >&2
)

# export_files FILES RECIPIENT...: for a backup that is not kept on a host.
export_files() {
  files=$1
  shift
  { lacking=$({ pack_files "$files" 2>&3 | encrypt "$@" >&4; } 3>&1); } 4>&1
  [ -z "$lacking" ] || { printf '%s\n' "$lacking" >&2 && exit 1; }
}
