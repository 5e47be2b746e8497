// Values, reductions, run-time values and cut-offs across the C interface, beside plain loops.

#include <hetrun.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define SQUARE                                                                      \
    "real square(const real *a, const real *b) {"                                   \
    "    return (a[0] - b[0]) * (a[0] - b[0]) + (a[1] - b[1]) * (a[1] - b[1]);"     \
    "}"
#define TERM(body) SQUARE "real term(const real *a, const real *b) {" body "}"
#define OUT(body) SQUARE "void term(const real *a, const real *b, real *out) {" body "}"

enum { ITEMS = 90, TARGETS = 11, KEPT = 4, ROOM = TARGETS * KEPT + 1, UNTOUCHED = -77 };

// Each row is x, y and a weight, in multiples of 1/16: squares are exact, and some tie.
static double items[ITEMS][3], targets[TARGETS][2], result[ROOM];
static int64_t indices[ROOM];
static hetrun_runtime *runtime;
static int rank, ranks;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: wrong %s; the last error is '%s'\n", rank, what, hetrun_error_message());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void require_near(double found, double wanted, const char *what) {
    require(found == wanted || fabs(found - wanted) < 1e-11, what);
}

// The sum must write so many numbers, and no more.
static void run(const hetrun_sum *sum, int numbers) {
    for (int n = 0; n < ROOM; n++) result[n] = indices[n] = UNTOUCHED;
    require(hetrun_run(runtime, sum) == HETRUN_OK, sum->source);
    for (int n = numbers; n < ROOM; n++) require(result[n] == UNTOUCHED && indices[n] == UNTOUCHED, "end");
}

static double square(int i, int t) {
    return pow(items[i][0] - targets[t][0], 2) + pow(items[i][1] - targets[t][1], 2);
}

static hetrun_sum pairs(const char *source) {
    const int first = ITEMS * rank / ranks, end = ITEMS * (rank + 1) / ranks;
    return (hetrun_sum){
        .size = sizeof(hetrun_sum), .source = source, .result = result, .outputs = TARGETS,
        .input = items[first], .items = end - first, .item_bytes = sizeof *items, .place = HETRUN_SPREAD,
        .targets = targets, .target_count = TARGETS, .target_bytes = sizeof *targets,
    };
}

static void values_settings_and_arrays(void) {
    double table[TARGETS][2], list[ITEMS];
    for (int t = 0; t < TARGETS; t++) table[t][0] = t + 1, table[t][1] = 0.5 - t;
    for (int i = 0; i < ITEMS; i++) list[i] = i % 7;
    hetrun_setting settings[] = {{"SCALE", 0}, {"SHIFT", 0.25}, {0}};
    hetrun_sum sum = pairs(OUT("for (int c = 0; c < 2; c++)"
                               "    out[c] = SCALE * W(TARGET_INDEX, c) * (a[c] - b[c]) + SHIFT * V(ITEM_INDEX);"));
    sum.values = 2, sum.settings = settings;
    sum.arrays = (const hetrun_lookup[]){{"W", table, TARGETS, 2}, {.name = "V", .values = list, .rows = ITEMS}, {0}};
    for (settings[0].value = 1; settings[0].value < 3; settings[0].value += 1.5) {
        run(&sum, 2 * TARGETS);
        for (int t = 0; t < TARGETS; t++)
            for (int c = 0; c < 2; c++) {
                double wanted = 0;
                for (int i = 0; i < ITEMS; i++)
                    wanted += settings[0].value * table[t][c] * (items[i][c] - targets[t][c]) + 0.25 * list[i];
                require_near(result[2 * t + c], wanted, "values");
            }
    }
}

