// Which stream may have a block. The driver judges each use.
#include "program.h"

SCENARIO(a_race) {
    Stream *first = new_stream(NON_BLOCKING), *second = new_stream(NON_BLOCKING);
    Address address = filled(MIB, first);
    OK(cuMemFreeAsync(address, first));
    use(address, MIB, second);
}

SCENARIO(an_unmap_in_use) {
    Pool *pool;
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemFree_v2(filled(MIB, PER_THREAD)));
    OK(cuMemPoolTrimTo(pool, 0));
}

SCENARIO(a_deadlock) {
    model_receive(PER_THREAD);
    OK(cuStreamSynchronize(LEGACY));
}

SCENARIO(reuse_on_one_stream) {
    Stream *streams[] = {LEGACY, PER_THREAD, new_stream(NON_BLOCKING)};
    for (int i = 0; i < 3; i++) {
        uint64_t waits = model_count(STREAM_WAITS);
        for (int round = 0; round < 50; round++)
            OK(cuMemFreeAsync(filled(32 * MIB, streams[i]), streams[i]));
        // At most one, to learn that the stream before has finished.
        CHECK(model_count(STREAM_WAITS) - waits <= 1);
        OK(cuCtxSynchronize());
    }
    CHECK(model_count(PEAK_PAGE_BYTES) == 32 * MIB && model_count(DRIVER_BYTES) == 0);
}

// The limit has room for one block, so each stream must be made to wait for the one before.
SCENARIO(handing_over_under_a_limit) {
    Stream *streams[] = {LEGACY, new_stream(NON_BLOCKING), PER_THREAD, new_stream(NON_BLOCKING)};
    for (int round = 0; round < 12; round++)
        OK(cuMemFreeAsync(filled(48 * MIB, streams[round % 4]), streams[round % 4]));
    CHECK(model_count(PEAK_PAGE_BYTES) <= 64 * MIB && model_count(DRIVER_BYTES) == 0);
}

SCENARIO(a_free_on_another_stream) {
    Stream *maker = new_stream(NON_BLOCKING), *user = new_stream(NON_BLOCKING);
    Address address = filled(16 * MIB, maker);
    order(maker, user);
    use(address, 16 * MIB, user);
    OK(cuMemFreeAsync(address, user));
    OK(cuStreamSynchronize(maker));
    Address next = filled(16 * MIB, maker);
    OK(cuStreamSynchronize(user));
    CHECK(next != address && filled(16 * MIB, maker) == address);
}

// Its sender may be waiting for any other stream, blocking ones included.
SCENARIO(a_stuck_stream) {
    Pool *pool;
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemFreeAsync(filled(8 * MIB, LEGACY), LEGACY));
    Stream *stuck = new_stream(BLOCKING);
    Address large = filled(256 * MIB, stuck);
    model_receive(stuck);
    use(large, 256 * MIB, stuck);
    OK(cuMemFreeAsync(large, stuck));
    for (int i = 0; i < 40; i++) {
        Stream *other = new_stream(i % 2);
        OK(cuMemFreeAsync(filled(16 * MIB, other), other));
        if (i == 20) OK(cuMemPoolTrimTo(pool, 0));
        OK(cuStreamSynchronize(other));
    }
    model_send();
    OK(cuCtxSynchronize());
}

SCENARIO(a_handle_that_comes_back) {
    Stream *first = new_stream(NON_BLOCKING);
    Address survivor = filled(MIB, first);
    OK(cuStreamSynchronize(first));
    OK(cuStreamDestroy_v2(first));
    // Each has unfinished work when it is destroyed, so none may have another's block.
    for (int i = 0; i < 30; i++) {
        Stream *stream = new_stream(NON_BLOCKING);
        CHECK(stream == first);
        OK(cuMemFreeAsync(filled(8 * MIB, stream), stream));
        OK(cuStreamDestroy_v2(stream));
    }
    OK(cuMemFreeAsync(survivor, LEGACY));
    OK(cuCtxSynchronize());
    uint64_t held = model_count(PAGE_BYTES);
    filled(30 * 8 * MIB, LEGACY);
    CHECK(model_count(PAGE_BYTES) == held);
}

static Stream *shared;

