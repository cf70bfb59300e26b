// ebbtide as PyTorch's CUDA allocator.
//
// This is a subclass and not a CUDAPluggableAllocator, because that class takes a null pointer for
// success, and throws on statistics, snapshots and cuDNN's question about workspace.
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include <array>

#include "figures.hpp"
#include "history.hpp"
#include "refusals.hpp"
#include "uncached.hpp"

namespace ebbtide {
namespace {

using c10::DeviceIndex;

// PyTorch rounds sizes to this, so programs may count on that alignment.
constexpr auto kDefaultSettings = "round_to:512,";
constexpr size_t kExabyte = size_t{1} << 60;

void free_block(void* block);
void free_uncached(void* block);

class Allocator final : public Refusals {
 public:
  explicit Allocator(const std::string& settings) : settings_(kDefaultSettings + settings) {}

  std::string name() override { return "ebbtide"; }
  void init(int device_count) override { device_count_ = device_count; }
  bool initialized() override { return device_count_ > 0; }

  bool isEnabled() const override { return is_caching_.load(std::memory_order_relaxed); }
  void enable(bool value) override { is_caching_ = value; }

  c10::DataPtr allocate(size_t bytes) override {
    DeviceIndex index = c10::cuda::current_device();
    if (!isEnabled()) return owning(uncached_.allocate(bytes), index, &free_uncached);
    return owning(allocate_on(index, c10::cuda::getCurrentCUDAStream(index), bytes), index);
  }

  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    if (!isEnabled()) return uncached_.allocate(bytes);
    return allocate_on(c10::cuda::current_device(), stream, bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

  void raw_delete(void* block) override {
    if (block == nullptr) return;
    note_free(block);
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
    TORCH_CHECK(uncached_.free(block), "ebbtide: ", block, " is not a live block");
  }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    // Memory that came from elsewhere, such as through DLPack, is not ours to hold back.
    if (data.get() == nullptr || data.get_deleter() != &free_block) return;
    open(stream.device_index()).record_stream(stream, open(data.device().index()), data.get());
  }

  // A MemPool's destructor calls this with its id, for which the wait alone returns its pages.
  void emptyCache(Pools::Id pool) override {
    History::Stack stack = history_.gather(caching::RecordContext::ALL);
    for_each_opened([&](DeviceIndex index, Device& device) {
      const uint64_t released_before = device.stats().pages_released;
      ebbtide_status status = ebbtide_synchronize(device.runtime());
      // Nothing goes back during a capture. Work that outlasts the deadline keeps its own pages.
      if (status == EBBTIDE_UNSUPPORTED) return;
      if (status == EBBTIDE_TIMEOUT) status = EBBTIDE_OK;
      if (status == EBBTIDE_OK && pool == kNoPool) status = ebbtide_trim(device.runtime());
      warn_on(status);
      if (stack) history_.released(index, released_before, device.stats().pages_released, stack);
    });
  }

  void createOrIncrefPool(DeviceIndex index, Pools::Id pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    if (source) refuse("a MemPool with an allocator of its own");
    pools(index).retain(pool);
  }

