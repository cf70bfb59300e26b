/* The C interface of ebbtide, a stream-ordered GPU allocator. Link with -lebbtide_ffi.
 *
 * Any function may be called from any thread. None unwinds or calls back. A function that returns
 * a status writes its results only on EBBTIDE_OK, and refuses a null handle or result pointer. */
#ifndef EBBTIDE_H
#define EBBTIDE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes if a declaration below changes or goes. Compare it with ebbtide_abi_version(). */
#define EBBTIDE_ABI_VERSION 1
uint32_t ebbtide_abi_version(void);

typedef enum {
  EBBTIDE_OK = 0,
  EBBTIDE_OUT_OF_MEMORY = 1,
  EBBTIDE_INVALID_ARGUMENT = 2, /* also a bad setting, or a block that is not live */
  EBBTIDE_UNSUPPORTED = 3,
  EBBTIDE_TIMEOUT = 4,
  EBBTIDE_FAILED = 5, /* a missing library, or an error from the driver or a file */
  EBBTIDE_BUG = 6     /* a panic was caught */
} ebbtide_status;

/* Why this thread's latest failed call failed. Valid until its next one fails. */
const char* ebbtide_last_error(void);

/* ---- Runtimes ---- */

typedef struct ebbtide_runtime ebbtide_runtime;

/* `backend` is "auto", "cuda", "host" or "sim". `settings` is null, or has the syntax of
 * EBBTIDE_CONF, as in "limit:70GiB,reserve:1GiB"; that variable overrides it. On cuda, the device's
 * primary context is used. */
ebbtide_status ebbtide_open(const char* backend, size_t device, const char* settings,
                            ebbtide_runtime** runtime);
/* Checks `settings` and EBBTIDE_CONF without touching a device. */
ebbtide_status ebbtide_check_settings(const char* settings);
/* As ebbtide_check_settings, and gives a line for each value or variable that looks like a slip,
 * such as a size with no unit. The text is valid until this thread's next call of this function. */
ebbtide_status ebbtide_settings_warnings(const char* settings, const char** warnings);
/* The runtime and its remaining blocks go once its streams have been destroyed too. */
void ebbtide_close(ebbtide_runtime* runtime);

/* Waits for every stream, at most for the `deadline` setting. */
ebbtide_status ebbtide_synchronize(ebbtide_runtime* runtime);
/* Takes memory from the driver now, for requests of any size on any stream. */
ebbtide_status ebbtide_reserve(ebbtide_runtime* runtime, uint64_t bytes);
/* Returns to the driver every free page whose work has finished. Does not wait. */
ebbtide_status ebbtide_trim(ebbtide_runtime* runtime);
/* Limits the memory taken from the driver to the less of `bytes` and the `limit` setting. Idle
 * pages beyond that go back, and blocks stay. */
#define EBBTIDE_NO_LIMIT UINT64_MAX
ebbtide_status ebbtide_set_limit(ebbtide_runtime* runtime, uint64_t bytes);
/* Lets kernels on another GPU use every block, now and later. Their work is not tracked. */
ebbtide_status ebbtide_share_memory_with(ebbtide_runtime* runtime, size_t device);

/* Above this many pending bytes, an allocation reuses a block behind a wait instead of taking
 * more memory. With EBBTIDE_BUDGET_OFF it does so only when there is no more. */
#define EBBTIDE_BUDGET_OFF UINT64_MAX
ebbtide_status ebbtide_set_pending_budget(ebbtide_runtime* runtime, uint64_t bytes);

/* ---- Streams ---- */

typedef struct ebbtide_stream ebbtide_stream;

ebbtide_status ebbtide_stream_create(ebbtide_runtime* runtime, ebbtide_stream** stream);
/* Wraps a cudaStream_t of the application's; null is the legacy default stream. It must stay valid
 * until the wrapper is destroyed and every block allocated or recorded on it has been freed. */
ebbtide_status ebbtide_stream_attach(ebbtide_runtime* runtime, void* cuda_stream,
                                     ebbtide_stream** stream);
/* A second wrapper of the same stream, to allocate on for a program that may use the blocks on any
 * stream without saying so. They leave this stream only once every stream of the context has passed
 * their free. Its allocations never wait on the GPU: over the pending budget they wait on the host,
 * for up to half a second. Give ebbtide_record_stream the first wrappers. A capture that is open on
 * a stream that was never attached can be ruined. */
