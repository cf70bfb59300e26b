"""Runs the projection workload of `ebbtide compare` in real PyTorch, beside ebbtide.

    python benches/pytorch/compare.py speed               one rank, eager and from a graph
    python benches/pytorch/compare.py peaks --share-gpu   two ranks, each all-reduce idiom

Each prints a table, and with --json writes what it measured.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor

HIDDEN = 4096  # Llama 3.1 8B
INPUT_PERIOD = 7  # ebbtide's input rows repeat, and a GPU's speed depends on its data
MIB = 1 << 20

AddNorm = Callable[[Tensor, Tensor, Tensor], Tensor]
Reduce = Callable[[Tensor], Tensor]


def add_norm(residual: Tensor, term: Tensor, gain: Tensor) -> Tensor:
    return torch.rms_norm(residual.add_(term), (HIDDEN,), gain, 1e-5)


def in_place(partial: Tensor) -> Tensor:
    dist.all_reduce(partial)
    return partial


def async_then_wait(partial: Tensor) -> Tensor:
    dist.all_reduce(partial, async_op=True).wait()
    return partial


def out_of_place(partial: Tensor) -> Tensor:
    everyone = dist.group.WORLD
    assert everyone is not None
    return functional.wait_tensor(functional.all_reduce(partial, "sum", everyone))


def never_waited(partial: Tensor) -> Tensor:
    dist.all_reduce(partial, async_op=True)
    return partial


def record_stream_on(side: torch.cuda.Stream) -> Reduce:
    def reduce(partial: Tensor) -> Tensor:
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            dist.all_reduce(partial)
        partial.record_stream(side)
        main.wait_stream(side)
        return partial

    return reduce


def values(rows: int, columns: int, step: float, spread: int = 111) -> Tensor:
    """Draws from the same few values as ebbtide's weights and inputs."""
    whole = torch.randint(
        -spread, spread + 1, (rows, columns), device="cuda", dtype=torch.int8
    )
    return whole.bfloat16().mul_(step)


class Network:
    """One rank's weights and activations."""

    def __init__(self, layers: int, tokens: int) -> None:
        inner = HIDDEN // dist.get_world_size()
        self.first_column = dist.get_rank() * inner
        self.inner = inner
        self.weights = [values(HIDDEN, inner, 2.0**-15).t() for _ in range(2 * layers)]
        self.gains = [values(1, HIDDEN, 2.0**-7, 16)[0].add_(1) for _ in self.weights]
        rows = torch.arange(tokens, device="cuda") % INPUT_PERIOD
        self.input = values(INPUT_PERIOD, HIDDEN, 2.0**-6)[rows]
        self.residual = self.input.clone()

    def reset(self) -> None:
        self.residual.copy_(self.input)
        torch.cuda.synchronize()

    def run(self, reduce: Reduce, norm: AddNorm, sublayers: int | None = None) -> None:
        # One name for every tensor frees each early, which keeps PyTorch's peak at its lowest.
        x = self.input
        for weight, gain in zip(self.weights[:sublayers], self.gains, strict=False):
            if self.inner < HIDDEN:
                x = x.narrow(1, self.first_column, self.inner)
            x = torch.mm(x, weight)
            x = reduce(x)
            x = norm(self.residual, x, gain)

    def median_ms(self, step: Callable[[], None], steps: int) -> float:
        times = []
        for _ in range(steps):
            self.reset()
            began = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - began) * 1e3)
        return statistics.median(times)


def join(folder: str, rank: int, world: int, gpu: int) -> None:
    torch.cuda.set_device(gpu)
    torch.set_grad_enabled(False)
    store, device = f"file://{folder}/store", torch.device("cuda", gpu)
    dist.init_process_group(
        "nccl", store, rank=rank, world_size=world, device_id=device
    )


def time_pytorch(network: Network, norm: AddNorm, graph: bool, steps: int) -> float:
    network.run(in_place, norm, sublayers=2)
    if not graph:
        return network.median_ms(lambda: network.run(in_place, norm), steps)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, capture_error_mode="thread_local"):
        network.run(in_place, norm)
    return network.median_ms(captured.replay, steps)


def time_ebbtide(
    args: argparse.Namespace, tokens: int, graph: bool, steps: int
) -> float:
    command = [
        args.ebbtide,
        "compare",
        "--backend=cuda",
        "--ranks=1",
        "--modes=inplace",
    ]
    command += ["--model=llama-3.1-8b", f"--layers={args.layers}", f"--tokens={tokens}"]
    command += [f"--steps={steps}", "--json=-", *(["--graph"] if graph else [])]
    # Wrong results make it exit non-zero, so they never count as a time.
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return float(json.loads(output)["modes"][0]["step_ms"])


