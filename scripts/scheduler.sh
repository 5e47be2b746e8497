#!/usr/bin/env bash
# Starts a real batch scheduler, runs COMMAND (or a shell) on its login node, and removes it again.
#
#     scripts/scheduler.sh [COMMAND...]
#
# It is Slurm with its PBS front end (qsub, qstat, qdel), not PBS. Its two nodes are this machine
# under two names, and each claims 32 cores and two GPUs. All of it listens on a loopback of its own,
# and no process outlives COMMAND. It needs root.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

if [ $$ != 1 ] || [ -z "${SCHEDULER_IS_APART:-}" ]; then
    [ "$(id -u)" = 0 ] || die "the scheduler needs root"
    need_scheduler || die "install slurmctld, slurmd, slurm-client, slurm-wlm-torque and munge"
    SCHEDULER_IS_APART=1 exec unshare --net --uts --ipc --mount-proc --pid --fork --kill-child "$0" "$@"
fi
unset SCHEDULER_IS_APART

# Its files go with its last process, and two schedulers share none.
mount -t tmpfs tmpfs /dev/shm
dir=/dev/shm/scheduler
mkdir -p "$dir"/{state,node1,node2}
ip link set lo up
# With no address but 127.0.0.1, the C library takes IPv4 to be absent.
ip address add 127.0.0.9/8 dev lo
hostname login
printf '127.0.0.1 localhost login\n127.0.0.2 node1\n127.0.0.3 node2\n' >"$dir/hosts"
mount --bind "$dir/hosts" /etc/hosts

export SLURM_CONF=$dir/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=hetrun
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$dir/munge.sock
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
TmpFS=$dir/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
MailProg=/bin/true
JobSubmitPlugins=pbs
PlugStackConfig=$dir/plugstack.conf
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.2 Port=6821 CPUs=32 RealMemory=131072 Gres=gpu:2
NodeName=node2 NodeAddr=127.0.0.3 Port=6822 CPUs=32 RealMemory=131072 Gres=gpu:2
PartitionName=workq Nodes=ALL Default=YES State=UP
PartitionName=long Nodes=ALL State=UP
CONF
echo 'optional spank_pbs.so' >"$dir/plugstack.conf"
# Slurm only hands out these files' numbers, in CUDA_VISIBLE_DEVICES.
ln -s /dev/null "$dir/gpu0"
ln -s /dev/zero "$dir/gpu1"
echo "Name=gpu File=$dir/gpu[0-1]" >"$dir/gres.conf"
(umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")

munged --foreground --force --socket="$dir/munge.sock" --key-file="$dir/munge.key" \
    --pid-file="$dir/munge.pid" --seed-file="$dir/munge.seed" &>"$dir/munged.log" &
await() {
    for _ in {1..600}; do
        "$@" 2>/dev/null && return
        sleep 0.1
    done
    tail -n 20 "$dir"/*.log >&2
    die "the scheduler did not start"
}
await test -S "$dir/munge.sock"
slurmctld -D &>"$dir/slurmctld.log" &
await grep -q 'Running as primary' "$dir/slurmctld.log"
for node in node1 node2; do
    unshare --uts sh -c "hostname $node && exec slurmd -D -N $node" &>"$dir/$node.log" &
done
is_ready() { [ "$(sinfo --noheader --partition workq --states idle --format %D)" = 2 ]; }
await is_ready

# Between hosts, Open MPI passes over the loopback unless it is told to use it.
export OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo
# It names its folders after hosts and process IDs, which another scheduler has too.
export OMPI_MCA_orte_tmpdir_base=$dir
[ $# -gt 0 ] || set -- "${SHELL:-bash}"
"$@"