ebbtide_status ebbtide_stream_for_untracked_use(ebbtide_stream* stream, ebbtide_stream** untracked);
void ebbtide_stream_destroy(ebbtide_stream* stream);

/* The cudaStream_t to launch kernels on. */
ebbtide_status ebbtide_stream_handle(ebbtide_stream* stream, void** cuda_stream);
/* The stream's number in snapshots. */
ebbtide_status ebbtide_stream_id(ebbtide_stream* stream, uint64_t* id);
/* Orders `stream` after the work queued on `earlier`, in a way that the allocator sees. */
ebbtide_status ebbtide_stream_wait_for(ebbtide_stream* stream, ebbtide_stream* earlier);
ebbtide_status ebbtide_stream_synchronize(ebbtide_stream* stream);

/* ---- Blocks ---- */

/* A block aligned to 256 bytes, for work queued on `stream` from now until it is freed.
 * Zero bytes gives null. */
ebbtide_status ebbtide_alloc(ebbtide_stream* stream, size_t bytes, void** block);
/* Says that work queued on `stream` also uses `block`, until it is freed. Inserts no wait. */
ebbtide_status ebbtide_record_stream(ebbtide_stream* stream, void* block);
/* The same for a stream of another runtime than the block's. The block counts as live until a later
 * allocation, trim or ebbtide_synchronize finds that the stream has passed its free. */
ebbtide_status ebbtide_record_peer_stream(ebbtide_runtime* runtime, ebbtide_stream* stream,
                                          void* block);
/* Does not wait: queued work may still use the block. Null is ignored. */
ebbtide_status ebbtide_free(ebbtide_runtime* runtime, void* block);
/* The size that was requested. */
ebbtide_status ebbtide_block_size(ebbtide_runtime* runtime, void* block, size_t* bytes);

/* ---- Private pools ----
 *
 * Memory for graphs that the application captures and launches itself. While a pool has a
 * reference, its memory stays mapped in place, and a freed block goes only to the same pool's
 * requests on the same stream. Afterwards its blocks stay valid, and its free memory goes elsewhere
 * once every stream of the context has passed the release. */

/* Chosen by the application. Two zeros stand for no pool. */
typedef struct {
  uint64_t first, second;
} ebbtide_pool_id;

/* Adds a reference, to a new pool if there is none with this id. */
ebbtide_status ebbtide_pool_retain(ebbtide_runtime* runtime, ebbtide_pool_id pool);
ebbtide_status ebbtide_pool_release(ebbtide_runtime* runtime, ebbtide_pool_id pool);
/* Zero if there is no such pool. */
ebbtide_status ebbtide_pool_references(ebbtide_runtime* runtime, ebbtide_pool_id pool,
                                       uint64_t* count);
/* As ebbtide_pool_retain, and says that a capture may begin on any stream. The runtime then records
 * and queries no event, so blocks recorded on other streams stay pending and waits on the host
 * fail. That lasts until ebbtide_pool_end, which keeps the reference, except while the pool's latest
 * request came from a stream that was not being captured. A pool cannot be begun twice at once. */
ebbtide_status ebbtide_pool_begin(ebbtide_runtime* runtime, ebbtide_pool_id pool);
ebbtide_status ebbtide_pool_end(ebbtide_runtime* runtime, ebbtide_pool_id pool);
/* As ebbtide_alloc, in a capture or not. The calls above for blocks apply to the result. */
ebbtide_status ebbtide_pool_alloc(ebbtide_stream* stream, ebbtide_pool_id pool, size_t bytes,
                                  void** block);
/* Whether ebbtide_alloc may take the stream's free blocks in this pool instead of failing. */
ebbtide_status ebbtide_pool_lend(ebbtide_runtime* runtime, ebbtide_pool_id pool, bool lends);

/* A pool's live blocks at one moment, in no order. It does not keep them or the pool. */
typedef struct {
  const uint64_t* blocks;
  size_t block_count;
} ebbtide_checkpoint;

ebbtide_status ebbtide_checkpoint_take(ebbtide_runtime* runtime, ebbtide_pool_id pool,
                                       ebbtide_checkpoint** checkpoint);
/* Frees the pool's live blocks and makes the checkpoint's live again, at the same addresses and
 * with whatever is there now. If blocks were recorded on other streams, it first does
 * ebbtide_synchronize. No other thread may use the pool meanwhile. */
