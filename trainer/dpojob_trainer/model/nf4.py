"""NF4 (Dettmers et al., 2023): four bits for each weight, and one scale for each block of 64.

A packed weight is one frozen `uint8` parameter, its codes and then its scales, so ZeRO shards it like any other. A
scale is the magnitude of one of its block's weights, so the weights' own type holds it exactly.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.hidden_modules import hidden
from dpojob_trainer.zero.shares import ReadSpan, all_shares, spans_of
from dpojob_trainer.zero.slices import join, rank_and_size, slice_size, slice_span, whole_shape
from dpojob_trainer.zero.weights import Weights

_log = logging.getLogger(__name__)

BLOCK = 64
_BLOCKS_AT_ONCE = 2**14
# Quantiles of a normal distribution, from the paper's appendix E.
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.dtype], torch.Tensor]
"""From a row of codes and an fp32 scale for each block, to a row of weights for each."""


def _levels(device: torch.device) -> torch.Tensor:
    return torch.tensor(_LEVELS, dtype=torch.float32, device=device)


def _quantize(blocks: torch.Tensor, bounds: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales that bitsandbytes gives on a CPU.

    Its CUDA kernel divides approximately, and a run must have the same weights wherever it resumes or is exported.
    """
    scales = blocks.abs().amax(1, keepdim=True)
    scaled = blocks.float() * scales.float().clamp(min=1e-38).reciprocal()
    codes = torch.bucketize(scaled, bounds, out_int32=True).to(torch.uint8)
    return codes[:, ::2] * 16 + codes[:, 1::2], scales.view(-1)


