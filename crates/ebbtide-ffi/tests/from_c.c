/* Uses the C interface on the host backend, where a block is ordinary memory.
 * Usage: from_c SCRATCH_FOLDER */
#include <ebbtide.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MIB ((size_t)1 << 20)

#define CHECK(condition)                                                                   \
  do {                                                                                     \
    if (!(condition)) {                                                                    \
      fprintf(stderr, "%s, line %d: %s\nlast error: %s\n", __func__, __LINE__, #condition, \
              ebbtide_last_error());                                                       \
      exit(1);                                                                             \
    }                                                                                      \
  } while (0)
#define OK(call) CHECK((call) == EBBTIDE_OK)
#define FAILS(call, status, cause) CHECK((call) == (status) && strstr(ebbtide_last_error(), cause))

static ebbtide_runtime* runtime;
static ebbtide_stream *first, *second;
static const char* scratch;

static ebbtide_stats stats(void) {
  ebbtide_stats now;
  OK(ebbtide_get_stats(runtime, &now));
  CHECK(now.reserved_bytes == now.live_bytes + now.pending_bytes + now.free_bytes);
  return now;
}

static void* allocate(ebbtide_stream* stream, size_t bytes) {
  void* block = NULL;
  OK(ebbtide_alloc(stream, bytes, &block));
  CHECK((uintptr_t)block % 256 == 0);
  return block;
}

static void a_block_is_counted_until_it_is_freed_and_trimmed(void) {
  void* block = memset(allocate(first, 1000), 7, 1000);
  size_t bytes = 0;
  OK(ebbtide_block_size(runtime, block, &bytes));
  CHECK(bytes == 1000 && stats().requested_bytes == 1000 && stats().live_bytes == 1024);
  OK(ebbtide_free(runtime, block));
  CHECK(stats().allocations == 1 && stats().frees == 1 && stats().peak_requested_bytes == 1000);
  OK(ebbtide_synchronize(runtime));
  OK(ebbtide_trim(runtime));
  OK(ebbtide_reset_peaks(runtime));
  CHECK(stats().peak_reserved_bytes == 0 && stats().pages_released == stats().pages_created);
}

static void zero_bytes_is_a_null_block_that_every_call_accepts(void) {
  CHECK(allocate(first, 0) == NULL);
  OK(ebbtide_record_stream(second, NULL));
  OK(ebbtide_free(runtime, NULL));
}

static void reserved_memory_serves_later_requests(void) {
  OK(ebbtide_reserve(runtime, 64 * MIB));
  uint64_t pages = stats().pages_created;
  allocate(second, 60 * MIB);
  CHECK(pages > 0 && stats().pages_created == pages);
}

static void out_of_memory_leaves_the_runtime_usable(void) {
  void* block = &block;
  uint64_t available = 0;
  FAILS(ebbtide_alloc(first, 257 * MIB, &block), EBBTIDE_OUT_OF_MEMORY, "limit");
  CHECK(ebbtide_alloc(first, SIZE_MAX, &block) != EBBTIDE_OK);
  CHECK(block == &block && stats().out_of_memory >= 1);
  allocate(first, 200 * MIB);
  OK(ebbtide_available_bytes(runtime, &available));
  CHECK(available <= 56 * MIB);
}

static void a_recorded_block_is_pending_until_its_stream_finishes(void) {
  OK(ebbtide_set_pending_budget(runtime, EBBTIDE_BUDGET_OFF));
  void* block = allocate(first, 64 * MIB);
  OK(ebbtide_stream_wait_for(second, first));
  OK(ebbtide_record_stream(second, block));
  OK(ebbtide_free(runtime, block));
  CHECK(stats().pending_bytes == 64 * MIB);
  OK(ebbtide_stream_synchronize(second));
  allocate(first, 64 * MIB);
  CHECK(stats().pending_bytes == 0 && stats().reserved_bytes < 128 * MIB);
}

