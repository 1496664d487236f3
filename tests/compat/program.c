// The program of the replay files beside it. Its argument says which fault it has.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile int ready, value, also_ready, other_value;
static int *volatile table;

static void *reads_table(void *unused) {
    usleep(20000);
    if (ready) *table = 1;
    return unused;
}

static void *reads_value(void *unused) {
    usleep(20000);
    return (void *)(long)(ready && !value);
}

static void *reads_other_value(void *unused) {
    usleep(80000);
    return (void *)(long)(also_ready && !other_value);
}

static void *walks_variables(void *unused) {
    usleep(20000);
    return getenv("NOT_SET") ? 0 : unused;
}

// Only runs after the first few fail, so that a hunt does not stop tracing altogether.
static int fails_untraced(void) {
    char line[256];
    FILE *runs = fopen("runs", "a"), *status = fopen("/proc/self/status", "r");
    fputc('.', runs);
    while (fgets(line, sizeof line, status))
        if (!strcmp(line, "TracerPid:\t0\n")) return ftell(runs) > 5;
    return 0;
}

int main(int count, char **arguments) {
    const char *which = arguments[count - 1];
    pthread_t thread, other;
    void *is_torn, *is_other_torn = 0;
    if (!strcmp(which, "untraced")) return fails_untraced();
    if (!strcmp(which, "until")) {
        pthread_create(&thread, 0, reads_table, 0);
        ready = 1;
        table = malloc(sizeof *table);
    } else if (!strcmp(which, "independent")) {
        pthread_create(&thread, 0, reads_value, 0);
        pthread_create(&other, 0, reads_other_value, 0);
        if (!ready) ready = 1;
        if (!value) value = 1;
        if (!also_ready) also_ready = 1;
        if (!other_value) other_value = 1;
        pthread_join(other, &is_other_torn);
    } else {
        pthread_create(&thread, 0, walks_variables, 0);
        setenv("FIRST", "1", 0);
        setenv("SECOND", "1", 0);
    }
    pthread_join(thread, &is_torn);
    return is_torn && is_other_torn;
}
