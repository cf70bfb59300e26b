// Memory straight from the driver, for when a program turns the cache off to debug its kernels.
#pragma once

#include <c10/cuda/CUDAException.h>

#include <mutex>
#include <unordered_set>

namespace ebbtide {

class Uncached {
 public:
  void* allocate(size_t bytes) {
    void* block = nullptr;
    C10_CUDA_CHECK(cudaMalloc(&block, bytes));
    std::lock_guard lock(mutex_);
    blocks_.insert(block);
    return block;
  }

  // Returns whether the block was one of these.
  bool free(void* block) {
    if (std::lock_guard lock(mutex_); blocks_.erase(block) == 0) return false;
    C10_CUDA_CHECK(cudaFree(block));
    return true;
  }

 private:
  std::mutex mutex_;
  std::unordered_set<void*> blocks_;
};

}  // namespace ebbtide
