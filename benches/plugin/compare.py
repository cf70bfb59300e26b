"""Runs the same PyTorch jobs on PyTorch's allocator and on ebbtide's, on one GPU.

The exit status is 1 if a job's results differ between allocators.
"""

import argparse
import importlib
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
ALLOCATORS = ("pytorch", "pytorch-expandable", "ebbtide")
LOOP_ALLOCATORS = ("pytorch", "ebbtide")
MODEL_PACKAGES = {
    "resnet50": "torchvision",
    "llama": "transformers.models.llama.modeling_llama",
    "graphed_training": "torchvision",
    "compiled_llama": "transformers.models.llama.modeling_llama",
}
JOBS_WITH_RESULTS = (*MODEL_PACKAGES, "record_stream")
JOBS = (*JOBS_WITH_RESULTS, "empty")
DEFAULT_JOBS = ("resnet50", "llama", "record_stream")

Figures = dict[str, Any]


def prepare(allocator: str, packages: list[str]) -> None:
    """Runs in a worker: chooses its allocator, and gets the slow imports done."""
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    if allocator == "pytorch-expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if allocator == "ebbtide":
        importlib.import_module("ebbtide").install()
    for package in ("jobs", *packages):
        importlib.import_module(package)


def call(function: str, *arguments: object) -> Any:
    """Runs in a worker, so that this process never imports PyTorch."""
    return getattr(importlib.import_module("jobs"), function)(*arguments)


def start_worker(
    stack: ExitStack, allocator: str, packages: list[str]
) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    worker = stack.enter_context(
        ProcessPoolExecutor(1, context, prepare, (allocator, packages))
    )
    worker.submit(os.getpid)  # The process starts with its first task.
    return worker


def measure_loop(ranks: list[ProcessPoolExecutor], tokens: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        running = [
            worker.submit(
                call, "run_record_stream", rank, f"{folder}/store", tokens, 64
            )
            for rank, worker in enumerate(ranks)
        ]
        results = [future.result() for future in running]
    return {
        "buffer_bytes": results[0]["buffer_bytes"],
        "buffers_held": max(result["buffers_held"] for result in results),
        "digests": sorted({result["digest"] for result in results}),
    }


def measure_model(
    workers: dict[str, ProcessPoolExecutor], name: str, rounds: int
) -> Figures:
    # An untimed round loads the kernels. After it the allocators take turns, one at a time.
    for future in [
        worker.submit(call, "run_model", name) for worker in workers.values()
    ]:
        future.result()
    runs: dict[str, list[Figures]] = {allocator: [] for allocator in workers}
    for _ in range(rounds):
        for allocator, worker in workers.items():
            runs[allocator].append(worker.submit(call, "run_model", name).result())
    return {allocator: summarise(results) for allocator, results in runs.items()}


def measure_empty(workers: dict[str, ProcessPoolExecutor], rounds: int) -> Figures:
    # The turns are short, so that a shared host's slow spells fall on every allocator alike.
    turns: dict[str, list[float]] = {allocator: [] for allocator in workers}
    for _ in range(50 * rounds):
        for allocator, worker in workers.items():
            turns[allocator].append(worker.submit(call, "time_empty", 4000).result())
    return {
        allocator: {
            "median_ns": statistics.median(times),
            "least_ns": min(times),
            "digests": [],
        }
        for allocator, times in turns.items()
    }


def summarise(runs: list[Figures]) -> Figures:
    worst = max(runs, key=lambda run: run["peak_reserved_bytes"])
    return {
        "first_pass_s": statistics.median(run["first_pass_s"] for run in runs),
        "warm_pass_s": statistics.median(run["warm_pass_s"] for run in runs),
        "peak_reserved_gib": worst["peak_reserved_bytes"] / 2**30,
        "reserved_over_live": worst["peak_reserved_bytes"] / worst["peak_live_bytes"],
        "digests": sorted({run["digest"] for run in runs}),
        "runs": runs,
    }


def agree(results: Figures) -> bool:
    return (
        len({digest for figures in results.values() for digest in figures["digests"]})
        == 1
    )


def print_table(job: str, results: Figures) -> None:
    columns = [
        key for key, value in results["ebbtide"].items() if isinstance(value, float)
    ]
    print(f"\n| {job} | {' | '.join(columns)} | results |")
    print("| --- |" + " ---: |" * len(columns) + " --- |")
    for allocator, figures in results.items():
        cells = " | ".join(f"{figures[column]:.3f}" for column in columns)
        print(
            f"| {allocator} | {cells} | {' '.join(it[-12:] for it in figures['digests'])} |"
        )
    if job in JOBS_WITH_RESULTS:
        print(
            "\nThe results are",
            "the same, bit for bit." if agree(results) else "DIFFERENT.",
        )
    sys.stdout.flush()


def measure(jobs: list[str], rounds: int, tokens: int) -> Figures:
    models = [job for job in MODEL_PACKAGES if job in jobs]
    packages = [MODEL_PACKAGES[model] for model in models]
    results = {}
    with ExitStack() as stack:
        workers = {name: start_worker(stack, name, packages) for name in ALLOCATORS}
        if "record_stream" in jobs:
            ranks = {
                it: [start_worker(stack, it, []) for _ in range(2)]
                for it in LOOP_ALLOCATORS
            }
            results["record_stream"] = {
                it: measure_loop(ranks[it], tokens) for it in ranks
            }
            print_table("record_stream", results["record_stream"])
        if "empty" in jobs:
            results["empty"] = measure_empty(workers, rounds)
            print_table("empty", results["empty"])
        for model in models:
            results[model] = measure_model(workers, model, rounds)
            print_table(model, results[model])
        machine = workers["ebbtide"].submit(call, "describe").result()
    print(f"\n{machine['device']}, PyTorch {machine['torch']}")
    return {"version": FORMAT_VERSION, "machine": machine, "jobs": results}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=DEFAULT_JOBS)
    parser.add_argument(
        "--rounds", type=positive, default=3, help="timed runs of each model"
    )
    parser.add_argument(
        "--tokens", type=positive, default=32768, help="rows of the loop's buffer"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the figures here"
    )
    arguments = parser.parse_args()
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    needed = [MODEL_PACKAGES[job] for job in arguments.jobs if job in MODEL_PACKAGES]
    for package in ("torch", "ebbtide", *(name.split(".")[0] for name in needed)):
        if importlib.util.find_spec(package) is None:
            parser.error(f"the package {package} is not installed")

    try:
        report = measure(arguments.jobs, arguments.rounds, arguments.tokens)
    except RuntimeError as error:
        parser.exit(2, f"error: {error}\n")
    if arguments.json:
        draft = arguments.json.with_name(f".{arguments.json.name}.{os.getpid()}")
        draft.write_text(json.dumps(report, indent=2) + "\n")
        draft.replace(arguments.json)
    compared = [it for job, it in report["jobs"].items() if job in JOBS_WITH_RESULTS]
    return 0 if all(map(agree, compared)) else 1


if __name__ == "__main__":
    sys.exit(main())
