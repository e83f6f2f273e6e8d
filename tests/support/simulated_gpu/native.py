"""Loads the native part, which must register its hooks before torch looks for CUDA's."""

import ctypes
import os

from tests.support.simulated_gpu import COUNT_ONLY_VARIABLE, MEMORY_VARIABLE, build

Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


def _integers(*names):
    return [(name, ctypes.c_int64) for name in names]


# Both are defined in csrc/state.h.
class Settings(ctypes.Structure):
    _fields_ = (
        *_integers("index", "device_count", "capacity", "count_only"),
        ("on_wait", Callback),
        ("on_race", Callback),
    )


class Totals(ctypes.Structure):
    _fields_ = _integers(
        *("device_bytes", "peak_bytes", "pinned_bytes", "peak_pinned_bytes"),
        *("operations", "matmul_flops", "bytes_to_device", "bytes_to_host"),
    )


library = ctypes.CDLL(build.library(), ctypes.RTLD_GLOBAL)
library.register_host_memory.argtypes = ctypes.c_void_p, ctypes.c_size_t
library.unregister_host_memory.argtypes = (ctypes.c_void_p,)

settings, totals = Settings.in_dll(library, "settings"), Totals.in_dll(library, "totals")
settings.capacity, settings.count_only = int(os.environ[MEMORY_VARIABLE]), int(os.environ[COUNT_ONLY_VARIABLE])
settings.device_count = len(visible.split(",")) if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) else 8
