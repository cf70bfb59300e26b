"""Runs the tests that need no kernel on a stand-in for CUDA, where there is no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the GPU")
def test_pytorch_drives_the_plugin(tmp_path):
    library = tmp_path / "libcuda.so.1"
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
    build = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
    build += [f"-isystem{headers}", f"-Wl,-soname,{library.name}", f"-o{library}"]
    subprocess.run([*build, TESTS / "stand_in.cpp"], check=True)

    files = [TESTS / "test_pools.py", TESTS / "test_figures.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        env={**os.environ, "LD_PRELOAD": str(library)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
