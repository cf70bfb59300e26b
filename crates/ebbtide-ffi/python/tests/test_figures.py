"""What programs and tools read. These tests also run on the stand-in for CUDA."""

import gc
import json

import ebbtide
import pytest
import torch
from torch.cuda import _memory_viz
from torch.cuda.memory import _record_memory_history, _snapshot

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MIB = 2**20


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture(autouse=True)
def defaults():
    gc.collect()
    torch.cuda.empty_cache()
    yield
    _record_memory_history(None)
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_out_of_memory_message_begins_with_pytorchs_words():
    words = (
        r"^CUDA out of memory\. Tried to allocate 800000000\.00 GiB\. GPU 0 has a total "
        r"capacity of .* of which .* is free\. Of the allocated memory .* is allocated by "
        r"PyTorch, and .* is reserved by PyTorch but unallocated\.\nebbtide: "
    )
    with pytest.raises(torch.OutOfMemoryError, match=words):
        empty(800_000_000 << 30)
    with pytest.raises(torch.OutOfMemoryError, match="more than 1EB"):
        empty(2**62)


def test_a_fraction_applies_at_any_time_and_never_lifts_the_limit():
    kept, total = empty(64 * MIB), torch.cuda.mem_get_info()[1]
    fraction = (torch.cuda.memory_reserved() + 256 * MIB) / total
    empty(1024 * MIB)
    torch.cuda.set_per_process_memory_fraction(fraction)
    assert torch.cuda.get_per_process_memory_fraction() == fraction
    assert torch.cuda.memory_reserved() <= fraction * total
    empty(200 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="allowed; "):
        empty(400 * MIB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    empty(400 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"limit of 4\.00 GiB"):
        empty(5000 * MIB)
    del kept


def test_memory_stats_has_running_totals_for_each_size():
    torch.cuda.reset_accumulated_memory_stats()
    torch.cuda.reset_peak_memory_stats()
    before, kept = torch.cuda.memory_stats(), empty(100)
    empty(8 * MIB)
    after = torch.cuda.memory_stats()
    expected = {
        "allocation.all.allocated": 2,
        "allocation.all.peak": 2,
        "active.all.current": 1,
        "active_bytes.all.allocated": 8 * MIB + 512,
        "active_bytes.all.freed": 8 * MIB,
        "allocated_bytes.small_pool.current": 512,
        "allocated_bytes.large_pool.peak": 8 * MIB,
        "requested_bytes.all.allocated": 8 * MIB + 100,
    }
    assert {key: after[key] - before[key] for key in expected} == expected
    assert after["reserved_bytes.all.current"] == ebbtide.stats()["reserved_bytes"]
    assert after["segment.all.allocated"] == after["num_device_alloc"] > 0
    assert kept.data_ptr() % 512 == 0


def test_with_the_cache_off_memory_comes_from_the_driver():
    allocations = ebbtide.stats()["allocations"]
    torch.cuda.caching_allocator_enable(False)
    try:
        tensor, raw = torch.arange(4).cuda(), torch.cuda.caching_allocator_alloc(1000)
    finally:
        torch.cuda.caching_allocator_enable(True)
    tensor.record_stream(torch.cuda.Stream())
    assert tensor.cpu().tolist() == [0, 1, 2, 3]
    assert ebbtide.stats()["allocations"] == allocations
    torch.cuda.caching_allocator_delete(raw)


def callers(action):
    """For each such event, the functions of its stack that are named `by_...`."""
    events = [it for it in _snapshot()["device_traces"][0] if it["action"] == action]
    names = ([frame["name"] for frame in it.get("frames", [])] for it in events)
    return [[name for name in stack if name.startswith("by_")] for stack in names]


def test_a_history_goes_on_when_its_options_change():
    def by_first():
        empty(1000)

    def by_second():
        empty(1000)

    _record_memory_history(stacks="python")
    by_first()
    _record_memory_history(context=None)
    by_first()
    _record_memory_history(stacks="python")
    by_second()
    assert callers("alloc") == [["by_first"], [], ["by_second"]]
    _record_memory_history(stacks="python", clear_history=True)
    assert callers("alloc") == []


def test_released_pages_have_the_stack_of_their_empty_cache():
    def by_first():
        torch.cuda.empty_cache()

    def by_second():
        torch.cuda.empty_cache()

    _record_memory_history(stacks="python")
    expected = []
    for release in (by_first, by_second):
        empty(256 * MIB)
        before = ebbtide.stats()["pages_released"]
        release()
        expected += [[release.__name__]] * (ebbtide.stats()["pages_released"] - before)
    assert expected
    assert [stack for stack in callers("segment_unmap") if stack] == expected


def test_a_snapshot_with_a_pool_opens_in_pytorchs_plots():
    _record_memory_history(stacks="python")
    pool, stream = torch.cuda.MemPool(), torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        tensor = empty(3 * MIB)
    snapshot = json.loads(json.dumps(_snapshot()))
    (segment,) = (
        it for it in snapshot["segments"] if tuple(it["segment_pool_id"]) == pool.id
    )
    assert segment["blocks"][0]["address"] == tensor.data_ptr()
    event = snapshot["device_traces"][0][-1]
    assert event["action"] == "alloc"
    assert event["stream"] == segment["stream"] == stream.cuda_stream
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    for plot in (_memory_viz.trace_plot, _memory_viz.segment_plot):
        assert "<html" in plot(snapshot)
