// The monitor comes 30 ms after the main thread, so no loop ever sees this crash. A slow disk would.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static volatile int ready;
static _Atomic int *volatile launches;

static void launch(void) {
    if (!ready) {
        pthread_mutex_lock(&starting);
        ready = 1;
        if (!launches) launches = calloc(1, sizeof *launches);
        pthread_mutex_unlock(&starting);
    }
    ++*launches;
}

static void *monitor(void *unused) {
    usleep(30000);
    launch();
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, 0, monitor, 0);
    launch();
    return pthread_join(thread, 0);
}
