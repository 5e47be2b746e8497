// What the C peers share: arguments, the PQR reader, MPI and the .npy writer.
//
//     PEER IN.pqr OUT.npy X Y Z SPACING N
//
// maps N^3 points. Under mpirun each rank takes a range of planes, so nothing is summed between
// ranks. Alone, MPI is not started. Like hetrun, a peer syncs its output before it exits.

#include <math.h>
#include <mpi.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define KT_PER_E 560.459322f

// Positions are relative to the grid's origin.
typedef struct {
    int count;
    float *x, *y, *z, *q;
} Atoms;

// Fills planes first..end of the map into `out`, which starts at plane `first` and is zero.
static void map_planes(Atoms atoms, float spacing, int n, int first, int end, float *out);

static Atoms read_atoms(const char *path, const double origin[3]) {
    enum { ATOMS_MAX = 1 << 22 };
    float *all = malloc(4 * sizeof(float) * ATOMS_MAX);
    Atoms atoms = {0, all, all + ATOMS_MAX, all + 2 * ATOMS_MAX, all + 3 * ATOMS_MAX};
    FILE *file = fopen(path, "r");
    if (!file) perror(path), exit(2);
    for (char line[256]; fgets(line, sizeof line, file) && atoms.count < ATOMS_MAX;) {
        if (strncmp(line, "ATOM", 4) && strncmp(line, "HETATM", 6)) continue;
        char *at = strchr(line, '.');
        while (at[-1] != ' ') at--;
        atoms.x[atoms.count] = strtod(at, &at) - origin[0];
        atoms.y[atoms.count] = strtod(at, &at) - origin[1];
        atoms.z[atoms.count] = strtod(at, &at) - origin[2];
        atoms.q[atoms.count++] = strtod(at, &at);
    }
    fclose(file);
    return atoms;
}

static void write_npy(const char *path, const float *map, size_t n) {
    char header[128] = "\x93NUMPY\x01\x00\x76\x00", fields[118];
    snprintf(fields, sizeof fields, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu, %zu)}", n, n, n);
    memset(header + 10, ' ', 117);
    memcpy(header + 10, fields, strlen(fields));
    header[127] = '\n';
    FILE *file = fopen(path, "wb");
    if (!file || !fwrite(header, sizeof header, 1, file) || !fwrite(map, 4 * n * n * n, 1, file) ||
        fflush(file) || fdatasync(fileno(file)))
        perror(path), exit(1);
}

int main(int argc, char **argv) {
    if (argc != 8) return fprintf(stderr, "usage: %s IN.pqr OUT.npy X Y Z SPACING N\n", argv[0]), 2;
    int rank = 0, size = 1, provided, n = atoi(argv[7]);
    if (getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMI_SIZE")) {
        MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
    }
    const double origin[3] = {atof(argv[3]), atof(argv[4]), atof(argv[5])};
    Atoms atoms = read_atoms(argv[1], origin);
    size_t plane = (size_t)n * n, bytes = n * plane * sizeof(float);
    float *map = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(map, bytes, MADV_HUGEPAGE);

    double started = omp_get_wtime();
    map_planes(atoms, atof(argv[6]), n, n * rank / size, n * (rank + 1) / size, map);
    if (size > 1) {
        int counts[size], starts[size];
        for (int r = 0; r < size; r++) {
            starts[r] = n * r / size * plane;
            counts[r] = n * (r + 1) / size * plane - starts[r];
        }
        MPI_Gatherv(rank ? map : MPI_IN_PLACE, counts[rank], MPI_FLOAT, map, counts, starts, MPI_FLOAT, 0, MPI_COMM_WORLD);
    }
    if (rank == 0) {
        printf("{\"compute_s\": %f}\n", omp_get_wtime() - started);
        write_npy(argv[2], map, n);
    }
    MPI_Initialized(&provided);
    return provided ? MPI_Finalize() : 0;
}
