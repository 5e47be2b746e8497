// A master and workers in C and MPI. Usage: master BATCH AHEAD NAP_US
//
// Each worker has AHEAD batches of BATCH items in flight. With a NAP_US above zero the master sleeps so long whenever
// no result waits, and needs no core. With zero it has a core, and computes a batch itself.

#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

#include "work.h"

static int64_t batch, next, in_flight;

static void give(int worker) {
    if (next >= work_items()) return;
    MPI_Send(&next, 1, MPI_INT64_T, worker, 0, MPI_COMM_WORLD);
    next += batch;
    in_flight++;
}

static void lead(int ranks, int ahead, int nap_us) {
    double sum = 0, part;
    for (int round = 0; round < ahead; round++)
        for (int worker = 1; worker < ranks; worker++) give(worker);
    while (in_flight > 0 || next < work_items()) {
        // Only a second probe sees what arrived while this rank was away.
        int has_result = 0;
        MPI_Status status;
        for (int look = 0; look < 2 && !has_result; look++)
            MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &has_result, &status);
        if (has_result) {
            MPI_Recv(&part, 1, MPI_DOUBLE, status.MPI_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            sum += part;
            in_flight--;
            give(status.MPI_SOURCE);
        } else if (nap_us > 0) {
            usleep(nap_us);
        } else if (next < work_items()) {
            sum += work_run(next, next + batch);
            next += batch;
        }
    }
    work_answer(sum);
    for (int worker = 1; worker < ranks; worker++) MPI_Send(&next, 1, MPI_INT64_T, worker, 0, MPI_COMM_WORLD);
}

static void follow(void) {
    for (;;) {
        MPI_Recv(&next, 1, MPI_INT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (next >= work_items()) return;
        double part = work_run(next, next + batch);
        MPI_Send(&part, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    batch = atoll(argv[1]);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) lead(ranks, atoi(argv[2]), atoi(argv[3]));
    else follow();
    MPI_Finalize();
}
