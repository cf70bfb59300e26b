// One GPU's runtime, and the PyTorch streams that it has met.
#pragma once

#include <cuda_runtime_api.h>
#include <ebbtide.h>

#include <memory>
#include <shared_mutex>
#include <string>
#include <unordered_map>

#include "pools.hpp"

namespace ebbtide {

// Throws the PyTorch exception for a failed call. Rust has returned by now, so nothing unwinds it.
void check(ebbtide_status status);
void warn_on(ebbtide_status status);

// Never destroyed: tensors are still freed while the interpreter shuts down.
class Device {
 public:
  Device(int index, const std::string& settings);

  ebbtide_runtime* runtime() const { return runtime_; }
  Pools& pools() { return pools_; }
  ebbtide_stats stats() const;

  ebbtide_status allocate(cudaStream_t stream, size_t bytes, void** block);
  void record_stream(cudaStream_t stream, const Device& owner, void* block);
  void detach(cudaStream_t stream);

  // PyTorch's handle for each stream number in a snapshot.
  std::unordered_map<uint64_t, cudaStream_t> handles_by_id() const;

 private:
  // PyTorch promises to reuse a block only on the stream that allocated it, and programs rely on
  // that: FSDP2 reads its gradients on a stream that it never names.
  struct Wrappers {
    Wrappers(ebbtide_runtime* runtime, cudaStream_t stream);

    using Owned = std::unique_ptr<ebbtide_stream, void (*)(ebbtide_stream*)>;
    Owned recording{nullptr, ebbtide_stream_destroy};
    Owned allocating{nullptr, ebbtide_stream_destroy};
  };
  using Stream = std::shared_ptr<const Wrappers>;
  Stream attached(cudaStream_t stream);

  ebbtide_runtime* const runtime_;
  Pools pools_;
  mutable std::shared_mutex mutex_;
  std::unordered_map<cudaStream_t, Stream> streams_;
};

}  // namespace ebbtide
