// A program that knows nothing of ebbtide. It links the driver, or with LOADED opens it as cudarc does.
#pragma once
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../driver/calls.h"

#ifdef LOADED
#define DECLARE(result, name, parameters) \
    __attribute__((visibility("hidden"))) extern result(*name) parameters;
#else
#define DECLARE(result, name, parameters) result name parameters;
#endif
CALLS(DECLARE)

#define CHECK(condition)                                                          \
    do {                                                                          \
        if (condition) break;                                                     \
        fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);   \
        _exit(1);                                                                 \
    } while (0)
#define OK(call) CHECK((call) == 0)

// A function that the command line can name. It starts with the first GPU's context current.
#define SCENARIO(name)                                                            \
    static void name(void);                                                       \
    __attribute__((constructor)) static void add_##name(void) { add(#name, name); } \
    static void name(void)

void add(const char *name, void (*scenario)(void));

Context *enter_gpu(int gpu);
Stream *new_stream(unsigned flags);
// Allocates, and queues work on all of the memory.
Address filled(size_t bytes, Stream *stream);
void use(Address address, size_t bytes, Stream *stream);
// Makes `later` wait for `earlier`, which is in the current context.
void order(Stream *earlier, Stream *later);
// Runs `count` threads at once in the first GPU's context, each given its number.
void in_threads(int count, void (*work)(int));
