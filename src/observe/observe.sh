# shellcheck shell=sh disable=SC3013
# Gathers a host's facts. It only reads, and starts few processes. dash and BusyBox have `test -ef`.
#
# The output is a series of sections, each a line "LENGTH NAME" and then that many bytes, so no text on the host can
# open one. After the last comes a tar archive of the files whose contents matter.

# section NAME TEXT
section() { printf '%s %s\n%s' "${#2}" "$1" "$2"; }

# as_lines: for names that each end in NUL. A line break inside one must not pass for the next.
as_lines() { tr '\0\n' '\n?'; }

# observe_system JOB_PATH NEEDED_PROGRAMS ADDRESS...: comes first. It looks up the route to each address.
observe_system() {
  set +e
  exec 2>/dev/null
  # Lengths are in bytes.
  LC_ALL=C
  hung='' contents='' presence='' distrusted='' main_pids='' own_pids='' found='' newline='
'
  read -r name </proc/sys/kernel/hostname
  [ ! -d /run/systemd/system ] || found=systemd
  section system "$(uname -m)$newline$(date +%s)$newline$(id -u)$newline$name$newline${SSH_CONNECTION:-}$newline$found"
  section tools "$(installed gzip nft systemd-socket-activate &&
    PATH=$1 && installed age rclone kubeadm kubectl apt-get dnf zypper pacman yum)"
  found=''
  for tool in $2; do command -v "$tool" >/dev/null || found=$found$tool$newline; done
  section lacks "$found"
  shift 2
  if command -v ip >/dev/null; then
    # Route look-ups: nothing is sent.
    section addresses "$({ echo 'address show scope global' && printf 'route get %s\n' "$@"; } | ip -o -force -batch -)"
  else
    section addresses "$(for address in $(hostname -I); do echo "0: - inet $address"; done)"
  fi
  # Debian 11's dash judges this call by the `set -e` that held when it began.
  return 0
}

installed() { for tool; do ! command -v "$tool" >/dev/null || echo "$tool"; done; }

# observe_reach COUNT PATH...: finds those that do not answer, which are then left alone. A folder comes before what is
# in it. Without the first COUNT, what the host holds cannot be told, so the reply ends there.
observe_reach() {
  needed=$1
  shift
  hangs 2 "$@" || return 0
  for path; do
    needed=$((needed - 1))
    if is_hung "$path" || ! hangs 3 "$path"; then continue; fi
    if [ "$needed" -ge 0 ]; then
      section unreadable "$path"
      section archive ''
      exit 0
    fi
    hung=$hung$path$newline
  done
  section hung "$hung"
}

# is_hung PATH
is_hung() {
  above=$1
  while [ -n "$hung" ] && [ "${above%/*}" != "$above" ]; do
    case $newline$hung in *"$newline$above$newline"*) return 0 ;; esac
    above=${above%/*}
  done
  return 1
}

# observe_routes NAME...: each name, followed by the route to it.
observe_routes() {
  for name; do
    address=$(timeout 2 getent ahosts -- "$name") || continue
    printf '%s %s\n' "$name" "$(ip -o route get "${address%% *}" 2>/dev/null)"
  done
}

# observe_accounts GROUPS USER...
observe_accounts() {
  # shellcheck disable=SC2086 # Names, which spaces part.
  section groups "$(getent group root $1)"
  shift
  section users "$(getent passwd root "$@")"
}

# observe_log CLUSTER WAL_DIR BYTES: the head of the last file, in hex.
observe_log() {
  last=
  for log in "$2"/*.wal; do [ -e "$log" ] && last=$log; done
  [ -n "$last" ] || return 0
  section "log $1" "$([ -f "$last" ] && [ ! -L "$last" ] && od -An -v -tx1 -N "$3" "$last")"
}

# observe_client: all that is asked about a client host's processes, which tenants can start in any number.
observe_client() {
  for comm in /proc/[0-9]*/comm; do
    if read -r name <"$comm" && [ "$name" = kubelet ]; then section kubelet '' && break; fi
  done
}

# observe_trace CLUSTER DATABASE: whether a member seems to run on a client host. etcd locks its database.
observe_trace() {
  if [ -L "/run/systemd/units/invocation:$1.service" ] ||
    { [ -f "$2" ] && grep -q "FLOCK.*:$(stat -L -c %i "$2") " /proc/locks; }; then
    section "runs $1" ''
  fi
}

