// The stand-in's memory: pages that remember their unfinished uses, and the driver's own pool.
#include <stdlib.h>

#include "model.h"

#define GRANULE (2 * MIB)
#define MOST 8192
// The driver's own allocations lie below this, and reserved addresses above.
#define FIRST_RESERVED ((Address)1 << 44)

typedef struct {
    size_t start, end;
    int stream;
    uint32_t work;
    // The mapping that it went through.
    Address through;
} Use;

typedef struct {
    size_t bytes;
    // The memory lasts for as long as its handle or any mapping.
    int references;
    int gpu, use_count;
    Use *uses;
} Page;

typedef struct {
    Address start;
    Page *page;
    bool open_to[GPUS];
} Mapping;

struct Pool {
    int gpu;
};

static Mapping mappings[MOST];
static int mapping_count;
static struct {
    Address start;
    size_t bytes;
    int gpu;
} own[MOST];
static int own_count;
static size_t taken[GPUS];
static Pool default_pools[GPUS] = {{0}, {1}};
static Pool *chosen_pools[GPUS] = {&default_pools[0], &default_pools[1]};

static bool take(int gpu, size_t bytes) {
    if (bytes > GPU_BYTES - taken[gpu]) return false;
    return taken[gpu] += bytes, true;
}

static Mapping *mapping_at(Address address) {
    for (Mapping *mapping = mappings; mapping < mappings + mapping_count; mapping++)
        if (address - mapping->start < mapping->page->bytes) return mapping;
    return NULL;
}

static bool is_over(const Use *use) { return use->work <= finished.of[use->stream]; }

static void add_use(Page *page, Use new, const Stream *stream) {
    int kept = 0;
    for (int i = 0; i < page->use_count; i++) {
        Use old = page->uses[i];
        if (is_over(&old)) continue;
        if (old.start < new.end && new.start < old.end && old.work > stream->clock.of[old.stream])
            fault("race: memory was used on a stream that does not follow its last use");
        bool hidden = new.start <= old.start && old.end <= new.end && old.through == new.through;
        if (!hidden) page->uses[kept++] = old;
    }
    page->uses = realloc(page->uses, (kept + 1) * sizeof(Use));
    page->uses[kept] = new;
    page->use_count = kept + 1;
}

// Stands for any kernel that writes these bytes.
int cuMemsetD8Async(Address address, unsigned char value, size_t bytes, Stream *handle) {
    CALL;
    Stream *stream = resolve(handle);
    if (stream->capturing) return 0;
    uint32_t work = queue_work(stream);
    for (Address end = address + bytes; address >= FIRST_RESERVED && address < end;) {
        Mapping *mapping = mapping_at(address);
        if (!mapping || !mapping->open_to[stream->context->gpu]) fault("illegal address");
        Address page_end = mapping->start + mapping->page->bytes;
        Address stop = end < page_end ? end : page_end, base = mapping->start;
        add_use(mapping->page, (Use){address - base, stop - base, stream->id, work, base}, stream);
        address = stop;
    }
    return 0;
}

int cuMemGetAllocationGranularity(size_t *bytes, const void *properties, int kind) {
    return *bytes = GRANULE, 0;
}

int cuMemAddressReserve(Address *start, size_t bytes, size_t alignment, Address hint, uint64_t flags) {
    static Address next = FIRST_RESERVED;
    CALL;
    return *start = next, next += bytes, 0;
}

int cuMemAddressFree(Address start, size_t bytes) { return 0; }

int cuMemCreate(uint64_t *handle, size_t bytes, const void *properties, uint64_t flags) {
    CALL_IN_CONTEXT;
    forbid_in_capture();
    if (!take(current->gpu, bytes)) return OUT_OF_MEMORY;
    Page *page = malloc(sizeof(Page));
    *page = (Page){.bytes = bytes, .references = 1, .gpu = current->gpu};
    counters[PAGE_BYTES] += bytes;
    if (counters[PAGE_BYTES] > counters[PEAK_PAGE_BYTES])
        counters[PEAK_PAGE_BYTES] = counters[PAGE_BYTES];
    return *handle = (uintptr_t)page, 0;
}

static int let_go(Page *page) {
    if (--page->references) return 0;
    taken[page->gpu] -= page->bytes;
    counters[PAGE_BYTES] -= page->bytes;
    counters[PAGES_RELEASED]++;
    return free(page->uses), free(page), 0;
}

