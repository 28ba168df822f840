# shellcheck shell=sh disable=SC2154,SC2034
# The scheduled job's drill of the snapshot that it has just taken. It goes with backup.sh and drill.sh.

# The first backup that this member makes in each period of the drill's schedule is drilled.
is_drill_due() {
  [ -n "$drill_schedule" ] || return
  period=$(next_tick "$drill_schedule") || period=0
  [ "$(cat "$run/drilled" 2>/dev/null || cat "$state/drilled" 2>/dev/null)" != "$period" ]
}

# Leaves in $unfit why the snapshot cannot be restored, or in $undrilled why that is still unknown.
drill_snapshot() {
  # Once the revision is compacted the member cannot count its keys, and the scratch etcd only has to serve.
  at=$revision expected=''
  if said=$(ask get '' --from-key --keys-only --limit 1 --rev "$at" -w fields 2>&1); then expected=$(field Count); else at=0; fi
  inner="exec /bin/sh $0 scratch $(stat -c %s "$part") $at"
  # `set -e` would not hold in a function whose failure is tested.
  set +e
  served=$(set -e; drill "$drill_unit" "$drill_run" "$inner" <"$part" 2>"$run/drill")
  status=$?
  set -e
  served=$(gist "$served")
  case $status:$served in
    0:unfit*) unfit="a scratch etcd does not serve from it:${served#unfit}" ;;
    0:denied*) ;;
    0:*) [ "${expected:-${served% }}" = "${served% }" ] || unfit="a scratch etcd serves ${served}of its $expected keys" ;;
    *) undrilled="the drill could not be held: $(gist "$(cat "$run/drill")")" && return ;;
  esac
  if [ -z "$unfit" ]; then
    note drilled "$period"
    lines="good $(date +%s) ${saved##*/}"
  else
    lines="$(grep -s '^good ' "$drills" || :)
failed $(date +%s) ${saved##*/}"
  fi
  keep_drills "$drills" "$lines
" || :
}

# scratch SIZE REVISION: runs in the drill's unit, with the programs of the release that the member's link leads to.
scratch() {
  forget_inherited
  release=$(readlink -f "$etcdctl")
  restoring=${release%/*}/etcdutl
  [ -x "$restoring" ] || restoring=$release
  start_scratch "$drill_run" "$1" "${release%/*}/etcd" "$release" "$restoring" "$2"
}
