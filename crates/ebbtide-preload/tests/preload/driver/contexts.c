// The stand-in's lock, GPUs and contexts.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "model.h"

enum { VIRTUAL_MEMORY_SUPPORTED = 102, POOLS_SUPPORTED = 115 };

uint64_t counters[COUNTERS];
__thread Context *current;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t started_in;
static _Atomic int broken;
static Context primaries[GPUS] = {{.gpu = 0}, {.gpu = 1}};

int begin_call(void) {
    int refusal = started_in == getpid() ? broken : NOT_INITIALIZED;
    if (!refusal) pthread_mutex_lock(&lock);
    return refusal;
}

void end_call(const int *refusal) {
    if (!*refusal) pthread_mutex_unlock(&lock);
}

void fault(const char *what) {
    fprintf(stderr, "driver fault: %s\n", what);
    _exit(70);
}

uint64_t model_count(Counter counter) {
    pthread_mutex_lock(&lock);
    uint64_t count = counters[counter];
    pthread_mutex_unlock(&lock);
    return count;
}

void model_break(int code) { broken = code; }

int cuInit(unsigned flags) {
    if (!started_in) started_in = getpid();
    CALL;
    return 0;
}

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuGetErrorName(int code, const char **text) { return *text = "CUDA_ERROR", 0; }
int cuGetErrorString(int code, const char **text) { return *text = "the stand-in refused", 0; }
int cuDeviceGetCount(int *count) { return *count = GPUS, 0; }
int cuDeviceGet(int *gpu, int ordinal) { return *gpu = ordinal, 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int gpu) { return *bytes = GPU_BYTES, 0; }
int cuDeviceGetName(char *name, int size, int gpu) { return snprintf(name, size, "stand-in"), 0; }
int cuDeviceGetPCIBusId(char *id, int size, int gpu) { return snprintf(id, size, "none"), 0; }

int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
    *value = attribute == POOLS_SUPPORTED ||
             (attribute == VIRTUAL_MEMORY_SUPPORTED && !getenv("MODEL_NO_VIRTUAL_MEMORY"));
    return 0;
}

int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) {
    CALL;
    return *flags = 0, *active = primaries[gpu].active, 0;
}

int cuDevicePrimaryCtxRetain(Context **context, int gpu) {
    CALL;
    counters[ACTIVE_PRIMARIES] += !primaries[gpu].active;
    primaries[gpu].active = true;
    return *context = &primaries[gpu], 0;
}

int cuDevicePrimaryCtxRelease_v2(int gpu) { return 0; }

int cuDevicePrimaryCtxReset_v2(int gpu) {
    CALL;
    primaries[gpu].generation++;
    primaries[gpu].legacy = NULL;
    return 0;
}

int cuCtxCreate_v2(Context **context, unsigned flags, int gpu) {
    CALL;
    current = *context = calloc(1, sizeof(Context));
    current->gpu = gpu;
    return 0;
}

int cuCtxSetCurrent(Context *context) {
    CALL;
    return current = context, 0;
}

int cuCtxGetCurrent(Context **context) {
    CALL;
    return *context = current, 0;
}

int cuCtxGetDevice(int *gpu) {
    CALL_IN_CONTEXT;
    return *gpu = current->gpu, 0;
}

// ebbtide's loader looks for these.
void cuStreamGetCaptureInfo_v3(void) { fault("ebbtide's own stream was captured"); }
void cuStreamWaitValue32_v2(void) { fault("gates are not modelled"); }
void cuEventElapsedTime_v2(void) { fault("time is not modelled"); }
