// The work that every contender is given, as one shared library, so that all run the same machine code.
// bench/board.py describes the job in a file that WORK_BOARD names, and reads the outcome from it.

#include <stdint.h>

int64_t work_items(void);

// Computes the items from `first` up to `end`, or up to the job's end, and returns the sum of their values.
double work_run(int64_t first, int64_t end);

// Hands in the job's sum, which stops the clock.
void work_answer(double sum);
