#!/bin/sh
# The first process in a test's own namespaces. It hides the host, then runs its arguments.
# $WORK is a scratch folder, and $CGROUPS a list of controller=folder pairs.
set -eu

ip link set lo up
for folder in /run /var/lib /var/log; do
    mount -t tmpfs tmpfs "$folder"
done
mount --make-rshared /var/lib

cover() {
    file=$(mktemp -p "$WORK")
    printf '%s' "$2" >"$file"
    mount --bind "$file" "$1"
}
[ ! -e /etc/resolv.conf ] || cover /etc/resolv.conf ""

# Only the test's own cgroups are to be seen.
mkdir /run/cgroup
mount -t tmpfs tmpfs /run/cgroup
for pair in $CGROUPS; do
    mkdir "/run/cgroup/${pair%%=*}"
    mount --bind "${pair#*=}" "/run/cgroup/${pair%%=*}"
done
umount --recursive /sys/fs/cgroup
mount --move /run/cgroup /sys/fs/cgroup

# kubelet would set these for the whole machine.
mount --bind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
cover /proc/sys/vm/overcommit_memory 1
cover /proc/sys/kernel/panic 10
cover /proc/sys/kernel/panic_on_oops 1

"$@"
