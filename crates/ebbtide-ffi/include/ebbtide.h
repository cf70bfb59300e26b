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
/* The runtime and its remaining blocks go once its streams have been destroyed too. */
void ebbtide_close(ebbtide_runtime* runtime);

/* Waits for every stream, at most for the `deadline` setting. */
ebbtide_status ebbtide_synchronize(ebbtide_runtime* runtime);
/* Takes memory from the driver now, for requests of any size on any stream. */
ebbtide_status ebbtide_reserve(ebbtide_runtime* runtime, uint64_t bytes);
/* Returns to the driver every free page whose work has finished. Does not wait. */
ebbtide_status ebbtide_trim(ebbtide_runtime* runtime);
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
/* Does not wait: queued work may still use the block. Null is ignored. */
ebbtide_status ebbtide_free(ebbtide_runtime* runtime, void* block);
/* The size that was requested. */
ebbtide_status ebbtide_block_size(ebbtide_runtime* runtime, void* block, size_t* bytes);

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
void ebbtide_snapshot_destroy(ebbtide_snapshot* snapshot);
/* Writes a snapshot file for `ebbtide inspect` and PyTorch's viewer, whole or not at all. */
ebbtide_status ebbtide_snapshot_save(ebbtide_runtime* runtime, const char* path);

#ifdef __cplusplus
}
#endif

#endif
