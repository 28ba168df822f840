# shellcheck shell=sh disable=SC3013
# Stops and starts a static pod through its manifest alone, so any container runtime will do. dash has `test -ef`.
#
# A stopped pod's manifest is parked beside its place, under a name with a leading dot, which the kubelet ignores.

# use_pod MANIFEST PARKED LOGS PROGRAM [WORD...]: comes before the other functions here. LOGS is a pattern for the
# container's log files. The pod's process is named like PROGRAM, and has every WORD on its command line.
use_pod() {
  manifest=$1 parked=$2 logs=$3 program=$4
  shift 4
  marks=$(printf '%s\n' "$@") mark_count=$#
  resumer=etcdform-resume-${manifest##*/}
  resumer=${resumer%.*}.service
}

# find_pod: leaves the process's ID in $pid. Only a static pod has an ID without dashes, so no tenant's can pass for it.
# A user's own systemd can give a scope any name, so nothing under it counts.
find_pod() {
  for comm in /proc/[0-9]*/comm; do
    read -r process 2>/dev/null <"$comm" || continue
    case $process in "$program"*) ;; *) continue ;; esac
    pid=${comm#/proc/}
    pid=${pid%/comm}
    ! grep -qs /user@ "/proc/$pid/cgroup" || continue
    if [ "/proc/$pid/ns/net" -ef /proc/self/ns/net ] && grep -qsE 'kubepods.*pod[0-9a-f]{32}' "/proc/$pid/cgroup"; then
      [ "$mark_count" != 0 ] || return 0
      if found=$(grep -csxzF -e "$marks" "/proc/$pid/cmdline") && [ "$found" -ge "$mark_count" ]; then return 0; fi
    fi
  done
  return 1
}

# resume_at_boot UNIT_TEXT: so that a power cut cannot leave the manifest parked.
resume_at_boot() {
  [ -e "$manifest" ] || [ -e "$parked" ] || return 0
  wants=/etc/systemd/system/multi-user.target.wants
  # A full disk must not keep a member from being stopped. `etcdform apply` starts it just as well.
  {
    mkdir -p "$wants" && printf %s "$1" >"/etc/systemd/system/$resumer" && ln -sfT "../$resumer" "$wants/$resumer" &&
      relabel "/etc/systemd/system/$resumer" && sync -d "/etc/systemd/system/$resumer" /etc/systemd/system "$wants"
  } 2>/dev/null || :
}

forget_resumer() { rm -f "/etc/systemd/system/$resumer" "/etc/systemd/system/multi-user.target.wants/$resumer"; }

# The guard puts back only a manifest that it has parked itself.
forget_guards_note() { rm -f "$parked.mounts"; }

# stop_pod CLIENT_SOCKETS PEER_SOCKETS DRAIN_TICKS KILL_TICKS: returns when the process is gone. The first two are
# filters for ss, or empty. A tick is a twentieth of a second.
stop_pod() {
  cgroups=
  forget_guards_note
  if [ -e "$manifest" ]; then
    cgroups=$(pod_cgroups)
    mv -fT "$manifest" "$parked"
    sync -d "${manifest%/*}"
    # For the kubelet to notice, or it would answer the end of the process with a new one.
    sleep 0.2
  fi
  if find_pod; then end_process "$@"; fi
  # A kubelet that has not reached an API server since it started ignores that a manifest is gone, and would start the
  # pod again. Restarting it disturbs no container.
  if ! await_clean_up || find_pod; then systemctl try-restart kubelet.service || :; fi
  for _ in 1 2 3; do
    find_pod || return 0
    end_process "$@"
    sleep 0.5
  done
  fail "the kubelet keeps starting $program, although $manifest is gone" "look for a copy of it in ${manifest%/*}"
}

