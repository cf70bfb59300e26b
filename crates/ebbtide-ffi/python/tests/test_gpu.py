"""The plug-in under real tensors."""

import gc
import pickle
import subprocess
import sys
import time

import ebbtide
import pytest
import torch
from torch.cuda import _memory_viz

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MIB = 2**20
DEFAULT_BUDGET = 32 * MIB


def empty(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def keep_busy(seconds=0.3):
    """Occupies the current stream for about that long, so that the host runs ahead."""
    torch.cuda._sleep(int(seconds * 1.7e9))


@pytest.fixture(autouse=True)
def empty_cache():
    # A kernel's first launch can wait for the whole device, which would hide the races below.
    warm = empty(1).fill_(1)
    warm.add_(warm.clone())
    torch.cuda._sleep(1)
    del warm
    gc.collect()
    ebbtide.set_pending_budget(DEFAULT_BUDGET)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def test_pytorchs_counters_follow_a_tensor_and_empty_cache_returns_it():
    live, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    tensor = empty(512)
    assert (
        torch.cuda.memory_allocated()
        == live + 512 * MIB
        == ebbtide.stats()["live_bytes"]
    )
    assert torch.accelerator.memory_allocated() == live + 512 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary()
    del tensor
    assert torch.cuda.memory_allocated() == live
    assert torch.cuda.max_memory_allocated() == live + 512 * MIB
    assert torch.cuda.memory_reserved() >= 512 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def test_an_empty_tensor_takes_no_memory():
    before = ebbtide.stats()["allocations"]
    empty(0).record_stream(torch.cuda.Stream())
    assert ebbtide.stats()["allocations"] == before


def test_out_of_memory_is_pytorchs_exception_and_the_next_request_succeeds():
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda _, size, *__: seen.append(size))
    before = torch.cuda.memory_stats()["num_ooms"]
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. "):
        empty(5000)
    assert seen == [5000 * MIB]
    assert torch.cuda.memory_stats()["num_ooms"] == before + 1
    assert empty(1000).fill_(3)[-1].item() == 3


