// With LD_PRELOAD, stops one rank with SIGSTOP at or after one of its MPI calls, as if its node froze.
//
// STOP_AT="RANK FUNCTION COUNT MICROSECONDS TOKEN": so long after that rank has begun its COUNT-th
// call of the function. The function "exit" stands for the return of MPI_Finalize. The rank is
// stopped only if it can remove the file TOKEN, and so only once.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void reach(const char *function) {
    static int calls;
    const char *own = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
    char rank[16], wanted[32], token[4096];
    int count;
    long delay;
    if (!own || sscanf(getenv("STOP_AT"), "%15s %31s %d %ld %4095[^\n]", rank, wanted, &count, &delay, token) != 5) return;
    if (strcmp(rank, own) || strcmp(wanted, function) || ++calls != count || unlink(token)) return;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGSTOP};
    struct itimerspec when = {.it_value = {delay / 1000000, delay % 1000000 * 1000}};
    timer_t timer;
    if (delay == 0) raise(SIGSTOP);
    else if (timer_create(CLOCK_MONOTONIC, &event, &timer) || timer_settime(timer, 0, &when, NULL)) abort();
}

// MPI's handles are integers or pointers, and either is passed as a word.
typedef void *W;

#define WRAP(name, parameters, arguments) \
    int name parameters { \
        reach(#name); \
        return ((int(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
    }

WRAP(MPI_Init_thread, (W a, W b, W c, W d), (a, b, c, d))
WRAP(MPI_Abort, (W a, W b), (a, b))
WRAP(MPI_Isend, (W a, W b, W c, W d, W e, W f, W g), (a, b, c, d, e, f, g))
WRAP(MPI_Ibcast, (W a, W b, W c, W d, W e, W f), (a, b, c, d, e, f))
WRAP(MPI_Ireduce, (W a, W b, W c, W d, W e, W f, W g, W h), (a, b, c, d, e, f, g, h))

int MPI_Finalize(void) {
    reach("MPI_Finalize");
    int status = ((int (*)(void))dlsym(RTLD_NEXT, "MPI_Finalize"))();
    reach("exit");
    return status;
}
