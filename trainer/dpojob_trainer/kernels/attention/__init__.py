"""Attention for packed rows: a token sees what comes before it in its own sequence. Cost follows that, not the row.

Each kernel takes [1, heads, tokens, size] and gives [1, tokens, heads, size].
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.kernels.attention import cpu_flash, cpu_short, pairwise, ulysses, varlen
from dpojob_trainer.kernels.attention.blocks import Blocks
from dpojob_trainer.kernels.attention.layout import PackedLayout

NAME = "dpojob_packed"


class Unsupported(NotImplementedError):
    """The model asks for something that attention for packed rows does not do."""


@dataclass(frozen=True)
class Window:
    """A layer's sliding window, passed in place of its mask.

    Some models give their window only to the mask, and not to the attention.
    """

    size: int | None

    def __getitem__(self, index: tuple[slice, ...]) -> "Window":
        """Gemma 4 slices its masks, even to keep all of them."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise Unsupported("it takes a part of its attention mask")
        return self


def _describe_mask(*, local_size: int | None = None, **_: Any) -> Window:
    return Window(local_size)


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Window,
    *,
    pair_layout: PackedLayout,
    pair_blocks: Blocks | None = None,
    pair_dims: ParallelDims | None = None,
    pairwise_only: bool = False,
    scaling: float | None = None,
    softcap: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' attention interface for a packed row. It takes the fastest kernel that suits the inputs."""
    if unknown := [name for name in ("s_aux", "position_bias", "alibi") if extras.get(name) is not None]:
        raise Unsupported(f"its attention takes {unknown[0]}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = attention_mask.size or extras.get("sliding_window")
    if window and window >= pair_layout.longest():
        window = None

    def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
        if not pairwise_only and softcap is None and query.shape[-1] == value.shape[-1]:
            if varlen.can_take(query):
                return varlen.attend(query, key, value, pair_layout, scale, window)
            if pair_blocks and window is None and query.dtype == torch.float32:
                return cpu_short.attend(query, key, value, pair_blocks, scale)
            if query.is_cpu and window is None:
                return cpu_flash.attend(query, key, value, pair_layout, scale)
        return pairwise.attend(query, key, value, pair_layout, scale, window, softcap)

    if pair_dims and pair_dims.sp_size > 1:
        return ulysses.attend(kernel, query, key, value, pair_layout.tokens, pair_dims), None
    return kernel(query, key, value), None


AttentionInterface.register(NAME, packed_attention)
AttentionMaskInterface.register(NAME, _describe_mask)
