"""The output head for frozen fp32 weights on CPUs. Elsewhere TRL's fused head runs as it is.

TRL's computes each tile of logits again in the backward pass, and without Triton it walks a tile some twenty times.
This takes the gradient while the tile is still in the cache. `test_head.py` fails when TRL's private name moves.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils

from dpojob_trainer.products import linear

_TOKENS, _WORDS = 1024, 1024


def _others(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, mean: torch.Tensor | None) -> Any:
    """The log-sum-exp of every logit but the label's. Adds to `mean` those words' rows, weighted by their softmax."""
    highest, total = hidden.new_full((len(hidden), 1), -torch.inf), hidden.new_zeros(len(hidden), 1)
    tiles, columns = labels // _WORDS, labels % _WORDS
    for index, words in enumerate(weight.split(_WORDS)):
        tile, here = linear(hidden, words), tiles == index
        tile[here, columns[here]] = -torch.inf
        before, highest = highest, torch.maximum(highest, tile.amax(1, keepdim=True))
        shrink = (before - highest).exp_()
        total.mul_(shrink).add_(tile.sub_(highest).exp_().sum(1, keepdim=True))
        if mean is not None:
            mean.mul_(shrink).add_(linear(tile, words.T))
    if mean is not None:
        mean /= total
    return (highest + total.log()).squeeze(1)


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        mean, own = torch.zeros_like(hidden) if ctx.needs_input_grad[0] else None, weight[labels]
        blocks = (slice(start, start + _TOKENS) for start in range(0, len(hidden), _TOKENS))
        others = [_others(hidden[it], weight, labels[it], None if mean is None else mean[it]) for it in blocks]
        # With the label kept apart, a probability near 1 loses no digits.
        against = torch.cat(others) - (hidden * own).sum(1)
        if mean is not None:
            ctx.save_for_backward(own.sub_(mean).mul_(against.sigmoid()[:, None]))
        return -F.softplus(against)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradients[0][:, None] * ctx.saved_tensors[0], None, None


def _apply(hidden: torch.Tensor, weight: torch.Tensor, bias: Any, labels: torch.Tensor, *settings: Any) -> Any:
    temperature, _, softcap, scale, *_ = settings
    plain = bias is None and softcap is None and not weight.requires_grad
    if not (plain and hidden.is_cpu and hidden.dtype == weight.dtype == torch.float32):
        return ChunkedLogProbFunction.apply(hidden, weight, bias, labels, *settings)
    scores = _LogProbabilities.apply(hidden * (scale / temperature), weight, labels)  # type: ignore[no-untyped-call]
    return scores, *[None] * 5


@contextmanager
def in_place_of_trls() -> Iterator[None]:
    utils._ChunkedLogProbFunction = SimpleNamespace(apply=_apply)
    try:
        yield
    finally:
        utils._ChunkedLogProbFunction = ChunkedLogProbFunction
