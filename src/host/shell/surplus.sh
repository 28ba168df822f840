# shellcheck shell=sh
# Part of the scheduled backup job.

# surplus_of STEM OCCASION KEEP: reads names, which sort by time, and prints those of the series that are older than
# the newest KEEP. It never prints the name of $saved.
surplus_of() (
  stem=$1 occasion=$2 keep=$3 latest=${saved:-}
  set --
  sort | {
    while IFS= read -r name; do
      case $name in
        "$stem"[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]T[0-9][0-9][0-9][0-9][0-9][0-9]Z_r[0-9]*_"$occasion".db) digits=${name#*Z_r} ;;
        *) continue ;;
      esac
      case ${digits%_"$occasion".db} in *[!0-9]*) ;; *) set -- "$@" "$name" ;; esac
    done
    while [ $# -gt "$keep" ]; do
      [ "$1" = "${latest##*/}" ] || echo "$1"
      shift
    done
  }
)
