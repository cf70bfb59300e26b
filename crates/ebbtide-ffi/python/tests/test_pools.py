"""Graphs and pools. These tests only copy, so they also run on the stand-in for CUDA."""

import gc
import threading

import ebbtide
import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MIB = 2**20


def empty(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def full(mebibytes, value):
    return torch.full((mebibytes * MIB,), value, dtype=torch.uint8).cuda()


def values(tensor):
    return {int(extreme) for extreme in tensor.cpu().aminmax()}


def private_segments():
    segments = torch.cuda.memory_snapshot()
    return [it for it in segments if it["segment_pool_id"] != (0, 0)]


def live_blocks(pool):
    segments = [it for it in private_segments() if it["segment_pool_id"] == pool]
    blocks = (block for segment in segments for block in segment["blocks"])
    return {it["address"] for it in blocks if it["state"] == "active_allocated"}


@pytest.fixture(autouse=True)
def no_pool_is_left():
    # Other tests leave these in their pools.
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()
    before = private_segments()
    yield
    gc.collect()
    torch.cuda.empty_cache()
    assert private_segments() == before


def test_a_graphs_scratch_survives_empty_cache_and_serves_no_other_tensor():
    source, graph = full(16, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone().clone()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.graph.default_capture_stream):
        others = [full(16, 9) for _ in range(4)]
    source.copy_(full(16, 2))
    graph.replay()
    assert values(result) == {2}
    assert [values(other) for other in others] == [{9}] * 4


def test_graphs_that_share_a_pool_share_its_memory():
    source, graphs = full(64, 1), [torch.cuda.CUDAGraph() for _ in range(3)]
    pool, reserved = torch.cuda.graph_pool_handle(), []
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            source.clone()
        reserved.append(torch.cuda.memory_reserved())
    assert len(set(reserved)) == 1


def test_an_output_outlives_its_graph_and_keeps_only_its_own_pages():
    source, graph = full(1, 5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone()
        empty(512)
    graph.replay()
    reserved = torch.cuda.memory_reserved()
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 500 * MIB
    assert values(result) == {5}


def test_a_capture_with_a_side_stream_holds_back_a_recorded_block():
    source, copy = full(16, 1), empty(16)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        main, shared = torch.cuda.current_stream(), source.clone()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            copy.copy_(shared.clone())
        shared.record_stream(side)
        address = shared.data_ptr()
        del shared
        assert empty(16).data_ptr() != address
        main.wait_stream(side)
    source.copy_(full(16, 3))
    graph.replay()
    assert values(copy) == {3}
    streams = {
        it["stream"]
        for it in private_segments()
        if it["segment_pool_id"] == graph.pool()
    }
    assert streams == {main.cuda_stream, side.cuda_stream}


def test_a_capture_survives_other_threads_and_empty_cache():
    source, graph = full(1, 4), torch.cuda.CUDAGraph()
    recorded, streams = empty(64), [torch.cuda.Stream() for _ in range(2)]
    recorded.record_stream(streams[0])
    finished = []

    def allocate():
        for stream in streams:
            with torch.cuda.stream(stream):
                empty(128)
        finished.append(True)

    # The capturing stream is new, and makes its first request only afterwards.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        del recorded
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
        torch.cuda.empty_cache()
        result = source.clone()
    graph.replay()
    assert finished
    assert values(result) == {4}


def test_a_capture_goes_on_after_a_request_that_does_not_fit():
    source, graph = full(1, 6), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(torch.OutOfMemoryError):
            empty(5000)
        result = source.clone()
    graph.replay()
    assert values(result) == {6}


def test_a_checkpoint_brings_back_a_stitched_block_at_its_address():
    source, graph = full(64, 7), torch.cuda.CUDAGraph()
    moved = ebbtide.stats()["pages_moved"]
    with torch.cuda.graph(graph):
        outputs = [empty(32) for _ in range(4)]
        del outputs[::2]
        outputs.append(source.clone())
    assert ebbtide.stats()["pages_moved"] > moved
    pool, addresses = graph.pool(), [it.data_ptr() for it in outputs]
    state = torch._C._cuda_getCheckpointState(0, pool)
    del outputs

    later = torch.cuda.CUDAGraph()
    with torch.cuda.graph(later, pool=pool):
        stale = source[: 48 * MIB].clone()
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, {stale.data_ptr()})
    storage = torch._C._construct_storage_from_data_pointer(
        addresses[2], source.device, 64 * MIB
    )
    stale_storages = [stale.untyped_storage()._cdata]
    torch._C._cuda_setCheckpointPoolState(0, state, stale_storages, [storage._cdata])
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, {stale.data_ptr()})
    del stale
    assert live_blocks(pool) == set(addresses)

    graph.replay()
    assert values(empty(0).set_(storage)) == {7}
    del storage
    for address in addresses[:2]:
        torch.cuda.caching_allocator_delete(address)
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, set())