def _plain(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    levels, blocks = _levels(codes.device), codes.new_empty(len(codes), BLOCK, dtype=dtype)
    for into, part, scale in zip(*(rows.split(_BLOCKS_AT_ONCE) for rows in (blocks, codes, scales)), strict=True):
        into.copy_(levels[torch.stack([part // 16, part % 16], -1).flatten(1).int()] * scale[:, None])
    return blocks


def _of_bitsandbytes() -> Kernel:
    # Where `kernels` is installed, the import fetches a matmul from the Hub, and otherwise warns that it could not.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with hidden("kernels"):
        import bitsandbytes  # noqa: F401

    operator = torch.ops.bitsandbytes.dequantize_4bit.default
    return lambda codes, scales, dtype: operator(codes, scales, BLOCK, "nf4", (len(codes), BLOCK), dtype)


@cache
def kernel_for(device: str, dtype: torch.dtype) -> Kernel:
    """bitsandbytes' kernel if it gives the plain code's bits on this device, and otherwise the plain code."""
    codes = torch.arange(256, dtype=torch.uint8).repeat(64).view(-1, BLOCK // 2)
    scales = torch.logspace(-4, 1, len(codes)).to(dtype).float()
    try:
        kernel = _of_bitsandbytes()
        if torch.equal(kernel(codes.to(device), scales.to(device), dtype).cpu(), _plain(codes, scales, dtype)):
            return kernel
        problem = "gives other values than the plain code"
    except Exception as error:  # It loads a library that was built for one version of CUDA.
        problem = f"fails ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    _log.warning("Training will be slower, with no fast kernel for NF4: that of bitsandbytes %s.", problem)
    return _plain


def only_allocates(codes: torch.Tensor, _scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The kernel for tensors that have no values."""
    return codes.new_empty(len(codes), BLOCK, dtype=dtype)


@dataclass
class Packing:
    """What the bytes of a packed weight stand for."""

    shape: torch.Size
    dtype: torch.dtype
    kernel: Kernel
    is_transposed: bool = False
    """Whether blocks run down the columns. They follow a layer's inputs, which `Conv1D` has in its first axis."""
    change: Callable[[torch.Tensor], torch.Tensor] | None = None
    """What a pass makes of the dequantized weight before it uses it."""

    @property
    def _blocks(self) -> int:
        return math.ceil(self.shape.numel() / BLOCK)

    @property
    def size(self) -> int:
        """In bytes."""
        return self._blocks * (BLOCK // 2 + self.dtype.itemsize)

    def _parts(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = packed.split([self._blocks * BLOCK // 2, self._blocks * self.dtype.itemsize])
        return codes.view(self._blocks, -1), scales.view(self.dtype)

    def parameter(self, packed: torch.Tensor) -> torch.nn.Parameter:
        parameter = torch.nn.Parameter(packed, requires_grad=False)
        vars(parameter)["packing"] = self
        return parameter

    def _pack_blocks(self, read: ReadSpan, span: range, codes: torch.Tensor, scales: torch.Tensor) -> None:
        """Rounds those values to `dtype` and quantizes them, a few at a time: the device never holds them all."""
        levels = _levels(codes.device)
        bounds = (levels[:-1] + levels[1:]) / 2
        for first in range(0, math.ceil(len(span) / BLOCK), _BLOCKS_AT_ONCE):
            heartbeat.tick("quantizing the weights")
            chunk = read(span[first * BLOCK :][: _BLOCKS_AT_ONCE * BLOCK]).to(codes.device).to(self.dtype)
            blocks = F.pad(chunk, (0, -len(chunk) % BLOCK)).view(-1, BLOCK)
            codes[first : first + len(blocks)], scales[first : first + len(blocks)] = _quantize(blocks, bounds)

    def _by_blocks(self, read: ReadSpan, device: str) -> ReadSpan:
        """The same values, in the order of the blocks."""
        if not self.is_transposed:
            return read
        return spans_of(all_shares(read, self.shape, self.dtype, device).T)

    def pack(self, values: torch.Tensor, device: str) -> torch.nn.Parameter:
        packed = torch.empty(self.size, dtype=torch.uint8, device=device)
        read = spans_of(values.T if self.is_transposed else values)
        self._pack_blocks(read, range(self.shape.numel()), *self._parts(packed))
        return self.parameter(packed)

    def pack_in_shares(self, read: ReadSpan, device: str) -> torch.nn.Parameter:
        """The same as `pack`, but each rank reads and quantizes its share of the blocks. It is collective."""
        packed, read = torch.empty(self.size, dtype=torch.uint8, device=device), self._by_blocks(read, device)
        (codes, scales), own = self._parts(packed), slice_span(torch.Size([self._blocks]))
        span = range(self.shape.numel())[own.start * BLOCK : own.stop * BLOCK]
        self._pack_blocks(read, span, codes[own.start :], scales[own.start :])
        for part in (codes, scales) if rank_and_size()[1] > 1 else ():
            share = part.new_zeros(slice_size(scales.shape), *part.shape[1:])
            share[: len(own)] = part[own.start : own.stop]
            part.copy_(join(share.view(-1), part.shape))
        return self.parameter(packed)

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        # ZeRO-3 may gather it to any place in a buffer.
        codes, scales = self._parts(packed.detach().clone() if packed.storage_offset() % 16 else packed.detach())
        flat = self.kernel(codes, scales.float(), self.dtype).view(-1)[: self.shape.numel()]
        return flat.view(self.shape[::-1]).T if self.is_transposed else flat.view(self.shape)


def packing_of(tensor: Any) -> Packing | None:
    """None for all but a packed weight."""
    return getattr(tensor, "packing", None)


def dense_shape(parameter: torch.Tensor) -> torch.Size:
    """A parameter's shape when it is neither sharded nor packed."""
    return packing.shape if (packing := packing_of(parameter)) else whole_shape(parameter)


def dense(parameter: torch.Tensor) -> torch.Tensor:
    """The values that a pass computes with. A parameter that is not packed is returned as it is."""
    if not (packing := packing_of(parameter)):
        return parameter
    if not parameter.numel():
        # As any other weight that ZeRO-3 has not gathered, it shows only its type and device.
        return parameter.new_empty(0, dtype=packing.dtype)
    values = packing.unpack(parameter)
    return packing.change(values) if packing.change else values


class PackedWeights(Weights):
    """Reads a packed weight as the dequantized one."""

    def whole(self, parameter: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        if packing := packing_of(parameter):
            return packing.unpack(super().whole(parameter)).to(dtype or packing.dtype).contiguous()
        return super().whole(parameter, dtype)