// The `kept` best squares under a cut-off, which leaves some targets too few. `sign` is -1 for the largest.
static void best(int reduction, int sign, int kept, int flags) {
    hetrun_sum sum = pairs(TERM("return square(a, b);"));
    sum.reduction = reduction, sum.kept = kept > 1 ? kept : 0, sum.indices = indices, sum.flags = flags;
    sum.cutoff = 1, sum.dimensions = 2;
    if (flags & HETRUN_TO_ROOT && rank > 0) {
        sum.result = NULL;
        run(&sum, 0);
        return;
    }
    run(&sum, TARGETS * kept);
    int missing = 0;
    for (int t = 0; t < TARGETS; t++) {
        int is_taken[ITEMS] = {0};
        for (int n = t * kept; n < (t + 1) * kept; n++) {
            int row = -1;
            for (int i = 0; i < ITEMS; i++)
                if (!is_taken[i] && square(i, t) < 1 && (row < 0 || sign * square(i, t) < sign * square(row, t))) row = i;
            if (row < 0) missing++; else is_taken[row] = 1;
            require(result[n] == (row < 0 ? sign * INFINITY : square(row, t)), "best term");
            require(indices[n] == row + (flags & HETRUN_INDICES_FROM_1 ? 1 : 0), "index");
        }
    }
    require(0 < missing && missing < TARGETS * kept / 2, "number of places without an item");
}

static void exponentials(void) {
    double weights[TARGETS] = {0}, moments[TARGETS][2] = {{0}};
    for (int t = 0; t < TARGETS; t++)
        for (int i = 0; i < ITEMS; i++) {
            const double weight = exp(-square(i, t));
            weights[t] += weight, moments[t][0] += weight * items[i][0], moments[t][1] += weight * items[i][2];
        }
    hetrun_sum sum = pairs(TERM("return 1000 - square(a, b);"));
    sum.reduction = HETRUN_LOGSUMEXP;
    run(&sum, TARGETS);
    for (int t = 0; t < TARGETS; t++) require_near(result[t], 1000 + log(weights[t]), "log-sum-exp");
    sum = pairs(OUT("out[0] = -square(a, b), out[1] = a[0], out[2] = a[2];"));
    sum.reduction = HETRUN_SOFTMAX, sum.values = 3;
    require(hetrun_columns(sum.reduction, sum.values, sum.kept) == 2, "columns");
    run(&sum, 2 * TARGETS);
    for (int n = 0; n < 2 * TARGETS; n++) require_near(result[n], moments[n / 2][n % 2] / weights[n / 2], "softmax");
}

// Two periods make two dimensions, and the second axis is open.
static void periods(void) {
    hetrun_sum sum = pairs(TERM("return a[2] * square(a, b);"));
    sum.cutoff = 2, sum.periods = (const double[]){5, INFINITY}, sum.period_count = 2;
    run(&sum, TARGETS);
    for (int t = 0; t < TARGETS; t++) {
        double wanted = 0;
        for (int i = 0; i < ITEMS; i++) {
            const double image = pow(remainder(items[i][0] - targets[t][0], 5), 2) + pow(items[i][1] - targets[t][1], 2);
            if (image < 4) wanted += items[i][2] * image;
        }
        require_near(result[t], wanted, "periodic sum");
    }
}

static int add(const hetrun_chunk *chunk, void *context) { return !chunk && context; }

