// PyTorch's caching allocator, called below tensors and Python.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/PeerToPeerAccess.h>
#include <torch/version.h>

#include "peer.hpp"

// Exported by libc10_cuda, but in no header.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*answer)(DeviceIndex));
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

class Peer {
 public:
  static std::string version() { return TORCH_VERSION; }

  explicit Peer(const Options& options) : allocator_(caching::get()) {
    if (allocator_->name() != "native") {
      throw std::runtime_error("unset PYTORCH_CUDA_ALLOC_CONF: it selects another backend");
    }
    // What the rest of PyTorch does when it initialises CUDA.
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex index) { return index == 0; });
    allocator_->init(c10::cuda::device_count());
    c10::cuda::detail::init_p2p_access_cache(c10::cuda::device_count());
    c10::CachingAllocator::setAllocatorSettings(
        options.expandable_segments ? "expandable_segments:True" : "expandable_segments:False");
    if (caching::CUDAAllocatorConfig::expandable_segments() != options.expandable_segments) {
      throw std::runtime_error("this build of PyTorch ignores expandable_segments");
    }
    allocator_->resetPeakStats(0);
    if (reserved().now > 0) throw std::runtime_error("a workload that failed has left blocks");
  }

  void* allocate(size_t bytes, cudaStream_t stream) {
    return allocator_->raw_alloc_with_stream(bytes, stream);
  }

  void free(void* block, size_t, cudaStream_t) { allocator_->raw_delete(block); }

  void note_use(void* block, cudaStream_t stream) {
    // recordStream ignores a pointer that lacks the allocator's deleter.
    c10::DataPtr borrowed(block, block, allocator_->raw_deleter(), c10::Device(c10::kCUDA, 0));
    allocator_->recordStream(borrowed, c10::cuda::getStreamFromExternal(stream, 0));
    borrowed.release_context();
  }

  Reserved reserved() {
    auto bytes = allocator_->getDeviceStats(0).reserved_bytes[0];
    return {static_cast<uint64_t>(bytes.current), static_cast<uint64_t>(bytes.peak)};
  }

  void release() { allocator_->emptyCache(); }

 private:
  caching::CUDAAllocator* allocator_;
};

}  // namespace

#include "exports.hpp"
