// The usual way to chase a start-up race, which the benchmark compares regtest with:
//   barrier THREADS LIBRARY EXPECTED SYMBOL...
// All threads meet at a barrier before each call. EXPECTED is an integer, or "any".
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST = 64 };
static int (*calls[MOST])(int);
static int call_count, expected, any;
static pthread_barrier_t barrier;
static atomic_int failed;

static void *race(void *unused) {
    for (int i = 0; i < call_count; i++) {
        pthread_barrier_wait(&barrier);
        if (calls[i](0) != expected && !any) failed = 1;
    }
    return unused;
}

int main(int argc, char **argv) {
    int count = argc > 4 ? atoi(argv[1]) : 0;
    if (count < 1 || count > MOST || argc - 4 > MOST) return fputs("usage: barrier THREADS LIBRARY EXPECTED SYMBOL...\n", stderr), 2;
    void *library = dlopen(argv[2], RTLD_LAZY);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 2;
    any = !strcmp(argv[3], "any");
    expected = atoi(argv[3]);
    for (int i = 4; i < argc; i++)
        if (!(calls[call_count++] = dlsym(library, argv[i]))) return fprintf(stderr, "%s\n", dlerror()), 2;

    alarm(5); // a hang is a failure too
    pthread_t threads[MOST];
    pthread_barrier_init(&barrier, NULL, count);
    for (int i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, race, NULL)) return 2;
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    return failed;
}
