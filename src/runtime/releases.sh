# shellcheck shell=sh
# Puts a release on a host. Its folder appears whole, or not at all.

# begin_release RELEASES_DIR: the next function leaves the programs in the current folder.
begin_release() {
  forget_inherited
  mkdir -p "$1"
  rm -rf "$1"/.staging-*
  staging=$(mktemp -d "$1/.staging-XXXXXX")
  trap 'rm -rf "$staging"' EXIT
  cd "$staging" || exit
}

# copy_programs ETCD OTHER...: the first may have any name.
copy_programs() {
  recheck "$@"
  cp "$1" etcd
  shift
  [ $# = 0 ] || cp "$@" .
}

# hash_programs PATH...: a line for each. Given a name, sha256sum would escape some.
hash_programs() { for program; do sha256sum <"$program"; done; }

read_program() { cat "$1"; }

# unpack_programs TAR_FLAGS ENTRY...: from standard input.
unpack_programs() {
  flags=$1
  shift
  mkdir .unpacked
  tar "$flags" - -C .unpacked --no-same-owner -- "$@"
}

# take_program ENTRY NAME SIZE
take_program() {
  mv ".unpacked/$1" "$2"
  [ "$(stat -c %s "$2")" = "$3" ] || fail "$2 arrived cut short"
}

# finish_release DIR VERSION
finish_release() {
  rm -rf .unpacked
  chmod 755 . ./*
  # fapolicyd trusts by path, so the first run is from one that is known beforehand. Until now the name was random,
  # because an upload on a dead link may outlive its run.
  trial=${1%/*}/.staging-$2
  mv -T "$staging" "$trial"
  staging=$trial
  said=$(ETCD_UNSUPPORTED_ARCH=arm64 timeout 30 "$trial/etcd" --version 2>&1 </dev/null) ||
    fail "the program does not run here: $said"
  case "$said
" in
    *"Version: $2
"*) ;;
    *) fail "the program is not etcd $2: $said" ;;
  esac
  sync -d ./* .
  cd /
  rm -rf "$1"
  mv -T "$staging" "$1"
  relabel -R "$1"
  sync -d "${1%/*}"
  if [ -e /sys/fs/selinux/enforce ]; then chcon -t bin_t "$1"/* 2>/dev/null || :; fi
}
