# shellcheck shell=sh
# What systemd knows of a member. These go with facts/observe.sh, and add to its $contents and $main_pids.

# observe_manager SETTINGS_FILE...: its version, and the environment that it gives to every unit.
observe_manager() {
  section manager
  systemctl show -p Version -p Environment
  for file; do want_contents "$file" "$file".d/*.conf; done
}

# observe_unit CLUSTER UNIT_FILE ENV_FILE STARTED_FILE DROP_IN_DIR...
observe_unit() {
  cluster=$1 unit_file=$2 env_file=$3 started=$4
  shift 4
  # Read from the disk, since the next daemon-reload takes up what systemd has not loaded yet.
  for folder; do
    for file in "$folder"/*.conf; do want_unit "$file"; done
  done
  [ -e "$unit_file" ] || [ -e "$env_file" ] || return 0
  shown=$(systemctl show -p MainPID,SubState,UnitFileState,User,InvocationID,LoadState,EnvironmentFiles "${unit_file##*/}") || exit 1
  section unit "$cluster"
  printf '%s\n' "$shown"
  rest=$shown
  while [ "${rest#*EnvironmentFiles=/}" != "$rest" ]; do
    rest=${rest#*EnvironmentFiles=/}
    want_contents "/${rest%% (ignore_errors=*}"
  done
  pid=${shown#*MainPID=}
  main_pids="${main_pids:-} ${pid%%[!0-9]*} "
  section started "$cluster"
  [ ! -f "$started" ] || while read -r line; do printf '%s\n' "$line"; done <"$started"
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

# observe_timer CLUSTER TIMER_FILE
observe_timer() {
  [ -e "$2" ] || return 0
  section timer "$1"
  systemctl show -p ActiveState,UnitFileState "${2##*/}"
}
