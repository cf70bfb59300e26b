"""Times a warm pinned allocation in PyTorch's allocator, for comparison with the `swap` benchmark."""

import timeit

import torch


def nanoseconds(pinned: bool) -> float:
    calls = 100_000
    times = timeit.repeat(
        lambda: torch.empty(1 << 20, dtype=torch.uint8, pin_memory=pinned), number=calls
    )
    return min(times) / calls * 1e9


if __name__ == "__main__":
    pinned, plain = nanoseconds(True), nanoseconds(False)
    print(
        f"pinned tensor {pinned:.0f} ns; plain tensor {plain:.0f} ns; {pinned - plain:.0f} more"
    )
