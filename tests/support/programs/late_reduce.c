// With LD_PRELOAD, hides from each rank for 0.3 s that its part in a reduce is over, unless it is the root.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// MPI's handles are integers or pointers, and either is passed as a word.
typedef void *W;

static double hidden_until;
// The first bytes of the reduce's request.
static int hidden;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int MPI_Ireduce(W a, W b, W c, W d, W e, W f, W g, int *request) {
    if (strcmp(getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK"), "0")) hidden_until = now() + 0.3;
    int status = ((int (*)(W, W, W, W, W, W, W, W))dlsym(RTLD_NEXT, "MPI_Ireduce"))(a, b, c, d, e, f, g, request);
    hidden = *request;
    return status;
}

int MPI_Test(int *request, int *flag, W status) {
    if (*request == hidden && now() < hidden_until) return *flag = 0;
    return ((int (*)(W, int *, W))dlsym(RTLD_NEXT, "MPI_Test"))(request, flag, status);
}

// MPI's own message may be lost.
int MPI_Abort(W a, int status) {
    fputs("MPI_Abort\n", stderr);
    return ((int (*)(W, int))dlsym(RTLD_NEXT, "MPI_Abort"))(a, status);
}
