// Times one library call on 56 items that sleep for 1 ms and 8 that sleep for 1 s. The argument is the
// number of the first long item. Prints the seconds.

#include <hetrun.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { ITEMS = 64, LONG_ITEMS = 8 };

static int add(const hetrun_chunk *chunk, void *context) {
    const int *microseconds = chunk->input;
    for (int64_t i = 0; i < chunk->items; i++) {
        usleep(microseconds[i]);
        *(double *)chunk->sums += microseconds[i];
    }
    return context != NULL;
}

int main(int count, char **words) {
    int rank, items[ITEMS], first = count > 1 ? atoi(words[1]) : 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < ITEMS; i++) items[i] = i >= first && i < first + LONG_ITEMS ? 1000000 : 1000;
    hetrun_runtime *runtime;
    const char *options[] = {"devices=cpu:1,cpu:1,cpu:1,cpu:1", NULL};
    if (hetrun_open(MPI_COMM_WORLD, options, &runtime)) MPI_Abort(MPI_COMM_WORLD, 1);
    double result, started = MPI_Wtime();
    hetrun_sum sum = {.size = sizeof sum, .add = add, .input = items, .items = ITEMS,
                      .item_bytes = sizeof *items, .result = &result, .outputs = 1};
    if (hetrun_run(runtime, &sum) || result != 8056000) MPI_Abort(MPI_COMM_WORLD, 2);
    if (rank == 0) printf("%f\n", MPI_Wtime() - started);
    hetrun_close(runtime);
    return MPI_Finalize();
}
