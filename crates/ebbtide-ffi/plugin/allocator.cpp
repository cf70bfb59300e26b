// ebbtide as PyTorch's CUDA allocator.
//
// This is a subclass and not a CUDAPluggableAllocator, because that class takes a null pointer for
// success, and throws on statistics, snapshots and cuDNN's question about workspace.
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include <array>

#include "refusals.hpp"

namespace ebbtide {
namespace {

using c10::DeviceIndex;

void free_block(void* block);

class Allocator final : public Refusals {
 public:
  explicit Allocator(std::string settings) : settings_(std::move(settings)) {}

  std::string name() override { return "ebbtide"; }
  void init(int device_count) override { device_count_ = device_count; }
  bool initialized() override { return device_count_ > 0; }

  c10::DataPtr allocate(size_t bytes) override {
    DeviceIndex index = c10::cuda::current_device();
    void* block = allocate_on(index, c10::cuda::getCurrentCUDAStream(index), bytes);
    return {block, block, &free_block, c10::Device(c10::kCUDA, index)};
  }

  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return allocate_on(c10::cuda::current_device(), stream, bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

  void raw_delete(void* block) override {
    if (block == nullptr) return;
    if (history_.enabled()) history_.freeing(block);
    if (auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    }
    // A deleter is not told the device, but a runtime refuses a block that is not its own.
    for (DeviceIndex index = 0; index < device_count_; ++index) {
      Device* device = opened(index);
      if (device == nullptr) continue;
      size_t bytes = 0;
      bool profiling = c10::memoryProfilingEnabled();
      if (profiling) ebbtide_block_size(device->runtime(), block, &bytes);
      if (ebbtide_free(device->runtime(), block) != EBBTIDE_OK) continue;
      if (profiling) report_to_profiler(index, block, -static_cast<int64_t>(bytes));
      return;
    }
    TORCH_CHECK(false, "ebbtide: ", block, " is not a live block");
  }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    // Memory that came from elsewhere, such as through DLPack, is not ours to hold back.
    if (data.get() == nullptr || data.get_deleter() != &free_block) return;
    TORCH_CHECK_NOT_IMPLEMENTED(stream.device_index() == data.device().index(),
                                "ebbtide does not support record_stream with another GPU's stream");
    open(stream.device_index()).record_stream(stream, data.get());
  }

  void emptyCache(c10::MempoolId_t) override {
    for_each_opened([](DeviceIndex, Device& device) {
      // Work that outlasts the deadline only keeps its own pages.
      ebbtide_status waited = ebbtide_synchronize(device.runtime());
      if (waited != EBBTIDE_TIMEOUT) check(waited);
      check(ebbtide_trim(device.runtime()));
    });
  }

  // cuDNN asks this before it tries algorithms that need a workspace.
  void cacheInfo(DeviceIndex index, size_t* largest_block) override {
    uint64_t available = 0;
    check(ebbtide_available_bytes(open(index).runtime(), &available));
    *largest_block = std::max<size_t>(*largest_block, available);
  }

  double getMemoryFraction(DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    return slot(index).fraction;
  }

  void setMemoryFraction(double fraction, DeviceIndex index) override {
    size_t total = getMemoryInfo(index).second;
    std::lock_guard lock(mutex_);
    TORCH_CHECK_NOT_IMPLEMENTED(
        opened(index) == nullptr,
        "ebbtide cannot change a GPU's limit after its first allocation; set the fraction earlier");
    slot(index).fraction = fraction;
    slot(index).limit_setting = c10::str("limit:", static_cast<uint64_t>(fraction * total));
  }

  caching::DeviceStats getDeviceStats(DeviceIndex index) override {
    const ebbtide_stats now = stats_or_zero(index);
    std::lock_guard lock(mutex_);
    const ebbtide_stats& start = slot(index).at_reset;
    auto level = [](c10::CachingAllocator::StatArray& pools, uint64_t current, uint64_t peak) {
      pools[0].current = static_cast<int64_t>(current);
      pools[0].peak = static_cast<int64_t>(std::max(current, peak));
    };
    caching::DeviceStats stats;
    level(stats.allocated_bytes, now.live_bytes, now.peak_live_bytes);
    level(stats.requested_bytes, now.requested_bytes, now.peak_requested_bytes);
    level(stats.reserved_bytes, now.reserved_bytes, now.peak_reserved_bytes);
    level(stats.active_bytes, now.live_bytes + now.pending_bytes, now.peak_live_bytes);
    level(stats.allocation, now.allocations - now.frees, 0);
    stats.allocation[0].allocated = now.allocations - start.allocations;
    stats.allocation[0].freed = now.frees - start.frees;
    stats.num_device_alloc = now.pages_created - start.pages_created;
    stats.num_device_free = now.pages_released - start.pages_released;
    stats.num_ooms = now.out_of_memory - start.out_of_memory;
    stats.max_split_size = -1;
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    const ebbtide_stats now = stats_or_zero(index);
    std::lock_guard lock(mutex_);
    slot(index).at_reset = now;
  }

  void resetPeakStats(DeviceIndex index) override {
    if (Device* device = opened(index)) check(ebbtide_reset_peaks(device->runtime()));
  }

