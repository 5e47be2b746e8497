// A static split in C and MPI. Usage: split BATCH
//
// The ranks take batches in turn, and join their sums at the end.

#include <mpi.h>
#include <stdlib.h>

#include "work.h"

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int64_t batch = atoll(argv[1]);
    double part = 0, sum;
    MPI_Barrier(MPI_COMM_WORLD);
    for (int64_t first = rank * batch; first < work_items(); first += ranks * batch)
        part += work_run(first, first + batch);
    MPI_Reduce(&part, &sum, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) work_answer(sum);
    MPI_Finalize();
}
