// A server that loads its model on the first request. With -DFIXED, a second request waits for that.
// It writes its port into the file that the argument names.
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static volatile int is_loaded;
static const char *volatile model = "";

static void *answer(void *connection) {
    if (!is_loaded) {
        pthread_mutex_lock(&loading);
#ifndef FIXED
        is_loaded = 1;
#endif
        model = "42\n";
        is_loaded = 1;
        pthread_mutex_unlock(&loading);
    }
    const char *text = model;
    if (write((long)connection, text, strlen(text)) < 0) perror("write");
    close((long)connection);
    return NULL;
}

int main(int count, char **arguments) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int door = socket(AF_INET, SOCK_STREAM, 0);
    if (count != 2 || bind(door, (void *)&address, size) || listen(door, 8)) return 2;
    getsockname(door, (void *)&address, &size);
    FILE *file = fopen(arguments[1], "w");
    fprintf(file, "%d\n", ntohs(address.sin_port));
    fclose(file);
    for (;;) {
        pthread_t thread;
        pthread_create(&thread, NULL, answer, (void *)(long)accept(door, NULL, NULL));
        pthread_detach(thread);
    }
}
