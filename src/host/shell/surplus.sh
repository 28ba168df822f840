# shellcheck shell=sh
# Part of the scheduled backup job.

# surplus_of STEM OCCASION HORIZON NEWEST HOURS DAYS WEEKS MONTHS: reads names, and prints those of the series that no rule
# keeps, oldest first, and then the files that belong to them. A name dated after HORIZON neither counts nor goes, and
# $saved never goes. One that is marked as unfit takes no place, and goes once a later one has.
surplus_of() (
  stem=$1 horizon=$3 newest=$4 hours=$5 days=$6 weeks=$7 months=$8 latest=${saved:-}
  series="($stem([0-9]{8})T([0-9]{6})Z_r[0-9]+_$2)" hour='' day='' week='' month='' kept='' is_past='' marked=''
  # Newest first, and each snapshot after its mark and before its own files.
  sed -nE -e "s/^$series\.db(\.age)?$/\2 \3 \1 2 &/p" -e "s/^$series\.(ca|files)\.age$/\2 \3 \1 1 &/p" \
    -e "s/^\.$series\.db(\.age)?\.info$/\2 \3 \1 1 &/p" \
    -e "s/^\.$series\.db(\.age)?\.unfit$/\2 \3 \1 3 &\n\2 \3 \1 1 &/p" | sort -r | while read -r date time base rank name; do
    [ "1$date$time" -le "1$horizon" ] || continue
    [ "$rank" != 3 ] || { marked=$base && continue; }
    # Those of a recent snapshot that is not there may be the first part of an upload.
    if [ "$rank" = 1 ]; then
      [ "$base" = "$kept" ] || [ -z "$is_past" ] || echo "2 $name"
      continue
    fi
    if [ "$base" = "$marked" ]; then
      if [ -z "$is_past" ]; then kept=$base; else echo "1 $name"; fi
      continue
    fi
    stays=
    [ "$newest" -le 0 ] || stays=yes newest=$((newest - 1))
    [ "$hours" -le 0 ] || [ "$hour" = "$date${time%????}" ] || stays=yes hours=$((hours - 1))
    if [ "$day" != "$date" ]; then
      [ "$days" -le 0 ] || stays=yes days=$((days - 1))
      if [ "$weeks" -gt 0 ] && own=$(date -u -d "$date" +%G%V) && [ "$own" != "$week" ]; then
        stays=yes weeks=$((weeks - 1)) week=$own
      fi
      [ "$months" -le 0 ] || [ "$month" = "${date%??}" ] || stays=yes months=$((months - 1))
    fi
    hour=$date${time%????} day=$date month=${date%??}
    if [ -n "$stays" ] || [ "$name" = "${latest##*/}" ]; then kept=$base; else is_past=yes && echo "1 $name"; fi
  done | sort | cut -c3-
)
