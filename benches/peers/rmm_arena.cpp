// RMM's arena over cudaMalloc, which has a heap and a lock for each stream.
#include <algorithm>
#include <rmm/cuda_device.hpp>
#include <rmm/mr/arena_memory_resource.hpp>

#include "rmm.hpp"

namespace {

class Peer : public RmmPeer<rmm::mr::arena_memory_resource> {
 public:
  explicit Peer(const Options& options) : Peer(size_for(options)) {}

  Reserved reserved() { return {bytes_, bytes_}; }

 private:
  explicit Peer(size_t bytes) : RmmPeer(bytes), bytes_(bytes) {}

  // An arena cannot grow, so it gets more room than the pool if the device has it.
  static size_t size_for(const Options& options) {
    return rmm::align_down(
        std::min<size_t>(2 * options.preset_bytes, rmm::available_device_memory().first / 10 * 9),
        kAlignment);
  }

  size_t bytes_;
};

}  // namespace

#include "exports.hpp"
