# shellcheck shell=bash
# Starts two Slurm nodes, each with its own host name and PID namespace, with the shipped prolog. MORE_CONF has any
# further lines for slurm.conf.
mount -t tmpfs none /sys/fs/cgroup
mount -t tmpfs none /etc/default
hostname head
printf '127.0.0.1 localhost head\n127.0.0.2 node1\n127.0.0.3 node2\n' >hosts
mount --bind hosts /etc/hosts
ip address add 127.0.0.2/8 dev lo
ip address add 127.0.0.3/8 dev lo
cp -r "$DEPLOY/slurm" recipes
mkdir -m 777 shared tmp-node1 tmp-node2
mkdir -m 700 secret
mkdir state node1 node2 socket

head -c 1024 /dev/urandom >secret/key
chmod 600 secret/key
munged --foreground --force --key-file="$PWD/secret/key" --socket="$PWD/socket/munge" --pid-file="$PWD/secret/pid" \
    --seed-file="$PWD/secret/seed" 2>munge.log &

export SLURM_CONF=$PWD/slurm.conf LEAKBPF=$PWD/leakbpf
echo CgroupPlugin=cgroup/v1 >cgroup.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/socket/munge
StateSaveLocation=$PWD/state
SlurmctldPidFile=$PWD/state/pid
SlurmdSpoolDir=$PWD/%n
SlurmdPidFile=$PWD/%n/pid
SlurmdParameters=config_overrides
TmpFS=$PWD/tmp-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MailProg=/bin/true
Prolog=$PWD/recipes/prolog
${MORE_CONF:-}
NodeName=node1 NodeAddr=127.0.0.2 Port=17001 CPUs=2 RealMemory=1000
NodeName=node2 NodeAddr=127.0.0.3 Port=17002 CPUs=2 RealMemory=1000
PartitionName=all Nodes=ALL Default=YES State=UP
END
eventually test -S socket/munge
slurmctld -D >slurmctld.log 2>&1 &
for node in node1 node2; do
    unshare --pid --fork --uts --mount --mount-proc \
        bash -c "hostname $node; mount -t tmpfs none /dev/shm; slurmd -D -N $node & wait" >$node.log 2>&1 &
done
is_idle() { [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]; }
