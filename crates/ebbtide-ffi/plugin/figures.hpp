// The runtime's counters in PyTorch's terms: memory_stats() and the out-of-memory message.
#pragma once

#include <string>

#include "device.hpp"

namespace ebbtide {

struct Figures {
  ebbtide_stats stats{};
  ebbtide_tallies tallies{};
  // The runtime also counts requests that a pool went on to serve.
  uint64_t failed_requests = 0;
};

// Running totals count from `at_reset`.
caching::DeviceStats device_stats(const Figures& now, const Figures& at_reset);

struct Shortage {
  c10::DeviceIndex device;
  size_t requested_bytes, total_bytes, device_free_bytes, allowed_bytes;
};

// Libraries that retry with a smaller batch match PyTorch's words, so those come first.
std::string out_of_memory_message(const Shortage& shortage, const ebbtide_stats& stats,
                                  const std::string& cause);

}  // namespace ebbtide
