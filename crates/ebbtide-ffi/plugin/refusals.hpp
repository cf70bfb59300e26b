// The parts of PyTorch's allocator interface that ebbtide does not provide. Each one raises
// NotImplementedError, since doing nothing would let memory be reused while it is still in use.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "history.hpp"

namespace ebbtide {

class Refusals : public caching::CUDAAllocator {
  using Index = c10::DeviceIndex;
  using Pool = c10::MempoolId_t;
  using State = std::shared_ptr<caching::AllocatorState>;

  static constexpr auto kGraphs = "CUDA graphs or memory pools";
  static constexpr auto kIpc = "sharing CUDA tensors between processes (IPC)";

  [[noreturn]] static void refuse(const char* what) {
    C10_THROW_ERROR(NotImplementedError,
                    c10::str("ebbtide does not support ", what,
                             ". Remove ebbtide.install() to use PyTorch's allocator."));
  }

 public:
  void beginAllocateToPool(Index, Pool, std::function<bool(cudaStream_t)>) override {
    refuse(kGraphs);
  }
  void createOrIncrefPool(Index, Pool, std::shared_ptr<CUDAAllocator>) override { refuse(kGraphs); }
  void setUseOnOOM(Index, Pool, bool) override { refuse(kGraphs); }
  State getCheckpointState(Index, Pool) override { refuse(kGraphs); }
  caching::CheckpointDelta setCheckpointPoolState(Index, State) override { refuse(kGraphs); }
  // Destructors call these two, and no pool can exist.
  void endAllocateToPool(Index, Pool) override {}
  void releasePool(Index, Pool) override {}

  caching::ShareableHandle shareIpcHandle(void*) override { refuse(kIpc); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse(kIpc); }
  void* getBaseAllocation(void*, size_t*) override { refuse(kIpc); }

  // NCCL's hooks would register pages that later move.
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override {
    refuse("registering its memory with NCCL (TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK)");
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(Index) override {
    refuse("listing segments by stream, since all streams share its memory");
  }

  bool isEnabled() const override { return true; }
  void enable(bool value) override {
    if (!value) refuse("turning the cache off");
  }
};

}  // namespace ebbtide
