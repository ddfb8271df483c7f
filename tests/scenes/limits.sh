# shellcheck shell=bash
# Processes under limits that no cgroup sets. Each is traced alone.
tracers=()
trace() {
    ./leakbpf --pid "$2" -d 8 -o "$1.json" >"$1.txt" 2>"$1.log" &
    tracers+=($!)
}
export SLURM_CONF=$PWD/missing.conf

# Job 81 has a process that is not traced, and that has cleared its environment. Job 82 is a stranger.
# shellcheck disable=SC2016
hold='my $kept = "x"; $kept x= 100 << 20; $| = 1; print "ready\n"; sleep 300'
# shellcheck disable=SC2016
SLURM_JOB_ID=81 SLURM_MEM_PER_NODE=400 sh -c 'env -i perl -e "$0"; exit' "$hold" >81.log &
SLURM_JOB_ID=82 SLURM_MEM_PER_NODE=400 perl -e "$hold" >82.log &
eventually grep -q ready 81.log
eventually grep -q ready 82.log
SLURM_JOB_ID=81 SLURM_MEM_PER_NODE=400 ./drip leak &
job=$!
prlimit --as=$((256 << 20)): ./drip leak &
leak=$!
prlimit --as=$((2048 << 20)): /usr/bin/python3 -c 'import mmap, time
kept = []
while True:
    kept.append(mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE))
    time.sleep(0.1)' &
untouched=$!
sleep 1

trace job $job
trace leak $leak
trace untouched $untouched
wait "${tracers[@]}"

echo ClusterName=test >unenforced.conf
SLURM_CONF=$PWD/unenforced.conf ./leakbpf --pid $job --mode pages -d 1 -o unenforced.json >unenforced.log 2>&1
