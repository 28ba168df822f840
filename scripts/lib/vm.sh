# shellcheck shell=bash disable=SC2154  # scripts/hosts sets lab, dir, net and bridge.
# A host that is a virtual machine, for scripts/hosts. QEMU emulates it in software, so it needs no KVM.

is_vm() { [[ -f $dir/node$1/root/vmlinuz ]]; }

on_vm() {
  local n=$1
  shift
  ssh -F /dev/null -i "$dir/key" -o UserKnownHostsFile="$dir/known_hosts" -o BatchMode=yes -o ConnectTimeout=20 \
    -o ControlMaster=auto -o ControlPath="$dir/node$n/control" -o ControlPersist=60 "root@$net.$((10 + n))" "$@"
}

# Turns the files that a container would run on into a disk.
make_vm_disk() {
  local disk=$dir/node$1 root=$dir/node$1/root
  cat >"$root/etc/systemd/system/lab-network.service" <<END
[Unit]
Before=network.target
Wants=network.target
[Service]
Type=oneshot
ExecStart=ip address add $net.$((10 + $1))/24 dev eth0
ExecStart=ip link set eth0 up
END
  ln -s ../lab-network.service "$root/etc/systemd/system/multi-user.target.wants/"
  chroot "$root" setfiles -F /etc/selinux/default/contexts/files/file_contexts /
  mkfs.ext4 -q -d "$root" "$disk/disk.new" "$disk_size" >/dev/null
  mv "$disk/disk.new" "$disk/disk"
}

boot_vm() {
  local n=$1 disk=$dir/node$1 name=ef$lab-$1 pid
  [[ -f $disk/disk ]] || make_vm_disk "$n"
  [[ -e /sys/class/net/$name ]] || ip -batch - <<END
tuntap add $name mode tap
link set $name master $bridge up
END
  # What the machine has sent to its disk outlives QEMU. What is still in its page cache does not.
  setsid qemu-system-x86_64 -name "$name" -accel tcg -cpu max -m 1536 -nodefaults -display none -no-reboot \
    -serial "file:$disk/console" -kernel "$disk/root/vmlinuz" -initrd "$disk/root/initrd.img" \
    -append 'root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off security=selinux enforcing=1 audit=1' \
    -drive "file=$disk/disk,format=raw,if=virtio,cache=unsafe" -device virtio-rng-pci \
    -netdev "tap,id=lab,ifname=$name,script=no,downscript=no" -device "virtio-net-pci,netdev=lab,mac=$(mac "$n")" \
    </dev/null >"$disk/qemu.log" 2>&1 &
  pid=$!
  echo "$pid" >"$disk/supervisor"
  for _ in {1..200}; do
    sleep 2
    [[ -d /proc/$pid ]] || break
    if on_vm "$n" 'test ! -e /run/nologin' </dev/null >/dev/null 2>&1; then
      echo "$pid" >"$disk/init"
      return
    fi
  done
  cat "$disk/qemu.log" "$disk/console" >&2
  die "node$n did not boot"
}

# cut_vm N PID
cut_vm() {
  kill -KILL "$2"
  on_vm "$1" -O exit 2>/dev/null || true
}
