// What RMM's resources share as peers. Each is given its memory up front.
#pragma once

#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/version_config.hpp>

#include "peer.hpp"

template <typename Resource>
class RmmPeer {
 public:
  static std::string version() {
    return std::to_string(RMM_VERSION_MAJOR) + "." + std::to_string(RMM_VERSION_MINOR);
  }

  void* allocate(size_t bytes, cudaStream_t stream) {
    return resource_.allocate(cuda::stream_ref{stream}, bytes, kAlignment);
  }

  void free(void* block, size_t bytes, cudaStream_t stream) {
    resource_.deallocate(cuda::stream_ref{stream}, block, bytes, kAlignment);
  }

  // Freeing on the stream that used the block last is all that RMM asks for.
  void note_use(void*, cudaStream_t) {}

  // The resource's destructor gives its memory back.
  void release() {}

 protected:
  static constexpr size_t kAlignment = rmm::CUDA_ALLOCATION_ALIGNMENT;

  explicit RmmPeer(size_t bytes) : resource_(rmm::mr::cuda_memory_resource{}, bytes) {}

  Resource resource_;
};