# pod_cgroups: one for each instance of the pod that the kubelet has not finished with. Its logs' folder gives its ID.
pod_cgroups() {
  for folder in ${logs%/*}; do
    [ -d "$folder" ] || continue
    folder=${folder%/*}
    find /sys/fs/cgroup -maxdepth 6 -type d -name "*pod${folder##*_}*" -print -quit 2>/dev/null || :
  done
}

# await_clean_up: the cgroup is the last thing that the kubelet removes. A manifest that returns sooner waits 15 s.
await_clean_up() {
  ticks=0
  for cgroup in $cgroups; do
    while [ -d "$cgroup" ]; do
      ticks=$((ticks + 1))
      [ "$ticks" -lt 100 ] || return 1
      sleep 0.1
    done
  done
  [ -z "$cgroups" ] || sleep 0.2
}

# After SIGTERM the process waits for watches, which never end. Its client sockets are closed once the requests under
# way have had time to finish, and its peers' once it no longer listens for them.
end_process() {
  kill -TERM "$pid" 2>/dev/null || :
  ticks=0
  while [ -d "/proc/$pid" ] && sleep 0.05; do
    ticks=$((ticks + 1))
    if [ -n "$1" ] && [ "$ticks" -ge "$3" ]; then ss -tK state established "$1" >/dev/null 2>&1 || :; fi
    if [ -n "$2" ] && listening=$(ss -Hltn "$2" 2>/dev/null) && [ -z "$listening" ]; then
      ss -tK state established "$2" >/dev/null 2>&1 || :
    fi
    [ "$ticks" -lt "$4" ] || kill -KILL "$pid" 2>/dev/null || :
    [ "$ticks" -lt $(($4 + 400)) ] || fail "$program does not end, even when it is killed"
  done
}

# newest_log: leaves the path of the latest start's log in $log, or nothing.
newest_log() {
  log=
  for file in $logs; do
    if [ -s "$file" ] && { [ -z "$log" ] || [ "$file" -nt "$log" ]; }; then log=$file; fi
  done
}

# has_run: whether the container has logged anything since its manifest was put in place.
has_run() {
  newest_log
  [ -n "$log" ] && [ "$log" -nt "$manifest" ]
}

# start_pod: returns when the process has appeared, has ended, or is not to be expected any more.
start_pod() {
  forget_guards_note
  # A manifest that is in place wins over a parked one, since kubeadm or a person has put it there since.
  if [ -e "$manifest" ]; then rm -f "$parked"; else mv -T "$parked" "$manifest"; fi
  sync -d "${manifest%/*}"
  forget_resumer
  ! find_pod || return 0
  touch -c "$manifest"
  ticks=0
  until find_pod || has_run || [ "$ticks" = 500 ]; do
    sleep 0.2
    ticks=$((ticks + 1))
    if [ "$ticks" -ge 4 ] && [ $((ticks % 2)) = 0 ]; then hang_up_kubelet; fi
    # This ends a back-off.
    if [ "$ticks" = 100 ]; then systemctl try-restart kubelet.service || :; fi
  done
}

# Before it starts a changed pod the kubelet tells an API server, which may be waiting for that very pod. The kubelet
# goes on as soon as the call fails. It then connects again by itself.
hang_up_kubelet() {
  server=$(sed -n 's/^ *server: *"*https:.*:\([0-9][0-9]*\)[/"]*$/\1/p' /etc/kubernetes/kubelet.conf 2>/dev/null) || return 0
  ss -Htnp state established "( dport = :${server:-443} )" 2>/dev/null | while read -r _ _ own _ users; do
    case $users in *'(("kubelet",'*) ss -tK state established "( src $own )" >/dev/null 2>&1 || : ;; esac
  done
}

require_pod_stopped() { if [ -e "$manifest" ] || find_pod; then fail "$program is running again"; fi; }

show_pod() { if find_pod; then echo running; else echo down; fi; }

# show_pod_intake PEER_PORT: whichever of the two this host can tell.
show_pod_intake() {
  if find_pod; then cat "/proc/$pid/io" 2>/dev/null || :; fi
  ss -Htin state established "( sport = :$1 or dport = :$1 )" 2>/dev/null || :
}

# show_pod_log NAME: the end of the log of its latest start, or else what the kubelet says about the pod.
show_pod_log() {
  newest_log
  if [ -n "$log" ] && { [ ! -e "$manifest" ] || has_run || find_pod; }; then
    tail -n 3000 "$log"
  else
    journalctl -q --no-pager -o cat -u kubelet.service -n 500 | grep -F "kube-system/$1-" | grep '^E' |
      grep -vE '[0-9a-f]{8}-[0-9a-f]{4}-' | tail -n 3
  fi
}

# park_manifest STAGED MANIFEST PARKED: the kubelet would restart a pod whose manifest changed in place, unguarded.
park_manifest() {
  [ ! -e "$2" ] || fail "$2 is in use, so it was not replaced"
  rm -f "$3.mounts"
  mv -fT "$1" "$3"
  relabel "$3"
}
