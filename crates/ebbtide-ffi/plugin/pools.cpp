#include "pools.hpp"

#include <algorithm>
#include <mutex>

#include "device.hpp"

namespace ebbtide {
namespace {

ebbtide_pool_id for_c(Pools::Id pool) { return {pool.first, pool.second}; }

}  // namespace

Pools::Checkpoint::Checkpoint(ebbtide_runtime* runtime, Id pool) : runtime_(runtime), pool_(pool) {
  ebbtide_checkpoint* saved = nullptr;
  check(ebbtide_checkpoint_take(runtime, for_c(pool), &saved));
  saved_.reset(saved, ebbtide_checkpoint_destroy);
}

std::vector<void*> Pools::Checkpoint::blocks() const {
  std::vector<void*> blocks;
  for (size_t i = 0; i < saved_->block_count; ++i) {
    blocks.push_back(reinterpret_cast<void*>(saved_->blocks[i]));
  }
  return blocks;
}

void Pools::Checkpoint::restore() const {
  check(ebbtide_checkpoint_restore(runtime_, saved_.get()));
}

void Pools::retain(Id pool) { check(ebbtide_pool_retain(runtime_, for_c(pool))); }

// PyTorch's allocator raises RuntimeError for these two, and not ValueError.
void Pools::begin(Id pool, Filter filter) {
  std::unique_lock lock(mutex_);
  TORCH_CHECK(ebbtide_pool_begin(runtime_, for_c(pool)) == EBBTIDE_OK,
              "ebbtide: ", ebbtide_last_error());
  filters_.emplace_back(pool, std::move(filter));
  has_filters_ = true;
}

void Pools::end(Id pool) {
  remove_filter(pool);
  TORCH_CHECK(ebbtide_pool_end(runtime_, for_c(pool)) == EBBTIDE_OK,
              "ebbtide: ", ebbtide_last_error());
}

int Pools::references(Id pool) const {
  uint64_t count = 0;
  check(ebbtide_pool_references(runtime_, for_c(pool), &count));
  return static_cast<int>(count);
}

void Pools::release(Id pool) {
  // A capture that failed is released without having been ended.
  if (references(pool) == 1) remove_filter(pool);
  warn_on(ebbtide_pool_release(runtime_, for_c(pool)));
}

void Pools::lend(Id pool, bool lends) { warn_on(ebbtide_pool_lend(runtime_, for_c(pool), lends)); }

ebbtide_status Pools::allocate(ebbtide_stream* wrapper, cudaStream_t stream, size_t bytes,
                               void** block) {
  if (has_filters_.load(std::memory_order_acquire)) {
    std::shared_lock lock(mutex_);
    auto latest = std::find_if(filters_.rbegin(), filters_.rend(),
                               [&](const auto& entry) { return entry.second(stream); });
    if (latest != filters_.rend()) {
      return ebbtide_pool_alloc(wrapper, for_c(latest->first), bytes, block);
    }
  }
  return ebbtide_alloc(wrapper, bytes, block);
}

void Pools::remove_filter(Id pool) {
  std::unique_lock lock(mutex_);
  auto is_its = [&](const auto& entry) { return entry.first == pool; };
  filters_.erase(std::remove_if(filters_.begin(), filters_.end(), is_its), filters_.end());
  has_filters_ = !filters_.empty();
}

}  // namespace ebbtide
