// The parts of PyTorch's allocator interface that ebbtide does not provide. Each one raises
// NotImplementedError, since doing nothing would let memory be reused while it is still in use.
#pragma once

#include <c10/core/AllocatorConfig.h>
#include <c10/util/env.h>
#include <torch/headeronly/version.h>

#include "pools.hpp"

#define EBBTIDE_TORCH_FROM(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace ebbtide {

[[noreturn]] inline void refuse(const char* what) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str("ebbtide does not support ", what,
                           ". Run without ebbtide to use PyTorch's allocator."));
}

class Refusals : public caching::CUDAAllocator {
  static constexpr auto kIpc = "sharing CUDA tensors between processes (IPC)";
  // From 2.14 a process group may listen for segments without having been asked to.
  static constexpr bool kNcclAlwaysListens = EBBTIDE_TORCH_FROM(14);

 public:
  Refusals() {
    // As is true of ebbtide's, and NCCL's listener then leaves the cache's segments alone.
    if (kNcclAlwaysListens) c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  }

  caching::ShareableHandle shareIpcHandle(void*) override { refuse(kIpc); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse(kIpc); }
  void* getBaseAllocation(void*, size_t*) override { refuse(kIpc); }

  // NCCL's listener registers segments, whose pages would later move. It acts on those that it has
  // just seen in a snapshot, and on whole segments' events, of which ebbtide has none to tell.
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override {
    if (!kNcclAlwaysListens ||
        c10::utils::check_env("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") == true ||
        !c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments()) {
      refuse("registering its memory with NCCL (TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK)");
    }
    for (const auto& segment : snapshot({0, 0}, false).segments) {
      if (segment.owner_private_pool_id == c10::MempoolId_t{0, 0}) continue;
      refuse(
          "making the first NCCL communicator while a graph or a MemPool has memory, unless "
          "TORCH_DIST_USE_NCCL2=0 is set");
    }
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex) override {
    refuse("listing segments by stream, since all streams share its memory");
  }
};

}  // namespace ebbtide
