#!/bin/bash
# Start Debian's Slurm on loopback, run the tests of this folder against it, and stop it again.
# Needs root. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin

if [ "$(id -u)" != 0 ]; then
    echo "The cluster tests start Slurm's daemons, which needs root." >&2
    exit 2
fi
if ! type munged slurmctld slurmd qsub >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        slurm-wlm slurm-wlm-torque munge
fi

state=$(mktemp -d /tmp/rebatch-slurm.XXXXXX) # short, since it holds sockets
chmod 755 "$state"
export SLURM_CONF=$state/slurm.conf
daemons=()

wait_until() {
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
    done
}
node_is_idle() { [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; }
queue_is_empty() { [ -z "$(squeue --noheader 2>/dev/null)" ]; }

stop() {
    local status=$?
    set +e
    trap '' INT TERM
    if [ "${#daemons[@]}" = 3 ]; then # jobs would outlive slurmd
        scancel --partition=main
        wait_until 30 queue_is_empty
    fi
    for pid in "${daemons[@]}"; do
        kill "$pid"
        wait "$pid"
    done
    [ "$status" = 0 ] || tail -n 15 "$state"/*.log >&2
    rm -rf "$state"
    exit "$status"
}
trap stop EXIT
trap 'exit 130' INT TERM

# In a session of its own, so that Ctrl-C leaves it running for `stop`. The last is stopped first.
start() {
    setsid "$@" >"$state/$1.log" 2>&1 &
    daemons=("$!" "${daemons[@]}")
}

read -r controller_port node_port < <(python -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(s.getsockname()[1] for s in sockets))')
host=$(hostname -s)
# The real layout of the cores, so that Slurm can bind a job. The memory is only booked.
hardware=$(slurmd -C | head -n 1 | cut -d ' ' -f 2- | sed 's/RealMemory=[0-9]*/RealMemory=65536/')
mkdir "$state/controller" "$state/node"
cat >"$SLURM_CONF" <<CONF
ClusterName=rebatch
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/munge
AuthInfo=socket=$state/munge.socket
SlurmUser=root
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName=$host NodeAddr=127.0.0.1 $hardware
PartitionName=main Nodes=$host Default=YES MaxTime=INFINITE State=UP
CONF

# Snakemake's Slurm plugin drops SLURM_CONF before it calls srun.
mkdir "$state/bin"
printf '#!/bin/sh\nSLURM_CONF=%s exec %s "$@"\n' "$SLURM_CONF" "$(command -v srun)" >"$state/bin/srun"
chmod +x "$state/bin/srun"
PATH=$state/bin:$PATH

(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
start munged --foreground --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munge.pid" --seed-file="$state/munge.seed"
wait_until 30 test -S "$state/munge.socket"
start slurmctld -D
start slurmd -D -N "$host"
wait_until 60 node_is_idle

REBATCH_TEST_CLUSTER=1 python -m pytest tests/cluster "$@"
