// Sums from source across the C interface, in a program that ignores SIGCHLD, forks, and has closed
// its stdin and stdout.

#include <assert.h>
#include <hetrun.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static hetrun_runtime *runtime;
static int is_last;

static int add(const hetrun_chunk *chunk, void *context) { return !chunk && context; }

static void expect(int code, int wanted, const char *cause) {
    if (code == wanted && strstr(hetrun_error_message(), cause)) return;
    fprintf(stderr, "expected %d and '%s', but got %d and '%s'\n", wanted, cause, code, hetrun_error_message());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

// Only the last rank makes the mistake.
#define REFUSED(mistake, cause)                                     \
    do {                                                            \
        hetrun_sum sum = good;                                      \
        if (is_last) mistake;                                       \
        expect(hetrun_run(runtime, &sum), HETRUN_BAD_INPUT, cause); \
    } while (0)

int main(void) {
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    is_last = rank == size - 1;
    signal(SIGCHLD, SIG_IGN);
    expect(hetrun_open(MPI_COMM_WORLD, (const char *[]){"devices=cpu", NULL}, &runtime), HETRUN_OK, "");

    const int out = dup(1);
    close(0), close(1);
    float items[] = {0, 1, 1, 7}, targets[] = {0, 1}, result[3];
    int64_t outside = -1;
    hetrun_array *array;
    expect(hetrun_register(items, 4, sizeof *items, HETRUN_SPREAD, &array), HETRUN_OK, "");
    const hetrun_sum good = {
        .size = sizeof good, .type = HETRUN_F32, .result = result, .outputs = 3, .outside = &outside,
        .source = "void scatter(const real *a, const real *b, Sums sums) { add(sums, a[0] + b[0], W); }",
        .parameters = (const char *[]){"W=0.5", NULL}, .input_array = array,
        .targets = targets, .target_count = 2, .target_bytes = sizeof *targets, .target_place = HETRUN_ON_ROOT,
    };
    expect(hetrun_run(runtime, &good), HETRUN_OK, "");
    assert(result[0] == 0.5 * size && result[1] == 1.5 * size && result[2] == size && outside == 2 * size);

    // Neither what the program prints nor a child that tidies up may harm the copy or the worker.
    int child_has_ended[2];
    assert(write(1, "text", 4) < 0 && pipe(child_has_ended) == 0);
    if (fork() == 0) {
        hetrun_unregister(array);
        if (size == 1) hetrun_close(runtime);
        _exit(0);
    }
    close(child_has_ended[1]);
    assert(read(child_has_ended[0], result, 1) == 0);

    // The ranks keep their copies until one of them marks the array.
    if (is_last) items[3] = 0;
    expect(hetrun_run(runtime, &good), HETRUN_OK, "");
    assert(result[0] == 0.5 * size);
    if (is_last) hetrun_mark_changed(array);
    expect(hetrun_run(runtime, &good), HETRUN_OK, "");
    assert(result[0] == 0.5 * size + 0.5 && outside == 2 * size - 2);

    assert(!hetrun_warning(runtime, 0) || !strstr(hetrun_warning(runtime, 0), "failed"));

    REFUSED(sum.place = HETRUN_ON_ROOT, "registered with another place");
    REFUSED(sum.add = add, "both add and source");
    REFUSED((sum.add = add, sum.source = NULL), "need a sum from source");
    REFUSED(sum.type = HETRUN_I64, "not integers");
    REFUSED(sum.type = HETRUN_F64, "whole number of reals of 8 bytes");
    REFUSED(sum.input = items, "given twice");
    REFUSED(sum.source = "\xff", "UTF-8");
    REFUSED(sum.target_bytes = 0, "rows of 0 bytes");
    REFUSED(sum.target_place = 1L << 32, "no place");
    REFUSED((sum.target_place = HETRUN_SPREAD, sum.targets = NULL), "targets is a null pointer");
    REFUSED((sum.target_place = HETRUN_SPREAD, sum.target_count = -1), "bad size");
    REFUSED((sum.target_place = HETRUN_SPREAD, sum.targets = (char *)targets + 1), "not aligned");
    REFUSED(sum.gpu_term = "", "cannot have gpu_term");
    expect(hetrun_register(items, 4, 4, HETRUN_SPREAD, NULL), HETRUN_BAD_INPUT, "null pointer");
    hetrun_mark_changed(NULL);
    hetrun_unregister(NULL);

    // An array may outlive its runtime.
    hetrun_close(runtime);
    hetrun_unregister(array);
    dprintf(out, "ok\n");
    return MPI_Finalize();
}