ebbtide_status ebbtide_checkpoint_restore(ebbtide_runtime* runtime,
                                          const ebbtide_checkpoint* checkpoint);
void ebbtide_checkpoint_destroy(ebbtide_checkpoint* checkpoint);

/* ---- Figures ---- */

/* reserved_bytes = live_bytes + pending_bytes + free_bytes */
typedef struct {
  uint64_t live_bytes;
  uint64_t requested_bytes; /* live_bytes before rounding */
  uint64_t pending_bytes;   /* freed, but maybe still in use on another stream */
  uint64_t free_bytes;
  uint64_t reserved_bytes;
  uint64_t peak_live_bytes;
  uint64_t peak_requested_bytes;
  uint64_t peak_reserved_bytes;
  uint64_t allocations;
  uint64_t frees;
  uint64_t pages_created;
  uint64_t pages_released;
  uint64_t pages_moved;
  uint64_t inserted_waits;
  uint64_t out_of_memory;
} ebbtide_stats;

ebbtide_status ebbtide_get_stats(ebbtide_runtime* runtime, ebbtide_stats* stats);

/* The present amount is added - removed. */
typedef struct {
  uint64_t added, removed, peak;
} ebbtide_tally;

typedef struct {
  ebbtide_tally blocks, bytes, requested_bytes;
} ebbtide_amounts;

/* Running totals of allocations and frees. Small blocks are those of up to 1 MiB. */
typedef struct {
  ebbtide_amounts all, small, large;
} ebbtide_tallies;

ebbtide_status ebbtide_get_tallies(ebbtide_runtime* runtime, ebbtide_tallies* tallies);
ebbtide_status ebbtide_reset_peaks(ebbtide_runtime* runtime);
/* How much more could be allocated, given the limit and the device's free memory. */
ebbtide_status ebbtide_available_bytes(ebbtide_runtime* runtime, uint64_t* bytes);

/* ---- Snapshots ---- */

typedef enum { EBBTIDE_BLOCK_LIVE, EBBTIDE_BLOCK_PENDING, EBBTIDE_BLOCK_FREE } ebbtide_block_state;

typedef struct {
  uint64_t address;
  uint64_t bytes;
  uint64_t requested_bytes;
  ebbtide_block_state state;
} ebbtide_block;

typedef enum {
  EBBTIDE_EVENT_ALLOCATED,
  EBBTIDE_EVENT_FREE_REQUESTED,
  EBBTIDE_EVENT_FREE_COMPLETED,
  EBBTIDE_EVENT_MAPPED,
  EBBTIDE_EVENT_UNMAPPED,
  EBBTIDE_EVENT_OUT_OF_MEMORY
} ebbtide_event_kind;

typedef struct {
  uint64_t address; /* when out of memory, the device's free bytes instead */
  uint64_t bytes;
  uint64_t stream;       /* as from ebbtide_stream_id */
  uint64_t microseconds; /* since 1970 */
  ebbtide_event_kind kind;
} ebbtide_event;

typedef struct {
  const ebbtide_block* blocks; /* in address order; together they cover all mapped memory */
  size_t block_count;
  const ebbtide_event* events; /* oldest first */
  size_t event_count;
} ebbtide_snapshot;

/* Keeps the latest `max_events` events from now on. Zero stops recording. */
ebbtide_status ebbtide_record_history(ebbtide_runtime* runtime, size_t max_events);
ebbtide_status ebbtide_snapshot_take(ebbtide_runtime* runtime, ebbtide_snapshot** snapshot);

typedef struct {
  ebbtide_pool_id pool;
  uint64_t stream; /* as from ebbtide_stream_id; zero if there is none */
} ebbtide_owner;

/* An owner for each of the snapshot's blocks and events. They last as long as it does. */
ebbtide_status ebbtide_snapshot_owners(const ebbtide_snapshot* snapshot,
                                       const ebbtide_owner** of_blocks,
                                       const ebbtide_owner** of_events);
void ebbtide_snapshot_destroy(ebbtide_snapshot* snapshot);
/* Writes a snapshot file for `ebbtide inspect` and PyTorch's viewer, whole or not at all. */
ebbtide_status ebbtide_snapshot_save(ebbtide_runtime* runtime, const char* path);

#ifdef __cplusplus
}
#endif

#endif