# observe_processes DATABASE...: the units' main processes, all that are named like etcd, and any other that has one of
# these files open.
observe_processes() {
  pids=$main_pids held=$newline is_any_held=''
  for comm in /proc/[0-9]*/comm; do
    read -r name <"$comm" || continue
    pid=${comm#/proc/}
    case $name in etcd | etcd[-_.0-9]*) pids="$pids ${pid%/comm} " ;; kubelet) section kubelet '' ;; esac
  done
  seen=' 0 '
  for pid in $pids; do observe_process "$pid" "$@"; done
  for database; do
    case $held in *"$newline$database$newline"*) continue ;; esac
    [ -e "$database" ] || continue
    # Another program's files may be on a mount that hangs.
    for pid in $(lock_holders "$(stat -L -c %i "$database")"); do holds "$pid" "$database" && observe_process "$pid" "$@"; done
  done
  [ "$seen" = ' 0 ' ] || return 0
  # The program may have any name.
  for pid in $(lock_holders); do [ -n "$(databases_of "$pid")" ] && observe_process "$pid" "$@"; done
  [ "$seen" = ' 0 ' ] || return 0
  # Nothing runs, so only a unit that starts etcd or its image at boot can show that a member lives here.
  section starters "$(
    grep -lE '^ExecStart=([^ ]*/)?etcd([[:space:]]|$)|/etcd:v?[0-9]' /etc/systemd/system/*.wants/*.service
    stopped_distributions
  )"
}

# stopped_distributions: one that runs without an etcd keeps its data somewhere else.
stopped_distributions() {
  for unit in k3s rke2-server k0scontroller; do
    [ ! -e "/etc/systemd/system/multi-user.target.wants/$unit.service" ] || systemctl -q is-active "$unit" || echo "$unit.service"
  done
}

# lock_holders [INODE]: etcd locks its database. The list can be long, and the shell would read it a byte at a time.
lock_holders() { sed -n 's/^[0-9]*: FLOCK *[A-Z]* *[A-Z]* *\([0-9]*\) [^ ]*:'"${1:-[0-9]*}"' .*/\1/p' /proc/locks; }

# databases_of PID: as that process names them.
databases_of() { readlink -z "/proc/$1/fd"/* | as_lines | grep '/member/snap/db$'; }

# observe_process PID DATABASE...
observe_process() {
  process=$1
  shift
  case $seen in *" $process "*) return ;; esac
  seen="$seen$process "
  about='' holds_data='' in_pod='' in_unit=''
  [ "/proc/$process/ns/net" -ef /proc/self/ns/net ] && about=host-network$newline
  read -r status <"/proc/$process/stat"
  case ${status##*) } in T*) about=${about}frozen$newline ;; esac
  for file; do
    holds "$process" "$file" || continue
    # shellcheck disable=SC2034 # For observe_starters.
    held=$held$file$newline is_any_held=yes holds_data=yes about="${about}holds $file$newline"
  done
  while read -r line; do
    about="${about}cgroup $line$newline"
    case $line in */user@*) ;; *kubepods*) in_pod=yes ;; *.service) in_unit=${line##*/} ;; esac
  done <"/proc/$process/cgroup"
  [ -z "$in_pod" ] || about=$about$(observe_container "$process" "$holds_data")$newline
  [ -n "$holds_data" ] || about=$about$(observe_unit_of "$process" "$in_unit")
  section "process $process" "$about"
  # A variable cannot hold NUL.
  section "arguments $process" "$(tr '\0\001' '\001?' <"/proc/$process/cmdline")"
  section "environment $process" "$(tr '\0\001' '\001?' <"/proc/$process/environ")"
  case $own_pids in *" $process "*) ;; *) observe_origin "$process" ;; esac
}

# observe_unit_of PID UNIT: the main process of the unit, which may be empty, and the real user ID of each of the two.
observe_unit_of() {
  main=none
  [ -z "$2" ] || main=$(systemctl show -p MainPID -- "$2")
  printf 'main %s\n' "${main#*=}"
  sed -n 's/^Uid:[[:space:]]*\([0-9]*\).*/uid \1/p' "/proc/$1/status" "/proc/${main#*=}/status"
}

