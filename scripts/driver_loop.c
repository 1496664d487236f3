// The storm phase as a plain C loop on the CUDA driver API, and a device-to-device copy:
//   driver_loop kernels.ptx
// Prints nanoseconds per launch, and GB/s counting the bytes read and the bytes written.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void *driver;

// Without the toolkit's headers, every integer argument is passed as a long.
#define CALL(name, ...) check(#name, ((int (*)())dlsym(driver, #name))(__VA_ARGS__))

static void check(const char *name, int status) {
    if (status) fprintf(stderr, "%s returned %d\n", name, status), exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc != 2 || !(driver = dlopen("libcuda.so.1", RTLD_LAZY))) return fputs("needs a PTX file and the CUDA driver\n", stderr), 2;
    void *context, *module, *stream, *tick, *tock, *square, *counters, *progress, *in, *out;
    long rounds = 50000, count = 512 * 512, bytes = 448L << 22;
    CALL(cuInit, 0L);
    CALL(cuDevicePrimaryCtxRetain, &context, 0L);
    CALL(cuCtxSetCurrent, context);
    CALL(cuModuleLoad, &module, argv[1]);
    CALL(cuModuleGetFunction, &tick, module, "tick");
    CALL(cuModuleGetFunction, &tock, module, "tock");
    CALL(cuModuleGetFunction, &square, module, "square");
    CALL(cuMemAlloc_v2, &counters, 12L);
    CALL(cuMemHostAlloc, &progress, 4L, 3L);
    CALL(cuMemAlloc_v2, &in, bytes);
    CALL(cuMemAlloc_v2, &out, bytes);
    CALL(cuStreamCreate, &stream, 1L);

    int (*launch)(void *, int, int, int, int, int, int, int, void *, void **, void **) = dlsym(driver, "cuLaunchKernel");
    void *arguments[] = {&counters, &progress, &in, &out, &count};
    double started = now();
    for (long i = 0; i < 2 * rounds; i++) check("launch", launch(i % 2 ? tock : tick, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL));
    for (long i = 0; i < rounds; i++) check("launch", launch(square, 512, 1, 1, 256, 1, 1, 0, stream, arguments, NULL));
    CALL(cuStreamSynchronize, stream);
    double per_launch = (now() - started) / (3 * rounds), fastest = 1e18;

    for (int i = 0; i < 5; i++) {
        started = now();
        CALL(cuMemcpyDtoDAsync_v2, out, in, bytes, stream);
        CALL(cuStreamSynchronize, stream);
        double time = now() - started;
        if (time < fastest) fastest = time;
    }
    printf("%.0f %.0f\n", per_launch, 2 * bytes / fastest);
}
