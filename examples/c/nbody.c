// A cluster of stars under its own gravity. Each rank moves its own stars, and hetrun computes the
// accelerations from one term, on every CPU core and GPU. Writes the final stars to stars.bin.
//
//     mpicc nbody.c $(pkg-config --cflags --libs hetrun) -lm -o nbody
//     mpirun -np 4 ./nbody STARS STEPS [OPTION]...

#include <hetrun.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct { double position[3], mass; } Star;

// One component of the pull of a star on another. The softening also makes a star's own pull zero.
static const char PULL[] =
    "real term(const real *item, const real *target) {\n"
    "    real x = item[0] - target[0], y = item[1] - target[1], z = item[2] - target[2];\n"
    "    real square = x * x + y * y + z * z + SOFT * SOFT;\n"
    "    return item[3] * (item[AXIS] - target[AXIS]) / (square * sqrt(square));\n"
    "}\n";

static void check(int code) {
    if (code != HETRUN_OK) hetrun_abort(code);
}

int main(int argc, char **argv) {
    if (argc < 3) return fputs("usage: nbody STARS STEPS [OPTION]...\n", stderr), 2;
    const int total = atoi(argv[1]), steps = atoi(argv[2]);
    const double dt = 1e-3;
    int rank, size, provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    const int first = (long)total * rank / size, own = (long)total * (rank + 1) / size - first;
    Star *stars = calloc(total, sizeof *stars);
    double(*velocity)[3] = calloc(total, sizeof *velocity), *pull = calloc(total, sizeof *pull);
    for (int i = 0; i < own; i++) {
        const long n = first + i;
        stars[i] = (Star){{n * 37 % 101 / 100.0, n * 53 % 103 / 100.0, n * 71 % 107 / 100.0}, 1.0 / total};
    }

    hetrun_runtime *runtime;
    hetrun_array *array;
    check(hetrun_open(MPI_COMM_WORLD, (const char *const *)argv + 3, &runtime));
    check(hetrun_register(stars, own, sizeof *stars, HETRUN_SPREAD, &array));
    for (int step = 0; step < steps; step++) {
        // The stars travel once for the three sums.
        for (int axis = 0; axis < 3; axis++) {
            const char *parameters[] = {"SOFT=0.05", (const char *[]){"AXIS=0", "AXIS=1", "AXIS=2"}[axis], NULL};
            hetrun_sum sum = {
                .size = sizeof sum, .source = PULL, .parameters = parameters,
                .input_array = array, .target_array = array, .result = pull, .outputs = total,
                .bound = 400,  // The total mass over SOFT squared, for the option reproducible.
            };
            check(hetrun_run(runtime, &sum));
            for (int i = 0; i < own; i++) velocity[i][axis] += dt * pull[first + i];
        }
        for (int i = 0; i < own; i++)
            for (int axis = 0; axis < 3; axis++) stars[i].position[axis] += dt * velocity[i][axis];
        hetrun_mark_changed(array);
    }
    for (int i = 0; rank == 0 && hetrun_warning(runtime, i); i++) printf("warning: %s\n", hetrun_warning(runtime, i));
    hetrun_unregister(array);
    hetrun_close(runtime);

    // Each pull has its opposite, so the stars must still have no momentum between them.
    double momentum = 0;
    for (int i = 0; i < own; i++) momentum += stars[i].mass * (velocity[i][0] + velocity[i][1] + velocity[i][2]);
    MPI_Allreduce(MPI_IN_PLACE, &momentum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    int is_right = fabs(momentum) < 1e-10;
    if (rank == 0) printf("%s: the momentum is %.1e\n", is_right ? "ok" : "WRONG", momentum);
    for (int writer = 0; writer < size; writer++, MPI_Barrier(MPI_COMM_WORLD)) {
        if (writer != rank) continue;
        FILE *file = fopen("stars.bin", rank == 0 ? "wb" : "ab");
        is_right &= file && fwrite(stars, sizeof *stars, own, file) == (size_t)own && fclose(file) == 0;
    }
    MPI_Finalize();
    return !is_right;
}
