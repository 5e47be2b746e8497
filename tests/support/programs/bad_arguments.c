// Every bad argument across the C interface gives an error on all ranks, and does no harm.

#include <assert.h>
#include <hetrun.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static hetrun_runtime *runtime;
static int is_last;

static int count(const hetrun_chunk *chunk, void *context) {
    *(double *)chunk->sums += chunk->items;
    return context && chunk->first_item <= 6 && 6 < chunk->first_item + chunk->items ? 42 : 0;
}

static void expect(int code, int wanted, const char *cause) {
    if (code == wanted && strstr(hetrun_error_message(), cause)) return;
    fprintf(stderr, "expected %d and '%s', but got %d and '%s'\n", wanted, cause, code, hetrun_error_message());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

// Only the last rank makes the mistake.
#define REFUSED(mistake, cause)                                      \
    do {                                                             \
        hetrun_sum sum = good;                                       \
        if (is_last) mistake;                                        \
        expect(hetrun_run(runtime, &sum), HETRUN_BAD_INPUT, cause);  \
    } while (0)

int main(void) {
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    is_last = rank == size - 1;
    assert(!strcmp(hetrun_error_message(), ""));

    expect(hetrun_open(MPI_COMM_NULL, NULL, &runtime), HETRUN_BAD_INPUT, "communicator is null");
    expect(hetrun_open(MPI_COMM_WORLD, NULL, is_last ? NULL : &runtime), HETRUN_BAD_INPUT, "null pointer");
    expect(hetrun_open(MPI_COMM_WORLD, (const char *[]){"speed=9", NULL}, &runtime), HETRUN_BAD_INPUT, "no option 'speed'");
    expect(hetrun_open(MPI_COMM_WORLD, (const char *[]){"devices=\xff", NULL}, &runtime), HETRUN_BAD_INPUT, "UTF-8");
    assert(!runtime && !hetrun_warning(NULL, 0));
    hetrun_close(NULL);

    double items[9] = {0}, result = -1;
    const hetrun_sum good = {.size = sizeof good, .add = count, .input = items, .items = 9, .item_bytes = 8,
                             .result = &result, .outputs = 1};
    expect(hetrun_run(NULL, &good), HETRUN_BAD_INPUT, "runtime is a null pointer");
    expect(hetrun_open(MPI_COMM_WORLD, (const char *[]){"devices=cpu", NULL}, &runtime), HETRUN_OK, "");
    expect(hetrun_run(runtime, is_last ? NULL : &good), HETRUN_BAD_INPUT, "sum is a null pointer");
    REFUSED(sum.size = 0, "sizeof(hetrun_sum)");
    REFUSED(sum.add = NULL, "add is a null pointer");
    REFUSED(sum.input = NULL, "input is a null pointer");
    REFUSED(sum.result = NULL, "result is a null pointer");
    REFUSED(sum.item_outputs = 1, "item_results is a null pointer");
    REFUSED(sum.state_bytes = 1, "state is a null pointer");
    REFUSED(sum.items = -1, "bad size");
    REFUSED(sum.items = INT64_MAX, "bad size");
    REFUSED(sum.item_bytes = -8, "bad size");
    REFUSED(sum.outputs = -1, "bad size");
    REFUSED(sum.outputs = 0, "no outputs");
    REFUSED(sum.item_outputs = INT64_MIN, "bad size");
    REFUSED(sum.type = 9, "no type 9");
    REFUSED(sum.reduction = 9, "no reduction 9");
    REFUSED(sum.place = 9, "no place 9");
    REFUSED(sum.flags = 64, "flags");
    REFUSED(sum.bound = -1, "bound");
    REFUSED(sum.gpu_term = sum.gpu_scatter = "", "both");
    if (size > 1) REFUSED(sum.items = 8, "different sums");

    hetrun_sum failing = good;
    failing.context = &failing;
    expect(hetrun_run(runtime, &failing), HETRUN_FAILED, "item 6 ");
    assert(result == -1 && strstr(hetrun_warning(runtime, 0), "add returned 42") && !hetrun_warning(runtime, -1));

    // The last rank may map 300 MB more, which holds its sums but not its threads' copies too.
    struct rlimit limit;
    hetrun_sum large = good;
    large.outputs = 10000000;
    large.result = malloc(large.outputs * sizeof result);
    getrlimit(RLIMIT_AS, &limit);
    unsigned long pages;
    assert(fscanf(fopen("/proc/self/statm", "r"), "%lu", &pages) == 1);
    if (is_last) setrlimit(RLIMIT_AS, &(struct rlimit){pages * sysconf(_SC_PAGESIZE) + 300000000, limit.rlim_max});
    const int code = hetrun_run(runtime, &large);
    setrlimit(RLIMIT_AS, &limit);
    expect(code, HETRUN_BAD_INPUT, "ulimit -v");

    // A program from a later release works, unless it uses what this one lacks.
    struct { hetrun_sum sum; int64_t later; } grown = {good, 1};
    grown.sum.size = sizeof grown;
    expect(hetrun_run(runtime, &grown.sum), HETRUN_BAD_INPUT, "a later libhetrun");
    grown.later = 0;
    expect(hetrun_run(runtime, &grown.sum), HETRUN_OK, "");
    assert(result == 9 && offsetof(hetrun_sum, source) == 152);

    hetrun_close(runtime);
    MPI_Finalize();
    expect(hetrun_open(MPI_COMM_WORLD, NULL, &runtime), HETRUN_BAD_INPUT, "finalised");
    puts("ok");
}
