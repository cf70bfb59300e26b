// PyTorch's private pools on one GPU. The runtime keeps the pools; this asks PyTorch's filters
// which of them a request belongs to.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <ebbtide.h>

#include <atomic>
#include <functional>
#include <shared_mutex>
#include <vector>

namespace ebbtide {

namespace caching = c10::cuda::CUDACachingAllocator;

class Pools {
 public:
  using Id = c10::MempoolId_t;
  using Filter = std::function<bool(cudaStream_t)>;

  // A pool's live blocks at one moment.
  class Checkpoint : public caching::AllocatorState {
   public:
    Checkpoint(ebbtide_runtime* runtime, Id pool);

    Id pool() const { return pool_; }
    std::vector<void*> blocks() const;
    void restore() const;

   private:
    ebbtide_runtime* runtime_;
    Id pool_;
    std::shared_ptr<ebbtide_checkpoint> saved_;
  };

  explicit Pools(ebbtide_runtime* runtime) : runtime_(runtime) {}

  void retain(Id pool);
  void begin(Id pool, Filter filter);
  void end(Id pool);
  int references(Id pool) const;
  // Destructors call these two, so a failure is only a warning.
  void release(Id pool);
  void lend(Id pool, bool lends);

  // From the latest pool whose filter accepts the stream, or else from the cache.
  ebbtide_status allocate(ebbtide_stream* wrapper, cudaStream_t stream, size_t bytes, void** block);

 private:
  void remove_filter(Id pool);

  ebbtide_runtime* runtime_;
  std::atomic<bool> has_filters_ = false;
  // Held while a filter runs, since that refers to a graph which may go once it has been removed.
  std::shared_mutex mutex_;
  std::vector<std::pair<Id, Filter>> filters_;
};

}  // namespace ebbtide
