# shellcheck shell=bash
# Slurm enforces a job's memory by polling. Two tasks leak until it cancels them.
# shellcheck source=tests/scenes/slurm_nodes.sh
MORE_CONF="SelectTypeParameters=CR_CPU_Memory
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill" . "${BASH_SOURCE[0]%/*}/slurm_nodes.sh"
echo "LEAKBPF=/nowhere LEAKBPF_FOLDER=$PWD/unused LEAKBPF_PIDS=$PWD/pids" >/etc/default/leakbpf

eventually is_idle
as_nobody salloc --nodes=1 --ntasks=2 --mem-per-cpu=60 srun --mpi=none --input=none \
    sh -c 'echo ready; exec ./drip leak' >job.log 2>&1 &
step=$!
eventually grep -q ready job.log
recipes/audit-job "$(squeue --noheader --format=%i)" shared 8s --format json >report.json
SECONDS=0
wait $step || true
echo $SECONDS >lasted.txt