# observe_origin PID: for a process that etcdform did not start, where its files are and which shells started it.
observe_origin() {
  program=$(readlink "/proc/$1/exe" | tr -d '[:cntrl:]') about=''
  only_root_wrote "/proc/$1/exe" "/proc/$1/root${program%/*}/." || distrusted=$distrusted/proc/$1/exe$newline
  for tool in etcdctl etcdutl; do ! vet "/proc/$1/root${program%/*}/$tool" || about="${about}beside $tool$newline"; done
  section "origin $1" "$about$(show_origin "$1" "$program")"
}

# show_origin PID PROGRAM
show_origin() {
  printf 'program %s\nfolder %s\n' "$2" "$(readlink "/proc/$1/cwd" | tr -d '[:cntrl:]')"
  stat -c 'user %U' "/proc/$1"
  printf 'database %s\n' "$(databases_of "$1" | head -n 1 | tr -d '[:cntrl:]')"
  parent=$1
  for _ in 1 2 3 4; do
    read -r status <"/proc/$parent/stat" || break
    status=${status##*) ? }
    parent=${status%% *}
    case $(readlink "/proc/$parent/exe") in
      */sh | */?ash | */busybox | */su | */sudo | */runuser | */k0s) echo "launcher $parent" ;;
      *) break ;;
    esac
  done
  [ "/proc/$1/ns/mnt" -ef /proc/self/ns/mnt ] || sed 's/^/mount /' "/proc/$1/mountinfo"
}

