"""Keeps the inputs of recomputed layers in pinned host memory, from the forward pass to the backward pass.

transformers' own offloading pins new memory for each tensor, which is far slower than the copy. Here a buffer serves
pass after pass. All copies go on the compute stream, so their order alone makes that safe, and Python waits for none.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


class HostCopy:
    """A device's tensor, in a buffer that goes back to `free` when this is dropped."""

    def __init__(self, tensor: torch.Tensor, free: list[torch.Tensor]) -> None:
        free[:] = [buffer for buffer in free if len(buffer) >= tensor.nbytes]
        buffer = free.pop() if free else torch.empty(tensor.nbytes, dtype=torch.uint8, pin_memory=True)
        weakref.finalize(self, free.append, buffer)
        self._device = tensor.device
        self._copy = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._copy.copy_(tensor.detach(), non_blocking=True)

    def restored(self) -> torch.Tensor:
        return self._copy.to(self._device, non_blocking=True)


class OffloadingCheckpoint:
    """`torch.utils.checkpoint`, with the hidden states that it keeps moved to the host."""

    def __init__(self) -> None:
        self._free: list[torch.Tensor] = []

    def _pack(self, hidden: torch.Size, tensor: torch.Tensor) -> Any:
        # A layer's other inputs are shared with other layers, and stay on the device anyway.
        return HostCopy(tensor, self._free) if tensor.is_cuda and tensor.shape == hidden else tensor.detach()

    @staticmethod
    def _unpack(packed: Any) -> Any:
        return packed if isinstance(packed, torch.Tensor) else packed.restored()

    def __call__(self, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        with saved_tensors_hooks(functools.partial(self._pack, inputs[0].shape), self._unpack):
            return checkpoint(function, *inputs, use_reentrant=False, **options)
