#include "history.hpp"

#include <algorithm>

namespace ebbtide {
namespace {

using Action = caching::TraceEntry::Action;

Action action_of(ebbtide_event_kind kind) {
  switch (kind) {
    case EBBTIDE_EVENT_ALLOCATED:
      return Action::ALLOC;
    case EBBTIDE_EVENT_FREE_REQUESTED:
      return Action::FREE_REQUESTED;
    case EBBTIDE_EVENT_FREE_COMPLETED:
      return Action::FREE_COMPLETED;
    case EBBTIDE_EVENT_MAPPED:
      return Action::SEGMENT_MAP;
    case EBBTIDE_EVENT_UNMAPPED:
      return Action::SEGMENT_UNMAP;
    case EBBTIDE_EVENT_OUT_OF_MEMORY:
      return Action::OOM;
  }
  TORCH_CHECK(false, "ebbtide: unknown kind of event ", static_cast<int>(kind));
}

uint64_t address_of(void* block) { return reinterpret_cast<uint64_t>(block); }

// Hands out the stacks of the calls made on each address, latest first.
class StacksByAddress {
 public:
  template <typename Calls>
  explicit StacksByAddress(const Calls& calls) {
    for (const auto& call : calls) stacks_[call.address].push_back(call.stack);
  }

  History::Stack take_latest(uint64_t address) {
    auto& stacks = stacks_[address];
    if (stacks.empty()) return nullptr;
    auto latest = std::move(stacks.back());
    stacks.pop_back();
    return latest;
  }

 private:
  std::unordered_map<uint64_t, std::vector<History::Stack>> stacks_;
};

}  // namespace

void History::configure(Options options) {
  std::lock_guard lock(mutex_);
  options_ = std::move(options);
  enabled_ = options_.max_events > 0;
  allocations_.clear();
  frees_.clear();
  if (!enabled_) live_.clear();
}

size_t History::max_events() const {
  std::lock_guard lock(mutex_);
  return options_.max_events;
}

void History::allocated(void* block) {
  Stack stack = gather(caching::RecordContext::STATE);
  std::lock_guard lock(mutex_);
  if (!enabled_) return;
  live_[address_of(block)] = stack;
  if (options_.when >= caching::RecordContext::ALLOC) remember(allocations_, block, stack);
}

void History::freeing(void* block) {
  Stack stack = gather(caching::RecordContext::ALL);
  std::lock_guard lock(mutex_);
  live_.erase(address_of(block));
  if (stack) remember(frees_, block, std::move(stack));
}

History::Stack History::gather(caching::RecordContext least) const {
  std::unique_lock lock(mutex_);
  auto gather = options_.when >= least ? options_.gather : nullptr;
  lock.unlock();
  return gather ? gather() : nullptr;
}

void History::remember(Calls& calls, void* block, Stack stack) {
  calls.push_back({address_of(block), std::move(stack)});
  if (calls.size() > options_.max_events) calls.pop_front();
}

void History::append(c10::DeviceIndex index, const Device& device, bool with_events,
                     caching::SnapshotInfo& into) const {
  std::lock_guard lock(mutex_);
  ebbtide_snapshot* snapshot = nullptr;
  check(ebbtide_snapshot_take(device.runtime(), &snapshot));
  std::shared_ptr<ebbtide_snapshot> owner(snapshot, ebbtide_snapshot_destroy);
  append_segments(index, *snapshot, into.segments);
  if (with_events) into.device_traces.at(index) = events(index, device, *snapshot);
}

// Each run of adjacent blocks is one expandable segment. All streams share it.
void History::append_segments(c10::DeviceIndex index, const ebbtide_snapshot& snapshot,
                              std::vector<caching::SegmentInfo>& into) const {
  for (size_t i = 0; i < snapshot.block_count; ++i) {
    const ebbtide_block& block = snapshot.blocks[i];
    if (i == 0 || into.back().address + into.back().total_size != block.address) {
      auto& segment = into.emplace_back();
      segment.device = index;
      segment.address = block.address;
      segment.is_large = segment.is_expandable = true;
    }
    auto& segment = into.back();
    auto& info = segment.blocks.emplace_back();
    info.size = block.bytes;
    info.requested_size = block.requested_bytes;
    info.allocated = block.state == EBBTIDE_BLOCK_LIVE;
    info.active = block.state != EBBTIDE_BLOCK_FREE;
    if (auto live = live_.find(block.address); info.allocated && live != live_.end()) {
      info.context_when_allocated = live->second;
    }
    segment.total_size += block.bytes;
    segment.allocated_size += info.allocated ? block.bytes : 0;
    segment.active_size += info.active ? block.bytes : 0;
    segment.requested_size += info.active ? block.requested_bytes : 0;
  }
}

// Both records drop their oldest entries, so they are matched from the newest end.
std::vector<caching::TraceEntry> History::events(c10::DeviceIndex index, const Device& device,
                                                 const ebbtide_snapshot& snapshot) const {
  StacksByAddress allocations(allocations_), frees(frees_);
  auto handles = device.handles_by_id();
  std::vector<caching::TraceEntry> entries;
  for (size_t i = snapshot.event_count; i-- > 0;) {
    const ebbtide_event& event = snapshot.events[i];
    Action action = action_of(event.kind);
    if (std::count(options_.skipped.begin(), options_.skipped.end(), action)) continue;
    Stack stack;
    if (action == Action::ALLOC) stack = allocations.take_latest(event.address);
    if (action == Action::FREE_REQUESTED) stack = frees.take_latest(event.address);
    bool is_mapping = action == Action::SEGMENT_MAP || action == Action::SEGMENT_UNMAP;
    auto& entry = entries.emplace_back(action, index, event.address, event.bytes,
                                       is_mapping ? nullptr : handles[event.stream],
                                       c10::MempoolId_t{0, 0}, 0, std::move(stack));
    entry.time_.t_ = static_cast<time_t>(event.microseconds);
  }
  std::reverse(entries.begin(), entries.end());
  return entries;
}

}  // namespace ebbtide
