#!/bin/sh
# Process 1 of a node. It starts in the node's new namespaces, so no mount made here shows on the machine, and
# when it ends the kernel ends every pod.
set -eu
name=$1 address=$2 home=$3 logs=$4 kubeconfig=$5

# Each mount shows the node's own cgroup as the root. The node's daemons go in a cgroup that outranks the pods',
# whose share reflects CPUs that the machine does not have.
mount_cgroup_v2() {
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/system
    echo 0 >/sys/fs/cgroup/system/cgroup.procs
    for controller in $(cat /sys/fs/cgroup/cgroup.controllers); do
        echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
    done
    echo 10000 >/sys/fs/cgroup/system/cpu.weight
}

mount_cgroup_v1() {
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controllers in $(cut -d: -f2 /proc/self/cgroup); do
        directory=/sys/fs/cgroup/${controllers#name=}
        mkdir "$directory"
        case $controllers in
            name=*) mount -t cgroup -o "none,$controllers" cgroup "$directory" ;;
            *) mount -t cgroup -o "$controllers" cgroup "$directory" ;;
        esac
        for alias in $(echo "${controllers#name=}" | tr , ' '); do # "cpu,cpuacct" goes by both names
            [ -e "/sys/fs/cgroup/$alias" ] || ln -s "$directory" "/sys/fs/cgroup/$alias"
        done
    done
    for controller in cpu memory; do # the kubelet expects to have the same path in both
        mkdir "/sys/fs/cgroup/$controller/system"
        echo 0 >"/sys/fs/cgroup/$controller/system/cgroup.procs"
    done
    echo 262144 >/sys/fs/cgroup/cpu/system/cpu.shares
}

# The kubelet writes any of these machine-wide settings that it finds different. Show it what it wants.
pretend_sysctl() {
    [ -e "/proc/sys/$1" ] || return 0
    file=$(mktemp -p /run)
    echo "$2" >"$file"
    mount --bind "$file" "/proc/sys/$1"
}

hostname "$name"
mount --no-mtab -t tmpfs tmpfs /run
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then cgroup_version=v2; else cgroup_version=v1; fi
mount -t sysfs sysfs /sys
"mount_cgroup_$cgroup_version"

mkdir "$home/log"
mount --bind "$home/lib" /var/lib
mount --bind "$home/log" /var/log

mount --bind "$home/meminfo" /proc/meminfo
mount --bind "$home/cpu" /sys/devices/system/cpu
# With no NUMA nodes to go by, the kubelet counts the CPUs in the directory above.
[ ! -d /sys/devices/system/node ] || mount -t tmpfs tmpfs /sys/devices/system/node

pretend_sysctl vm/overcommit_memory 1
pretend_sysctl vm/panic_on_oom 0
pretend_sysctl kernel/panic 10
pretend_sysctl kernel/panic_on_oops 1
pretend_sysctl kernel/keys/root_maxkeys 1000000
pretend_sysctl kernel/keys/root_maxbytes 25000000
mount --make-rshared /

# Ending the node when a daemon exits turns a silent hang into a prompt error.
trap 'exit 1' TERM
supervise() {
    ("$@" >>"$logs/node-$name-$1.log" 2>&1 || echo "$1 exited with $?: see $logs/node-$name-$1.log"; kill 1) &
}

supervise containerd --config "$home/containerd.toml"
touch "$home/booted"
# The kubelet waits for the images, so that no pod finds its image missing and backs off.
until [ -e "$home/may-join" ]; do sleep 0.05; done
supervise kubelet --config "$home/kubelet.json" --kubeconfig "$kubeconfig" --node-ip "$address"
supervise kube-proxy --config "$home/kube-proxy.json"
wait
