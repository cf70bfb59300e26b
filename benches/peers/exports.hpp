// The C functions that src/allocators/peer.rs calls. They are compiled with each `Peer`, so the
// timed loop calls the allocator directly. Each returns null, or the text of an error.
#pragma once

#include "peer.hpp"

namespace {

struct Session {
  explicit Session(const Options& options) : streams(options.streams), peer(options) {}
  Streams streams;
  Peer peer;
};

template <typename Body>
const char* error_of(Body body) noexcept {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    // PyTorch appends a backtrace.
    message = message.substr(0, message.find('\n'));
    return message.c_str();
  }
}

}  // namespace

extern "C" {

const char* peer_version() {
  static const std::string version = Peer::version();
  return version.c_str();
}

const char* peer_bind_thread() {
  return error_of([] { check(cudaSetDevice(0), "cudaSetDevice"); });
}

const char* peer_open(const Options* options, void** session) {
  return error_of([&] { *session = new Session(*options); });
}

const char* peer_play(void* session, const Operation* operations, size_t count, void** slots) {
  auto& [streams, peer] = *static_cast<Session*>(session);
  return error_of([=, &streams = streams, &peer = peer] {
    for (const Operation* op = operations; op != operations + count; ++op) {
      switch (op->kind) {
        case Kind::Allocate:
          slots[op->slot] = peer.allocate(op->bytes, streams[op->stream]);
          break;
        case Kind::Free:
          peer.free(slots[op->slot], op->bytes, streams[op->stream]);
          break;
        case Kind::HandOver:
          streams.order(op->previous_stream, op->stream);
          peer.note_use(slots[op->slot], streams[op->stream]);
          break;
      }
    }
  });
}

const char* peer_reserved(void* session, Reserved* reserved) {
  return error_of([&] { *reserved = static_cast<Session*>(session)->peer.reserved(); });
}

const char* peer_synchronize() {
  return error_of([] { check(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); });
}

const char* peer_close(void* session) {
  return error_of([&] {
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    static_cast<Session*>(session)->peer.release();
    delete static_cast<Session*>(session);
  });
}
}
