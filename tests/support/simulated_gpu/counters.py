"""What the device has done in this process since `reset`."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.simulated_gpu.native import totals

# Frames that only pass a call on.
_PLUMBING = (str(Path(__file__).parent), "/torch/", "/deepspeed/comm/", "/deepspeed/accelerator/", "/nvtx.py", "<")

waits, collectives, bytes_by_collective, kernels = Counter(), Counter(), Counter(), Counter()


@dataclass(frozen=True)
class Counts:
    """A copy of the counters at one moment."""

    device_bytes: int
    peak_bytes: int
    """Of tensors, each rounded up to 512 bytes. A GPU also holds CUDA's context, workspaces and cached blocks."""
    pinned_bytes: int
    peak_pinned_bytes: int
    """As asked for. torch's own allocator may round each block up to a power of two."""
    operations: int
    matmul_flops: int
    """Attention included: two matmuls forward and five backward, over the scores that its mask leaves."""
    bytes_to_device: int
    bytes_to_host: int
    waits: Counter
    """How often the host waited for the device, by (operation, place)."""
    collectives: Counter
    """Calls, by (collective, place)."""
    bytes_by_collective: Counter
    """The whole tensor of each call, by (collective, place): a gather's output, or a scatter's input."""
    kernels: Counter
    """Launches of Triton kernels and of those in `kernels.py`, by name."""

    @property
    def collective_bytes(self):
        return self.bytes_by_collective.total()


def read():
    numbers = {name: getattr(totals, name) for name, _ in totals._fields_}
    return Counts(
        **numbers,
        waits=waits.copy(),
        collectives=collectives.copy(),
        bytes_by_collective=bytes_by_collective.copy(),
        kernels=kernels.copy(),
    )


def reset():
    """Zeroes the counters. The peaks start again from what is held now."""
    totals.peak_bytes, totals.peak_pinned_bytes = totals.device_bytes, totals.pinned_bytes
    totals.operations = totals.matmul_flops = totals.bytes_to_device = totals.bytes_to_host = 0
    for counter in (waits, collectives, bytes_by_collective, kernels):
        counter.clear()


def place():
    """The line that asked for this work and, if that is a library's, the trainer's line that led there."""
    frame, found = sys._getframe(), []
    while frame:
        file = frame.f_code.co_filename
        if "/dpojob_trainer/" in file:
            found.append(f"{file[file.rindex('dpojob_trainer/') :]}:{frame.f_lineno}")
            break
        if not found and not any(part in file for part in _PLUMBING):
            found.append(f"{file.rpartition('site-packages/')[2]}:{frame.f_lineno}")
        frame = frame.f_back
    return " from ".join(found)
