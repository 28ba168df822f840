# shellcheck shell=sh
# Runs on the workstation. Removes the file $1 once standard input ends, which it does when etcdform dies.
trap '' HUP INT TERM
read -r _
rm -f -- "$1"
