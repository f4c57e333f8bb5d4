# shellcheck shell=bash
# A Slurm of one node, with all its files in the current folder.

# wait_until COMMAND...
wait_until() {
    local deadline=$((SECONDS + 180))
    until "$@"; do
        ((SECONDS < deadline)) || fail "gave up waiting until $*"
        sleep 0.2
    done
}

# The node claims enough cores and memory for the examples to run unchanged.
write_slurm_config() {
    cat <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket,cred_expire=5
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=64 RealMemory=65536
PartitionName=all Nodes=localhost Default=YES
END
}

node_is_idle() {
    [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]
}

start_slurm() {
    ip link set lo up
    # Slurm resolves with AI_ADDRCONFIG, which finds nothing on a host with only 127.0.0.1.
    ip address add 127.0.0.2/8 dev lo
    hostname localhost
    chmod 755 . # munged wants its socket within everyone's reach
    mkdir state spool
    mungekey --create --keyfile="$PWD/munge.key"
    munged --foreground --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
        --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &>munged.log &
    wait_until test -S munge.socket

    export SLURM_CONF=$PWD/slurm.conf
    write_slurm_config >"$SLURM_CONF"
    slurmctld -D &>slurmctld.log &
    slurmd -D &>slurmd.log &
    wait_until node_is_idle
}
