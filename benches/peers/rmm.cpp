// RMM's pool over cudaMalloc.
#include "rmm.hpp"

#include <rmm/mr/pool_memory_resource.hpp>

namespace {

class Peer : public RmmPeer<rmm::mr::pool_memory_resource> {
 public:
  explicit Peer(const Options& options)
      : RmmPeer(rmm::align_up(options.preset_bytes, kAlignment)) {}

  Reserved reserved() { return {resource_.pool_size(), resource_.pool_size()}; }
};

}  // namespace

#include "exports.hpp"
