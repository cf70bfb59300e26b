// PyTorch's caching allocator for pinned memory, called below tensors and Python.
#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>

#include <iostream>

// Returns the pinned bytes that are then held, or 0 after a failure.
extern "C" uint64_t allocate_and_free(size_t bytes, uint32_t times) {
  try {
    at::globalContext().lazyInitDevice(at::kCUDA);
    at::HostAllocator* allocator = at::getHostAllocator(at::kCUDA);
    for (uint32_t i = 0; i < times; ++i) allocator->allocate(bytes);
    return allocator->get_stats().allocated_bytes.current;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 0;
  }
}
