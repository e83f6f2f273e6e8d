"""Attention for packed pairs: each answer sees its prompt and itself. Time and memory follow the pair, not the row."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "dpojob_packed"
_BLOCK = 512


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask. Some models tell only the mask, and not the attention, about their window."""

    size: int | None


def _describe_mask(*, local_size: int | None = None, **_: Any) -> Window:
    return Window(local_size)


def _in_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int, softcap: float | None
) -> torch.Tensor:
    """For what the fused causal kernel cannot do. `query` holds the last positions of `key`."""
    outputs, start = [], key.shape[2] - query.shape[2]
    for block in query.split(_BLOCK, dim=2):
        first, end = max(0, start - window + 1), start + block.shape[2]
        distance = torch.arange(start, end, device=key.device)[:, None] - torch.arange(first, end, device=key.device)
        visible = (distance >= 0) & (distance < window)
        keys, values = key[:, :, first:end], value[:, :, first:end]
        if softcap is None:
            outputs.append(F.scaled_dot_product_attention(block, keys, values, attn_mask=visible, scale=scale))
        else:
            scores = torch.tanh(block @ keys.mT * (scale / softcap)) * softcap
            weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
            outputs.append(weights.to(values.dtype) @ values)
        start = end
    return torch.cat(outputs, dim=2)


def _causal(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None, softcap: float | None
) -> torch.Tensor:
    length = key.shape[2]
    if softcap is not None or (window or length) < length:
        return _in_blocks(query, key, value, scale, window or length, softcap)
    # is_causal aligns queries and keys at their start, and the alternative, a mask, takes quadratic memory on CPUs.
    lead = length - query.shape[2]
    padded = F.pad(query, (0, 0, lead, 0))
    return F.scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale)[:, :, lead:]


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Window,
    *,
    pair_segments: list[int],
    scaling: float | None = None,
    softcap: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """`pair_segments` holds three lengths for each pair: its prompt's and its two answers'."""
    if unknown := [name for name in ("s_aux", "position_bias", "alibi") if extras.get(name) is not None]:
        raise NotImplementedError(f"its attention takes {unknown[0]}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = attention_mask.size or extras.get("sliding_window")
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    # One split, because the backward pass of a slice would allocate the whole row for each segment.
    queries, keys, values = (it.split(pair_segments, dim=2) for it in (query, key, value))
    outputs = []
    for prompt in range(0, len(pair_segments), 3):
        chosen, rejected = prompt + 1, prompt + 2
        for answer, asking in ((chosen, torch.cat(queries[prompt:rejected], dim=2)), (rejected, queries[rejected])):
            seen = (torch.cat((it[prompt], it[answer]), dim=2) for it in (keys, values))
            outputs.append(_causal(asking, next(seen), next(seen), scale, window, softcap).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(NAME, packed_attention)
AttentionMaskInterface.register(NAME, _describe_mask)
