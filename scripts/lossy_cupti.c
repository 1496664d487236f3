// A CUPTI that loses one record in a thousand, for scripts/gpu-check. It is linked to the real one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stddef.h>

int cuptiActivityGetNextRecord(void *buffer, size_t valid, void **record) {
    static atomic_int records;
    int (*next)(void *, size_t, void **) = dlsym(RTLD_NEXT, "cuptiActivityGetNextRecord");
    int status = next(buffer, valid, record);
    return status == 0 && ++records % 1000 == 0 ? next(buffer, valid, record) : status;
}
