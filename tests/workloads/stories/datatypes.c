// Each rank makes a datatype for every exchange. Arguments: seconds, and optionally "fixed".
#include <mpi.h>

#include "../workload.h"

enum { COUNT = 32768 };
static double mine[COUNT], all[COUNT];

SITE void exchange(int is_fixed) {
    MPI_Datatype every_other;
    MPI_Type_vector(COUNT / 2, 1, 2, MPI_DOUBLE, &every_other);  // LINE vector
    MPI_Type_commit(&every_other);                               // LINE commit
    MPI_Gather(mine, 1, every_other, all, COUNT / 2, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    if (is_fixed) MPI_Type_free(&every_other);
}

int main(int count, char **arguments) {
    MPI_Init(NULL, NULL);
    int rank, pid = getpid(), pids[4];
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Gather(&pid, 1, MPI_INT, pids, 1, MPI_INT, 0, MPI_COMM_WORLD);
    if (rank == 0) say("pids %d,%d", pids[0], pids[1]), ready();
    double end = seconds() + atof(arguments[1]);
    for (int goes_on = 1; goes_on; MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD)) {
        exchange(count > 2);
        goes_on = seconds() < end;
    }
    if (rank == 0) say("done"), await_line();
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}
