# shellcheck shell=sh
# Helpers that every script has. POSIX shell has no local variables, so no function expects its own to outlive a call.

# fail MESSAGE...: one line for each.
fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

# outdated MESSAGE: what the script was sent for no longer holds, so the run observes and plans again.
outdated() { fail "etcdform-outdated: $1"; }

# hangs SECONDS PATH...: true if their filesystems give no answer. With SIGKILL, timeout does not wait for a process that
# cannot be ended.
hangs() (
  exec </dev/null >/dev/null 2>&1
  seconds=$1 status=0
  shift
  timeout -s KILL "$seconds" stat -f -c %a -- "$@" || status=$?
  [ "$status" = 137 ] || [ "$status" = 124 ]
)

# relabel [-R] PATH...: gives new files the SELinux label of their place. Descriptor 8 is the lock's.
relabel() {
  if [ -e /sys/fs/selinux/enforce ] && command -v restorecon >/dev/null; then restorecon "$@" 8>&-; fi
}

# The login's proxy and ETCD* variables would steer etcd's programs.
forget_inherited() {
  for inherited in $(env | cut -s -d= -f1); do
    case $inherited in
      *[!A-Za-z0-9_]*) ;;
      ETCD* | http_proxy | https_proxy | all_proxy | no_proxy | HTTP_PROXY | HTTPS_PROXY | ALL_PROXY | NO_PROXY)
        unset "$inherited" ;;
    esac
  done
}

# site_command TEXT [COMMAND...]: runs a site's own shell text, under COMMAND if there is one. The text may hold
# secrets, so it is on no command line.
site_command() {
  text=$1
  shift
  # shellcheck disable=SC2016 # For the inner shell.
  printf %s "$text" | "$@" sh -c 'eval "exec </dev/null; $(cat)"'
}

# as_user USER COMMAND...: chroot is in coreutils, whereas some systems lack setpriv.
as_user() (
  uid=$(id -u "$1") gid=$(id -g "$1")
  shift
  umask 077
  exec chroot --userspec="$uid:$gid" --groups="$gid" / "$@"
)

# set_aside DATA_DIR WAL_DIR [MARK]: renames a stopped member's data within its folder, which may be a mount point.
# WAL_DIR is empty unless the log has a folder of its own. It goes first: without it etcd sees no data.
set_aside() {
  aside=set-aside-$(date -u +%Y%m%dT%H%M%SZ)-${3:-$$}
  if [ -n "$2" ] && [ -e "$2" ]; then
    mv -T "$2" "$2.$aside"
    sync -d "${2%/*}/"
  fi
  if [ -e "$1/member" ]; then
    mv -T "$1/member" "$1/$aside"
    sync -d "$1"
  fi
}

# only_root_wrote PATH...: true if each, and each folder above it, is root's and closed to other writers. In a sticky
# folder no one can replace a file of root's.
only_root_wrote() (
  for path; do
    shift
    real=''
    # Above a process's root all is the kernel's, and a link inside it would be followed from the wrong root.
    case $path in
      /proc/*/root/*) [ ! -L "$path" ] || return ;;
      /proc/*) ;;
      *) real=$(realpath -e -- "$path") || return ;;
    esac
    for way in "$path" "$real"; do
      while [ -n "$way" ] && [ "${way%/*}" != /proc ]; do set -- "$@" "$way" && way=${way%/*}; done
    done
  done
  owners=$(stat -L -c '%u:%A' -- "$@") || return
  for owner in $owners; do
    case $owner in 0:d????????t | 0:?????-??-?) ;; *) return 1 ;; esac
  done
)

# require_roots PROGRAM
require_roots() {
  only_root_wrote "$1" || fail "$1 is not run as root, since another user could have written it" \
    "make it and the directories above it root's, and writable by no one else"
}

# recheck PROGRAM...: one that is reached through a process is vetted again, since that ID may have gone to another.
recheck() { for checked; do case $checked in /proc/*) require_roots "$checked" ;; esac; done; }