// A correct program: each block has one stream at a time, and changes it behind an event.
static void wander(int number) {
    unsigned seed = number + 1;
    Pool *pool;
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    Stream *streams[] = {new_stream(NON_BLOCKING), new_stream(BLOCKING), PER_THREAD, shared, LEGACY};
    struct {
        Address address;
        size_t bytes;
        int stream;
    } blocks[8] = {0}, *block;
    for (int step = 0; step < 3000; step++) {
        // The legacy stream orders so much that it would hide faults, so it is rare.
        int choice = rand_r(&seed) % 400, other = rand_r(&seed) % 41 / 10;
        block = &blocks[rand_r(&seed) % 8];
        if (choice == 0) {
            OK(cuMemPoolTrimTo(pool, 0));
        } else if (choice < 3) {
            for (block = blocks; block < blocks + 8; block++)
                if (block->address && block->stream == 0) order(streams[0], streams[block->stream = 1]);
            OK(cuStreamDestroy_v2(streams[0]));
            streams[0] = new_stream(NON_BLOCKING);
        } else if (choice < 12) {
            OK(cuStreamSynchronize(streams[other]));
        } else if (!block->address) {
            block->bytes = 1 + rand_r(&seed) % (choice % 2 ? 8 * MIB : 65536);
            block->address = filled(block->bytes, streams[block->stream = other]);
        } else if (choice < 80) {
            order(streams[block->stream], streams[other]);
            use(block->address, block->bytes, streams[block->stream = other]);
        } else {
            use(block->address, block->bytes, streams[block->stream]);
            OK(cuMemFreeAsync(block->address, streams[block->stream]));
            block->address = 0;
        }
    }
    for (block = blocks; block < blocks + 8; block++)
        OK(cuMemFreeAsync(block->address, streams[block->stream]));
}

static void wander_in(int threads) {
    Pool *pool;
    shared = new_stream(NON_BLOCKING);
    in_threads(threads, wander);
    OK(cuCtxSynchronize());
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemPoolTrimTo(pool, 0));
    CHECK(model_count(PEAK_PAGE_BYTES) > 0 && model_count(PAGE_BYTES) == 0);
}

SCENARIO(random_steps) { wander_in(1); }
SCENARIO(random_steps_in_threads) { wander_in(4); }

SCENARIO(random_steps_in_threads_within_160_mib) {
    wander_in(4);
    CHECK(model_count(PEAK_PAGE_BYTES) <= 160 * MIB);
}

SCENARIO(a_capture) {
    Address idle = filled(64 * MIB, LEGACY), older = filled(16 * MIB, PER_THREAD), inside;
    OK(cuMemFreeAsync(idle, LEGACY));
    Stream *beside = new_stream(NON_BLOCKING);
    OK(cuStreamBeginCapture_v2(PER_THREAD, GLOBAL_MODE));
    inside = filled(MIB, PER_THREAD);
    CHECK(model_count(DRIVER_BYTES) == MIB);
    OK(cuMemFreeAsync(inside, PER_THREAD));
    OK(cuMemFreeAsync(older, PER_THREAD));
    // A first use of a stream, a poll of the legacy stream's block, and growth.
    OK(cuMemFreeAsync(filled(128 * MIB, beside), beside));
    OK(cuStreamEndCapture(PER_THREAD, NULL));
    OK(cuCtxSynchronize());
    CHECK(model_count(DRIVER_BYTES) == 0);
    for (int i = 0; i < 16; i++) CHECK(filled(16 * MIB, PER_THREAD) != older);
}

SCENARIO(two_gpus) {
    Pool *pool;
    Context *first = enter_gpu(0), *now;
    Stream *here = new_stream(NON_BLOCKING);
    Address blocks[] = {filled(16 * MIB, here), filled(16 * MIB, here), filled(16 * MIB, PER_THREAD)};
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemPoolSetAccess(pool, &(Access){.kind = 1, .device = 1, .flags = 3}, 1));
    OK(cuStreamSynchronize(here));

    Context *second = enter_gpu(1);
    Stream *there = new_stream(NON_BLOCKING);
    filled(MIB, there);
    use(blocks[0], 16 * MIB, there);
    OK(cuMemFreeAsync(blocks[0], there));
    use(blocks[1], 16 * MIB, PER_THREAD);
    OK(cuMemFreeAsync(blocks[1], PER_THREAD));
    // As cudarc does: it means the first GPU's stream.
    OK(cuMemFreeAsync(blocks[2], PER_THREAD));
    OK(cuCtxGetCurrent(&now));
    CHECK(now == second && model_count(DRIVER_BYTES) == 0);
    // The memory must be on the stream's GPU, whichever context is current.
    filled(MIB, here);
    CHECK(model_count(DRIVER_BYTES) == MIB);

    OK(cuCtxSetCurrent(first));
    for (int i = 0; i < 3; i++) filled(16 * MIB, here), filled(16 * MIB, PER_THREAD);
    OK(cuCtxSynchronize());
    OK(cuCtxSetCurrent(second));
    OK(cuCtxSynchronize());
    OK(cuCtxSetCurrent(first));
    uint64_t held = model_count(PAGE_BYTES);
    filled(48 * MIB, here);
    CHECK(model_count(PAGE_BYTES) == held);
}
