// RMM's pool over cudaMalloc, given all the memory that it needs up front.
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/version_config.hpp>

#include "peer.hpp"

namespace {

class Peer {
 public:
  static std::string version() {
    return std::to_string(RMM_VERSION_MAJOR) + "." + std::to_string(RMM_VERSION_MINOR);
  }

  explicit Peer(const Options& options)
      : pool_(rmm::mr::cuda_memory_resource{}, rmm::align_up(options.preset_bytes, kAlignment)) {}

  void* allocate(size_t bytes, cudaStream_t stream) {
    return pool_.allocate(cuda::stream_ref{stream}, bytes, kAlignment);
  }

  void free(void* block, size_t bytes, cudaStream_t stream) {
    pool_.deallocate(cuda::stream_ref{stream}, block, bytes, kAlignment);
  }

  // Freeing on the stream that used the block last is all that this pool asks for.
  void note_use(void*, cudaStream_t) {}

  Reserved reserved() { return {pool_.pool_size(), pool_.pool_size()}; }

  // The pool's destructor gives its memory back.
  void release() {}

 private:
  static constexpr size_t kAlignment = rmm::CUDA_ALLOCATION_ALIGNMENT;
  rmm::mr::pool_memory_resource pool_;
};

}  // namespace

#include "exports.hpp"