# observe_container PID HOLDS_DATA: when it started and when its CA file changed. Its programs may be run as root, so
# they count only if it has a member's data open.
observe_container() {
  read -r uptime _ </proc/uptime
  read -r status <"/proc/$1/stat"
  ca=$(tr '\0' '\n' <"/proc/$1/cmdline" | sed -n 's/^--trusted-ca-file=//p' | tail -n 1)
  printf 'times %s %s %s %s\n' "$(date +%s.%N)" "$uptime" "$(printf %s "${status##*) }" | cut -d' ' -f20)" \
    "$(stat -L -c %.9Y "/proc/$1/root$ca")"
  [ -n "$2" ] || return 0
  folder=$(readlink "/proc/$1/exe" | tr -d '[:cntrl:]')
  folder=/proc/$1/root${folder%/*}
  set --
  for tool in etcd etcdctl etcdutl; do [ ! -f "$folder/$tool" ] || set -- "$@" "$folder/$tool"; done
  [ $# = 0 ] || ! only_root_wrote "$@" || printf 'program %s\n' "$@"
}

# vet PROGRAM: true if it is there. One that another user could have written is noted, and is never run as root.
vet() {
  [ -f "$1" ] || return
  only_root_wrote "$1" || distrusted=$distrusted$1$newline
}

# holds PID FILE: true even if the process sees the file at another path, as one in a container does.
holds() {
  [ -e "$2" ] || return
  for descriptor in "/proc/$1/fd"/*; do [ "$descriptor" -ef "$2" ] && return; done
  return 1
}

# observe_member_host RUN_DIR ETCD FOLDER...
observe_member_host() {
  run=$1 etcd=$2
  shift 2
  for folder; do
    shift
    is_hung "$folder" || set -- "$@" "$folder"
  done
  section listening "$(ss -Hltn)"
  section real "$(realpath -mz -- "$@" | as_lines)"
  section mounts "$(cat /proc/self/mountinfo)"
  [ ! -f /etc/fstab ] || section fstab "$(cat /etc/fstab)"
  found=''
  for folder; do
    found=$found$folder$newline
    while [ -n "$folder" ] && [ ! -d "$folder" ]; do folder=${folder%/*}; done
    set -- "$@" "${folder:-/}"
    shift
  done
  section folders "$found"
  section free "$(stat -f -c '%a %S %d %c' "$@")"
  for tool in etcd etcdctl etcdutl; do
    set -- "${etcd%/*}/$tool"
    # The links to etcdform's own releases need no look.
    for own in "${etcd%/*}"/etcd-releases/*/"$tool"; do [ ! "$1" -ef "$own" ] || continue 2; done
    vet "$1"
  done
  if [ -f "$etcd" ] && [ ! -L "$etcd" ] && ! is_script "$etcd"; then
    user=0
    case $newline$distrusted in *"$newline$etcd$newline"*) user=65534 ;; esac
    section loose "$(show_version "$etcd" "$user")"
  fi
  if [ -f "$run/lock" ] && ! { flock -ns 8 && flock -n 9; } 8<"$run/lock" 9<"$run/busy"; then
    section locked "$(cat "$run/holder")"
  fi
}

# is_script PROGRAM: such a one would start a member, or a container, whatever it was asked.
is_script() { [ "$(head -c 2 "$1")" = '#!' ]; }

# show_version ETCD USER_ID
show_version() (
  forget_inherited
  ETCD_UNSUPPORTED_ARCH=arm64 timeout 10 chroot --userspec="$2:$2" --groups="$2" / "$1" --version </dev/null | head -c 1000
)

# observe_program ETCD DATABASE: for a member that is down. Prints whether it has data, the programs that may be run as
# root, and its version.
observe_program() {
  set +e
  ! hangs 3 "$2" || fail "the filesystem under $2 does not answer"
  [ ! -f "$2" ] || echo data
  etcd=$(command -v "$1") && [ -f "$etcd" ] || return 0
  if is_script "$etcd"; then
    echo script
    return 0
  fi
  for tool in etcd etcdctl etcdutl; do
    ! only_root_wrote "${etcd%/*}/$tool" 2>/dev/null || printf 'program %s\n' "${etcd%/*}/$tool"
  done
  if only_root_wrote "$etcd"; then show_version "$etcd" 0; else show_version "$etcd" 65534; fi
  return 0
}

# observe_check NUMBER COMMAND: a site's `unless`.
observe_check() {
  site_command "$2" timeout -k 2 20 >/dev/null || return 0
  section "passed $1" "$2"
}

# is_there PATH: a name with a line break would pass for two.
is_there() { ! is_hung "$1" && { [ -e "$1" ] || [ -L "$1" ]; } && [ "${1#*"$newline"}" = "$1" ]; }

want_contents() { for path; do is_there "$path" && contents=$contents$path$newline; done; }

# want_all START: every file whose path begins so, apart from those that a dot hides.
want_all() { want_contents "$1"*; }

# want_snapshots FOLDER STEM...: the oldest of each cluster will do to show that there are some.
want_snapshots() {
  folder=$1
  shift
  ! is_hung "$folder" || return 0
  for stem; do
    for snapshot in "$folder/$stem"*; do
      want_presence "$snapshot"
      break
    done
  done
}

# want_old_databases DATA_DIR...: those that a person, kubeadm or etcdform has put aside.
want_old_databases() {
  for folder; do
    want_presence "$folder"?*/member/snap/db "$folder"/*/member/snap/db "$folder"/member?*/snap/db
  done
  want_presence /etc/kubernetes/tmp/kubeadm-backup-etcd-*/etcd/member/snap/db
}

want_presence() { for path; do is_there "$path" && presence=$presence$path$newline; done; }

# observe_sealed_keys PATH...: those that need a passphrase.
observe_sealed_keys() {
  section sealed "$(grep -lE '^-----BEGIN ENCRYPTED|^Proc-Type: 4,ENCRYPTED' -- "$@")"
}

# observe_files CERT_DIR RELEASES_DIR UNREAD...: all that was wanted, and what these folders hold. A file there whose
# path ends in one of UNREAD is a private key that must stay on the host. It comes last.
observe_files() {
  certificates=$1
  want_presence "$1"/.linked-* "$2"/* "$2"/*/etcd*
  shift 2
  for pem in "$certificates"/*.pem; do
    want=want_contents
    for unread; do case $pem in *"$unread") want=want_presence ;; esac done
    "$want" "$pem"
  done
  set -f
  IFS=$newline
  section distrusted "$distrusted"
  set --
  for path in $contents $presence; do [ -L "$path" ] && set -- "$@" "$path"; done
  section links "$*"
  [ $# = 0 ] || section targets "$(readlink -z "$@" | as_lines)"
  # shellcheck disable=SC2086 # One path on each line.
  section entries "$(stat -L -c '%f %h %d:%i %U %G %s %n' $contents $presence)"
  set --
  for path in $contents; do [ -f "$path" ] && set -- "$@" "$path"; done
  section archive ''
  [ $# = 0 ] || tar -chPf - "$@"
  exit 0
}

# read_small_file PATH: fails for a pipe, which might never end.
read_small_file() { [ -f "$1" ] && head -c 1048576 -- "$1"; }

# read_process_file PID PATH: as that process sees it.
read_process_file() {
  case $2 in
    /*) head -c 1048576 "/proc/$1/root$2" ;;
    *) head -c 1048576 "/proc/$1/cwd/$2" ;;
  esac
}
