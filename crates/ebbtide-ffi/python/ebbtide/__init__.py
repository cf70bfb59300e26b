"""ebbtide as PyTorch's CUDA allocator.

import ebbtide
ebbtide.install()  # before the first use of CUDA

Or run the program with `python -m ebbtide`.
"""

import os
import warnings
from typing import TYPE_CHECKING

from ._native import BUDGET_OFF, Plugin

# `python -m ebbtide` runs this file, and should not pay for importing PyTorch twice.
if TYPE_CHECKING:
    import torch

__all__ = ["detach_stream", "install", "set_pending_budget", "stats"]

TESTED_TORCH_SERIES = "2.11"
_KNOWN_TORCH_SERIES = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")

_plugin: Plugin | None = None
_settings = ""


def install(*, allow_untested_torch: bool = False, **settings: str | int) -> None:
    """Replaces PyTorch's CUDA allocator for the rest of the process.

    `settings` are the keys of EBBTIDE_CONF, which overrides them, as in
    `install(limit="70GiB", pending_budget="off")`. A bad one raises ValueError.
    Calling again with the same settings does nothing.
    """
    import torch

    global _plugin, _settings
    text = _settings_text(settings)
    if _plugin is not None:
        if text != _settings:
            raise RuntimeError(
                f"ebbtide is already installed, with the settings {_settings!r}"
            )
        return
    version = str(torch.__version__)
    series = ".".join(version.split(".")[:2])
    if not (allow_untested_torch or series in _KNOWN_TORCH_SERIES):
        raise RuntimeError(
            f"ebbtide is tested with PyTorch {TESTED_TORCH_SERIES}, builds for those up to "
            f"{_KNOWN_TORCH_SERIES[-1]}, and this is {version}. "
            "To try it anyway, call install(allow_untested_torch=True)."
        )
    if torch.cuda.is_initialized():
        raise RuntimeError("call ebbtide.install() before the first use of CUDA")

    plugin = Plugin(version)
    # Before anything has changed, since a filter can make a warning an error.
    for message in plugin.warnings(text):
        warnings.warn(message, stacklevel=2)
    for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if os.environ.get(variable):
            message = f"{variable} has no effect on GPU memory under ebbtide; see EBBTIDE_CONF"
            warnings.warn(message, stacklevel=2)
    plugin.install(text)
    _plugin, _settings = plugin, text


def stats(device: int | None = None) -> dict[str, int]:
    """ebbtide's own counters for a GPU, by default the current one."""
    return _installed().stats(_index(device))


def set_pending_budget(size: int | None, device: int | None = None) -> None:
    """Sets how many freed bytes may wait on other streams because of `record_stream`.

    Beyond that, an allocation waits up to half a second for such a block before it takes
    more memory. None turns this off, which gives PyTorch's behaviour and its peak.
    """
    if size is not None and not 0 <= size < BUDGET_OFF:
        raise ValueError(
            f"the pending budget must be a number of bytes or None, not {size}"
        )
    _installed().set_pending_budget(
        _index(device), BUDGET_OFF if size is None else size
    )


def detach_stream(stream: "torch.cuda.Stream") -> None:
    """Makes ebbtide forget a `torch.cuda.ExternalStream`, so that its owner can destroy it.

    Free the tensors that were allocated or recorded on it first.
    """
    _installed().detach_stream(stream.device.index, stream.cuda_stream)


def _installed() -> Plugin:
    if _plugin is None:
        raise RuntimeError("call ebbtide.install() first")
    return _plugin


def _index(device: int | None) -> int:
    import torch

    current = torch.cuda.current_device()
    if device is not None and not 0 <= device < torch.cuda.device_count():
        raise ValueError(f"there is no GPU {device}")
    return current if device is None else device


def _settings_text(settings: dict[str, str | int]) -> str:
    pairs = [f"{key}:{value}" for key, value in sorted(settings.items())]
    for pair in pairs:
        if "," in pair or "\0" in pair:
            raise ValueError(f"{pair!r} is not one setting")
    return ",".join(pairs)
