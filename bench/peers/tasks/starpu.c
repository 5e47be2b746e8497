// StarPU, with a task for each batch. Usage: starpu BATCH
//
// The tasks have no data handles and so no dependencies, which is StarPU's fastest path. Each worker has its own sum.

#include <starpu.h>
#include <stdlib.h>

#include "work.h"

static int64_t batch;
static struct {
    _Alignas(128) double sum;
} parts[STARPU_NMAXWORKERS];

static void compute(void **buffers, void *argument) {
    (void)buffers;
    int64_t first = (intptr_t)argument;
    parts[starpu_worker_get_id()].sum += work_run(first, first + batch);
}

int main(int argc, char **argv) {
    static struct starpu_codelet codelet = {.cpu_funcs = {compute}};
    if (argc != 2 || starpu_init(NULL) != 0) return 1;
    batch = atoll(argv[1]);
    for (int64_t first = 0; first < work_items(); first += batch) {
        struct starpu_task *task = starpu_task_create();
        task->cl = &codelet;
        task->cl_arg = (void *)(intptr_t)first;
        if (starpu_task_submit(task) != 0) return 1;
    }
    starpu_task_wait_for_all();
    double sum = 0;
    for (int worker = 0; worker < STARPU_NMAXWORKERS; worker++) sum += parts[worker].sum;
    work_answer(sum);
    starpu_shutdown();
}
