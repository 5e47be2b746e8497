"""A callback whose output is so large that a pass over it takes longer than its items do."""

import pytest

SOURCE = """
#include <hetrun.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

enum { BINS = 5000000, STRIDE = 25 };
static int bins[ITEMS];
static double counts[BINS];
static atomic_int calls;

static int add(const hetrun_chunk *chunk, void *context) {
    const int *bin = chunk->input;
    for (int64_t i = 0; i < chunk->items; i++) ((double *)chunk->sums)[bin[i]] += 1;
    calls++;
    // On a fast machine too, the call then costs what the pass would on a slow one.
    usleep(40000);
    return context != NULL;
}

int main(void) {
    for (int i = 0; i < ITEMS; i++) bins[i] = STRIDE * i;
    MPI_Init(NULL, NULL);
    hetrun_runtime *runtime;
    const char *options[] = {"devices=cpu:2", NULL};
    hetrun_sum sum = {.size = sizeof sum, .add = add, .input = bins, .items = ITEMS,
                      .item_bytes = sizeof *bins, .result = counts, .outputs = BINS};
    if (hetrun_open(MPI_COMM_WORLD, options, &runtime) || hetrun_run(runtime, &sum)) return 1;
    for (int j = 0; j < BINS; j++)
        if (counts[j] != (j % STRIDE == 0 && j / STRIDE < ITEMS)) return 2;
    printf("%d\\n", calls);
    hetrun_close(runtime);
    return MPI_Finalize();
}
"""


@pytest.mark.parametrize("items", [2000, 200_000])
def test_a_large_histogram_takes_few_calls(run, build, items):
    (run.folder / "histogram.c").write_text(SOURCE)
    build(f"$MPICC -DITEMS={items} histogram.c $(pkg-config --cflags --libs hetrun) -o histogram")
    assert int(run(program=run.folder / "histogram", ranks=1).stdout) < 300
