// hetrun: one sum on every CPU core and GPU of an MPI job. See c-and-fortran.md in the manual.
// Generated from runtime/capi/src by `HETRUN_WRITE_HEADER=1 cargo test -p hetrun-capi`.

#ifndef HETRUN_H
#define HETRUN_H

#include <mpi.h>
#include <stddef.h>
#include <stdint.h>

// A place: every rank passes all the rows.
#define HETRUN_EVERYWHERE 0

// A place: rank 0 passes all the rows, and the others none.
#define HETRUN_ON_ROOT 1

// A place: each rank passes its own. They are numbered in the order of the ranks.
#define HETRUN_SPREAD 2

// `hetrun_sum.reduction`: the terms are added.
#define HETRUN_SUM 0

// `hetrun_sum.reduction`: the least is kept.
#define HETRUN_MIN 1

// `hetrun_sum.reduction`: the greatest is kept.
#define HETRUN_MAX 2

// `hetrun_sum.reduction`: the `kept` least, the least first. This and the following need a `source`.
#define HETRUN_SMALLEST 3

// `hetrun_sum.reduction`: the `kept` greatest, the greatest first.
#define HETRUN_LARGEST 4

// `hetrun_sum.reduction`: the logarithm of the sum of the terms' exponentials.
#define HETRUN_LOGSUMEXP 5

// `hetrun_sum.reduction`: the mean of the values after `out[0]`, weighted by `exp(out[0])`.
#define HETRUN_SOFTMAX 6

// The call succeeded.
#define HETRUN_OK 0

// The sum could not be computed: an item kept failing, say.
#define HETRUN_FAILED 1

// An argument or an option is bad, on this rank or another.
#define HETRUN_BAD_INPUT 2

// The walltime is near. The work is in a checkpoint, and the same call continues it.
#define HETRUN_STOPPED 75

// `hetrun_sum.type`: `double`.
#define HETRUN_F64 0

// `hetrun_sum.type`: `float`. Sums are kept in `double`.
#define HETRUN_F32 1

// `hetrun_sum.type`: `int64_t`.
#define HETRUN_I64 2

// `hetrun_sum.type`: `uint64_t`.
#define HETRUN_U64 3

// `hetrun_sum.flags`: only rank 0 gets the result.
#define HETRUN_TO_ROOT 1

// `hetrun_sum.flags`: `add` can compute any range of the outputs, so threads may divide them.
#define HETRUN_TILED 2

// `hetrun_sum.flags`: the source uses the C library's scalar math functions, as under `--strict-math`.
#define HETRUN_STRICT_MATH 4

// `hetrun_sum.flags`: the source's operations may be reordered and approximated, as under `--fast-math`.
#define HETRUN_FAST_MATH 8

// `hetrun_sum.flags`: `indices` counts from 1, and has 0 for no item.
#define HETRUN_INDICES_FROM_1 16

// A registered array: the ranks keep their copies of it until some rank marks it as changed.
typedef struct hetrun_array hetrun_array;

// The devices of a communicator's ranks, with their threads, compiled kernels and measured rates.
typedef struct hetrun_runtime hetrun_runtime;

// Some items, and the place for their terms. Later releases may add fields at the end.
typedef struct hetrun_chunk {
  // The values of the first of these items, and after them those of the others.
  const void *input;
  // The number of the first, among the items of all ranks.
  int64_t first_item;
  // How many items there are.
  int64_t items;
  // One for each of these outputs, to add the terms to. Each starts at zero, or for a minimum
  // or maximum at the value that any term beats.
  void *sums;
  // The number of the output in `sums[0]`: 0 without `HETRUN_TILED`.
  int64_t first_output;
  // How many outputs there are: all without `HETRUN_TILED`.
  int64_t outputs;
  // These items' own outputs, which start at zero.
  void *item_outputs;
  // The sum's `state`.
  const void *state;
} hetrun_chunk;

