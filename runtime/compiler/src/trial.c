// Calls a user's function on sample rows, each of which lies against memory that cannot be read. If
// the function reads there, this prints the table (0 for the items, 1 for the targets, 2 for `out`),
// the index, and the rows of the item and of the target. trial.rs writes the standard input.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

// No call begins after the first of these times, and none goes on after the second.
enum { ENOUGH_US = 5000, LIMIT_US = 500000, CALLS_MAX = 1 << 18 };

enum { TABLES = 3 };

void hetrun_try(const void *constants, void *item, const void *target, void *out, long item_row, long target_row, long j);

static struct { long real_bytes, outputs, constant_bytes; } input;
static void *constants;
static struct {
    long rows, *numbers, row_bytes, page_bytes, guard_bytes, number;
    char *samples, *pages, *row;
} tables[TABLES];

static void *take(long bytes) {
    void *taken = malloc(bytes + 1);
    if (!taken || fread(taken, 1, bytes, stdin) != bytes) exit(1);
    return taken;
}

static void report(int number, siginfo_t *fault, void *context) {
    for (int t = 0; t < TABLES; t++) {
        const long offset = (intptr_t)fault->si_addr - (intptr_t)tables[t].row;
        const long index = offset / input.real_bytes;
        if (labs(offset) < tables[t].guard_bytes)
            dprintf(1, "%d %ld %ld %ld\n", t, index, tables[0].number, tables[1].number);
    }
    _exit(0);
}

static void load(int t) {
    const long *shape = take(2 * sizeof(long)), rows = tables[t].rows = shape[0];
    const long page = sysconf(_SC_PAGESIZE), row = tables[t].row_bytes = shape[1] * input.real_bytes;
    const long bytes = tables[t].page_bytes = (row / page + 1) * page;
    tables[t].numbers = take(rows * sizeof(long));
    tables[t].samples = take(rows * row);
    // The guards take no memory, but a limit on addresses may allow only short ones.
    for (long guard = 1L << 35; guard >= page; guard /= 2) {
        char *all = mmap(NULL, 2 * guard + bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (all == MAP_FAILED) continue;
        tables[t].pages = all + guard, tables[t].guard_bytes = guard;
        if (mprotect(tables[t].pages, bytes, PROT_READ | PROT_WRITE) == 0) return;
    }
    exit(1);
}

// Once with the rows before a guard, and once with them behind one.
static void call(long item, long target, long j) {
    const long samples[TABLES] = {item % tables[0].rows, target % tables[1].rows, 0};
    for (int is_last = 1; is_last >= 0; is_last--) {
        for (int t = 0; t < TABLES; t++) {
            tables[t].row = tables[t].pages + is_last * (tables[t].page_bytes - tables[t].row_bytes);
            memcpy(tables[t].row, tables[t].samples + samples[t] * tables[t].row_bytes, tables[t].row_bytes);
            tables[t].number = tables[t].numbers[samples[t]];
        }
        hetrun_try(constants, tables[0].row, tables[1].row, tables[2].row, tables[0].number, tables[1].number,
                   j % input.outputs);
    }
}

// The time that this process has computed, which a busy node does not use up.
static long computed_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int main(void) {
    if (fread(&input, sizeof input, 1, stdin) != 1) return 1;
    constants = take(input.constant_bytes);
    for (int t = 0; t < TABLES; t++) load(t);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    // The program that calls the library may have blocked or ignored these signals.
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGALRM, SIG_DFL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = report, .sa_flags = SA_SIGINFO}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = LIMIT_US}, NULL);
    const long end_us = computed_us() + ENOUGH_US;
    const double combinations = (double)tables[0].rows * tables[1].rows * input.outputs;
    // The samples with a column's least or greatest value come first, and meet the first and the
    // last output. Random combinations go between them, until each has most likely been tried.
    for (long n = 0; n < CALLS_MAX && n < 16 * combinations; n++) {
        call(n / 2, n / 2, n % 2 ? 0 : input.outputs - 1);
        call(lrand48(), lrand48(), lrand48());
        if ((n < 16 || n % 16 == 0) && n > 0 && computed_us() > end_us) break;
    }
    return 0;
}