int cuMemRelease(uint64_t handle) {
    CALL;
    return let_go((Page *)(uintptr_t)handle);
}

int cuMemMap(Address start, size_t bytes, size_t offset, uint64_t handle, uint64_t flags) {
    CALL;
    Page *page = (Page *)(uintptr_t)handle;
    if (offset || bytes != page->bytes || mapping_at(start)) return INVALID_VALUE;
    if (mapping_count == MOST) fault("too many mappings");
    page->references++;
    return mappings[mapping_count++] = (Mapping){.start = start, .page = page}, 0;
}

int cuMemSetAccess(Address start, size_t bytes, const Access *list, size_t count) {
    CALL;
    for (Mapping *mapping = mappings; mapping < mappings + mapping_count; mapping++)
        for (size_t i = 0; i < count && mapping->start - start < bytes; i++)
            mapping->open_to[list[i].device] = true;
    return 0;
}

int cuMemUnmap(Address start, size_t bytes) {
    CALL;
    forbid_in_capture();
    Mapping *mapping = mapping_at(start);
    if (!mapping || mapping->start != start || mapping->page->bytes != bytes) return INVALID_VALUE;
    Page *page = mapping->page;
    for (const Use *use = page->uses; use < page->uses + page->use_count; use++)
        if (use->through == start && !is_over(use)) fault("memory in use was unmapped");
    *mapping = mappings[--mapping_count];
    return let_go(page);
}

static int allocate(Address *address, size_t bytes, int gpu) {
    static Address next = MIB;
    if (!address) return INVALID_VALUE;
    if (!bytes) return *address = 0, 0;
    if (!take(gpu, bytes)) return OUT_OF_MEMORY;
    if (own_count == MOST) fault("too many allocations");
    counters[DRIVER_BYTES] += bytes;
    own[own_count].start = *address = next, own[own_count].bytes = bytes, own[own_count].gpu = gpu;
    return own_count++, next += bytes, 0;
}

static int release(Address address) {
    for (int i = 0; i < own_count; i++) {
        if (own[i].start != address) continue;
        taken[own[i].gpu] -= own[i].bytes;
        counters[DRIVER_BYTES] -= own[i].bytes;
        return own[i] = own[--own_count], 0;
    }
    return address ? INVALID_VALUE : 0;
}

int model_allocate_unseen(Address *address, size_t bytes) {
    CALL_IN_CONTEXT;
    return allocate(address, bytes, current->gpu);
}

int cuMemAlloc_v2(Address *address, size_t bytes) { return model_allocate_unseen(address, bytes); }

int cuMemAllocPitch_v2(Address *address, size_t *pitch, size_t width, size_t height, unsigned element) {
    return *pitch = width, model_allocate_unseen(address, width * height);
}

int cuMemAllocAsync(Address *address, size_t bytes, Stream *stream) {
    CALL;
    return allocate(address, bytes, resolve(stream)->context->gpu);
}

int cuMemAllocFromPoolAsync(Address *address, size_t bytes, Pool *pool, Stream *stream) {
    CALL;
    return allocate(address, bytes, pool->gpu);
}

int cuMemFree_v2(Address address) {
    CALL;
    return release(address);
}

int cuMemFreeAsync(Address address, Stream *stream) {
    CALL;
    return release(address);
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    CALL_IN_CONTEXT;
    if (free) *free = GPU_BYTES - taken[current->gpu];
    if (total) *total = GPU_BYTES;
    return 0;
}

int cuDeviceGetDefaultMemPool(Pool **pool, int gpu) { return *pool = &default_pools[gpu], 0; }
int cuDeviceGetMemPool(Pool **pool, int gpu) { return *pool = chosen_pools[gpu], 0; }
int cuDeviceSetMemPool(int gpu, Pool *pool) { return chosen_pools[gpu] = pool, 0; }
int cuMemPoolCreate(Pool **pool, const void *properties) { return *pool = calloc(1, sizeof(Pool)), 0; }
int cuMemPoolTrimTo(Pool *pool, size_t keep) { return pool ? 0 : INVALID_VALUE; }
int cuMemPoolSetAccess(Pool *pool, const Access *list, size_t count) { return 0; }
int cuMemPoolGetAttribute(Pool *pool, int attribute, uint64_t *bytes) { return *bytes = 0, 0; }
int cuDeviceGetGraphMemAttribute(int gpu, int attribute, uint64_t *bytes) { return *bytes = 0, 0; }
