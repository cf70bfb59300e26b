// The driver's stream-ordered pool, behind cudaMallocAsync, told never to give memory back.
#include "peer.hpp"

namespace {

class Peer {
 public:
  static std::string version() {
    int version = 0;
    cudaDriverGetVersion(&version);
    return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  }

  explicit Peer(const Options&) {
    check(cudaDeviceGetDefaultMemPool(&pool_, 0), "cudaDeviceGetDefaultMemPool");
    set(cudaMemPoolAttrReleaseThreshold, UINT64_MAX);
    set(cudaMemPoolAttrReservedMemHigh, 0);
  }

  void* allocate(size_t bytes, cudaStream_t stream) {
    void* block = nullptr;
    check(cudaMallocAsync(&block, bytes, stream), "cudaMallocAsync");
    return block;
  }

  void free(void* block, size_t, cudaStream_t stream) {
    check(cudaFreeAsync(block, stream), "cudaFreeAsync");
  }

  // Freeing on the stream that used the block last is all that this pool asks for.
  void note_use(void*, cudaStream_t) {}

  Reserved reserved() {
    return {get(cudaMemPoolAttrReservedMemCurrent), get(cudaMemPoolAttrReservedMemHigh)};
  }

  void release() { check(cudaMemPoolTrimTo(pool_, 0), "cudaMemPoolTrimTo"); }

 private:
  void set(cudaMemPoolAttr attribute, uint64_t value) {
    check(cudaMemPoolSetAttribute(pool_, attribute, &value), "cudaMemPoolSetAttribute");
  }

  uint64_t get(cudaMemPoolAttr attribute) {
    uint64_t value = 0;
    check(cudaMemPoolGetAttribute(pool_, attribute, &value), "cudaMemPoolGetAttribute");
    return value;
  }

  cudaMemPool_t pool_ = nullptr;
};

}  // namespace

#include "exports.hpp"