def speed(args: argparse.Namespace, folder: str) -> list[dict[str, Any]]:
    join(folder, rank=0, world=1, gpu=0)
    norms: dict[str, AddNorm] = {"pytorch": add_norm}
    if not args.no_compile:
        norms["pytorch_compiled"] = torch.compile(add_norm, dynamic=False)
    rows = []
    for tokens in args.tokens:
        network = Network(args.layers, tokens)
        steps = 200 if tokens <= 256 else 9
        for graph in (False, True):
            row = {"tokens": tokens, "graph": graph}
            peers = {
                name: time_pytorch(network, norm, graph, steps)
                for name, norm in norms.items()
            }
            ours = time_ebbtide(args, tokens, graph, steps)
            ratio = min(peers.values()) / ours
            times = {**peers, "ebbtide": ours}
            rows.append({**row, "step_ms": times, "speed_over_best_pytorch": ratio})
            cells = "  ".join(f"{name} {ms:8.3f} ms" for name, ms in times.items())
            kind = "graph" if graph else "eager"
            print(
                f"{tokens:>6} tokens  {kind}  {cells}  speed {ratio:.2f}x", flush=True
            )
    dist.destroy_process_group()
    return rows


def peaks_on_rank(rank: int, args: argparse.Namespace, folder: str) -> None:
    if args.share_gpu:
        # NCCL accepts two ranks on a GPU only if it takes them for different nodes.
        os.environ.update(
            NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )
    join(folder, rank, world=2, gpu=0 if args.share_gpu else rank)
    network = Network(args.layers, args.tokens)
    network.run(in_place, add_norm, sublayers=1)
    idioms = {
        "in place": in_place,
        "async, then wait": async_then_wait,
        "functional, out of place": out_of_place,
        "side stream, record_stream": record_stream_on(torch.cuda.Stream()),
        "async, never waited": never_waited,  # last, since it keeps what it takes
    }
    peaks = {}
    for name, reduce in idioms.items():
        network.reset()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        # PyTorch allocates the norm's output during the pass, where ebbtide has it resident.
        resident = torch.cuda.memory_reserved() + network.input.nbytes
        network.run(reduce, add_norm)
        torch.cuda.synchronize()
        peaks[name] = torch.cuda.max_memory_reserved() - resident
    Path(folder, f"{rank}.json").write_text(json.dumps(peaks))
    dist.destroy_process_group()


def peaks(args: argparse.Namespace, folder: str) -> list[dict[str, Any]]:
    if torch.cuda.device_count() < 2 and not args.share_gpu:
        sys.exit("two ranks need two GPUs, or --share-gpu")
    torch.multiprocessing.spawn(peaks_on_rank, (args, folder), nprocs=2)
    ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]
    buffer = args.tokens * HIDDEN * 2
    print(
        f"reserved above resident, over {2 * args.layers} all-reduces of {buffer / MIB:g} MiB:"
    )
    rows = []
    for name in ranks[0]:
        peak = max(rank[name] for rank in ranks)
        rows.append(
            {"idiom": name, "peak_above_resident_bytes": peak, "buffer_bytes": buffer}
        )
        print(f"{name:<28}{peak / MIB:>8.0f} MiB{peak / buffer:>7.2f} buffers")
    return rows


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--layers", type=positive, default=32)
    shared.add_argument("--json", type=Path, metavar="FILE")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    one = commands.add_parser("speed", parents=[shared])
    one.add_argument("--ebbtide", default="target/release/ebbtide", metavar="BINARY")
    one.add_argument("--tokens", type=positive, nargs="+", default=[32768, 8])
    one.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile"
    )
    one.set_defaults(measure=speed)
    two = commands.add_parser("peaks", parents=[shared])
    two.add_argument("--tokens", type=positive, default=32768)
    two.add_argument("--share-gpu", action="store_true")
    two.set_defaults(measure=peaks)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    gpu = torch.cuda.get_device_name(0)
    print(f"PyTorch {torch.__version__}, {gpu}, {args.layers} layers", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = args.measure(args, folder)
    if args.json:
        report = {"format": f"ebbtide-pytorch-{args.command}", "version": 1, "gpu": gpu}
        report |= {"pytorch": torch.__version__, "layers": args.layers, "rows": rows}
        partial = args.json.with_name(f".{args.json.name}.partial")
        partial.write_text(json.dumps(report, indent=2) + "\n")
        partial.replace(args.json)


if __name__ == "__main__":
    main()
