// With LD_PRELOAD, makes the monotonic clock run a thousand times too fast. Sleeps keep their length.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int status = syscall(SYS_clock_gettime, clock, time);
    if (status == 0 && clock == CLOCK_MONOTONIC) {
        time->tv_sec = time->tv_sec * 1000 + time->tv_nsec / 1000000;
        time->tv_nsec = time->tv_nsec % 1000000 * 1000;
    }
    return status;
}
