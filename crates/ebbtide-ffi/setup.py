"""Builds the Rust library, and the C++ plug-in for the PyTorch that is installed.

pip install --no-build-isolation crates/ebbtide-ffi
"""

import json
import os
import platform
import runpy
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CRATE = Path(__file__).resolve().parent


def installed_pytorch() -> tuple[Path, str]:
    """Its folder and version. Importing it would need all of CUDA's libraries."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("error: install PyTorch first")
    folder = Path(spec.origin).parent
    about = runpy.run_path(str(folder / "version.py"))
    version = about["__version__"]
    if about["cuda"] is None:
        raise SystemExit(f"error: PyTorch {version} was built without CUDA")
    if series(version) < (2, 11):
        raise SystemExit(f"error: ebbtide needs PyTorch 2.11 or later, not {version}")
    return folder, version


def series(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def cuda_toolkit() -> Path:
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    for folder in (home / "targets" / f"{platform.machine()}-linux", home):
        if (folder / "include" / "cuda_runtime_api.h").is_file():
            return folder
    raise SystemExit(f"error: no CUDA headers under {home}; set CUDA_HOME")


def build_library() -> Path:
    profile = os.environ.get("EBBTIDE_CARGO_PROFILE", "release")
    command = ["cargo", "build", "-p", "ebbtide-ffi", "--profile", profile]
    command.append("--message-format=json-render-diagnostics")
    messages = subprocess.check_output(command, cwd=CRATE, text=True).splitlines()
    files = (
        file for line in messages for file in json.loads(line).get("filenames", [])
    )
    return next(Path(file) for file in files if file.endswith("libebbtide_ffi.so"))


def build_plugin(folder: Path, cuda: Path, pytorch: Path, version: str) -> None:
    # C++ has no stable ABI, so the name says which PyTorch the file is for.
    output = folder / f"libebbtide_torch-{version}.so"
    subprocess.check_call(
        [
            os.environ.get("CXX", "c++"),
            "-std=c++17" if series(version) < (2, 12) else "-std=c++20",
            *("-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-s"),
            "-fvisibility=hidden",
            *map(str, sorted((CRATE / "plugin").glob("*.cpp"))),
            f"-o{output}",
            f"-I{CRATE / 'include'}",
            *(f"-isystem{root / 'include'}" for root in (pytorch, cuda)),
            *(
                f"-L{path}"
                for path in (folder, pytorch / "lib", cuda / "lib", cuda / "lib64")
            ),
            *("-lebbtide_ffi", "-lc10", "-lc10_cuda", "-lcudart"),
            "-Wl,-z,defs,-rpath,$ORIGIN",
        ]
    )


class BuildLibraries(build_ext):
    def run(self) -> None:
        pytorch, version = installed_pytorch()
        cuda = cuda_toolkit()
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(build_library(), folder)
        build_plugin(folder, cuda, pytorch, version)


setup(
    ext_modules=[Extension("ebbtide.libraries", sources=[])],
    cmdclass={"build_ext": BuildLibraries},
)