static void misuse_is_an_error_that_names_its_cause(void) {
  ebbtide_runtime* other = NULL;
  ebbtide_stream* stream = NULL;
  void* handle = NULL;
  char* block = allocate(first, 4096);
  FAILS(ebbtide_free(runtime, block + 256), EBBTIDE_INVALID_ARGUMENT, "not a live block");
  OK(ebbtide_free(runtime, block));
  FAILS(ebbtide_free(runtime, block), EBBTIDE_INVALID_ARGUMENT, "not a live block");
  FAILS(ebbtide_record_stream(second, block), EBBTIDE_INVALID_ARGUMENT, "not a live block");
  FAILS(ebbtide_alloc(NULL, 1, &handle), EBBTIDE_INVALID_ARGUMENT, "the stream is null");
  FAILS(ebbtide_alloc(first, 1, NULL), EBBTIDE_INVALID_ARGUMENT, "result pointer is null");
  FAILS(ebbtide_trim(NULL), EBBTIDE_INVALID_ARGUMENT, "the runtime is null");
  CHECK(stats().live_bytes == 0);

  FAILS(ebbtide_open("gpu", 0, NULL, &other), EBBTIDE_INVALID_ARGUMENT, "gpu");
  FAILS(ebbtide_open(NULL, 0, NULL, &other), EBBTIDE_INVALID_ARGUMENT, "the backend is null");
  FAILS(ebbtide_open("host", 0, "limt:1GiB", &other), EBBTIDE_INVALID_ARGUMENT, "limit");
  FAILS(ebbtide_check_settings("limit"), EBBTIDE_INVALID_ARGUMENT, "key:value");
  FAILS(ebbtide_check_settings("\xff"), EBBTIDE_INVALID_ARGUMENT, "UTF-8");
  FAILS(ebbtide_stream_attach(runtime, NULL, &stream), EBBTIDE_UNSUPPORTED, "CUDA");
  FAILS(ebbtide_share_memory_with(runtime, 0), EBBTIDE_UNSUPPORTED, "CUDA");
  FAILS(ebbtide_stream_handle(first, &handle), EBBTIDE_UNSUPPORTED, "CUDA");
  ebbtide_close(NULL);
  ebbtide_stream_destroy(NULL);
  ebbtide_snapshot_destroy(NULL);
}

static void an_untracked_stream_reuses_its_own_block_at_once(void) {
  ebbtide_stream* untracked = NULL;
  OK(ebbtide_stream_for_untracked_use(first, &untracked));
  void* block = allocate(untracked, 1 << 20);
  OK(ebbtide_record_stream(first, block));
  OK(ebbtide_free(runtime, block));
  CHECK(stats().pending_bytes == 0 && allocate(untracked, 1 << 20) == block);
  OK(ebbtide_free(runtime, block));
  ebbtide_stream_destroy(untracked);
}

static void a_snapshot_has_the_blocks_and_the_events(void) {
  uint64_t id = 0, covered = 0;
  ebbtide_snapshot* snapshot = NULL;
  OK(ebbtide_stream_id(second, &id));
  OK(ebbtide_record_history(runtime, 100));
  uint64_t kept = (uintptr_t)allocate(second, 1000);
  OK(ebbtide_free(runtime, allocate(second, 2000)));
  OK(ebbtide_snapshot_take(runtime, &snapshot));

  for (size_t i = 0; i < snapshot->block_count; ++i) {
    const ebbtide_block* block = &snapshot->blocks[i];
    CHECK((block->state == EBBTIDE_BLOCK_LIVE) == (block->address == kept));
    CHECK(block->requested_bytes == (block->address == kept ? 1000 : 0));
    covered += block->bytes;
  }
  CHECK(covered == stats().reserved_bytes);
  CHECK(snapshot->event_count >= 5 && snapshot->events[0].kind == EBBTIDE_EVENT_MAPPED);
  const ebbtide_event* last = &snapshot->events[snapshot->event_count - 3];
  CHECK(last[0].kind == EBBTIDE_EVENT_ALLOCATED && last[0].bytes == 2000 && last[0].stream == id);
  CHECK(last[1].kind == EBBTIDE_EVENT_FREE_REQUESTED && last[1].address == last[0].address);
  CHECK(last[2].kind == EBBTIDE_EVENT_FREE_COMPLETED);
  CHECK(llabs((long long)(last[2].microseconds / 1000000) - time(NULL)) < 3600);
  ebbtide_snapshot_destroy(snapshot);

  char path[4096];
  snprintf(path, sizeof path, "%s/snapshot.pickle", scratch);
  OK(ebbtide_snapshot_save(runtime, path));
  snprintf(path, sizeof path, "%s/absent/snapshot.pickle", scratch);
  FAILS(ebbtide_snapshot_save(runtime, path), EBBTIDE_FAILED, "absent");
}

