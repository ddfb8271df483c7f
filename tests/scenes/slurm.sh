# shellcheck shell=bash
# Two Slurm nodes, each with its own host name and PID namespace, run an MPI job of an ordinary user's.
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
Epilog=$PWD/recipes/epilog
NodeName=node1 NodeAddr=127.0.0.2 Port=17001 CPUs=2
NodeName=node2 NodeAddr=127.0.0.3 Port=17002 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
END
eventually test -S socket/munge
slurmctld -D >slurmctld.log 2>&1 &
for node in node1 node2; do
    unshare --pid --fork --uts --mount --mount-proc \
        bash -c "hostname $node; mount -t tmpfs none /dev/shm; slurmd -D -N $node & wait" >$node.log 2>&1 &
done
is_idle() { [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]; }

# Starts a job in which the ranks that match a pattern leak, and sets `job`.
start_job() {
    eventually is_idle
    rm -f shared/job.log
    # shellcheck disable=SC2016
    as_nobody env HOME="$PWD/shared" OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo \
        OMPI_MCA_mpi_yield_when_idle=1 PMIX_MCA_gds=hash \
        srun --mpi=pmix --nodes=2 --ntasks=4 --input=none --output=shared/job.log \
        bash -c '[[ $SLURM_PROCID == $0 ]] && exec ./datatypes 300 || exec ./datatypes 300 fixed' "$1" &
    eventually grep -q ready shared/job.log
    job=$(squeue --noheader --format=%i)
    sleep 1
}

# The prolog's leakbpf cannot be found, and the job must run all the same.
echo "LEAKBPF=/nowhere LEAKBPF_FOLDER=$PWD/unused LEAKBPF_PIDS=$PWD/pids" >/etc/default/leakbpf
start_job 2
echo "$job" >job.txt
recipes/audit-job "$job" shared 10s -o one.json >one.txt
as_nobody recipes/audit-job "$job" shared 6s --format json >owner.json
scancel "$job"

echo "LEAKBPF=$LEAKBPF LEAKBPF_FOLDER=$PWD/by-prolog LEAKBPF_PIDS=$PWD/pids" >/etc/default/leakbpf
start_job '*'
recipes/audit-job "$job" shared 10s -o every.json >every.txt
scancel "$job"
is_finished() { ./leakbpf report --format json "by-prolog/$job" >prolog.json 2>prolog.log && [ ! -s prolog.log ]; }
eventually is_finished
eventually is_idle
