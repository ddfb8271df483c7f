# shellcheck shell=bash
# One job's steps nest their launchers in three ways.
# shellcheck source=tests/scenes/slurm_nodes.sh
. "${BASH_SOURCE[0]%/*}/slurm_nodes.sh"
echo "LEAKBPF=/nowhere LEAKBPF_FOLDER=$PWD/unused LEAKBPF_PIDS=$PWD/pids" >/etc/default/leakbpf
for name in worker stray inner; do cp /bin/sleep $name; done

# It gives its workers the variables that torchrun does.
cat >launcher <<'END'
for local in 0 1; do
    RANK=$((SLURM_PROCID * 2 + local)) LOCAL_RANK=$local WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none ./worker 300 &
done
wait
END
cat >job <<'END'
srun --overlap --mpi=pmi2 sh launcher &
RANK=7 srun --overlap --mpi=none ./stray 300 &
RANK=5 WORLD_SIZE=8 srun --overlap --mpi=pmi2 ./inner 300 &
wait
END
eventually is_idle
as_nobody salloc --nodes=2 --ntasks=2 sh job >job.log 2>&1 </dev/null &
has_started() { [ "$(pgrep -cx 'worker|stray|inner')" = 8 ]; }
eventually has_started
recipes/audit-job "$(squeue --noheader --format=%i)" shared 2s --format json >report.json
