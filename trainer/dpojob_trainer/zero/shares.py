"""Tensors of which each rank reads only its own slice."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from dpojob_trainer.zero.slices import join, rank_and_size, slice_size, slice_span

ReadSpan = Callable[[range], torch.Tensor]
"""Gives those values of a flattened tensor, in their stored type. They may share memory with it."""


def spans_of(whole: torch.Tensor) -> ReadSpan:
    flat = whole.reshape(-1)
    return lambda span: flat[span.start : span.stop]


def own_share(read: ReadSpan, shape: torch.Size, dtype: torch.dtype, device: str) -> torch.Tensor:
    """A whole tensor in which only this rank's slice has its values."""
    whole, span = torch.empty(shape, dtype=dtype, device=device), slice_span(shape)
    whole.view(-1)[span.start : span.stop] = read(span)
    return whole


def all_shares(read: ReadSpan, shape: torch.Size, dtype: torch.dtype, device: str) -> torch.Tensor:
    """The whole tensor. It is collective."""
    if rank_and_size()[1] == 1 or not shape.numel():
        return own_share(read, shape, dtype, device)
    share = read(span := slice_span(shape)).to(dtype)
    return join(F.pad(share, (0, slice_size(shape) - len(span))), shape).detach()
