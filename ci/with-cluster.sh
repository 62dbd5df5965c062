#!/usr/bin/env bash
# Usage: ci/with-cluster.sh COMMAND...
# Runs the command beside an OCI registry and a two-node Slurm with LUMI's limits, then stops them.
set -euo pipefail
if [ "${1:-}" != --inside ]; then
    exec "$(dirname "$0")/with-loopback.sh" "$0" --inside "$@"
fi
shift

state=$(mktemp -d)
chmod 755 "$state"
export SLURM_CONF=$state/slurm.conf TEST_REGISTRY=127.0.0.1:15000
trap 'scancel --me || true; rm -rf "$state"' EXIT

cat >"$state/registry.yml" <<END
version: 0.1
storage: {filesystem: {rootdirectory: $state/registry}}
http: {addr: "$TEST_REGISTRY"}
END
docker-registry serve "$state/registry.yml" >"$state/registry.log" 2>&1 &

mkdir "$state"/{saved,n1,n2}
mungekey --create --keyfile "$state/munge.key"
munged --force --key-file "$state/munge.key" --socket "$state/munge.sock" --pid-file "$state/munged.pid" \
    --log-file "$state/munged.log" --seed-file "$state/munge.seed"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
# A requeued job waits until its credential has expired.
AuthInfo=socket=$state/munge.sock,cred_expire=5
StateSaveLocation=$state/saved
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/%n.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/%n.log
JobCompType=jobcomp/filetxt
JobCompLoc=$state/completed.txt
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=$state/mail
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
EnforcePartLimits=ALL
ReturnToService=2
KillWait=5
GresTypes=gpu
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[16818-16819] CPUs=56 RealMemory=491520 Gres=gpu:mi250:8
PartitionName=standard-g Nodes=n[1-2] MaxTime=2-00:00:00 OverSubscribe=EXCLUSIVE
PartitionName=small-g Nodes=n[1-2] MaxTime=3-00:00:00 MaxNodes=4
PartitionName=dev-g Nodes=n[1-2] MaxTime=03:00:00 MaxNodes=32
PartitionName=small Nodes=n[1-2] MaxTime=3-00:00:00 MaxNodes=4
END
printf '#!/bin/sh\necho "$*" >>%s\n' "$state/mailbox" >"$state/mail"
chmod +x "$state/mail"
for gpu in {0..7}; do mknod "$state/gpu$gpu" c 1 3; done
echo "Name=gpu Type=mi250 File=$state/gpu[0-7]" >"$state/gres.conf"
slurmctld -c
slurmd -N n1
slurmd -N n2

for _ in {1..60}; do
    if [ "$(sinfo --noheader --partition small --states idle --format %D 2>/dev/null)" = 2 ]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$state"/*.log >&2
exit 1
