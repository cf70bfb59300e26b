// Threads, processes and contexts that end.
#include <stdatomic.h>
#include <sys/wait.h>

#include "program.h"

static void churn(int number) {
    Address older = filled(4 * MIB, PER_THREAD);
    for (int i = 0; i < 200; i++) {
        Address newer = filled(4 * MIB, PER_THREAD);
        OK(cuMemFreeAsync(older, PER_THREAD));
        older = newer;
    }
    OK(cuMemFreeAsync(older, PER_THREAD));
}

// No thread synchronises, so none may have another's block, even after that one has ended.
SCENARIO(threads_on_the_per_thread_stream) {
    in_threads(20, churn);
    in_threads(4, churn);
    CHECK(model_count(PAGE_BYTES) >= 24 * 8 * MIB && model_count(PAGE_BYTES) <= 24 * 16 * MIB);
}

static pthread_key_t last_block;

static void free_last_block(void *block) {
    OK(cuMemFreeAsync(filled(MIB, PER_THREAD), PER_THREAD));
    OK(cuMemFreeAsync((uintptr_t)block, PER_THREAD));
    // It has a message to print, when the thread's other locals are gone.
    CHECK(cuMemFreeAsync((uintptr_t)block + 1, PER_THREAD) == INVALID_VALUE);
    OK(cuStreamSynchronize(PER_THREAD));
}

static void serve_one_request(int number) {
    OK(pthread_setspecific(last_block, (void *)(uintptr_t)filled(8 * MIB, PER_THREAD)));
}

SCENARIO(a_thread_for_each_request) {
    OK(pthread_key_create(&last_block, free_last_block));
    for (int i = 0; i < 100; i++) in_threads(1, serve_one_request);
    CHECK(model_count(STREAMS_CREATED) <= 20 && model_count(PEAK_PAGE_BYTES) <= 16 * MIB);
}

static atomic_bool forks_done;

static void fork_or_churn(int number) {
    while (number > 0 && !forks_done) churn(number);
    for (int i = 0; number == 0 && i < 30; i++) {
        Address inherited = filled(MIB, PER_THREAD), fresh;
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            CHECK(cuMemFreeAsync(inherited, PER_THREAD) == NOT_INITIALIZED);
            CHECK(cuMemFree_v2(inherited) == NOT_INITIALIZED);
            CHECK(cuMemAllocAsync(&fresh, MIB, PER_THREAD) == NOT_INITIALIZED);
            exit(0);
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        OK(cuMemFreeAsync(inherited, PER_THREAD));
    }
    forks_done = 1;
}

SCENARIO(forking) { in_threads(2, fork_or_churn); }

SCENARIO(a_reset) {
    Pool *pool;
    Address older = filled(MIB, LEGACY);
    OK(cuMemFreeAsync(filled(64 * MIB, LEGACY), LEGACY));
    OK(cuCtxSynchronize());
    OK(cuDevicePrimaryCtxReset_v2(0));
    CHECK(model_count(PAGE_BYTES) < 64 * MIB);
    enter_gpu(0);
    OK(cuMemFreeAsync(filled(128 * MIB, LEGACY), LEGACY));
    OK(cuMemFreeAsync(older, LEGACY));
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemPoolTrimTo(pool, 0));
    OK(cuCtxSynchronize());
}

static Address freed_at_exit;

static void free_after_the_driver(void) {
    enum { DEINITIALIZED = 4 };
    model_break(DEINITIALIZED);
    CHECK(cuMemFreeAsync(freed_at_exit, LEGACY) == DEINITIALIZED);
}

SCENARIO(exiting_from_another_folder) {
    freed_at_exit = filled(6 * MIB, LEGACY);
    OK(atexit(free_after_the_driver));
    OK(chdir("/"));
}
