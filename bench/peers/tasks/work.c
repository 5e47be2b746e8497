// An item keeps a core busy for a given time, and yields a number.
//
// It spins on the clock, and does not count the time in which another thread had its core. So a master that takes
// the core away costs what it would with real arithmetic, while interrupts and a hypervisor cost next to nothing.

#define _GNU_SOURCE
#include "work.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

// No other thread can have run between two readings of the clock that are closer than this.
#define GAP_NS 2000
#define SLOWDOWN 4

// bench/board.py has the same layout.
static struct {
    int64_t items;
    // The CPU that slows down, or whose process is killed, so long after the first item began.
    int64_t victim_cpu, slow_after_ns;
    _Atomic int64_t kill_after_ns;
    _Atomic int64_t began_ns;
    int64_t answered_ns, answer;
    atomic_bool is_taken[CPU_SETSIZE];
    uint32_t length_ns[];
} *board;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

__attribute__((constructor)) static void open_board(void) {
    const char *path = getenv("WORK_BOARD");
    int file = open(path ? path : "", O_RDWR);
    board = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (board == MAP_FAILED) {
        perror("WORK_BOARD");
        exit(1);
    }
    close(file);
}

// Gives the calling thread a CPU of its own, unless its runtime has done so. Returns that CPU.
static int pin(void) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        if (CPU_COUNT(&allowed) == 1) return cpu;
        if (atomic_exchange(&board->is_taken[cpu], 1)) continue;
        CPU_ZERO(&allowed);
        CPU_SET(cpu, &allowed);
        sched_setaffinity(0, sizeof allowed, &allowed);
        return cpu;
    }
    fputs("more threads compute than there are CPUs\n", stderr);
    exit(1);
}

static int was_preempted(void) {
    static _Thread_local long known;
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    long before = known;
    known = usage.ru_nivcsw;
    return known != before;
}

static void die_once(int cpu) {
    if (atomic_exchange(&board->kill_after_ns, INT64_MAX) == INT64_MAX) return;
    board->is_taken[cpu] = 0;
    raise(SIGKILL);
}

int64_t work_items(void) { return board->items; }

double work_run(int64_t first, int64_t end) {
    static _Thread_local int cpu = -1;
    if (cpu < 0) cpu = pin();
    int64_t then = now_ns(), never = 0;
    if (!board->began_ns) atomic_compare_exchange_strong(&board->began_ns, &never, then);
    const int64_t began = board->began_ns;
    const int is_victim = cpu == board->victim_cpu;
    double sum = 0;
    for (int64_t item = first; item < end && item < board->items; item++) {
        for (int64_t left = (int64_t)board->length_ns[item] * SLOWDOWN; left > 0;) {
            int64_t now = now_ns(), step = now - then;
            int is_slow = is_victim && now - began >= board->slow_after_ns;
            if (step < GAP_NS || !was_preempted()) left -= is_slow ? step : step * SLOWDOWN;
            if (is_victim && now - began >= board->kill_after_ns) die_once(cpu);
            then = now;
        }
        sum += item * 2654435761 % 1000003 + 1;
    }
    return sum;
}

void work_answer(double sum) {
    board->answer = sum;
    board->answered_ns = now_ns();
}
