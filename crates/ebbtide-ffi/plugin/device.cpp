#include "device.hpp"

#include <c10/util/Exception.h>

#include <mutex>

namespace ebbtide {

void check(ebbtide_status status) {
  switch (status) {
    case EBBTIDE_OK:
      return;
    case EBBTIDE_OUT_OF_MEMORY:
      // Libraries that retry with a smaller batch look for these first words.
      C10_THROW_ERROR(OutOfMemoryError,
                      c10::str("CUDA out of memory. ebbtide: ", ebbtide_last_error()));
    case EBBTIDE_INVALID_ARGUMENT:
      C10_THROW_ERROR(ValueError, c10::str("ebbtide: ", ebbtide_last_error()));
    default:
      C10_THROW_ERROR(Error, c10::str("ebbtide: ", ebbtide_last_error()));
  }
}

void warn_on(ebbtide_status status) {
  if (status != EBBTIDE_OK) TORCH_WARN("ebbtide: ", ebbtide_last_error());
}

static ebbtide_runtime* open_runtime(int index, const std::string& settings) {
  ebbtide_runtime* runtime = nullptr;
  check(ebbtide_open("cuda", index, settings.c_str(), &runtime));
  return runtime;
}

Device::Device(int index, const std::string& settings)
    : runtime_(open_runtime(index, settings)), pools_(runtime_) {}

ebbtide_stats Device::stats() const {
  ebbtide_stats stats;
  check(ebbtide_get_stats(runtime_, &stats));
  return stats;
}

ebbtide_status Device::allocate(cudaStream_t stream, size_t bytes, void** block) {
  return pools_.allocate(attached(stream)->allocating.get(), stream, bytes, block);
}

void Device::record_stream(cudaStream_t stream, const Device& owner, void* block) {
  const Stream user = attached(stream);
  check(&owner == this ? ebbtide_record_stream(user->recording.get(), block)
                       : ebbtide_record_peer_stream(owner.runtime_, user->recording.get(), block));
}

void Device::detach(cudaStream_t stream) {
  std::unique_lock lock(mutex_);
  // Destroyed after the lock is released, since that calls the driver.
  auto detached = streams_.extract(stream);
  lock.unlock();
}

std::unordered_map<uint64_t, cudaStream_t> Device::handles_by_id() const {
  std::shared_lock lock(mutex_);
  std::unordered_map<uint64_t, cudaStream_t> handles;
  for (const auto& [handle, stream] : streams_) {
    uint64_t id = 0;
    check(ebbtide_stream_id(stream->allocating.get(), &id));
    handles[id] = handle;
  }
  return handles;
}

Device::Wrappers::Wrappers(ebbtide_runtime* runtime, cudaStream_t stream) {
  ebbtide_stream* made = nullptr;
  check(ebbtide_stream_attach(runtime, stream, &made));
  recording.reset(made);
  check(ebbtide_stream_for_untracked_use(recording.get(), &made));
  allocating.reset(made);
}

Device::Stream Device::attached(cudaStream_t stream) {
  {
    std::shared_lock lock(mutex_);
    if (auto known = streams_.find(stream); known != streams_.end()) return known->second;
  }
  auto owned = std::make_shared<const Wrappers>(runtime_, stream);
  std::unique_lock lock(mutex_);
  return streams_.try_emplace(stream, owned).first->second;
}

}  // namespace ebbtide
