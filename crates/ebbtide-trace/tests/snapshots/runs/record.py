"""Records the snapshots in this folder: short PyTorch runs, healthy or with a planted leak.

    python record.py [NAME...]

Needs a CUDA GPU. The weights are random, and the history has PyTorch's default settings unless a
run says otherwise. The files here come from PyTorch 2.11.
"""

import copy
import gzip
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.cuda.memory import _record_memory_history as record
from torch.utils.checkpoint import checkpoint

# A run calls this last, while its tensors are still alive.
Save = Callable[[], None]


def mlp(layers: int = 4) -> nn.Sequential:
    parts = [part for _ in range(layers) for part in (nn.Linear(1024, 1024), nn.GELU())]
    return nn.Sequential(*parts).cuda()


def encoder(layers: int) -> nn.TransformerEncoder:
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).cuda()


def batch(rows: int = 2048) -> Tensor:
    return torch.randn(rows, 1024, device="cuda")


def sequences(length: int) -> Tensor:
    return torch.randn(8, length, 512, device="cuda")


def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> None:
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(save: Save, steps: int, **options: Any) -> None:
    record(**options)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for _ in range(steps):
        step(model, optimizer, batch())
    save()


def replaced_state(save: Save) -> None:
    record()
    model = mlp(8)
    state: dict[int, Any] = {}
    for _ in range(5):
        model(batch()).square().mean().backward()
        with torch.no_grad():
            for index, weight in enumerate(model.parameters()):
                state[index] = 0.9 * state.get(index, 0) + weight.grad
                weight.sub_(1e-4 * state[index])
                weight.grad = None
    save()


def first_pass(save: Save) -> None:
    model = encoder(16)
    record()
    y = model(sequences(256))
    save()
    del y


def checkpointed_pass(save: Save) -> None:
    record()
    model = encoder(10)
    x = sequences(512).requires_grad_()
    for layer in model.layers:
        x = checkpoint(layer, x, use_reentrant=False)
    save()


def window(save: Save) -> None:
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    recent: deque[Tensor] = deque(maxlen=6)
    record()
    for _ in range(20):
        recent.append(batch())
        step(model, optimizer, recent[-1])
    save()


def begun_late(save: Save) -> None:
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    cache = [batch(8192) for _ in range(6)]
    step(model, optimizer, batch())
    record()
    step(model, optimizer, batch())
    cache.clear()
    for _ in range(4):
        step(model, optimizer, batch())
    save()


def state_only(save: Save) -> None:
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer, batch())
    record(enabled="state")
    step(model, optimizer, batch())
    save()


def pipeline(save: Save) -> None:
    record()
    models, x = [], batch()
    for layers in (2, 6, 3, 5, 4):
        models.append(mlp(layers))
        with torch.no_grad():
            x = models[-1](x)
    save()


def leak_models(save: Save) -> None:
    record()
    trials = []
    for _ in range(5):
        model = mlp()
        step(model, torch.optim.Adam(model.parameters()), batch())
        trials.append(model)
    save()


class Remembering(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers, self.memory = mlp(), batch(1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        self.memory = torch.cat([self.memory, y.detach()])
        return y


def leak_in_the_model(save: Save) -> None:
    record()
    model = Remembering()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(8):
        step(model, optimizer, batch())
    save()


def leaky(save: Save, kind: str, steps: int, **options: Any) -> None:
    record(**options)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    kept: list[object] = []
    total = 0
    everything = batch(1)
    for index in range(steps):
        x = batch()
        y = model(x)
        y.square().mean().backward()
        if kind == "gradients":
            kept.append(next(model.parameters()).grad)
        optimizer.step()
        optimizer.zero_grad()
        if kind == "outputs":
            kept.append(y.detach())
        if kind == "graph":
            total = total + model(batch()).mean()
        if kind == "concatenated":
            everything = torch.cat([everything, y.detach()])
        if kind == "weights" and index % 4 == 3:
            kept.append(copy.deepcopy(model.state_dict()))
    save()


RUNS: dict[str, Callable[[Save], None]] = {
    "three_steps": partial(train, steps=3),
    "wrapped": partial(train, steps=12, max_entries=700),
    "replaced_state": replaced_state,
    "first_pass": first_pass,
    "checkpointed_pass": checkpointed_pass,
    "window": window,
    "begun_late": begun_late,
    "state_only": state_only,
    "pipeline": pipeline,
    "leak_models": leak_models,
    "leak_in_the_model": leak_in_the_model,
    "leak_outputs": partial(leaky, kind="outputs", steps=10),
    "leak_graph": partial(leaky, kind="graph", steps=8),
    "leak_gradients": partial(leaky, kind="gradients", steps=16),
    "leak_weights": partial(leaky, kind="weights", steps=24),
    "leak_concatenated": partial(leaky, kind="concatenated", steps=12),
    "leak_without_stacks": partial(leaky, kind="outputs", steps=12, context=None),
}


def write(name: str, snapshot: dict[str, Any]) -> None:
    """Writes the snapshot without the recording machine's folders."""
    segments = snapshot["segments"]
    blocks = [block for segment in segments for block in segment["blocks"]]
    events = [event for history in snapshot["device_traces"] for event in history]
    for holder in segments + blocks + events:
        for frame in holder.get("frames", []):
            _, library, file = frame["filename"].rpartition("/lib/python3")
            frame["filename"] = library + file if library else Path(file).name
    path = Path(__file__).with_name(f"{name}.pickle.gz")
    path.write_bytes(gzip.compress(pickle.dumps(snapshot), mtime=0))


if __name__ == "__main__":
    match sys.argv[1:] or list(RUNS):
        case [name]:
            RUNS[name](lambda: write(name, torch.cuda.memory._snapshot()))
        case names:
            for name in names:
                subprocess.run([sys.executable, __file__, name], check=True)
