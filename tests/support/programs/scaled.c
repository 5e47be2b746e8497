// The sum of FACTOR * (i + 1) over ITEMS items that take MS milliseconds each. hetrun sees the factor
// only through the kernel's results. Items from FROM on have it, and the others have 1.
//
// Usage: scaled FACTOR FROM ITEMS MS [OPTION]...
// Rank 0 prints the total, the items that it has computed, and the warnings.
#include <mpi.h>

#include <hetrun.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct settings {
    double factor;
    int from, item_ms;
};

static atomic_int computed;

static int add(const hetrun_chunk *chunk, void *context) {
    const struct settings *own = context;
    for (int64_t i = chunk->first_item; i < chunk->first_item + chunk->items; i++) {
        usleep(1000 * own->item_ms);
        *(double *)chunk->sums += (i < own->from ? 1 : own->factor) * (i + 1);
        computed++;
    }
    return 0;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    struct settings own = {atof(argv[1]), atoi(argv[2]), atoi(argv[4])};
    double total = 0;
    hetrun_sum sum = {.size = sizeof sum, .add = add, .context = &own, .result = &total,
                      .outputs = 1, .items = atoi(argv[3])};
    hetrun_runtime *runtime;
    int rank, code = hetrun_open(MPI_COMM_WORLD, (const char **)argv + 5, &runtime);
    if (!code) code = hetrun_run(runtime, &sum);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) {
        printf("%.17g\n%d\n", total, computed);
        for (int i = 0; hetrun_warning(runtime, i); i++) puts(hetrun_warning(runtime, i));
    }
    hetrun_close(runtime);
    MPI_Finalize();
    return code;
}
