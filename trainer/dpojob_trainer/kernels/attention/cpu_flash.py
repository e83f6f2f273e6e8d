"""Flash attention on CPUs, over views of the row. A token's parts are merged by their log-sum-exp.

Only torch's private operators give that number. `test_attention.py` fails when they move.
"""

from collections.abc import Iterator
from typing import Any

import torch

from dpojob_trainer.distributed.torch_patches import cpu_flash_attention, cpu_flash_attention_backward
from dpojob_trainer.kernels.attention.layout import PackedLayout

# The kernel skips little of a causal square, so above this size two smaller squares and a rectangle are less work.
_SMALL = 192
Parts = Iterator[tuple[slice, slice]]


def _causal(start: int, end: int) -> Parts:
    if end - start > _SMALL:
        middle = (start + end) // 2
        yield from (*_causal(start, middle), *_causal(middle, end), (slice(middle, end), slice(start, middle)))
    elif start < end:
        yield slice(start, end), slice(start, end)


def _parts(layout: PackedLayout) -> Parts:
    """Slices of queries, each with a slice of keys that it sees. A token's first part is its causal square."""
    seen_by: dict[range, slice] = {}
    for path in layout.paths:
        own = path.queries
        yield from _causal(own.start, own.stop)
        # The branches that share a segment follow each other in the row.
        for segment in path.shared:
            seen_by[segment] = slice(seen_by[segment].start if segment in seen_by else own.start, own.stop)
    yield from ((asking, slice(segment.start, segment.stop)) for segment, asking in seen_by.items())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, layout: PackedLayout, scale: float) -> Any:
        row = query.new_empty(query.transpose(1, 2).shape)
        output, sums = row.transpose(1, 2), query.new_empty(query.shape[:3], dtype=torch.float32)
        for asking, seen in _parts(layout):
            inputs = query[:, :, asking], key[:, :, seen], value[:, :, seen]
            part, its_sums = cpu_flash_attention(*inputs, 0.0, asking == seen, scale=scale)
            if asking == seen:
                output[:, :, asking], sums[:, :, asking] = part, its_sums
            else:
                share = (its_sums - sums[:, :, asking]).sigmoid_()
                output[:, :, asking].lerp_(part, share[..., None].to(part.dtype))
                sums[:, :, asking] = torch.logaddexp(sums[:, :, asking], its_sums)
        ctx.save_for_backward(query, key, value, row, sums)
        ctx.layout, ctx.scale = layout, scale
        return row

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, row, sums = ctx.saved_tensors
        totals = [torch.zeros_like(tensor) for tensor in (query, key, value)]
        incoming, output = gradients[0].contiguous().transpose(1, 2), row.transpose(1, 2)
        for asking, seen in _parts(ctx.layout):
            inputs = incoming[:, :, asking], query[:, :, asking], key[:, :, seen], value[:, :, seen]
            parts = cpu_flash_attention_backward(
                *inputs, output[:, :, asking], sums[:, :, asking], 0.0, asking == seen, scale=ctx.scale
            )
            for total, tokens, part in zip(totals, (asking, seen, seen), parts, strict=True):
                total[:, :, tokens].add_(part)
        return *totals, None, None


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: PackedLayout, scale: float) -> Any:
    # The operators take any strides but the last, and do not check that.
    inputs = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value))
    return _Attention.apply(*inputs, layout, scale)  # type: ignore[no-untyped-call]
