#!/bin/busybox sh
# The guest's first process. If it ends, the kernel panics and QEMU exits.
set -e
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done

echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6
# The simulator may take any time to answer ARP, and an answer then stays good.
echo 3600 > /proc/sys/net/ipv4/neigh/eth0/mcast_solicit
echo 36000000 > /proc/sys/net/ipv4/neigh/eth0/base_reachable_time_ms
ip link set lo up
ip link set eth0 mtu 4200 up
ip address add "$ADDRESS/24" dev eth0
rdma link add rxe0 type rxe netdev eth0

stty raw -echo
exec agent
