"""Attention for a row that several ranks share, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Outside attention, a rank has some of the tokens, with all their heads. Inside, it has the whole row for some of the
heads, so every kernel, layout and window works as on one rank.

The tokens are dealt out in turn, like cards. With one stretch each, the last rank would get all the answers, and so
all the work and memory of the output head. The row is padded to give each rank as many, and attention sees no padding.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from dpojob_trainer.distributed.parallel_dims import ParallelDims


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: torch.Tensor, dims: ParallelDims) -> torch.Tensor:
        ctx.dims = dims
        return dims.all_to_all(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.dims.all_to_all(gradients[0]), None


def _exchanged(parts: torch.Tensor, dims: ParallelDims) -> Any:
    """From [receiver, own tokens, heads, size] to [own tokens, sender, heads, size]."""
    return _AllToAll.apply(parts, dims).transpose(0, 1)  # type: ignore[no-untyped-call]


def _whole_row(given: torch.Tensor, tokens: int, dims: ParallelDims) -> Any:
    """From [1, heads, own tokens, size] to [1, own heads, tokens, size]."""
    heads = given.shape[1]
    # With fewer heads of keys than ranks, several ranks need the same one.
    if (copies := math.lcm(heads, dims.sp_size) // heads) > 1:
        given = given.repeat_interleave(copies, dim=1)
    row = _exchanged(given.view(dims.sp_size, -1, *given.shape[2:]).transpose(1, 2), dims).flatten(0, 1)
    return (row[:tokens] if len(row) > tokens else row).transpose(0, 1)[None]


def _own_tokens(output: torch.Tensor, dims: ParallelDims) -> Any:
    """From [1, tokens, own heads, size] to [1, own tokens, heads, size]."""
    if padding := -output.shape[1] % dims.sp_size:
        output = F.pad(output, (0, 0, 0, 0, 0, padding))
    dealt = output.reshape(-1, dims.sp_size, *output.shape[2:]).transpose(0, 1)
    return _exchanged(dealt, dims).flatten(1, 2)[None]


def attend(
    kernel: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    tokens: int,
    dims: ParallelDims,
) -> Any:
    """Runs `kernel`, which takes queries, keys and values, on this rank's heads of a row of so many tokens."""
    if query.shape[1] % dims.sp_size:
        raise ValueError(f"a layer has {query.shape[1]} heads, which {dims.sp_size} ranks cannot share")
    return _own_tokens(kernel(*(_whole_row(given, tokens, dims) for given in (query, key, value))), dims)