def test_pytorchs_graph_trees_take_a_new_branch_from_a_checkpoint(monkeypatch):
    restores, restore = [], torch._C._cuda_setCheckpointPoolState
    monkeypatch.setattr(
        torch._C,
        "_cuda_setCheckpointPoolState",
        lambda *arguments: restores.append(restore(*arguments)),
    )
    # PyTorch copies a graph's inputs with a kernel, which the stand-in would not run.
    monkeypatch.setattr(
        torch, "_foreach_copy_", lambda *lists: list(map(torch.Tensor.copy_, *lists))
    )
    # This backend has the graphs of mode="reduce-overhead", and compiles no kernel.
    compiled = torch.compile(backend="cudagraphs", dynamic=False)
    trunk = compiled(lambda x: (x.clone(), x[: 4 * MIB].clone()))
    left = compiled(lambda x: x.clone().clone())
    right = compiled(lambda x: x[MIB:].clone())
    for step, branch in enumerate([left] * 3 + [right] * 3 + [left]):
        torch.compiler.cudagraph_mark_step_begin()
        whole, part = trunk(full(16, step))
        result = branch(whole)
        assert values(whole) == values(part) == values(result) == {step}
    assert restores
    del whole, part, result
    torch.compiler.reset()


def test_a_mem_pool_counts_its_users_and_returns_its_memory():
    reserved, pool = torch.cuda.memory_reserved(), torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        inside = empty(64)
        assert pool.use_count() == 2
    assert pool.use_count() == 1
    assert [it["total_size"] for it in pool.snapshot()] == [64 * MIB]
    del inside
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved + 64 * MIB
    del pool
    assert torch.cuda.memory_reserved() == reserved


def test_the_innermost_mem_pool_serves_only_its_own_thread():
    outer, inner, elsewhere = torch.cuda.MemPool(), torch.cuda.MemPool(), []
    with torch.cuda.use_mem_pool(outer):
        with torch.cuda.use_mem_pool(inner):
            second = empty(1)
            thread = threading.Thread(target=lambda: elsewhere.append(empty(1)))
            thread.start()
            thread.join()
        first = empty(1)
    assert live_blocks(outer.id) == {first.data_ptr()}
    assert live_blocks(inner.id) == {second.data_ptr()}


@pytest.mark.parametrize("use_on_oom", [False, True])
def test_a_mem_pool_lends_at_the_limit_if_asked_to(use_on_oom):
    pool = torch.cuda.MemPool(use_on_oom=use_on_oom)
    with torch.cuda.use_mem_pool(pool):
        address = empty(3000).data_ptr()
    failures = torch.cuda.memory_stats()["num_ooms"]
    if use_on_oom:
        assert empty(2000).data_ptr() == address
    else:
        with pytest.raises(torch.OutOfMemoryError):
            empty(2000)
    assert torch.cuda.memory_stats()["num_ooms"] == failures + (not use_on_oom)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_is_copied_to_another_gpu_and_recorded_on_its_stream():
    source, stream = full(16, 8), torch.cuda.Stream(device=1)
    with torch.cuda.stream(stream):
        copy = source.to(1, non_blocking=True)
    source.record_stream(stream)
    live = ebbtide.stats(0)["live_bytes"]
    del source
    assert ebbtide.stats(0)["live_bytes"] == live
    torch.cuda.empty_cache()
    assert ebbtide.stats(0)["live_bytes"] == live - 16 * MIB
    assert values(copy) == {8}


def own_allocator():
    return torch._C._cuda_customAllocator(0, 0)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: torch.cuda.MemPool(own_allocator()), "an allocator of its own"),
        (lambda: empty(1).untyped_storage()._share_cuda_(), "IPC"),
    ],
)
def test_what_is_not_supported_says_so(attempt, cause):
    with pytest.raises(NotImplementedError, match=cause):
        attempt()