// Ranks from `first` on make the mistake. All must get an error with this cause, and no result.
#define REFUSED_FROM(first, mistake, cause)                                      \
    do {                                                                         \
        hetrun_sum sum = good;                                                   \
        if (rank >= (first)) mistake;                                            \
        result[0] = UNTOUCHED;                                                   \
        require(hetrun_run(runtime, &sum) == HETRUN_BAD_INPUT, #mistake);        \
        require(strstr(hetrun_error_message(), cause) != NULL, cause);           \
        require(result[0] == UNTOUCHED, "result after an error");                \
    } while (0)
#define ONE_REFUSED(mistake, cause) REFUSED_FROM(ranks - 1, mistake, cause)
#define ALL_REFUSED(mistake, cause) REFUSED_FROM(0, mistake, cause)

static void mistakes(void) {
    hetrun_sum good = pairs(TERM("return S * square(a, b);"));
    good.settings = (const hetrun_setting[]){{"S", 2}, {0}};
    const hetrun_setting other[] = {{"S", 3}, {0}}, not_text[] = {{"\xff", 3}, {0}};
    const hetrun_lookup arrays[][2] = {{{"W", NULL, 3, 1}}, {{"W", items, 3, -1}}, {{"W", (char *)items + 1, 3, 1}}};
    const double period = 3;
    ONE_REFUSED(sum.values = -1, "values cannot be -1");
    ONE_REFUSED(sum.values = INT64_MAX, "result has a bad size");
    ONE_REFUSED((sum.values = 1024, sum.outputs = 1L << 40), "result has a bad size");
    ONE_REFUSED(sum.reduction = HETRUN_SMALLEST, "need the sum's kept");
    ONE_REFUSED(sum.kept = 2, "no other reduction takes it");
    ONE_REFUSED((sum.reduction = HETRUN_LARGEST, sum.kept = -2), "kept cannot be -2");
    ONE_REFUSED(sum.reduction = 7, "no reduction 7");
    ONE_REFUSED(sum.dimensions = -3, "dimensions cannot be -3");
    ONE_REFUSED(sum.settings = not_text, "UTF-8");
    ONE_REFUSED(sum.arrays = arrays[0], "array W is a null pointer");
    ONE_REFUSED(sum.arrays = arrays[1], "array W has a bad size");
    ONE_REFUSED(sum.arrays = arrays[2], "array W is not aligned");
    ONE_REFUSED(sum.periods = &period, "period_count is 0");
    ONE_REFUSED(sum.period_count = 1, "periods is a null pointer");
    ALL_REFUSED(sum.indices = indices, "keeps some terms");
    ALL_REFUSED(sum.reduction = HETRUN_SOFTMAX, "2 or more");
    ALL_REFUSED((sum.reduction = HETRUN_SMALLEST, sum.kept = 1L << 33), "from 1 to 1024");
    ALL_REFUSED((sum.cutoff = -1, sum.dimensions = 2), "length above 0");
    ALL_REFUSED((sum.cutoff = 2, sum.dimensions = 2, sum.periods = &period, sum.period_count = 1), "half the period");
    if (ranks > 1) {
        ONE_REFUSED(sum.settings = other, "values of the settings");
        good.reduction = HETRUN_MIN;
        ONE_REFUSED(sum.indices = indices, "indices");
    }
    good = (hetrun_sum){.size = sizeof good, .add = add, .items = 1, .result = result, .outputs = 1};
    ONE_REFUSED(sum.values = 2, "need a sum from source");
    ONE_REFUSED(sum.indices = indices, "need a sum from source");
    ONE_REFUSED(sum.cutoff = 1, "need a sum from source");
    ONE_REFUSED(sum.reduction = HETRUN_LOGSUMEXP, "only a sum from source");
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 0; i < ITEMS; i++)
        items[i][0] = i * 37 % 80 / 16.0, items[i][1] = i * i % 64 / 16.0, items[i][2] = i % 5 + 1;
    for (int t = 0; t < TARGETS; t++) targets[t][0] = t * 0.625, targets[t][1] = t * 3 % 4;
    require(hetrun_open(MPI_COMM_WORLD, (const char *[]){"devices=cpu", NULL}, &runtime) == HETRUN_OK, "opening");
    mistakes();
    values_settings_and_arrays();
    best(HETRUN_SMALLEST, 1, KEPT, 0);
    best(HETRUN_SMALLEST, 1, KEPT, HETRUN_TO_ROOT | HETRUN_INDICES_FROM_1);
    best(HETRUN_LARGEST, -1, KEPT, 0);
    best(HETRUN_MIN, 1, 1, 0);
    exponentials();
    periods();
    hetrun_close(runtime);
    puts("ok");
    return MPI_Finalize();
}