// Adds the terms of a chunk's items to its sums. Returns 0, or else the items are tried again.
//
// It is called from many threads at once, for any items, in any order, and for some items more
// than once. It must have no effect but on its chunk, and must not call MPI or throw.
typedef int (*hetrun_add)(const struct hetrun_chunk *chunk, void *context);

// A `real` that the source knows by name, as under `--set`. A new value compiles nothing.
typedef struct hetrun_setting {
  // Null ends a list.
  const char *name;
  // Any number but NaN.
  double value;
} hetrun_setting;

// An array that the source reads as `NAME(i)`, or as `NAME(i, j)` for row `i` and column `j`.
// Every rank passes the same.
typedef struct hetrun_lookup {
  // Null ends a list.
  const char *name;
  // Of the sum's type, row after row.
  const void *values;
  // How many rows there are.
  int64_t rows;
  // The values in each. 0 stands for 1.
  int64_t columns;
} hetrun_lookup;

// One reduction. Zero is the default of every field, so clear it all and set `size`.
// Later releases may add fields at the end.
typedef struct hetrun_sum {
  // `sizeof(hetrun_sum)`.
  size_t size;
  // Computes the terms, unless the sum has a `source`.
  hetrun_add add;
  // Passed to `add`.
  void *context;
  // This rank's items.
  const void *input;
  // How many they are.
  int64_t items;
  // The size of each. With 0 they are just numbers, and `add` finds their data itself.
  int64_t item_bytes;
  // Where the outputs go, one after another. Each has `hetrun_columns` numbers: by default, one.
  void *result;
  // How many they are.
  int64_t outputs;
  // Where the outputs of this rank's items go.
  void *item_results;
  // How many each item has.
  int64_t item_outputs;
  // What the terms depend on besides the items. A checkpoint is used only for the same.
  const void *state;
  // Its size.
  int64_t state_bytes;
  // The same sum for GPUs, as source that defines `term`.
  const char *gpu_term;
  // Or as source that defines `scatter`.
  const char *gpu_scatter;
  // Tells this sum from others, in checkpoints.
  const char *name;
  // From 1: ties a checkpoint to this time step, and not to the number of the call.
  int64_t step;
  // For the option `reproducible`: the most that the sizes of one output's terms add up to.
  double bound;
  // The type of the outputs, and of `real` in a source.
  int32_t type;
  // What becomes of their terms.
  int32_t reduction;
  // Which ranks hold the items.
  int32_t place;
  // Any of the flags above, joined by `|`.
  int32_t flags;
  // In place of `add`: the term as C source, in the language of `hetrun kernel`.
  const char *source;
  // Constants for the source: null, or a list such as `{"SOFT=0.01", NULL}`.
  const char *const *parameters;
  // In place of `input`, `items`, `item_bytes` and `place`: a registered array.
  const struct hetrun_array *input_array;
  // This rank's rows that the source gets as `target`.
  const void *targets;
  // How many they are.
  int64_t target_count;
  // The size of each. With 0 the sum has no targets.
  int64_t target_bytes;
  // In place of those three and `target_place`: a registered array.
  const struct hetrun_array *target_array;
  // Null, or where a `scatter` from source puts the number of its calls of `add` that missed the outputs.
  int64_t *outside;
  // Which ranks hold the targets.
  int64_t target_place;
  // With 1 or more, the source's `term` is `void` and puts so many values into `out`.
  int64_t values;
  // How many terms `HETRUN_SMALLEST` or `HETRUN_LARGEST` keeps for each output.
  int64_t kept;
  // Null, or where the item behind each number of `result` goes: from 0, or -1 for none. With
  // `HETRUN_TO_ROOT` the other ranks set it too, but nothing is written there.
  int64_t *indices;
  // Run-time values for the source: null, or a list such as `{{"SOFT", 0.01}, {0}}`.
  const struct hetrun_setting *settings;
  // Arrays for the source: null, or a list such as `{{"W", weights, rows, columns}, {0}}`.
  const struct hetrun_lookup *arrays;
  // Unless it is 0, only pairs of an item and a target that are nearer than this count.
  double cutoff;
  // The source gets each item's position as its image that is nearest to the target. This has one
  // period for all axes, or one for each; that of an open axis is `INFINITY`.
  const double *periods;
  // How many they are.
  int64_t period_count;
  // A position is the first so many columns of a row. With 0: as many as there are periods if
  // there are several, and otherwise 3.
  int64_t dimensions;
} hetrun_sum;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens the devices of all ranks of `communicator`. All of them call this, and the other functions
// that take a runtime, together and on the thread that started MPI.
//
// `options` is null, or a list such as `{"devices=cpu", "checkpoint=saved", NULL}`. If MPI has not
// been started, pass `MPI_COMM_WORLD`: hetrun then starts it, and finalises it at exit.
//
// # Safety
//
// Each pointer is null or valid.
int hetrun_open(MPI_Comm communicator, const char *const *options, struct hetrun_runtime **runtime);

