# shellcheck shell=bash
# Two Slurm nodes run an MPI job of an ordinary user's.
# shellcheck source=tests/scenes/slurm_nodes.sh
MORE_CONF="Epilog=$PWD/recipes/epilog" . "${BASH_SOURCE[0]%/*}/slurm_nodes.sh"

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
