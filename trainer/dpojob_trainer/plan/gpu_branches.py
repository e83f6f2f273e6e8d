"""Makes traced code take the branches that it takes on a GPU, on any machine.

torch's CPU build cannot make a fake tensor on `cuda`, and has no Triton. So fake tensors on the CPU answer `is_cuda`,
and the kernels that only a GPU has are replaced by ones that allocate the same and compute nothing. Some of these names
are private to torch and TRL: `make bench-simulated-gpu` fails when they move.
"""

import builtins
import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from trl.kernels import chunked_logprob

from dpojob_trainer import kernels
from dpojob_trainer.distributed.torch_patches import FakeTensor
from dpojob_trainer.engine import offload

# Ampere, the first with bf16. It stands for a GPU that is not in this machine.
_USUAL_CAPABILITY = (8, 0)


def _nothing(*_: Any, **__: Any) -> None:
    """Stands in for a kernel that works in place."""


class _FusedNorm(torch.autograd.Function):
    """Allocates as CUDA's `rms_norm` does: it keeps its input and a factor for each row, and no copies in fp32."""

    @staticmethod
    def forward(ctx: Any, given: torch.Tensor, _shape: Any, weight: torch.Tensor, _epsilon: float) -> torch.Tensor:
        ctx.save_for_backward(given, weight, given.new_empty(given.shape[:-1], dtype=torch.float32))
        return torch.empty_like(given)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given, weight, _ = ctx.saved_tensors
        return torch.empty_like(given), None, torch.empty_like(weight) if ctx.needs_input_grad[2] else None, None


class _OnTheHost:
    """Stands in for an offloaded tensor, which takes none of the device's memory until it is restored."""

    def __init__(self, tensor: torch.Tensor, _free: Any) -> None:
        self._shape, self._dtype = tensor.shape, tensor.dtype

    def restored(self) -> torch.Tensor:
        return torch.empty(self._shape, dtype=self._dtype)


class _Unlaunched:
    def __getitem__(self, _grid: Any) -> Any:
        return _nothing


@functools.cache
def _without_launches() -> ModuleType:
    """A copy of `triton_kernels` whose functions make their tensors as they always do, and launch nothing."""
    triton = mock.MagicMock(
        jit=lambda kernel=None, **_: _Unlaunched() if kernel else lambda _: _Unlaunched(),
        cdiv=lambda size, block: -(-size // block),
        next_power_of_2=lambda size: 1 << (size - 1).bit_length(),
    )
    spec: Any = importlib.util.find_spec(f"{kernels.__name__}.triton_kernels")
    module = importlib.util.module_from_spec(spec)

    def importing(name: str, *details: Any) -> Any:
        return triton if name.partition(".")[0] == "triton" else builtins.__import__(name, *details)

    vars(module)["__builtins__"] = vars(builtins) | {"__import__": importing}
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def gpu_branches(gpu: torch.device) -> Iterator[None]:
    """Makes fake tensors take the branches of this GPU. `gpu` has an index only if it is in this machine."""
    capability = _USUAL_CAPABILITY if gpu.index is None else torch.cuda.get_device_capability(gpu)
    with (
        mock.patch.multiple(FakeTensor, is_cuda=True, is_cpu=False),
        mock.patch.object(torch.cuda, "get_device_capability", lambda _=None: capability),
        mock.patch.object(torch, "rms_norm", _FusedNorm.apply),
        mock.patch.object(kernels, "triton_kernels", _without_launches(), create=True),
        mock.patch.object(offload, "HostCopy", _OnTheHost),
        # TRL's head, for one that trains. On a GPU it works in place on one tile of logits.
        mock.patch.multiple(chunked_logprob, _forward_tile=_nothing, _backward_tile=_nothing, _addmm_fp32=_nothing),
    ):
        yield
