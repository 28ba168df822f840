# shellcheck shell=sh
# What systemd knows of a member. These go with observe/observe.sh, and add to its $contents and lists of IDs.

# observe_manager SETTINGS_FILE...: its version, and the environment that it gives to every unit.
observe_manager() {
  section manager "$(systemctl show -p Version -p Environment)"
  for file; do want_contents "$file" "$file".d/*.conf; done
}

# observe_unit CLUSTER UNIT_FILE ENV_FILE STARTED_FILE DROP_IN_DIR...
observe_unit() {
  cluster=$1 unit_file=$2 env_file=$3 started=$4
  shift 4
  # Read from the disk, since the next daemon-reload takes up what systemd has not loaded yet.
  is_defined=
  for folder; do
    [ ! -e "${folder%.d}" ] || is_defined=yes
    for file in "$folder"/*.conf; do want_unit "$file"; done
  done
  [ -n "$is_defined" ] || [ -e "$env_file" ] || return 0
  observe_state "unit $cluster" "${unit_file##*/}"
  [ -f "$started" ] || return 0
  found=''
  while read -r line; do
    found="$found$line
"
    case $shown in *"InvocationID=${line:-none}"*) own_pids="${own_pids:-} $pid " ;; esac
  done <"$started"
  section "started $cluster" "$found"
}

# observe_state SECTION UNIT: sets $shown and $pid.
observe_state() {
  shown=$(systemctl show -p MainPID,SubState,UnitFileState,User,InvocationID,LoadState,EnvironmentFiles \
    -p Id,Transient,DynamicUser,FragmentPath,DropInPaths -- "$2") || exit 1
  section "$1" "$shown"
  pid=${shown#*MainPID=}
  pid=${pid%%[!0-9]*}
  main_pids="${main_pids:-} $pid "
  rest=$shown
  while [ "${rest#*EnvironmentFiles=/}" != "$rest" ]; do
    rest=${rest#*EnvironmentFiles=/}
    want_contents "/${rest%% (ignore_errors=*}"
  done
  # An adoption reads another tool's unit. The one in etcdform's place is read anyway, with its drop-ins.
  case "$1 $shown" in "unit "*FragmentPath=/etc/systemd/system/"$2"*) return 0 ;; esac
  while IFS='=' read -r key value; do
    # shellcheck disable=SC2086 # A list of paths.
    case $key in FragmentPath | DropInPaths) want_contents $value ;; esac
  done <<END
$shown
END
}

# observe_starters: the units whose command names etcd, unless a member was seen with its database open.
observe_starters() {
  [ -z "${is_any_held:-}" ] || return 0
  listed=' '
  # shellcheck disable=SC2013 # A unit's name has no space.
  for file in $(grep -lsE '^[[:space:]]*ExecStart *=(.*[/ "-])?etcd([[:space:]"\]|$)' /etc/systemd/system/*.service \
    /etc/systemd/system/*.wants/*.service /etc/systemd/system/*.service.d/*.conf /usr/lib/systemd/system/etcd*.service \
    /lib/systemd/system/etcd*.service); do
    grep -qs /etcd-releases/ "$file" && continue
    file=${file%.d/*}
    case $listed in *" ${file##*/} "*) continue ;; esac
    case $file in *@.service | *[!A-Za-z0-9/@:_.-]*) continue ;; esac
    listed="$listed${file##*/} "
    observe_state "starter ${file##*/}" "${file##*/}"
  done
}

# want_unit FILE: a drop-in, and the files that it takes variables from.
want_unit() {
  [ -e "$1" ] || return 0
  want_contents "$1"
  while IFS='= 	' read -r key value || [ -n "$key" ]; do
    # shellcheck disable=SC2086 # systemd expands wildcards here too.
    [ "$key" != EnvironmentFile ] || want_contents ${value#-}
  done <"$1"
}

# observe_timer JOB TIMER_FILE
observe_timer() {
  [ -e "$2" ] || return 0
  section "timer $1" "$(systemctl show -p ActiveState,UnitFileState "${2##*/}")"
}
