// Calls hetrun_abort without MPI, while stderr's pipe is full and a thread waits for input.
#define _GNU_SOURCE
#include <fcntl.h>
#include <hetrun.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *read_for_ever(void *stream) {
    fgetc(stream);
    return NULL;
}

int main(void) {
    int ends[2];
    pthread_t thread;
    if (pipe(ends)) return 1;
    FILE *stream = fdopen(ends[0], "r");
    pthread_create(&thread, NULL, read_for_ever, stream);
    while (ftrylockfile(stream) == 0) {
        funlockfile(stream);
        usleep(1000);
    }
    for (int room = fcntl(2, F_GETPIPE_SZ); room > 0; room--) fputc('x', stderr);
    printf("buffered");
    int code = hetrun_run(NULL, NULL);
    close(creat("full", 0600));
    hetrun_abort(code);
}
