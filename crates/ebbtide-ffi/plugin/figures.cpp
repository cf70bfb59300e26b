#include "figures.hpp"

#include <algorithm>

namespace ebbtide {
namespace {

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::Stat;

// Indices into a StatArray.
constexpr size_t kAll = 0, kSmall = 1, kLarge = 2;

Stat stat_of(const ebbtide_tally& now, const ebbtide_tally& at_reset) {
  Stat stat;
  stat.current = static_cast<int64_t>(now.added - now.removed);
  stat.peak = std::max(stat.current, static_cast<int64_t>(now.peak));
  stat.allocated = static_cast<int64_t>(now.added - at_reset.added);
  stat.freed = static_cast<int64_t>(now.removed - at_reset.removed);
  return stat;
}

ebbtide_tally pages_of(const ebbtide_stats& stats) {
  return {stats.pages_created, stats.pages_released, 0};
}

}  // namespace

caching::DeviceStats device_stats(const Figures& now, const Figures& at_reset) {
  caching::DeviceStats stats;
  auto count = [&](size_t size, ebbtide_amounts ebbtide_tallies::* of_size) {
    const ebbtide_amounts &amounts = now.tallies.*of_size, &start = at_reset.tallies.*of_size;
    stats.allocation[size] = stats.active[size] = stat_of(amounts.blocks, start.blocks);
    stats.allocated_bytes[size] = stats.active_bytes[size] = stat_of(amounts.bytes, start.bytes);
    stats.requested_bytes[size] = stat_of(amounts.requested_bytes, start.requested_bytes);
  };
  count(kAll, &ebbtide_tallies::all);
  count(kSmall, &ebbtide_tallies::small);
  count(kLarge, &ebbtide_tallies::large);

  // A freed block is active while another stream may use it.
  Stat& active = stats.active_bytes[kAll];
  const auto held = static_cast<int64_t>(now.stats.live_bytes + now.stats.pending_bytes);
  active.freed = std::max<int64_t>(0, active.freed - (held - active.current));
  active.current = held;
  active.peak = std::max(active.peak, held);

  // Pages pass between the sizes, so they all count as large.
  for (size_t size : {kAll, kLarge}) {
    stats.segment[size] = stat_of(pages_of(now.stats), pages_of(at_reset.stats));
    stats.reserved_bytes[size].current = static_cast<int64_t>(now.stats.reserved_bytes);
    stats.reserved_bytes[size].peak = static_cast<int64_t>(now.stats.peak_reserved_bytes);
  }
  stats.num_device_alloc = stats.segment[kAll].allocated;
  stats.num_device_free = stats.segment[kAll].freed;
  stats.num_ooms = static_cast<int64_t>(now.failed_requests - at_reset.failed_requests);
  stats.max_split_size = -1;
  return stats;
}

std::string out_of_memory_message(const Shortage& shortage, const ebbtide_stats& stats,
                                  const std::string& cause) {
  const bool has_fraction = shortage.allowed_bytes < shortage.total_bytes;
  return c10::str(
      "CUDA out of memory. Tried to allocate ", format_size(shortage.requested_bytes), ". GPU ",
      static_cast<int>(shortage.device), " has a total capacity of ",
      format_size(shortage.total_bytes), " of which ", format_size(shortage.device_free_bytes),
      " is free. ", has_fraction ? format_size(shortage.allowed_bytes) + " allowed; " : "",
      "Of the allocated memory ", format_size(stats.live_bytes), " is allocated by PyTorch, and ",
      format_size(stats.reserved_bytes - stats.live_bytes),
      " is reserved by PyTorch but unallocated.\nebbtide: ", cause);
}

}  // namespace ebbtide
