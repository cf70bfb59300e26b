"""Loads the plug-in, and declares the C functions that the package calls."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path

BUDGET_OFF = 2**64 - 1

STAT_NAMES = (
    "live_bytes",
    "requested_bytes",
    "pending_bytes",
    "free_bytes",
    "reserved_bytes",
    "peak_live_bytes",
    "peak_requested_bytes",
    "peak_reserved_bytes",
    "allocations",
    "frees",
    "pages_created",
    "pages_released",
    "pages_moved",
    "inserted_waits",
    "out_of_memory",
)


class Plugin:
    """The plug-in for one version of PyTorch, which must be imported already."""

    def __init__(self, torch_version: str) -> None:
        path = Path(__file__).with_name(f"libebbtide_torch-{torch_version}.so")
        if not path.is_file():
            raise RuntimeError(
                f"ebbtide was not built for PyTorch {torch_version}: there is no {path}. "
                "Install it again with pip's --no-build-isolation."
            )
        self._c = ctypes.CDLL(str(path))
        self._c.ebbtide_last_error.restype = c_char_p
        self._c.ebbtide_settings_warnings.argtypes = [c_char_p, POINTER(c_char_p)]
        self._c.ebbtide_get_stats.argtypes = [c_void_p, POINTER(c_uint64)]
        self._c.ebbtide_set_pending_budget.argtypes = [c_void_p, c_uint64]
        self._c.ebbtide_torch_install.argtypes = [c_char_p]
        self._c.ebbtide_torch_install.restype = c_char_p
        self._c.ebbtide_torch_runtime.argtypes = [c_int, POINTER(c_void_p)]
        self._c.ebbtide_torch_runtime.restype = c_char_p
        self._c.ebbtide_torch_detach_stream.argtypes = [c_int, c_void_p]
        self._c.ebbtide_torch_detach_stream.restype = c_char_p

    def warnings(self, settings: str) -> list[str]:
        """Raises ValueError for a bad setting."""
        text = c_char_p()
        status = self._c.ebbtide_settings_warnings(
            settings.encode(), ctypes.byref(text)
        )
        self._check(status, ValueError)
        return (text.value or b"").decode(errors="replace").splitlines()

    def install(self, settings: str) -> None:
        _raise_on(self._c.ebbtide_torch_install(settings.encode()))

    def stats(self, device: int) -> dict[str, int]:
        values = (c_uint64 * len(STAT_NAMES))()
        self._check(self._c.ebbtide_get_stats(self._runtime(device), values))
        return dict(zip(STAT_NAMES, values, strict=True))

    def set_pending_budget(self, device: int, size: int) -> None:
        self._check(self._c.ebbtide_set_pending_budget(self._runtime(device), size))

    def detach_stream(self, device: int, handle: int) -> None:
        _raise_on(self._c.ebbtide_torch_detach_stream(device, handle))

    def _runtime(self, device: int) -> c_void_p:
        runtime = c_void_p()
        _raise_on(self._c.ebbtide_torch_runtime(device, ctypes.byref(runtime)))
        return runtime

    def _check(self, status: int, kind: type[Exception] = RuntimeError) -> None:
        if status != 0:
            raise kind(self._c.ebbtide_last_error().decode(errors="replace"))


def _raise_on(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode(errors="replace"))
