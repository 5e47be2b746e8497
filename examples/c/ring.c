// The potential along the axis of a charged ring, from inside an MPI program that has other things
// going on: each half of the world computes its own ring, with its own messages in flight.
//
//     mpicc ring.c $(pkg-config --cflags --libs hetrun) -lm -o ring && mpirun -np 4 ./ring [OPTION]...

#include <hetrun.h>
#include <math.h>
#include <stdio.h>

enum { CHARGES = 100000, POINTS = 300 };
typedef struct { double x, y, charge; } Charge;

static int add(const hetrun_chunk *chunk, void *context) {
    const Charge *charges = chunk->input;
    double *sums = chunk->sums, step = *(const double *)context;
    for (int64_t j = 0; j < chunk->outputs; j++) {
        const double z = (chunk->first_output + j) * step;
        for (const Charge *c = charges; c < charges + chunk->items; c++)
            sums[j] += c->charge / sqrt(c->x * c->x + c->y * c->y + z * z);
    }
    return 0;
}

// The same terms for GPUs. It may be left out.
static const char ON_GPU[] =
    "typedef struct { double x, y, charge; } Item;\n"
    "typedef double State;\n"
    "FUNCTION term_t term(GLOBAL const State *step, GLOBAL const Item *c, i64 i, i64 j) {\n"
    "    return c->charge / sqrt(c->x * c->x + c->y * c->y + (j * *step) * (j * *step));\n"
    "}\n";

static void check(int code) {
    if (code != HETRUN_OK) hetrun_abort(code);
}

int main(int argc, char **argv) {
    int world_rank, rank, size, provided;
    MPI_Comm half;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_split(MPI_COMM_WORLD, world_rank % 2, 0, &half);
    MPI_Comm_rank(half, &rank);
    MPI_Comm_size(half, &size);

    // A receive that would match anything, and a message that nobody has asked for yet.
    int from_left = -1, from_right = -1;
    MPI_Request requests[2];
    MPI_Irecv(&from_left, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &requests[0]);
    MPI_Isend(&world_rank, 1, MPI_INT, world_rank, 0, MPI_COMM_WORLD, &requests[1]);

    static Charge ring[CHARGES];
    double radius = 1 + world_rank % 2, step = 0.1, potential[POINTS];
    for (int i = 0; i < CHARGES && rank == 0; i++)
        ring[i] = (Charge){radius * cos(i), radius * sin(i), 1.0 / CHARGES};

    hetrun_runtime *runtime;
    check(hetrun_open(half, (const char *const *)argv + 1, &runtime));
    hetrun_sum sum = {
        .size = sizeof sum, .add = add, .context = &step, .flags = HETRUN_TILED,
        .input = ring, .items = CHARGES, .item_bytes = sizeof *ring, .place = HETRUN_ON_ROOT,
        .result = potential, .outputs = POINTS,
        .gpu_term = ON_GPU, .state = &step, .state_bytes = sizeof step,
    };
    check(hetrun_run(runtime, &sum));
    hetrun_close(runtime);

    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % size, 7, half);
    MPI_Recv(&from_right, 1, MPI_INT, world_rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Status statuses[2];
    MPI_Waitall(2, requests, statuses);
    int is_right = from_left == (rank + size - 1) % size && statuses[0].MPI_TAG == 7 && from_right == world_rank;
    for (int j = 0; j < POINTS; j++) is_right &= fabs(potential[j] * hypot(radius, j * step) - 1) < 1e-10;
    printf("%s: rank %d has %f at the centre of a ring of radius %g\n", is_right ? "ok" : "WRONG", world_rank,
           potential[0], radius);
    MPI_Comm_free(&half);
    MPI_Finalize();
    return !is_right;
}
