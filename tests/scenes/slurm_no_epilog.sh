# shellcheck shell=bash
# The prolog runs when a job is given its nodes, and no epilog ever does.
# shellcheck source=tests/scenes/slurm_nodes.sh
MORE_CONF=PrologFlags=Alloc . "${BASH_SOURCE[0]%/*}/slurm_nodes.sh"
echo "LEAKBPF=$LEAKBPF LEAKBPF_FOLDER=$PWD/jobs LEAKBPF_PIDS=$PWD/pids" >/etc/default/leakbpf
has_tracers() { [ "$(pgrep -cf "^$LEAKBPF --slurm-job")" = "$1" ]; }

mkdir -p jobs/900
cp "${BASH_SOURCE[0]%/*}/../recordings/version-1.leakbpf" jobs/900/node1.leakbpf
touch -d '2 months ago' jobs/900/node1.leakbpf

# Node 2 has no process for a while between two steps, and node 1 never has one.
cat >job <<'END'
step() { srun --nodes=1 --ntasks=1 --nodelist=node2 --mpi=none timeout 4 ./drip leak; }
step
sleep 14
step
END
eventually is_idle
as_nobody salloc --nodes=2 sh job >job.log 2>&1 </dev/null &
allocation=$!
eventually has_tracers 2
squeue --noheader --format=%i >jobs.txt
recipes/audit-job "$(cat jobs.txt)" shared 1s >audit.log 2>&1 || true
wait $allocation || true

eventually has_tracers 0
./leakbpf report --format json "jobs/$(cat jobs.txt)" >report.json
ls jobs >folders.txt
sleep 1
ls pids >pids.txt
