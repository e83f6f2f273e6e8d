"""Notes which kernels a rank's first update launches, in the same way on a real and on a simulated GPU.

A job falls back to plain code wherever a fast kernel fails, and then still trains correctly. Only this shows it.
"""

import json
import re

_PREFIX = "Kernels of the first update: "

# torch's operators, and the functions of Triton kernels.
FLASH_ATTENTION = {"aten::_flash_attention_forward", "aten::_flash_attention_backward"}
PAIRWISE_ATTENTION = "aten::scaled_dot_product_attention"
LAYERS = {"aten::_fused_rms_norm", "aten::_fused_rms_norm_backward", "_rotate", "_swiglu", "_swiglu_backward"}
LORA = {"_Projection", "_ProjectionBackward"}
FROZEN_HEAD = {"_softmax_of_others"}
TRLS_HEAD = {"_forward_kernel", "_backward_kernel"}


def record(rank):
    """A `tamper`."""
    from torch.profiler import ProfilerActivity, profile
    from triton.runtime.jit import KernelInterface

    from dpojob_trainer.training.loop import Loop

    update, launch, names = Loop._update, KernelInterface.__getitem__, set()

    def noted_launch(kernel, grid):
        names.add(kernel.fn.__name__)
        return launch(kernel, grid)

    def noted_update(*arguments):
        KernelInterface.__getitem__ = noted_launch
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            result = update(*arguments)
        names.update(event.name() for event in profiler.profiler.kineto_results.events())
        Loop._update, KernelInterface.__getitem__ = update, launch
        print(_PREFIX + json.dumps(sorted(names)), flush=True)
        return result

    if rank == 0:
        Loop._update = noted_update


def assert_fast_kernels_ran(log, spec):
    """All that this job could use."""
    ran = set(json.loads(re.search(f"{_PREFIX}(.*)", log)[1]))
    packed = spec["training"].get("packing", True)
    expected = LAYERS | (LORA if "lora" in spec else set())
    if packed:
        expected |= FROZEN_HEAD if "lora" in spec else TRLS_HEAD
    if packed and spec["training"].get("precision") != "fp32":
        expected |= FLASH_ATTENTION
        assert PAIRWISE_ATTENTION not in ran, "attention fell back to a call for each pair"
    assert not expected - ran, f"these kernels did not run: {sorted(expected - ran)}"
    assert ("; packed pairs" in log) == packed and "no fast kernel" not in log
