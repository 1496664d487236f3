// A CUDA tool that takes CUPTI's one subscription, for scripts/gpu-check. CUPTI_LIBRARY names CUPTI.
#include <dlfcn.h>
#include <stdlib.h>

static void on_callback(void) {}

int InitializeInjection(void) {
    int (*subscribe)(void **, void (*)(void), void *) = dlsym(dlopen(getenv("CUPTI_LIBRARY"), RTLD_LAZY), "cuptiSubscribe");
    void *subscriber;
    return subscribe(&subscriber, on_callback, NULL) == 0;
}
