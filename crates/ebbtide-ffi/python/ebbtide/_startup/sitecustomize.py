"""Installs ebbtide once the program has imported PyTorch.

`python -m ebbtide` puts this folder on PYTHONPATH. PyTorch is not imported here, since
programs set variables that it reads before they import it.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType


def install() -> None:
    if find_spec("ebbtide") is None:
        message = f"{sys.executable} has no ebbtide, so it uses PyTorch's allocator"
        warnings.warn(message, stacklevel=1)
        return
    import ebbtide

    ebbtide.install()


class TorchFinder:
    """Stays in place, since a program may look for PyTorch without importing it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (it.find_spec(name, path) for it in others)), None)
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def run_and_install(module: ModuleType) -> None:
            run(module)
            install()

        spec.loader.exec_module = run_and_install  # type: ignore[method-assign]
        return spec


def run_the_file_that_this_one_hides() -> None:
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    spec = PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        module = sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, TorchFinder())
run_the_file_that_this_one_hides()
