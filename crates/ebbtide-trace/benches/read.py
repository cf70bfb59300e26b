"""Times `ebbtide inspect` on large snapshots, beside Python's `pickle.load` of the same file.

Usage: python3 read.py PATH_TO_EBBTIDE [EVENTS ...]
"""

import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

STACK_DEPTH = 20
LIVE_BLOCKS = 2000
LOAD = "import gc,os,pickle,sys; gc.disable(); s=pickle.load(open(sys.argv[1],'rb')); os._exit(0)"


def events(count: int) -> Iterator[dict[str, object]]:
    """A steady job. As in PyTorch's files, frames are shared and each event lists its own."""
    rng = random.Random(0)
    frames = [
        {"name": f"f{n}", "filename": f"m{n % 40}.py", "line": n} for n in range(400)
    ]
    stacks = [rng.sample(frames, STACK_DEPTH) for _ in range(1000)]
    live: dict[int, int] = {}
    made = 0
    while made < count:
        address = 0x7F00_0000_0000 + (rng.randrange(LIVE_BLOCKS) << 24)
        if address in live:
            size, actions = live.pop(address), ["free_requested", "free_completed"]
        else:
            size, actions = (
                live.setdefault(address, rng.randrange(1, 1 << 24)),
                ["alloc"],
            )
        for action in actions:
            made += 1
            yield {
                "action": action,
                "addr": address,
                "size": size,
                "stream": 0,
                "time_us": 1_700_000_000_000_000 + made,
                "compile_context": "N/A",
                "user_metadata": "",
                "frames": list(rng.choice(stacks)),
            }


def write(path: Path, count: int) -> None:
    """Writes in a child, whose memory then cannot count towards a later measurement."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    with path.open("wb") as file:
        pickle.dump({"segments": [], "device_traces": [list(events(count))]}, file, 4)
    os._exit(0)


def measure(command: list[str]) -> str:
    began = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    if status:
        sys.exit(f"{command[0]} failed")
    return f"{wall:.2f} s ({cpu:.2f} s of CPU), {usage.ru_maxrss >> 10} MiB"


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot.pickle")
        for count in map(int, sys.argv[2:] or ["1000000"]):
            write(path, count)
            print(f"{count:,} events, {path.stat().st_size >> 20} MiB")
            print("  ebbtide inspect:", measure([sys.argv[1], "inspect", str(path)]))
            print(
                "  pickle.load:    ", measure([sys.executable, "-c", LOAD, str(path)])
            )


if __name__ == "__main__":
    main()