static void warnings_name_a_size_with_no_unit(void) {
  const char* warnings;
  OK(ebbtide_settings_warnings("limit:1GiB", &warnings));
  CHECK(strcmp(warnings, "") == 0);
  OK(ebbtide_settings_warnings("headroom:70", &warnings));
  CHECK(strstr(warnings, "`headroom` is \"70\", which counts as bytes"));
  FAILS(ebbtide_settings_warnings("limit:much", &warnings), EBBTIDE_INVALID_ARGUMENT, "much");
}

static void the_limit_can_change_but_never_exceeds_the_setting(void) {
  void *kept = allocate(first, 32 * MIB), *block;
  OK(ebbtide_set_limit(runtime, 48 * MIB));
  FAILS(ebbtide_alloc(first, 32 * MIB, &block), EBBTIDE_OUT_OF_MEMORY, "limit of 48.00 MiB");
  OK(ebbtide_set_limit(runtime, EBBTIDE_NO_LIMIT));
  OK(ebbtide_free(runtime, allocate(first, 32 * MIB)));
  FAILS(ebbtide_alloc(first, 240 * MIB, &block), EBBTIDE_OUT_OF_MEMORY, "limit of 256.00 MiB");
  OK(ebbtide_free(runtime, kept));
}

static void tallies_keep_totals_and_peaks_by_size(void) {
  ebbtide_tallies tallies;
  OK(ebbtide_free(runtime, allocate(first, MIB + 1)));
  allocate(first, 100);
  allocate(first, MIB);
  OK(ebbtide_get_tallies(runtime, &tallies));
  CHECK(tallies.all.blocks.added == 3 && tallies.all.blocks.peak == 2);
  CHECK(tallies.small.bytes.added == MIB + 256 && tallies.small.bytes.removed == 0);
  CHECK(tallies.small.requested_bytes.peak == MIB + 100);
  CHECK(tallies.large.bytes.removed == MIB + 256 && tallies.large.blocks.peak == 1);
  OK(ebbtide_reset_peaks(runtime));
  OK(ebbtide_get_tallies(runtime, &tallies));
  CHECK(tallies.large.blocks.peak == 0 && tallies.all.bytes.peak == stats().live_bytes);
}

static void a_pool_keeps_its_memory_and_goes_back_to_a_checkpoint(void) {
  const ebbtide_pool_id pool = {0, 7};
  ebbtide_checkpoint* checkpoint;
  ebbtide_snapshot* snapshot;
  const ebbtide_owner *of_blocks, *of_events;
  uint64_t references, stream;
  void* block;
  FAILS(ebbtide_pool_alloc(first, pool, MIB, &block), EBBTIDE_INVALID_ARGUMENT, "(0, 7) does not");
  OK(ebbtide_record_history(runtime, 100));
  OK(ebbtide_pool_retain(runtime, pool));
  OK(ebbtide_pool_begin(runtime, pool));
  FAILS(ebbtide_pool_begin(runtime, pool), EBBTIDE_INVALID_ARGUMENT, "already recording");
  OK(ebbtide_pool_alloc(second, pool, MIB, &block));
  OK(ebbtide_pool_end(runtime, pool));
  FAILS(ebbtide_pool_end(runtime, pool), EBBTIDE_INVALID_ARGUMENT, "not recording");
  OK(ebbtide_pool_lend(runtime, pool, false));
  OK(ebbtide_pool_references(runtime, pool, &references));
  CHECK(references == 2);

  OK(ebbtide_stream_id(second, &stream));
  OK(ebbtide_snapshot_take(runtime, &snapshot));
  OK(ebbtide_snapshot_owners(snapshot, &of_blocks, &of_events));
  CHECK(snapshot->block_count == 2 && snapshot->event_count == 2);
  CHECK(of_blocks[1].pool.second == 7 && of_blocks[1].stream == stream);
  CHECK(of_events[1].pool.second == 7 && snapshot->events[1].stream == stream);
  ebbtide_snapshot_destroy(snapshot);

  OK(ebbtide_checkpoint_take(runtime, pool, &checkpoint));
  CHECK(checkpoint->block_count == 1 && checkpoint->blocks[0] == (uintptr_t)block);
  memset(block, 9, MIB);
  OK(ebbtide_free(runtime, block));
  OK(ebbtide_pool_release(runtime, pool));
  OK(ebbtide_synchronize(runtime));
  OK(ebbtide_trim(runtime));
  OK(ebbtide_checkpoint_restore(runtime, checkpoint));
  CHECK(((char*)block)[MIB - 1] == 9 && stats().live_bytes == MIB);

  OK(ebbtide_pool_release(runtime, pool));
  FAILS(ebbtide_pool_release(runtime, pool), EBBTIDE_INVALID_ARGUMENT, "does not exist");
  OK(ebbtide_pool_retain(runtime, pool));
  FAILS(ebbtide_checkpoint_restore(runtime, checkpoint), EBBTIDE_INVALID_ARGUMENT, "not the one");
  ebbtide_checkpoint_destroy(checkpoint);
  OK(ebbtide_free(runtime, block));
  OK(ebbtide_synchronize(runtime));
  CHECK(stats().reserved_bytes == 0);
}

