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

c10::MempoolId_t pool_of(const ebbtide_owner& owner) {
  return {owner.pool.first, owner.pool.second};
}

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

// One GPU's snapshot, with what is needed to read it.
struct History::Taken {
  explicit Taken(const Device& device) : handles(device.handles_by_id()) {
    ebbtide_snapshot* taken = nullptr;
    check(ebbtide_snapshot_take(device.runtime(), &taken));
    snapshot.reset(taken, ebbtide_snapshot_destroy);
    check(ebbtide_snapshot_owners(taken, &block_owners, &event_owners));
    pages_released = device.stats().pages_released;
  }

  cudaStream_t handle(uint64_t stream) const {
    auto known = handles.find(stream);
    return known == handles.end() ? nullptr : known->second;
  }

  std::unordered_map<uint64_t, cudaStream_t> handles;
  std::shared_ptr<ebbtide_snapshot> snapshot;
  const ebbtide_owner *block_owners = nullptr, *event_owners = nullptr;
  uint64_t pages_released = 0;
};

bool History::configure(Options options, bool clear) {
  std::lock_guard lock(mutex_);
  const bool restarts = clear || options.max_events != options_.max_events;
  options_ = std::move(options);
  enabled_ = options_.max_events > 0;
  if (restarts) {
    allocations_.clear();
    frees_.clear();
    releases_.clear();
  }
  if (!enabled_) live_.clear();
  return restarts;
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
  // Calls with no stack count too, or their events would take the stacks of earlier ones.
  remember(allocations_, block, options_.when >= caching::RecordContext::ALLOC ? stack : nullptr);
}

void History::freeing(void* block) {
  Stack stack = gather(caching::RecordContext::ALL);
  std::lock_guard lock(mutex_);
  live_.erase(address_of(block));
  remember(frees_, block, std::move(stack));
}

void History::released(c10::DeviceIndex index, uint64_t before, uint64_t after, Stack stack) {
  std::lock_guard lock(mutex_);
  if (before < after) releases_.push_back({index, before, after, std::move(stack)});
  if (releases_.size() > options_.max_events) releases_.pop_front();
}

History::Stack History::stack_of_release(c10::DeviceIndex index, uint64_t number) const {
  auto call = std::find_if(releases_.rbegin(), releases_.rend(), [&](const Release& call) {
    return call.device == index && call.before < number;
  });
  return call != releases_.rend() && number <= call->after ? call->stack : nullptr;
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
  const Taken taken(device);
  append_segments(index, taken, into.segments);
  if (with_events) into.device_traces.at(index) = events(index, taken);
}

// Each run of adjacent blocks is one expandable segment. All streams share the cache's.
void History::append_segments(c10::DeviceIndex index, const Taken& taken,
                              std::vector<caching::SegmentInfo>& into) const {
  for (size_t i = 0; i < taken.snapshot->block_count; ++i) {
    const ebbtide_block& block = taken.snapshot->blocks[i];
    const c10::MempoolId_t pool = pool_of(taken.block_owners[i]);
    const bool is_private = pool != c10::MempoolId_t{0, 0};
    cudaStream_t stream = is_private ? taken.handle(taken.block_owners[i].stream) : nullptr;
    if (i == 0 || into.back().address + into.back().total_size != block.address ||
        into.back().owner_private_pool_id != pool || into.back().stream != stream) {
      auto& segment = into.emplace_back();
      segment.device = index;
      segment.address = block.address;
      segment.stream = stream;
      segment.owner_private_pool_id = pool;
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
std::vector<caching::TraceEntry> History::events(c10::DeviceIndex index, const Taken& taken) const {
  StacksByAddress allocations(allocations_), frees(frees_);
  uint64_t releases = taken.pages_released;
  std::vector<caching::TraceEntry> entries;
  for (size_t i = taken.snapshot->event_count; i-- > 0;) {
    const ebbtide_event& event = taken.snapshot->events[i];
    Action action = action_of(event.kind);
    if (std::count(options_.skipped.begin(), options_.skipped.end(), action)) continue;
    Stack stack;
    if (action == Action::ALLOC) stack = allocations.take_latest(event.address);
    if (action == Action::FREE_REQUESTED) stack = frees.take_latest(event.address);
    // An unmapping that has a stream is half of a move.
    if (action == Action::SEGMENT_UNMAP && event.stream == 0) {
      stack = stack_of_release(index, releases--);
    }
    bool is_mapping = action == Action::SEGMENT_MAP || action == Action::SEGMENT_UNMAP;
    auto& entry = entries.emplace_back(action, index, event.address, event.bytes,
                                       is_mapping ? nullptr : taken.handle(event.stream),
                                       pool_of(taken.event_owners[i]), 0, std::move(stack));
    entry.time_.t_ = static_cast<time_t>(event.microseconds);
  }
  std::reverse(entries.begin(), entries.end());
  return entries;
}

}  // namespace ebbtide
