// PyTorch's memory snapshots. The runtime records the events; this adds the Python stacks.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "device.hpp"

namespace ebbtide {

class History {
 public:
  using Stack = std::shared_ptr<c10::GatheredContext>;

  struct Options {
    size_t max_events = 0;  // Zero is off.
    caching::CreateContextFn gather = nullptr;
    caching::RecordContext when = caching::RecordContext::NEVER;
    std::vector<caching::TraceEntry::Action> skipped;
  };

  // Returns whether a new history begins, or none. Otherwise the present one goes on.
  bool configure(Options options, bool clear);
  bool enabled() const { return enabled_.load(std::memory_order_relaxed); }
  size_t max_events() const;

  // Gathering a stack takes the GIL, so the caller must hold no lock.
  Stack gather(caching::RecordContext least) const;
  void allocated(void* block);
  void freeing(void* block);
  // One call took a GPU's count of released pages from `before` to `after`.
  void released(c10::DeviceIndex index, uint64_t before, uint64_t after, Stack stack);

  void append(c10::DeviceIndex index, const Device& device, bool with_events,
              caching::SnapshotInfo& into) const;

 private:
  struct Call {
    uint64_t address;
    Stack stack;
  };
  using Calls = std::deque<Call>;
  struct Taken;
  struct Release {
    c10::DeviceIndex device;
    uint64_t before, after;
    Stack stack;
  };

  Stack stack_of_release(c10::DeviceIndex index, uint64_t number) const;
  void remember(Calls& calls, void* block, Stack stack);
  void append_segments(c10::DeviceIndex index, const Taken& taken,
                       std::vector<caching::SegmentInfo>& into) const;
  std::vector<caching::TraceEntry> events(c10::DeviceIndex index, const Taken& taken) const;

  std::atomic<bool> enabled_ = false;
  mutable std::mutex mutex_;
  Options options_;
  std::unordered_map<uint64_t, Stack> live_;
  Calls allocations_, frees_;
  std::deque<Release> releases_;
};

}  // namespace ebbtide