static void a_block_outlives_its_free_until_another_runtime_s_stream_has_passed(void) {
  ebbtide_runtime* other;
  ebbtide_stream* peer;
  void* block = allocate(first, MIB);
  OK(ebbtide_open("host", 0, "limit:16MiB", &other));
  OK(ebbtide_stream_create(other, &peer));
  FAILS(ebbtide_record_peer_stream(other, peer, block), EBBTIDE_INVALID_ARGUMENT, "not a live");
  OK(ebbtide_record_peer_stream(runtime, peer, block));
  OK(ebbtide_free(runtime, block));
  CHECK(stats().live_bytes == MIB);
  OK(ebbtide_synchronize(runtime));
  CHECK(stats().live_bytes == 0);
  ebbtide_stream_destroy(peer);
  ebbtide_close(other);
}

static void* fill_and_check(void* stream) {
  int mark = stream == first ? 1 : 2;
  for (size_t i = 1; i <= 2000; ++i) {
    size_t bytes = 1 + i * 7919 % 50000;
    char* block = memset(allocate(stream, bytes), mark, bytes);
    CHECK(block[0] == mark && memcmp(block, block + 1, bytes - 1) == 0);
    OK(ebbtide_free(runtime, block));
  }
  return NULL;
}

static void threads_share_a_runtime(void) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, fill_and_check, second) == 0);
  fill_and_check(first);
  CHECK(pthread_join(thread, NULL) == 0);
  CHECK(stats().frees == 4000 && stats().live_bytes == 0);
}

static void run(void (*test)(void)) {
  OK(ebbtide_open("host", 0, "limit:256MiB", &runtime));
  OK(ebbtide_stream_create(runtime, &first));
  OK(ebbtide_stream_create(runtime, &second));
  test();
  /* The streams outlive the runtime's handle, and some tests leave blocks. */
  ebbtide_close(runtime);
  OK(ebbtide_stream_synchronize(first));
  ebbtide_stream_destroy(first);
  ebbtide_stream_destroy(second);
}

int main(int argc, char** argv) {
  CHECK(argc == 2 && ebbtide_abi_version() == EBBTIDE_ABI_VERSION);
  scratch = argv[1];
  run(a_block_is_counted_until_it_is_freed_and_trimmed);
  run(zero_bytes_is_a_null_block_that_every_call_accepts);
  run(reserved_memory_serves_later_requests);
  run(out_of_memory_leaves_the_runtime_usable);
  run(a_recorded_block_is_pending_until_its_stream_finishes);
  run(misuse_is_an_error_that_names_its_cause);
  run(an_untracked_stream_reuses_its_own_block_at_once);
  run(a_snapshot_has_the_blocks_and_the_events);
  run(warnings_name_a_size_with_no_unit);
  run(the_limit_can_change_but_never_exceeds_the_setting);
  run(tallies_keep_totals_and_peaks_by_size);
  run(a_pool_keeps_its_memory_and_goes_back_to_a_checkpoint);
  run(a_block_outlives_its_free_until_another_runtime_s_stream_has_passed);
  run(threads_share_a_runtime);
  return 0;
}
