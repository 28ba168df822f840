# shellcheck shell=sh disable=SC2154
# Takes etcd's programs out of an image, by having the kubelet run it. Goes with pod.sh, which sets the variables.

# copy_from_image MANIFEST_TEXT NAME IMAGE RELEASE_DIR: into the current folder, between the functions of releases.sh.
# Programs that the image lacks are kept from RELEASE_DIR.
copy_from_image() {
  since=$(date +%s)
  trap 'drop_image_pod; rm -rf "$staging"' EXIT
  drop_image_pod
  printf %s "$1" >"$parked"
  mv -fT "$parked" "$manifest"
  ticks=0
  until find_pod; do
    sleep 0.2
    ticks=$((ticks + 1))
    [ $((ticks % 10)) = 0 ] || continue
    hang_up_kubelet
    systemctl -q is-active kubelet.service || fail 'the kubelet is not running'
    if has_run && ! find_pod; then fail "etcd does not run in the image $3:" "$(show_pod_log "$2" | tail -n 3)"; fi
    said=$(journalctl -q --no-pager -o cat -u kubelet.service --since "@$since" | grep -F "$2" |
      grep -E 'ErrImage|InvalidImageName|RunContainerError' | tail -n 1 | cut -c -700)
    [ -z "$said" ] || fail "the kubelet cannot run the image $3:" "$said"
    [ "$ticks" != 3000 ] || fail "the kubelet has not started the image $3 within ten minutes"
  done
  cp "/proc/$pid/exe" etcd
  programs=$(readlink "/proc/$pid/exe")
  for tool in etcdctl etcdutl; do
    for source in "/proc/$pid/root${programs%/*}" "$4"; do
      if [ -f "$source/$tool" ] && [ ! -e "$tool" ]; then cp "$source/$tool" .; fi
    done
  done
  [ -e etcdctl ] || fail "the image $3 has no etcdctl"
}

drop_image_pod() {
  rm -f "$manifest" "$parked"
  if find_pod; then end_process '' '' 0 2; fi
}