  bool isHistoryEnabled() override { return history_.enabled(); }

  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t max_entries,
                     caching::RecordContext when, bool,
                     const std::vector<std::string>& skip_actions) override {
    History::Options options;
    if (enabled) options = {std::max<size_t>(max_entries, 1), gather, when, {}};
    for (const auto& action : skip_actions) {
      options.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    std::lock_guard lock(mutex_);
    history_.configure(options);
    for_each_opened([&](DeviceIndex, Device& device) {
      check(ebbtide_record_history(device.runtime(), options.max_events));
    });
  }

  caching::SnapshotInfo snapshot(c10::MempoolId_t, bool include_traces) override {
    caching::SnapshotInfo snapshot{};
    snapshot.device_traces.resize(device_count_);
    snapshot.config_metadata.expandable_segments = true;
    snapshot.config_metadata.max_split_size = SIZE_MAX;
    for_each_opened([&](DeviceIndex index, Device& device) {
      history_.append(index, device, include_traces, snapshot);
    });
    return snapshot;
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  // PyTorch notes that the two GPUs can reach each other before it calls this, and never asks again.
  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    check(ebbtide_share_memory_with(open(owner).runtime(), user));
    // For tensors whose memory is not ours.
    c10::cuda::CUDAGuard guard(user);
    cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
    if (error == cudaErrorPeerAccessAlreadyEnabled) error = (cudaGetLastError(), cudaSuccess);
    C10_CUDA_CHECK(error);
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool) override {
    if (to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    auto stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
    stream.synchronize();
  }

  // A runtime is opened at its GPU's first use, so that no other GPU gets a context.
  Device& open(DeviceIndex index) {
    if (Device* device = opened(index)) return *device;
    std::lock_guard lock(mutex_);
    if (opened(index) == nullptr) {
      auto device = std::make_unique<Device>(index, settings_ + "," + slot(index).limit_setting);
      check(ebbtide_record_history(device->runtime(), history_.max_events()));
      slot(index).device = device.release();
    }
    return *opened(index);
  }

  Device* opened(DeviceIndex index) { return slot(index).device; }

 private:
  struct Slot {
    std::atomic<Device*> device = nullptr;
    double fraction = 1.0;
    std::string limit_setting;
    ebbtide_stats at_reset{};
  };

  Slot& slot(DeviceIndex index) {
    TORCH_CHECK(index >= 0 && static_cast<size_t>(index) < slots_.size(), "ebbtide: no GPU ",
                static_cast<int>(index));
    return slots_[index];
  }

  template <typename Visit>
  void for_each_opened(Visit visit) {
    for (DeviceIndex index = 0; index < device_count_; ++index) {
      if (Device* device = opened(index)) visit(index, *device);
    }
  }

  ebbtide_stats stats_or_zero(DeviceIndex index) {
    Device* device = opened(index);
    return device ? device->stats() : ebbtide_stats{};
  }

  void* allocate_on(DeviceIndex index, cudaStream_t stream, size_t bytes) {
    if (bytes == 0) return nullptr;
    TORCH_CHECK(initialized(), "ebbtide: CUDA is not initialised; call torch.cuda.init()");
    void* block = nullptr;
    try {
      check(open(index).allocate(stream, bytes, &block));
    } catch (const c10::OutOfMemoryError&) {
      report_out_of_memory(index, bytes);
      throw;
    }
    if (history_.enabled()) history_.allocated(block);
    if (c10::memoryProfilingEnabled()) report_to_profiler(index, block, bytes);
    if (auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    }
    return block;
  }

  void report_to_profiler(DeviceIndex index, void* block, int64_t change) {
    const ebbtide_stats stats = stats_or_zero(index);
    c10::reportMemoryUsageToProfiler(block, change, stats.live_bytes, stats.reserved_bytes,
                                     c10::Device(c10::kCUDA, index));
  }

  void report_out_of_memory(DeviceIndex index, size_t bytes) {
    const ebbtide_stats stats = stats_or_zero(index);
    c10::reportOutOfMemoryToProfiler(bytes, stats.live_bytes, stats.reserved_bytes,
                                     c10::Device(c10::kCUDA, index));
    std::unique_lock lock(mutex_);
    auto observers = observers_;
    // An observer takes the GIL, and usually a snapshot.
    lock.unlock();
    for (const auto& observer : observers) {
      auto [free, total] = getMemoryInfo(index);
      observer(index, bytes, total, free);
    }
  }

  const std::string settings_;
  std::atomic<int> device_count_ = 0;
  History history_;
  std::mutex mutex_;
  std::array<Slot, C10_COMPILE_TIME_MAX_GPUS> slots_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

Allocator* installed = nullptr;

void free_block(void* block) { installed->raw_delete(block); }

// Python calls through ctypes, which no exception may cross.
template <typename Body>
const char* error_of(Body body) noexcept {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace

// Each returns null, or the text of an error.
extern "C" {

C10_EXPORT const char* ebbtide_torch_install(const char* settings) {
  return error_of([&] {
    TORCH_CHECK(ebbtide_abi_version() == EBBTIDE_ABI_VERSION,
                "libebbtide_ffi.so and the plug-in come from different versions of ebbtide");
    TORCH_CHECK(!caching::get()->initialized(),
                "PyTorch's allocator is already in use; call ebbtide.install() earlier");
    installed = new Allocator(settings);
    caching::allocator.store(installed);
    // torch.accelerator finds the allocator here.
    c10::SetAllocator(c10::kCUDA, installed);
  });
}

C10_EXPORT const char* ebbtide_torch_runtime(int device, ebbtide_runtime** runtime) {
  return error_of([&] { *runtime = installed->open(device).runtime(); });
}

C10_EXPORT const char* ebbtide_torch_detach_stream(int device, cudaStream_t stream) {
  return error_of([&] {
    if (Device* opened = installed->opened(device)) opened->detach(stream);
  });
}
}

}  // namespace ebbtide
