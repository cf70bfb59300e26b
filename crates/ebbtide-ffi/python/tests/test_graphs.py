"""Graphs of real kernels: training, compiled models, and the races that a pool must not lose."""

import copy
import time

import pytest
import torch
from torch._dynamo.utils import counters

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WORDS = 16 * 2**20


@pytest.fixture(autouse=True)
def no_compiled_graph_is_left():
    yield
    torch.compiler.reset()


def model():
    torch.manual_seed(1)
    layers = [torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)]
    return torch.nn.Sequential(*layers).cuda()


def batches(count):
    return [torch.randn(512, 256, device="cuda") for _ in range(count)]


def train(forward, parameters, inputs):
    optimizer, losses = torch.optim.SGD(parameters, 0.1), []
    for batch in inputs:
        loss = forward(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        torch.cuda.empty_cache()
    return losses


def test_graphed_callables_train_as_the_model_does():
    eager, inputs = model(), batches(6)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (batches(1)[0],))
    expected = train(eager, eager.parameters(), inputs)
    assert train(graphed, graphed.parameters(), inputs) == pytest.approx(expected)


def test_a_compiled_model_trains_on_graphs():
    eager, twin, inputs = model(), model(), batches(6)
    counters.clear()
    compiled = torch.compile(twin, mode="reduce-overhead")
    expected = train(eager, eager.parameters(), inputs)
    actual = train(compiled, twin.parameters(), inputs)
    assert actual == pytest.approx(expected, rel=1e-3)
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_compiled_function_takes_a_new_branch_from_a_checkpoint(monkeypatch):
    restores, restore = [], torch._C._cuda_setCheckpointPoolState
    monkeypatch.setattr(
        torch._C,
        "_cuda_setCheckpointPoolState",
        lambda *arguments: restores.append(restore(*arguments)),
    )

    def branching(x):
        y = x * 2
        return y + 1 if y.sum().item() > 0 else y - x.cos()

    compiled = torch.compile(branching, mode="reduce-overhead")
    for sign in (1, 1, 1, 1, -1, -1, -1, 1):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full((WORDS,), float(sign), device="cuda")
        torch.testing.assert_close(compiled(x), branching(x))
    assert restores


def test_a_destroyed_graphs_memory_waits_for_its_replay_on_another_stream():
    capturing, replaying = torch.cuda.Stream(), torch.cuda.Stream()
    graph, result = torch.cuda.CUDAGraph(), torch.zeros(WORDS, device="cuda")
    # A kernel's first launch can wait for the whole device, which would hide the race.
    torch.cuda._sleep(1)
    result.fill_(0)
    with torch.cuda.graph(graph, stream=capturing):
        scratch = torch.full((WORDS,), 1.0, device="cuda")
        torch.cuda._sleep(2_000_000_000)
        result.copy_(scratch)
        del scratch
    torch.cuda.empty_cache()
    with torch.cuda.stream(replaying):
        graph.replay()
    time.sleep(0.1)
    del graph
    with torch.cuda.stream(capturing):
        others = [torch.full((WORDS,), 2.0, device="cuda") for _ in range(2)]
    torch.cuda.synchronize()
    assert result.eq(1).all()
    assert all(other.eq(2).all() for other in others)
