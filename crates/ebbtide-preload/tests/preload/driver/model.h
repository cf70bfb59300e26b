// A stand-in for the CUDA driver, with two GPUs. It holds no bytes and runs no kernels.
//
// Each stream has a vector clock, and work finishes only when the host synchronises with it, which
// is the worst case for an allocator. The process ends with a message at any use of memory that is
// not ordered after the last, any unmap of memory in use, a deadlock or a broken capture.
#pragma once
#include <stdbool.h>

#include "calls.h"

#define GPUS 2
#define MOST_STREAMS 1024

#define DECLARE(result, name, parameters) result name parameters;
CALLS(DECLARE)

typedef struct {
    uint32_t of[MOST_STREAMS];
} Clock;

struct Context {
    int gpu;
    bool active;
    // A reset ends the streams and events of the generations before.
    int generation;
    Stream *legacy;
};

struct Stream {
    bool alive, blocking, capturing;
    // Unlike the handle, it is never used again.
    int id;
    Context *context;
    int generation;
    Clock clock;
};

extern Clock finished;
extern uint64_t counters[COUNTERS];
extern __thread Context *current;

// Holds the model's lock until the function returns, or returns the error of every call.
#define CALL                                                         \
    __attribute__((cleanup(end_call))) int refusal = begin_call();   \
    if (refusal) return refusal
#define CALL_IN_CONTEXT \
    CALL;               \
    if (!current) return INVALID_CONTEXT

int begin_call(void);
void end_call(const int *refusal);
_Noreturn void fault(const char *what);
// For the calls that a capture in global mode forbids to every thread.
void forbid_in_capture(void);

Stream *resolve(Stream *handle);
// Gives the stream one more piece of work, and returns its number there.
uint32_t queue_work(Stream *stream);