@pytest.mark.parametrize("budget", [0, None])
def test_a_recorded_stream_reads_the_old_contents(budget):
    ebbtide.set_pending_budget(budget)
    side, copy = torch.cuda.Stream(), empty(256)
    source = empty(256).fill_(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        keep_busy()
        copy.copy_(source)
    source.record_stream(side)
    address = source.data_ptr()
    del source
    assert (empty(256).fill_(2).data_ptr() == address) == (budget is not None)
    torch.cuda.synchronize()
    assert copy.eq(1).all()


def test_another_stream_does_not_overwrite_a_block_that_its_own_stream_still_reads():
    side, copy = torch.cuda.Stream(), empty(256)
    source = empty(256).fill_(1)
    # This makes the allocator fence the main stream between the allocation and the last use.
    empty(64)
    with torch.cuda.stream(side):
        other = empty(64)
    torch.cuda.synchronize()
    keep_busy()
    copy.copy_(source)
    del source
    with torch.cuda.stream(side):
        empty(256).fill_(2)
    torch.cuda.synchronize()
    assert copy.eq(1).all()
    del other


def test_a_block_stays_on_its_stream_while_one_that_was_never_named_reads_it():
    maker, reader, third = (torch.cuda.Stream() for _ in range(3))
    copy = empty(256)
    with torch.cuda.stream(maker):
        source = empty(256).fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        keep_busy()
        copy.copy_(source)
    del source
    # The first request puts a fence behind the free, and the second could find it finished.
    for _ in range(2):
        with torch.cuda.stream(third):
            kept = empty(256).fill_(2)
        time.sleep(0.01)
    torch.cuda.synchronize()
    assert copy.eq(1).all()
    del kept


def test_no_stream_is_made_to_wait_for_another():
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    recorded = empty(256)
    with torch.cuda.stream(slow):
        for _ in range(8):
            keep_busy()
        empty(256).fill_(1)
    recorded.record_stream(slow)
    del recorded
    for stream in (quick, torch.cuda.current_stream()):
        with torch.cuda.stream(stream):
            empty(256).fill_(2)
        stream.synchronize()
    assert not slow.query()
    assert ebbtide.stats()["inserted_waits"] == 0


def test_at_the_limit_a_request_waits_for_another_streams_memory():
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        empty(3000).fill_(1)
    assert empty(3000).fill_(2)[-1].item() == 2


def test_empty_cache_returns_when_work_outlasts_the_deadline():
    program = (
        "import ebbtide, torch; ebbtide.install(deadline='50ms');"
        "torch.ones(1 << 20, device='cuda'); torch.cuda._sleep(1_000_000_000);"
        "torch.cuda.empty_cache()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("budget", "buffers"), [(DEFAULT_BUDGET, range(3)), (None, range(15, 18))]
)
def test_the_pending_budget_bounds_what_record_stream_holds(budget, buffers):
    ebbtide.set_pending_budget(budget)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    resident = torch.cuda.memory_reserved()
    # A budget waits for half a second at most. Without one, the loop maps 2 GiB meanwhile.
    keep_busy(0.3 if budget else 2)
    for _ in range(16):
        y = empty(128).fill_(1)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            y.add_(y)
        y.record_stream(side)
        main.wait_stream(side)
        del y
    assert round((torch.cuda.max_memory_reserved() - resident) / (128 * MIB)) in buffers


def test_tensors_keep_their_contents_while_pages_move():
    tensors = [empty(64).fill_(index) for index in range(16)]
    moved = ebbtide.stats()["pages_moved"]
    del tensors[::2]
    large = empty(400).fill_(99)
    assert ebbtide.stats()["pages_moved"] > moved
    assert [(it.min().item(), it.max().item()) for it in tensors] == [
        (index, index) for index in range(1, 16, 2)
    ]
    assert large.eq(99).all()


def test_cudnn_can_search_for_algorithms_forward_and_backward():
    layer = torch.nn.Conv2d(8, 8, 3).double()
    images = torch.randn(4, 8, 16, 16, dtype=torch.double)
    (expected,) = torch.autograd.grad(layer(images).square().sum(), layer.weight)
    layer.cuda()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        (actual,) = torch.autograd.grad(
            layer(images.cuda()).square().sum(), layer.weight
        )
    torch.testing.assert_close(actual.cpu(), expected)


def test_a_snapshot_has_python_stacks_and_opens_in_pytorchs_tools(tmp_path):
    def make_the_tensor():
        return empty(24)

    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        kept = make_the_tensor()
        dropped = empty(3).data_ptr()
        torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    finally:
        torch.cuda.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    blocks = {
        it["address"]: it
        for segment in snapshot["segments"]
        for it in segment["blocks"]
    }
    block = blocks[kept.data_ptr()]
    assert (block["state"], block["requested_size"]) == ("active_allocated", 24 * MIB)
    assert "make_the_tensor" in [frame["name"] for frame in block["frames"]]
    events = [
        event
        for event in snapshot["device_traces"][0]
        if event.get("addr") == dropped and not event["action"].startswith("segment")
    ]
    assert [event["action"] for event in events] == [
        "alloc",
        "free_requested",
        "free_completed",
    ]
    assert "empty" in [frame["name"] for frame in events[0]["frames"]]
    assert abs(events[0]["time_us"] / 1e6 - time.time()) < 3600
    assert "total_reserved" in _memory_viz.segsum(snapshot)


def test_the_profiler_sees_allocations():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        empty(7)
    changes = [event.device_memory_usage for event in profile.events()]
    assert 7 * MIB in changes
    assert -7 * MIB in changes


def test_raw_allocations_work_and_a_second_free_is_an_error():
    block = torch.cuda.caching_allocator_alloc(1000)
    assert block % 256 == 0
    torch.cuda.caching_allocator_delete(block)
    with pytest.raises(RuntimeError, match="not a live block"):
        torch.cuda.caching_allocator_delete(block)


def test_memory_outlives_a_detached_stream():
    stream = torch.cuda.ExternalStream(torch.cuda.Stream().cuda_stream)
    with torch.cuda.stream(stream):
        empty(256).fill_(1)
    ebbtide.detach_stream(stream)
    # Another stream gets the block only once the device has finished with it.
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    assert empty(256).fill_(2)[-1].item() == 2
    assert torch.cuda.memory_reserved() < reserved + 128 * MIB


def test_the_per_thread_stream_is_refused():
    with pytest.raises(ValueError, match="per-thread"):
        torch.cuda.caching_allocator_alloc(1000, stream=2)


def test_a_memory_fraction_set_before_the_first_allocation_is_the_limit():
    script = """
import ebbtide, torch
ebbtide.install()
torch.cuda.set_per_process_memory_fraction(0.01)
total = torch.cuda.mem_get_info()[1]
kept = torch.empty(total // 200, dtype=torch.uint8, device="cuda")
print("half of the limit fits")
torch.empty(total // 100, dtype=torch.uint8, device="cuda")
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout) == (1, "half of the limit fits\n")
    assert "torch.OutOfMemoryError" in result.stderr