  void beginAllocateToPool(DeviceIndex index, Pools::Id pool, Pools::Filter filter) override {
    pools(index).begin(pool, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex index, Pools::Id pool) override { pools(index).end(pool); }
  void releasePool(DeviceIndex index, Pools::Id pool) override { pools(index).release(pool); }

  int getPoolUseCount(DeviceIndex index, Pools::Id pool) override {
    return pools(index).references(pool);
  }

  void setUseOnOOM(DeviceIndex index, Pools::Id pool, bool lends) override {
    pools(index).lend(pool, lends);
  }

  // It keeps large segments from being cut up, and ebbtide joins holes instead.
  void setNoSplit(DeviceIndex, Pools::Id) override {}

  bool checkPoolLiveAllocations(DeviceIndex index, Pools::Id pool,
                                const std::unordered_set<void*>& expected) override {
    const auto live = Pools::Checkpoint(open(index).runtime(), pool).blocks();
    return std::unordered_set<void*>(live.begin(), live.end()) == expected;
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex index,
                                                              Pools::Id pool) override {
    return std::make_shared<Pools::Checkpoint>(open(index).runtime(), pool);
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex index, std::shared_ptr<caching::AllocatorState> state) override {
    const auto* saved = dynamic_cast<const Pools::Checkpoint*>(state.get());
    TORCH_CHECK(saved, "ebbtide: this is not one of its checkpoints");
    caching::CheckpointDelta delta;
    delta.ptrs_freed = Pools::Checkpoint(open(index).runtime(), saved->pool()).blocks();
    saved->restore();
    for (void* block : delta.ptrs_freed) note_free(block);
    for (void* block : saved->blocks()) {
      note_allocation(block);
      delta.dataptrs_allocd.push_back(owning(block, index));
    }
    return delta;
  }

  // cuDNN asks this before it tries algorithms that need a workspace.
  void cacheInfo(DeviceIndex index, size_t* largest_block) override {
    uint64_t available = 0;
    check(ebbtide_available_bytes(open(index).runtime(), &available));
    *largest_block = std::max<size_t>(*largest_block, available);
  }

  double getMemoryFraction(DeviceIndex index) override { return slot(index).fraction; }

  void setMemoryFraction(double fraction, DeviceIndex index) override {
    TORCH_CHECK_VALUE(0 <= fraction && fraction <= 1, "Invalid fraction value: ", fraction);
    const auto bytes = static_cast<uint64_t>(fraction * getMemoryInfo(index).second);
    check(ebbtide_set_limit(open(index).runtime(), fraction < 1 ? bytes : EBBTIDE_NO_LIMIT));
    slot(index).fraction = fraction;
  }

  caching::DeviceStats getDeviceStats(DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    return device_stats(figures(index), slot(index).at_reset);
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    slot(index).at_reset = figures(index);
  }

  void resetPeakStats(DeviceIndex index) override {
    if (Device* device = opened(index)) check(ebbtide_reset_peaks(device->runtime()));
  }

  bool isHistoryEnabled() override { return history_.enabled(); }

  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t max_entries,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skip_actions) override {
    History::Options options;
    if (enabled) options = {std::max<size_t>(max_entries, 1), gather, when, {}};
    for (const auto& action : skip_actions) {
      options.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    std::lock_guard lock(mutex_);
    if (!history_.configure(options, clear)) return;
    for_each_opened([&](DeviceIndex, Device& device) {
      check(ebbtide_record_history(device.runtime(), options.max_events));
    });
  }

  caching::SnapshotInfo snapshot(Pools::Id pool, bool include_traces) override {
    caching::SnapshotInfo snapshot{};
    snapshot.device_traces.resize(device_count_);
    snapshot.config_metadata.expandable_segments = true;
    snapshot.config_metadata.max_split_size = SIZE_MAX;
    for_each_opened([&](DeviceIndex index, Device& device) {
      history_.append(index, device, include_traces, snapshot);
    });
    auto& segments = snapshot.segments;
    auto is_unwanted = [&](const auto& segment) {
      return pool != kNoPool && segment.owner_private_pool_id != pool;
    };
    segments.erase(std::remove_if(segments.begin(), segments.end(), is_unwanted), segments.end());
    return snapshot;
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

#if EBBTIDE_TORCH_FROM(12)
  // These hear of requests that a setting of PyTorch's allocator turns down, so never of ours.
  void attachOomRejectionObserver(caching::OomRejectionObserver) override {}
#endif

  // PyTorch notes that the two GPUs can reach each other before it calls this, and never asks
  // again.
  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    check(ebbtide_share_memory_with(open(owner).runtime(), user));
    // For tensors whose memory is not ours.
    c10::cuda::CUDAGuard guard(user);
    cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
    if (error == cudaErrorPeerAccessAlreadyEnabled) error = (cudaGetLastError(), cudaSuccess);
    C10_CUDA_CHECK(error);
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool has_peer_access) override {
    // Only this kind of copy can be captured.
    if (to_device == from_device || has_peer_access) {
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
      auto device = std::make_unique<Device>(index, settings_);
      check(ebbtide_record_history(device->runtime(), history_.max_events()));
      slot(index).device = device.release();
    }
    return *opened(index);
  }

  Device* opened(DeviceIndex index) { return slot(index).device; }

 private:
  struct Slot {
    std::atomic<Device*> device = nullptr;
    std::atomic<double> fraction = 1.0;
    std::atomic<uint64_t> failed_requests = 0;
    Figures at_reset;
  };

  static constexpr Pools::Id kNoPool{0, 0};

  static c10::DataPtr owning(void* block, DeviceIndex index, c10::DeleterFnPtr free = &free_block) {
    return {block, block, free, c10::Device(c10::kCUDA, index)};
  }

  Pools& pools(DeviceIndex index) { return open(index).pools(); }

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

  Figures figures(DeviceIndex index) {
    Figures now;
    if (Device* device = opened(index)) {
      now.stats = device->stats();
      check(ebbtide_get_tallies(device->runtime(), &now.tallies));
    }
    now.failed_requests = slot(index).failed_requests;
    return now;
  }

  void* allocate_on(DeviceIndex index, cudaStream_t stream, size_t bytes) {
    if (bytes == 0) return nullptr;
    TORCH_CHECK(initialized(), "ebbtide: CUDA is not initialised; call torch.cuda.init()");
    TORCH_CHECK_WITH(OutOfMemoryError, bytes < kExabyte,
                     "CUDA out of memory. Tried to allocate more than 1EB memory.");
    void* block = nullptr;
    const ebbtide_status status = open(index).allocate(stream, bytes, &block);
    if (status == EBBTIDE_OUT_OF_MEMORY) fail_request(index, bytes, ebbtide_last_error());
    check(status);
    note_allocation(block);
    if (c10::memoryProfilingEnabled()) report_to_profiler(index, block, bytes);
    return block;
  }

  void note_allocation(void* block) {
    if (history_.enabled()) history_.allocated(block);
    if (auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    }
  }

  void note_free(void* block) {
    if (history_.enabled()) history_.freeing(block);
    if (auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    }
  }

  void report_to_profiler(DeviceIndex index, void* block, int64_t change) {
    const ebbtide_stats stats = open(index).stats();
    c10::reportMemoryUsageToProfiler(block, change, stats.live_bytes, stats.reserved_bytes,
                                     c10::Device(c10::kCUDA, index));
  }

  [[noreturn]] void fail_request(DeviceIndex index, size_t bytes, const std::string& cause) {
    const ebbtide_stats stats = open(index).stats();
    const auto [free, total] = getMemoryInfo(index);
    const auto allowed = static_cast<size_t>(getMemoryFraction(index) * total);
    ++slot(index).failed_requests;
    c10::reportOutOfMemoryToProfiler(bytes, stats.live_bytes, stats.reserved_bytes,
                                     c10::Device(c10::kCUDA, index));
    std::unique_lock lock(mutex_);
    auto observers = observers_;
    // An observer takes the GIL, and usually a snapshot.
    lock.unlock();
    for (const auto& observer : observers) observer(index, bytes, allowed, free);
    C10_THROW_ERROR(OutOfMemoryError,
                    out_of_memory_message({index, bytes, total, free, allowed}, stats, cause));
  }

  const std::string settings_;
  std::atomic<int> device_count_ = 0;
  std::atomic<bool> is_caching_ = true;
  Uncached uncached_;
  History history_;
  std::mutex mutex_;
  std::array<Slot, C10_COMPILE_TIME_MAX_GPUS> slots_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

Allocator* installed = nullptr;

void free_block(void* block) { installed->raw_delete(block); }
// A deleter of its own, by which recordStream knows such a block.
void free_uncached(void* block) { installed->raw_delete(block); }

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
