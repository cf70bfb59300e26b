// What the benchmark and the peer allocators share. Each peer is one shared library, built from a
// source file that includes this header, defines `Peer`, and ends by including exports.hpp.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

// Mirrors `Kind` and `Operation` in src/script.rs.
enum class Kind : uint8_t { Allocate, Free, HandOver };

struct Operation {
  uint64_t bytes;
  uint32_t slot;
  Kind kind;
  uint8_t stream;
  uint8_t previous_stream;
};
static_assert(sizeof(Operation) == 16);

// Mirrors `Options` in src/allocators/peer.rs.
struct Options {
  uint64_t preset_bytes;
  uint32_t streams;
  bool expandable_segments;
};

// Mirrors `Reserved` in src/allocators/mod.rs.
struct Reserved {
  uint64_t now;
  uint64_t peak;
};

inline void check(cudaError_t result, const char* call) {
  if (result != cudaSuccess) [[unlikely]] {
    throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(result));
  }
}

// A workload's streams, each with the event that orders another stream after it.
class Streams {
 public:
  explicit Streams(uint32_t count) : streams_(count), events_(count) {
    for (uint32_t i = 0; i < count; ++i) {
      check(cudaStreamCreateWithFlags(&streams_[i], cudaStreamNonBlocking), "cudaStreamCreate");
      check(cudaEventCreateWithFlags(&events_[i], cudaEventDisableTiming), "cudaEventCreate");
    }
  }
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams() {
    for (auto event : events_) cudaEventDestroy(event);
    for (auto stream : streams_) cudaStreamDestroy(stream);
  }

  cudaStream_t operator[](uint8_t index) const { return streams_[index]; }

  void order(uint8_t earlier, uint8_t later) const {
    check(cudaEventRecord(events_[earlier], streams_[earlier]), "cudaEventRecord");
    check(cudaStreamWaitEvent(streams_[later], events_[earlier]), "cudaStreamWaitEvent");
  }

 private:
  std::vector<cudaStream_t> streams_;
  std::vector<cudaEvent_t> events_;
};
