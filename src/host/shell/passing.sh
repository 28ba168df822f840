# shellcheck shell=sh
# Commands that run for as long as a person wants them to.

# until_hangup COMMAND...: ends it, and all that it started, once the workstation has gone. sshd sends no signal then,
# but a write fails, so a NUL goes to standard error every second.
until_hangup() {
  exec 3<&0
  # Without a limit, timeout only gives the command a process group and passes a signal on to that.
  timeout 0 "$@" <&3 3<&- &
  command=$!
  (
    trap '' PIPE
    while sleep 1 2>/dev/null && printf '\0' >&2; do :; done
    kill "$command"
  ) </dev/null >/dev/null 3<&- &
  watcher=$! status=0
  # The shell would report the signal to a closed pipe, and die of that before it has tidied up.
  wait "$command" 2>/dev/null || status=$?
  kill "$watcher" 2>/dev/null || :
  return "$status"
}

# run_etcdctl ETCDCTL FORMAT ARGUMENT...: comes after lend_identity. FORMAT may be empty.
run_etcdctl() {
  program=$1
  unset ETCDCTL_API
  [ -z "$2" ] || export ETCDCTL_WRITE_OUT="$2"
  shift 2
  case $program in
    /proc/* | [!/]*)
      program=$(command -v "$program") || fail 'etcdctl is neither beside etcd nor on the PATH there'
      require_roots "$program"
      ;;
  esac
  unset user password
  flag='' ended=''
  for argument; do
    shift
    argument=$flag$argument flag=''
    # A login goes into variables, which other users cannot see.
    case $ended$argument in
      --user | --password) flag=$argument= && continue ;;
      --user=*) user=${argument#*=} && continue ;;
      --password=*) password=${argument#*=} && continue ;;
    esac
    set -- "$@" "$argument"
    # etcdctl refuses a flag for which there is a variable too.
    case $ended${argument%%=*} in
      --) ended=yes ;;
      --endpoints) unset ETCDCTL_ENDPOINTS ;;
      --cacert) unset ETCDCTL_CACERT ;;
      --cert | --key) unset ETCDCTL_CERT ETCDCTL_KEY ;;
      --write-out | -w*) unset ETCDCTL_WRITE_OUT ;;
      --insecure-*) unset ETCDCTL_INSECURE_TRANSPORT ETCDCTL_INSECURE_SKIP_TLS_VERIFY ;;
    esac
  done
  [ -z "$flag" ] || fail "${flag%=} needs a value"
  [ -z "${user+given}" ] || { unset ETCDCTL_PASSWORD && export ETCDCTL_USER="$user"; }
  [ -z "${password+given}" ] || export ETCDCTL_PASSWORD="$password"
  until_hangup "$program" "$@"
}

# follow SCRIPT
follow() { until_hangup sh -c "$1"; }
