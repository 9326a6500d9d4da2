#!/usr/bin/env bash
# A real Slurm with nodes n1 and n2 and fake GPUs. Run it as process 1 of new network, PID, mount and UTS
# namespaces: ending it then ends everything. Each node gets namespaces of its own, on a bridge that leads nowhere.
set -euo pipefail
state=$1
task_plugin=$2

ip link set lo up
ip link add cluster type bridge
ip addr add 198.51.100.1/24 dev cluster
ip link set cluster up
hostname ctl
printf '127.0.0.1 localhost\n198.51.100.1 ctl\n198.51.100.11 n1\n198.51.100.12 n2\n' >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts

mkdir -p "$state"/{munge,ctl,dev,spool/n1,spool/n2}
head -c 1024 /dev/urandom >"$state/munge/key"
chmod 600 "$state/munge/key"
munged --force --socket="$state/munge/sock" --key-file="$state/munge/key" --pid-file="$state/munge/pid" \
    --log-file="$state/munge/log" --seed-file="$state/munge/seed"
for gpu in 0 1 2 3; do mknod "$state/dev/gpu$gpu" c 1 3; done
echo "Name=gpu Type=a100 File=$state/dev/gpu[0-3]" >"$state/gres.conf"
cat >"$state/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=ctl(198.51.100.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$state/munge/sock,cred_expire=5
StateSaveLocation=$state/ctl
SlurmctldPidFile=$state/ctl.pid
SlurmctldLogFile=$state/ctl.log
SlurmdSpoolDir=$state/spool/%n
SlurmdPidFile=$state/%n.pid
SlurmdLogFile=$state/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=$task_plugin
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
SlurmdParameters=config_overrides
GresTypes=gpu
KillWait=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=n[1-2] CPUs=8 RealMemory=8000 Gres=gpu:a100:4
PartitionName=gpu Nodes=n[1-2] Default=YES MaxTime=INFINITE PriorityTier=1
PartitionName=urgent Nodes=n[1-2] MaxTime=INFINITE PriorityTier=2
CONF
export SLURM_CONF=$state/slurm.conf
slurmctld -D &

for number in 1 2; do
    # shellcheck disable=SC2016
    unshare --net --pid --mount --uts --fork --mount-proc bash -c '
        until ip link show eth0 &>/dev/null; do sleep 0.05; done
        hostname "n$0"
        ip link set lo up && ip addr add "198.51.100.1$0/24" dev eth0 && ip link set eth0 up
        slurmd -D -N "n$0" &
        wait' "$number" &
    # Until the node has its own network, its eth0 would land in the controller's.
    while [[ /proc/$!/ns/net -ef /proc/self/ns/net ]]; do sleep 0.05; done
    ip link add "to-n$number" type veth peer name eth0 netns $!
    ip link set "to-n$number" master cluster up
done
wait
