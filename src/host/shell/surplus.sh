# shellcheck shell=sh
# Part of the scheduled backup job.

# surplus_of STEM OCCASION NEWEST HOURS DAYS WEEKS MONTHS: reads names, which sort by time, and prints those of the series
# that no rule keeps, oldest first, and then their CAs. It never prints the name of $saved.
surplus_of() (
  stem=$1 occasion=$2 newest=$3 hours=$4 days=$5 weeks=$6 months=$7 latest=${saved:-}
  names=$(sort -r) hour='' day='' week='' month='' cas=''
  set --
  while IFS= read -r name; do
    case ${name%.age} in
      "$stem"[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]T[0-9][0-9][0-9][0-9][0-9][0-9]Z_r[0-9]*_"$occasion".db) digits=${name#*Z_r} ;;
      *) continue ;;
    esac
    case ${digits%_"$occasion".db*} in *[!0-9]*) continue ;; esac
    stamp=${name#"$stem"} stays=
    stamp=${stamp%%Z_r*}
    [ "$newest" -le 0 ] || stays=yes newest=$((newest - 1))
    [ "$hours" -le 0 ] || [ "$hour" = "${stamp%????}" ] || stays=yes hours=$((hours - 1))
    if [ "$day" != "${stamp%T*}" ]; then
      [ "$days" -le 0 ] || stays=yes days=$((days - 1))
      if [ "$weeks" -gt 0 ] && own=$(date -u -d "${stamp%T*}" +%G%V) && [ "$own" != "$week" ]; then
        stays=yes weeks=$((weeks - 1)) week=$own
      fi
      [ "$months" -le 0 ] || [ "$month" = "${stamp%??T*}" ] || stays=yes months=$((months - 1))
    fi
    hour=${stamp%????} day=${stamp%T*} month=${stamp%??T*}
    if [ -z "$stays" ] && [ "$name" != "${latest##*/}" ]; then
      set -- "$name" "$@"
      case $names in *"${name%.db.age}.ca.age"*) cas="${name%.db.age}.ca.age $cas" ;; esac
    fi
  done <<END
$names
END
  for name in "$@" $cas; do echo "$name"; done
)
