/* Preloaded into rank 0, this counts its messages through MPI's profiling interface.
 * It keeps the two counts, sent and received, in the file that HETRUN_COUNTS names. */
#include <fcntl.h>
#include <mpi.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

static uint64_t *counts(void) {
    static uint64_t *mapped;
    if (!mapped) {
        int file = open(getenv("HETRUN_COUNTS"), O_RDWR | O_CLOEXEC);
        mapped = mmap(NULL, 2 * sizeof *mapped, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped == MAP_FAILED) abort();
    }
    return mapped;
}

int MPI_Isend(const void *bytes, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
              MPI_Request *request) {
    counts()[0]++;
    return PMPI_Isend(bytes, count, type, rank, tag, comm, request);
}

int MPI_Mrecv(void *bytes, int count, MPI_Datatype type, MPI_Message *message, MPI_Status *status) {
    counts()[1]++;
    return PMPI_Mrecv(bytes, count, type, message, status);
}
