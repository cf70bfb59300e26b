"""The plug-in under NCCL, with two ranks on one GPU."""

import os
import subprocess
import sys
from datetime import timedelta

import ebbtide
import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WORDS = 16 * 2**20


def pipeline(rank):
    """Rank 0 posts its receive early, and rank 1 answers only what rank 0 sends later."""
    forward, backward = dist.new_group(), dist.new_group()
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    small = torch.ones(1024, device="cuda").add_(1)
    for group in (forward, backward):
        (dist.send if rank == 0 else dist.recv)(small, 1 - rank, group)
        (dist.recv if rank == 0 else dist.send)(small, 1 - rank, group)
    torch.cuda.synchronize()

    for step in range(4):
        answer = torch.empty(1024, device="cuda")
        if rank == 1:
            dist.recv(answer, 0, forward)
            dist.send(answer.add_(1), 0, backward)
            continue
        scratch = torch.ones(WORDS, device="cuda")
        side.wait_stream(main)
        with torch.cuda.stream(side):
            dist.recv(answer, 1, backward)
            scratch.add_(1)
        scratch.record_stream(side)
        del scratch
        activations = torch.full((WORDS,), float(step), device="cuda")
        dist.send(activations[:1024], 1, forward)
        main.wait_stream(side)
        assert answer[-1].item() == step + 1
        del activations
    torch.cuda.synchronize()


def captured_all_reduce(rank):
    """The second graph's pool is made after the first one's pages have gone back."""
    source = torch.ones(WORDS, device="cuda")
    dist.all_reduce(source.clone())
    for _ in range(2):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            partial = source * 2
            reducing = dist.all_reduce(partial, async_op=True)
            meanwhile = source + 1
            reducing.wait()
            result = partial + meanwhile
            del partial, meanwhile, reducing
        for step in range(3):
            source.fill_(step + rank)
            torch.cuda.empty_cache()
            graph.replay()
            assert result.eq(2 * (2 * step + 1) + step + rank + 1).all()
        del graph, result


@pytest.mark.parametrize("job", ["pipeline", "captured_all_reduce"])
def test_a_job_finishes_with_the_right_results(tmp_path, job):
    command = [sys.executable, __file__, job, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=60) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    job, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    # NCCL accepts two ranks on a GPU if it takes them for two hosts.
    os.environ.update(
        NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
    )
    ebbtide.install()
    timeout = timedelta(seconds=30)
    dist.init_process_group(
        "nccl", f"file://{store}", timeout=timeout, world_size=2, rank=rank
    )
    globals()[job](rank)
    dist.destroy_process_group()
