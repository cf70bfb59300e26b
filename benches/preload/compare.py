"""Runs unmodified mistral.rs on the driver's pool and under the preload library.

The model is a Llama with random weights. The exit status is 1 if the texts differ, or
if a small limit does not end in an error and a snapshot.
"""

import argparse
import ctypes
import functools
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

MIB = 1 << 20
PROMPTS_IN_A_ROUND = 12
# One process can be slower than its twin for its whole life, so each side has several.
PROCESSES = 2
# The weights take 1,312 MiB, and the longest prompt needs more than is left.
SMALL_LIMIT = "1536MiB"
WORDS = ("salt", "wave", "sand", "reef", "bay", "of", "in", "and")
CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, CU_MEMPOOL_ATTR_USED_MEM_HIGH = 6, 8


def write_model(folder: Path, tokenizer: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(1)
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        max_position_embeddings=8192,
        num_attention_heads=32,
        num_hidden_layers=8,
        num_key_value_heads=8,
        vocab_size=49152,
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    # mistral.rs reads the rotary base where older transformers wrote it.
    written = json.loads((folder / "config.json").read_text())
    written["rope_theta"] = written.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(written))
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    shutil.copy(tokenizer, folder / "tokenizer.json")


@functools.cache
def runner(model: Path) -> Any:
    from mistralrs import Architecture, Runner, Which

    which = Which.Plain(model_id=str(model), arch=Architecture.Llama)
    # A paged cache would take nine tenths of the GPU at once, on either allocator.
    return Runner(which, no_paged_attn=True, token_source="none", seed=0)


def complete(model: Path, prompt: str) -> tuple[str, float]:
    """Runs in a worker. Returns the text and the seconds."""
    from mistralrs import CompletionRequest

    request = CompletionRequest(prompt=prompt, model="llama", max_tokens=24, top_k=1)
    send = runner(model).send_completion_request
    began = time.perf_counter()
    return send(request).choices[0].text, time.perf_counter() - began


def pool_peaks() -> tuple[int, int]:
    """Runs in a worker. Returns the driver's reserved and live bytes."""
    driver, pool = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuDeviceGetDefaultMemPool(ctypes.byref(pool), 0)

    def read(attribute: int) -> int:
        value = ctypes.c_uint64()
        if code := driver.cuMemPoolGetAttribute(pool, attribute, ctypes.byref(value)):
            raise RuntimeError(f"cuMemPoolGetAttribute failed with code {code}")
        return value.value

    return read(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), read(CU_MEMPOOL_ATTR_USED_MEM_HIGH)


def prompt_of(words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def prompts_of_round(number: int) -> list[str]:
    """They differ between rounds, since mistral.rs caches prefixes."""
    chance = random.Random(number)
    return [
        prompt_of(chance.randint(50, 3000), chance.getrandbits(32))
        for _ in range(PROMPTS_IN_A_ROUND)
    ]


class Bench:
    def __init__(self, stack: ExitStack, build: Path, tokenizer: Path) -> None:
        self.stack, self.build = stack, build
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.model = self.folder / "model"
        with self.start() as writer:
            writer.submit(write_model, self.model, tokenizer).result()

    def start(self, settings: str | None = None) -> ProcessPoolExecutor:
        """A worker on ebbtide with these settings, or with none on the driver."""
        library = str(self.build / "libebbtide_preload.so")
        ours = {"LD_PRELOAD": library, "EBBTIDE_CONF": settings}
        worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, {} if settings is None else ours):
            worker.submit(os.getpid)  # The process starts with its first task.
        return self.stack.enter_context(worker)

    def warm_up(self, *workers: ProcessPoolExecutor) -> None:
        for done in [it.submit(complete, self.model, "salt and") for it in workers]:
            done.result()

    def answer(self, worker: ProcessPoolExecutor, prompt: str) -> tuple[str, float]:
        return worker.submit(complete, self.model, prompt).result()

    def inspect(self, pattern: str) -> dict[str, Any]:
        [snapshot] = self.folder.glob(pattern)
        command = [f"{self.build}/ebbtide", "inspect", str(snapshot), "--json", "-"]
        return json.loads(subprocess.check_output(command))

    def measure_memory(self) -> bool:
        """Apart from the times, since a snapshot unwinds the stack of each allocation."""
        driver, ours = self.start(), self.start(f"snapshots:{self.folder / 'whole'}")
        self.warm_up(driver, ours)
        texts = [
            [self.answer(worker, prompt)[0] for prompt in prompts_of_round(0)]
            for worker in (driver, ours)
        ]
        peaks = {"driver": driver.submit(pool_peaks).result()}
        driver.shutdown()
        ours.shutdown()
        report = self.inspect("whole/*-exit.pickle")
        peaks["ebbtide"] = report["peak_reserved_bytes"], report["peak_live_bytes"]
        for name, (reserved, live) in peaks.items():
            print(
                f"{name}: {reserved // MIB} MiB reserved for {live // MIB} live,",
                f"{reserved / live:.3f} times",
            )
        return texts[0] == texts[1]

    def measure_time(self, rounds: int) -> bool:
        """Each prompt goes to every worker in turn, so slow spells fall on all alike."""
        sides = [("driver", None), ("ebbtide", "")] * PROCESSES
        workers = [self.start(settings) for _, settings in sides]
        self.warm_up(*workers)
        seconds, same = [[0.0] * rounds for _ in workers], True
        for number in range(rounds):
            for first, prompt in enumerate(prompts_of_round(number)):
                texts = set()
                for turn in range(first, first + len(workers)):
                    text, took = self.answer(workers[turn % len(workers)], prompt)
                    seconds[turn % len(workers)][number] += took
                    texts.add(text)
                same &= len(texts) == 1
        for (name, _), worker, times in zip(sides, workers, seconds, strict=True):
            worker.shutdown()
            each = " ".join(f"{it:.3f}" for it in times)
            print(f"{name}: {statistics.mean(times):.3f} s a round ({each})")
        return same

    def runs_out_cleanly(self) -> bool:
        worker = self.start(f"limit:{SMALL_LIMIT},snapshots:{self.folder / 'limited'}")
        self.warm_up(worker)
        error = worker.submit(complete, self.model, prompt_of(3000, 0)).exception()
        print(f"Under limit:{SMALL_LIMIT}: {error!r}")
        if "CUDA_ERROR_OUT_OF_MEMORY" not in str(error):
            return False
        self.warm_up(worker)
        report = self.inspect("limited/*-oom.pickle")
        print(
            f"It answers again. The most live: {report['peak_live_bytes'] // MIB} MiB"
        )
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="SmolLM2's tokenizer.json")
    parser.add_argument("--rounds", type=int, default=5, help="of twelve prompts each")
    parser.add_argument(
        "--build",
        type=Path,
        default=Path(__file__).parents[2] / "target/release",
        help="the folder of the ebbtide command and the library",
    )
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for file in arguments.tokenizer, build / "ebbtide", build / "libebbtide_preload.so":
        if not file.is_file():
            parser.error(f"there is no file {file}")

    with ExitStack() as stack:
        bench = Bench(stack, build, arguments.tokenizer)
        same = bench.measure_memory() & bench.measure_time(arguments.rounds)
        print("The texts are", "the same." if same else "DIFFERENT.")
        return 0 if bench.runs_out_cleanly() and same else 1


if __name__ == "__main__":
    sys.exit(main())
