// How much memory there is, and whose it is.
#include "program.h"

static size_t free_bytes(void) {
    size_t free;
    OK(cuMemGetInfo_v2(&free, NULL));
    return free;
}

static void leave_idle(size_t bytes) {
    OK(cuMemFreeAsync(filled(bytes, LEGACY), LEGACY));
    OK(cuStreamSynchronize(LEGACY));
}

SCENARIO(a_limit_of_64_mib) {
    size_t free, total;
    Address refused = 7;
    OK(cuMemGetInfo_v2(&free, &total));
    CHECK(free == 64 * MIB && total == 64 * MIB);
    Address first = filled(40 * MIB, LEGACY);
    CHECK(free_bytes() == 24 * MIB);
    CHECK(cuMemAllocAsync(&refused, 26 * MIB, LEGACY) == OUT_OF_MEMORY && refused == 7);
    CHECK(cuMemAllocAsync(&refused, SIZE_MAX, LEGACY) != 0 && refused == 7);
    filled(free_bytes(), LEGACY);
    OK(cuMemFreeAsync(first, LEGACY));
    CHECK(free_bytes() == 40 * MIB);
    filled(40 * MIB, LEGACY);
    CHECK(model_count(PEAK_PAGE_BYTES) == 64 * MIB && model_count(DRIVER_BYTES) == 0);
}

SCENARIO(idle_pages_count_as_free) {
    Address theirs;
    OK(model_allocate_unseen(&theirs, 1024 * MIB));
    filled(512 * MIB, LEGACY);
    leave_idle(2048 * MIB);
    size_t free = free_bytes();
    CHECK(free == GPU_BYTES - 1536 * MIB && model_count(PAGES_RELEASED) == 0);
    filled(free, PER_THREAD);
    CHECK(free_bytes() == 0);
}

SCENARIO(trimming) {
    Pool *pool, *other;
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuDeviceGetDefaultMemPool(&other, 1));
    leave_idle(256 * MIB);
    OK(cuMemPoolTrimTo(other, 0));
    OK(cuMemPoolTrimTo(pool, SIZE_MAX));
    CHECK(cuMemPoolTrimTo(NULL, 0) == INVALID_VALUE && model_count(PAGES_RELEASED) == 0);
    OK(cuMemPoolTrimTo(pool, 64 * MIB));
    CHECK(model_count(PAGE_BYTES) == 64 * MIB);

    OK(cuMemFreeAsync(filled(64 * MIB, LEGACY), LEGACY));
    OK(cuMemPoolTrimTo(pool, 0));
    CHECK(model_count(PAGE_BYTES) == 64 * MIB);
    OK(cuStreamSynchronize(LEGACY));
    OK(cuMemPoolTrimTo(pool, 0));
    CHECK(model_count(PAGE_BYTES) == 0);
}

SCENARIO(idle_pages_give_way_to_the_driver) {
    const size_t most = 5120 * MIB;
    Address address;
    size_t pitch;
    uint64_t handle;
    Pool *pool;
    OK(cuMemPoolCreate(&pool, NULL));
    for (int call = 0; call < 4; call++) {
        leave_idle(most);
        CHECK(model_count(PAGE_BYTES) == most);
        if (call == 0) OK(cuMemAlloc_v2(&address, most));
        if (call == 1) OK(cuMemAllocPitch_v2(&address, &pitch, MIB, most / MIB, 4));
        if (call == 2) OK(cuMemAllocFromPoolAsync(&address, most, pool, LEGACY));
        if (call == 3) OK(cuMemCreate(&handle, most, NULL, 0));
        OK(call == 3 ? cuMemRelease(handle) : cuMemFree_v2(address));
    }
    CHECK(cuMemAlloc_v2(&address, 2 * GPU_BYTES) == OUT_OF_MEMORY);
}

SCENARIO(a_full_gpu_is_left_its_headroom) {
    Address library;
    for (int call = 0; call < 2; call++) {
        Address all = filled(GPU_BYTES, LEGACY);
        OK(cuCtxSynchronize());
        OK(cuMemFreeAsync(all, LEGACY));
        OK(call ? cuCtxSynchronize() : cuStreamSynchronize(LEGACY));
        OK(model_allocate_unseen(&library, 1024 * MIB));
        OK(cuMemFree_v2(library));
    }
}

SCENARIO(the_drivers_own_memory) {
    Address ours = filled(MIB, LEGACY), theirs, nothing = 7;
    OK(cuMemAlloc_v2(&theirs, MIB));
    OK(cuMemFreeAsync(theirs, LEGACY));
    OK(cuMemAllocAsync(&nothing, 0, LEGACY));
    CHECK(nothing == 0 && model_count(DRIVER_BYTES) == 0);
    OK(cuMemFreeAsync(0, LEGACY));
    CHECK(cuMemAllocAsync(NULL, MIB, LEGACY) == INVALID_VALUE);

    CHECK(cuMemFreeAsync(ours + 256, LEGACY) == INVALID_VALUE);
    OK(cuStreamSynchronize(LEGACY));
    OK(cuMemFree_v2(ours));
    CHECK(cuMemFreeAsync(ours, LEGACY) == INVALID_VALUE && filled(MIB, LEGACY) == ours);

    Pool *chosen, *usual;
    OK(cuMemPoolCreate(&chosen, NULL));
    OK(cuDeviceGetDefaultMemPool(&usual, 0));
    OK(cuDeviceSetMemPool(0, chosen));
    filled(MIB, LEGACY);
    OK(cuDeviceSetMemPool(0, usual));
    filled(MIB, LEGACY);
    CHECK(model_count(DRIVER_BYTES) == MIB);
}

SCENARIO(contexts_of_its_own) {
    Context *own;
    for (int gpu = 0; gpu < 2; gpu++) {
        OK(cuCtxCreate_v2(&own, 0, gpu));
        filled(MIB, LEGACY);
        CHECK(free_bytes() == GPU_BYTES - MIB);
    }
    CHECK(model_count(PAGE_BYTES) == 0 && model_count(ACTIVE_PRIMARIES) == 1);
}

SCENARIO(everything_on_the_driver) {
    for (int i = 0; i < 2; i++) filled(MIB, LEGACY);
    CHECK(model_count(DRIVER_BYTES) == 2 * MIB && free_bytes() == GPU_BYTES - 2 * MIB);
}

SCENARIO(a_refused_allocation) {
    Address address;
    CHECK(cuMemAllocAsync(&address, MIB, LEGACY) == INVALID_VALUE);
}

SCENARIO(a_fault_on_the_gpu) {
    Address address = filled(MIB, LEGACY), next;
    model_break(ILLEGAL_ADDRESS);
    CHECK(cuMemAllocAsync(&next, MIB, LEGACY) == ILLEGAL_ADDRESS);
    CHECK(cuMemFreeAsync(address, LEGACY) == ILLEGAL_ADDRESS);
    CHECK(cuStreamSynchronize(LEGACY) == ILLEGAL_ADDRESS);
}