// As `hetrun_open`, with Fortran's handle of the communicator, or null for the world.
//
// # Safety
//
// Each pointer is null or valid.
int hetrun_open_fortran(const int *communicator,
                        const char *const *options,
                        struct hetrun_runtime **runtime);

// Computes `sum`. All ranks get the same code, and the runtime stays usable after an error.
// The results are written only on success.
//
// # Safety
//
// Each pointer, here and in `sum`, is null or valid.
int hetrun_run(struct hetrun_runtime *runtime, const struct hetrun_sum *sum);

// For the Fortran module, in place of `hetrun_run` on a rank whose sum is wrong for this `cause`.
//
// # Safety
//
// Each pointer is null or valid.
int hetrun_refuse_fortran(struct hetrun_runtime *runtime, const char *cause);

// Ends the runtime's threads and worker processes, and frees it. Call it before `MPI_Finalize`.
// Null is passed over.
//
// # Safety
//
// `runtime` is null, or open.
void hetrun_close(struct hetrun_runtime *runtime);

// The warning with this `index`, from 0, or null after the last: a GPU that was left out, say.
// hetrun prints none of them. It is valid until the runtime is closed. Any rank may call this alone.
//
// # Safety
//
// `runtime` is null, or open.
const char *hetrun_warning(struct hetrun_runtime *runtime,
                           int index);

// Prints the message of this thread's latest error, and ends all ranks of the job with the exit
// status `code`. Any rank may call this alone, on the thread that started MPI. It does not return.
//
// Unlike `MPI_Abort`, it first waits up to 5 s for `mpirun` to read what this rank has printed.
void hetrun_abort(int code);

// Registers this rank's `rows` of `row_bytes` each, which lie at `values` and have this `place`.
//
// A sum then names the array in place of a pointer, and copies it only if it is new or has been
// marked. Every rank registers one, also a rank with no rows. This call itself involves no other rank,
// and reads nothing: mistakes in the sizes show in `hetrun_run`, on all ranks.
//
// # Safety
//
// `array` is null or valid. `values` stays valid for as long as sums use the array.
int hetrun_register(const void *values,
                    int64_t rows,
                    int64_t row_bytes,
                    int32_t place,
                    struct hetrun_array **array);

// Call this after a change to the array's values, on the ranks that changed them. Without it, later
// sums may still see the old values. Null is passed over.
//
// # Safety
//
// `array` is null, or registered.
void hetrun_mark_changed(struct hetrun_array *array);

// Frees this rank's copy of the array, and `array` itself. Null is passed over.
//
// # Safety
//
// `array` is null, or registered.
void hetrun_unregister(struct hetrun_array *array);

// How many numbers each output has in the `result` of a sum with these fields: `values`, one fewer
// under `HETRUN_SOFTMAX`, or `kept`. It is 1 at least, also for fields that `hetrun_run` refuses.
int64_t hetrun_columns(int32_t reduction, int64_t values, int64_t kept);

// The message of this thread's latest error, which is valid until its next one. Never null.
const char *hetrun_error_message(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* HETRUN_H */
