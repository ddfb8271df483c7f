# shellcheck shell=bash
# One node with two jobs, many quiet processes, and a leak that starts late, in namespaces of its own.
for _ in $(seq 40); do sleep 300 & done
SLURM_JOB_ID=81 SLURM_PROCID=0 SECRET=hunter2 ./drip steady &
SLURM_JOB_ID=82 SLURM_PROCID=0 ./drip steady &
hostname node7

./leakbpf --all -d 9 -o all.json --record 'all-%h.leakbpf' >all.txt 2>all.log &
all=$!
./leakbpf --slurm-job 81 -d 9 -o job.json 2>job.log &
job=$!
eventually grep -q tracing all.log
eventually grep -q tracing job.log
mkdir inner
SLURM_JOB_ID=81 SLURM_PROCID=1 SECRET=hunter2 unshare --pid --fork --mount --mount-proc \
    sh -c 'mount -t tmpfs none inner && cp drip inner/hidden && exec inner/hidden leak' &
wait $all $job
./leakbpf report --format json all-node7.leakbpf >recorded.json
