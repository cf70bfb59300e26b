// Another preloaded library, which finds what it wraps as `malloc` replacements and profilers do.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

void *malloc(size_t bytes) {
    static void *(*next)(size_t);
    if (!next) next = dlsym(RTLD_NEXT, "malloc");
    return next(bytes);
}

int cuMemPoolTrimTo(void *pool, size_t keep) {
    int (*next)(void *, size_t) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemPoolTrimTo");
    puts("wrapped");
    return next(pool, keep);
}
