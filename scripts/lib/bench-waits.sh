# shellcheck shell=bash disable=SC2034,SC2154  # It shares its variables with scripts/bench.
# The jobs of scripts/bench in which something hangs, could wait for something else, or has piled up.
all_jobs+=(frozen hung-sudo hung-mount wait-5 restart-5 restart-9 list-900 list-9000 list-18000)

# cluster_with WHAT COMMAND...: a cluster to which the command has done that. Runs share it.
cluster_with() {
  [[ $(cat "$work/founded" 2>/dev/null) != "$1" ]] || return 0
  rm -f "$work/founded"
  running_cluster
  "${@:2}"
  echo "$1" >"$work/founded"
}

# status_says TEXT [OPTION...]: a quick answer counts only if it names the cause.
status_says() {
  local said status=0
  said=$("$ETCDFORM" status "${@:2}" 2>&1) || status=$?
  echo "$said"
  ((status == 4)) && [[ $said == *"$1"* ]]
}

freeze_follower() {
  lead_from 1
  as_root_on 3 'systemctl kill --signal STOP etcd etcd-events'
}
frozen_prepare() { cluster_with 'a frozen member' freeze_follower; }
frozen_etcdform() { status_says 'on node3 is not ready'; }

hang_sudo() { as_root_on 3 'printf "#!/bin/sh\nexec sleep 600\n" >/usr/local/bin/sudo; chmod +x /usr/local/bin/sudo'; }
hung_sudo_prepare() { cluster_with 'a hung sudo' hang_sudo; }
hung_sudo_etcdform() { status_says 'sudo did not start'; }

hung_mount_prepare() { cluster_with 'a hung mount' "$checkout/scripts/hosts" "$lab" hang 3 /var/backups; }
hung_mount_etcdform() { status_says '/var/backups on node3 does not answer'; }

wait_5_prepare() { frozen_prepare; }
wait_5_floor() { sleep 5; }
wait_5_etcdform() { status_says 'not every member was ready' --wait 5; }

grow_to() {
  boot_more $(seq 4 "$1")
  list_hosts $(seq 4 "$1")
  "$ETCDFORM" apply --yes >"$work/log" 2>&1 || die "$(<"$work/log")"
}

# etcd distrusts a peer connection for its first five seconds.
settled_members() { cluster_with "$1 members" grow_to "$1" && sleep 5; }

restart_5_prepare() { settled_members 5; }
restart_5_floor() { "$ETCDFORM" restart --yes -e etcd_restart_throttle=1; }
restart_5_etcdform() { "$ETCDFORM" restart --yes -e etcd_restart_throttle=2; }

restart_9_prepare() { settled_members 9; }
restart_9_floor() { restart_5_floor; }
restart_9_etcdform() { restart_5_etcdform; }

# One real backup, and so many names for it, a minute apart.
pile_up_backups() {
  local first stem
  first=$("$ETCDFORM" backup create --cluster etcd --limit node1 --yes 2>&1 | grep -om1 '/var/backups/[^ ]*\.db')
  stem=${first%_*_*_*}
  seq -f '%.0f minutes ago' "$(($1 - 1))" | date -u -f - +"${stem}_%Y%m%dT%H%M%SZ_r1_scheduled.db" |
    as_root_on 1 "while read -r name; do ln '$first' \"\$name\"; done"
}

# lists_backups COUNT
lists_backups() { (($("$ETCDFORM" backup list --json | grep -o '_scheduled\.db"' | wc -l) >= $1 - 1)); }

list_900_prepare() { cluster_with '900 backups' pile_up_backups 900; }
list_900_etcdform() { lists_backups 900; }

list_9000_prepare() { cluster_with '9000 backups' pile_up_backups 9000; }
list_9000_etcdform() { lists_backups 9000; }

list_18000_prepare() { cluster_with '18000 backups' pile_up_backups 18000; }
list_18000_etcdform() { lists_backups 18000; }
