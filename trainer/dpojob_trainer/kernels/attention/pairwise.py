"""One call of torch's attention for each branch. It takes any device, type, window and soft cap."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from dpojob_trainer.kernels.attention.layout import PackedLayout

_BLOCK = 512


def _masked(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int, softcap: float | None
) -> torch.Tensor:
    """Causal attention through an explicit mask. `query` holds the last positions of `key`."""
    positions = torch.arange(key.shape[2], device=key.device)
    distance = positions[-query.shape[2] :, None] - positions
    visible = (distance >= 0) & (distance < window)
    if softcap is None:
        return F.scaled_dot_product_attention(query, key, value, attn_mask=visible, scale=scale)
    scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _in_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int, softcap: float | None
) -> torch.Tensor:
    """Attention with a window or a soft cap, which the fused causal kernel lacks, a block of queries at a time."""
    outputs, end = [], key.shape[2] - query.shape[2]
    for block in query.split(_BLOCK, dim=2):
        first, end = max(0, end - window + 1), end + block.shape[2]
        arguments = (block, key[:, :, first:end], value[:, :, first:end], scale, window, softcap)
        # The masks and weights of all blocks together would take quadratic memory.
        is_long = key.shape[2] > _BLOCK and torch.is_grad_enabled()
        outputs.append(checkpoint(_masked, *arguments, use_reentrant=False) if is_long else _masked(*arguments))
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


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: PackedLayout,
    scale: float,
    window: int | None,
    softcap: float | None = None,
) -> torch.Tensor:
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    segments = [segment for path in layout.paths for segment in path.own]
    # One split, because the backward pass of a slice would allocate the whole row for each segment.
    queries, keys, values = (
        dict(zip(segments, tensor.split(list(map(len, segments)), dim=2), strict=True))
        for tensor in (query, key, value)
    )
    outputs = []
    for path in layout.paths:
        asking = torch.cat([queries[segment] for segment in path.own], dim=2) if path.own[1:] else queries[path.own[0]]
        seen = (torch.cat([parts[segment] for segment in path.segments], dim=2) for parts in (keys, values))
        outputs.append(_causal(asking, next(seen), next(seen), scale, window, softcap).transpose(1, 2))
    return torch.cat(outputs, dim=1)
