// What the test programs call: part of the CUDA driver's interface, and the stand-in's controls.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MIB ((size_t)1 << 20)
#define GPU_BYTES (8192 * MIB)
#define LEGACY ((Stream *)0)
#define PER_THREAD ((Stream *)2)

typedef struct Context Context;
typedef struct Stream Stream;
typedef struct Event Event;
typedef struct Pool Pool;
typedef uint64_t Address;
typedef struct {
    int kind, device, flags;
} Access;

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
};
enum { BLOCKING, NON_BLOCKING };
enum { GLOBAL_MODE, RELAXED_MODE = 2 };

typedef enum {
    PAGE_BYTES,       // Held through cuMemCreate, which is to say by ebbtide.
    PEAK_PAGE_BYTES,
    PAGES_RELEASED,
    DRIVER_BYTES,     // Held through the driver's own allocation calls.
    STREAMS_CREATED,
    STREAM_WAITS,
    ACTIVE_PRIMARIES,
    COUNTERS
} Counter;

#define CALLS(X)                                                                  \
    X(int, cuInit, (unsigned flags))                                              \
    X(int, cuDevicePrimaryCtxRetain, (Context * *context, int gpu))               \
    X(int, cuDevicePrimaryCtxReset_v2, (int gpu))                                 \
    X(int, cuCtxCreate_v2, (Context * *context, unsigned flags, int gpu))         \
    X(int, cuCtxSetCurrent, (Context * context))                                  \
    X(int, cuCtxGetCurrent, (Context * *context))                                 \
    X(int, cuCtxSynchronize, (void))                                              \
    X(int, cuStreamCreate, (Stream * *stream, unsigned flags))                    \
    X(int, cuStreamDestroy_v2, (Stream * stream))                                 \
    X(int, cuStreamSynchronize, (Stream * stream))                                \
    X(int, cuStreamWaitEvent, (Stream * stream, Event * event, unsigned flags))   \
    X(int, cuStreamBeginCapture_v2, (Stream * stream, int mode))                  \
    X(int, cuStreamEndCapture, (Stream * stream, void **graph))                   \
    X(int, cuEventCreate, (Event * *event, unsigned flags))                       \
    X(int, cuEventRecord, (Event * event, Stream * stream))                       \
    X(int, cuEventDestroy_v2, (Event * event))                                    \
    X(int, cuMemAllocAsync, (Address * address, size_t bytes, Stream * stream))   \
    X(int, cuMemFreeAsync, (Address address, Stream * stream))                    \
    X(int, cuMemAlloc_v2, (Address * address, size_t bytes))                      \
    X(int, cuMemAllocPitch_v2, (Address *, size_t *, size_t, size_t, unsigned))   \
    X(int, cuMemAllocFromPoolAsync, (Address *, size_t, Pool *, Stream *))        \
    X(int, cuMemCreate, (uint64_t *, size_t, const void *, uint64_t))             \
    X(int, cuMemRelease, (uint64_t handle))                                       \
    X(int, cuMemFree_v2, (Address address))                                       \
    X(int, cuMemGetInfo_v2, (size_t *free, size_t *total))                        \
    X(int, cuMemsetD8Async, (Address, unsigned char, size_t, Stream *))           \
    X(int, cuDeviceGetDefaultMemPool, (Pool * *pool, int gpu))                    \
    X(int, cuDeviceSetMemPool, (int gpu, Pool *pool))                             \
    X(int, cuMemPoolCreate, (Pool * *pool, const void *properties))               \
    X(int, cuMemPoolTrimTo, (Pool * pool, size_t keep))                           \
    X(int, cuMemPoolSetAccess, (Pool * pool, const Access *list, size_t count))   \
    X(uint64_t, model_count, (Counter counter))                                   \
    /* Queues work that cannot finish before `model_send`. */                     \
    X(void, model_receive, (Stream * stream))                                     \
    X(void, model_send, (void))                                                   \
    /* Allocates as a library that goes through the CUDA runtime would, unseen. */ \
    X(int, model_allocate_unseen, (Address * address, size_t bytes))              \
    /* Makes each later call fail with this code. */                              \
    X(void, model_break, (int code))
