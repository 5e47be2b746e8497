// Times repeated library calls on sums from source. Prints JSON: the median microseconds of each.

#include <hetrun.h>
#include <stdio.h>
#include <stdlib.h>

enum { OUTPUTS = 8, TINY = 100, LARGE = 1 << 24, CALLS_MAX = 2000 };

static hetrun_runtime *runtime;

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

// Every item is 1, so that the first output counts the items of all ranks.
static double median_us(hetrun_sum sum, double items, int calls) {
    static double times[CALLS_MAX];
    double result[OUTPUTS];
    sum.size = sizeof sum, sum.result = result, sum.outputs = OUTPUTS;
    sum.source = "real term(const real *item, long j) { return sqrt(item[0] + j); }";
    for (int call = 0; call < calls; call++) {
        const double started = MPI_Wtime();
        if (hetrun_run(runtime, &sum) || result[0] != items) MPI_Abort(MPI_COMM_WORLD, 1);
        times[call] = MPI_Wtime() - started;
    }
    qsort(times, calls, sizeof *times, by_value);
    return 1e6 * times[calls / 2];
}

int main(void) {
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    double *ones = malloc(LARGE * sizeof *ones), all = (double)LARGE * size;
    for (int i = 0; i < LARGE; i++) ones[i] = 1;
    if (hetrun_open(MPI_COMM_WORLD, (const char *[]){"devices=cpu", NULL}, &runtime)) MPI_Abort(MPI_COMM_WORLD, 1);

    const hetrun_sum tiny = {.input = ones, .items = TINY, .item_bytes = sizeof *ones};
    const double first = median_us(tiny, TINY, 1), alone = median_us(tiny, TINY, CALLS_MAX);
    const hetrun_sum large = {.input = ones, .items = LARGE, .item_bytes = sizeof *ones, .place = HETRUN_SPREAD};
    const double sent = median_us(large, all, 3);
    hetrun_array *array;
    hetrun_register(ones, LARGE, sizeof *ones, HETRUN_SPREAD, &array);
    const double registered = median_us((hetrun_sum){.input_array = array}, all, 3);
    const double beside = median_us(tiny, TINY, CALLS_MAX);
    if (rank == 0)
        printf("{\"first\": %f, \"tiny\": %f, \"beside\": %f, \"sent\": %f, \"registered\": %f, \"bytes\": %.0f}\n",
               first, alone, beside, sent, registered, all * sizeof *ones);
    hetrun_unregister(array);
    hetrun_close(runtime);
    return MPI_Finalize();
}
