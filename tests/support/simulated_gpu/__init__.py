"""A simulated `cuda` device for torch's CPU build. See docs/simulated-gpu.md.

    python -m tests.support.simulated_gpu [--memory GIB] [--count-only] COMMAND...

Every Python process under that command gets the device as it imports torch. Tensors live in host memory and CPU
kernels compute them, under CUDA's rules for devices, streams, collectives and memory.

To count the work of a step at real size, start one process with `environment(count_only=True)`, and in it:

    from tests.support.simulated_gpu import counters

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=64)
    ...
    counters.reset()
    step()
    counts = counters.read()
    print(counts.matmul_flops, counts.peak_bytes, counts.collective_bytes, counts.waits)

When it only counts, the device differs in these ways:

- An operation on a float tensor of over 4,096 elements is not computed and touches no memory. New memory reads as
  zeros. Smaller tensors and indices are computed as usual, because programs branch on them.
- The process stands for one rank of any number. A gather repeats this rank's part, and other collectives change
  nothing. Whatever waits for the other ranks through a store, as `Coordinator` does, is for the caller to replace.
- Triton kernels are counted and not run, and streams are not checked.
- Host tensors are real, so load weights from sparse files.
"""

import os
import sys
from pathlib import Path

from tests.support.simulated_gpu import build

NAME = "Simulated GPU"
MEMORY_VARIABLE, COUNT_ONLY_VARIABLE = "SIMULATED_GPU_BYTES", "SIMULATED_GPU_COUNT_ONLY"


def environment(memory=80, count_only=False):
    """Variables to add to a new process's, which give it and its children a device of `memory` GiB."""
    build.library()
    ours = [Path(__file__).with_name("site"), build.ROOT, build.triton()]
    path = [*map(str, ours), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {
        MEMORY_VARIABLE: str(int(memory * 2**30)),
        COUNT_ONLY_VARIABLE: str(int(count_only)),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(path)),
        "DS_ACCELERATOR": "cuda",
        "TRITON_INTERPRET": "1",
    }


def is_active():
    """Whether `cuda` in this process is the simulated device, or will be once torch is imported."""
    hook = sys.modules.get(f"{__name__}.startup")
    return hook is not None and hook.installed
