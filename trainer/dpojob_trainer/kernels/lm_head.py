"""A frozen output head, which takes its gradient in the forward pass and so computes each logit once.

TRL's fused head computes the logits again in the backward pass. It still serves a head that trains, one with a bias or
a soft cap, and 16 bits on CPUs.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from trl.kernels import ChunkedLogProbFunction

from dpojob_trainer.kernels.onednn import linear
from dpojob_trainer.model.trl_patches import replacing_head_kernel

# A tile that stays in a CPU's cache.
_TOKENS, _WORDS = 1024, 1024
# How many logits a GPU holds at once.
GPU_LOGITS = 2**28
# Probabilities are multiplied by this while they are in 16 bits, or fp16 would round the small ones to zero.
_HEADROOM = 256


def _others_on_cpu(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, mean: torch.Tensor | None) -> Any:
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


def _others_on_gpu(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, mean: torch.Tensor | None) -> Any:
    from dpojob_trainer.kernels import triton_kernels

    tile = linear(hidden, weight)
    result = triton_kernels.softmax_of_others(tile, labels, factor=0 if mean is None else _HEADROOM)
    if mean is not None:
        mean.add_(tile @ weight, alpha=1 / _HEADROOM)
    return result


def _others(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, mean: torch.Tensor | None) -> Any:
    """The log-sum-exp of every logit but the label's.

    It also adds to `mean` the weight's rows for those other tokens, weighted by their softmax.
    """
    kernel, size = (_others_on_gpu, GPU_LOGITS // len(weight)) if hidden.is_cuda else (_others_on_cpu, _TOKENS)
    blocks = (slice(start, start + size) for start in range(0, len(hidden), size))
    return torch.cat(
        [kernel(hidden[block], weight, labels[block], None if mean is None else mean[block]) for block in blocks]
    )


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        mean = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        others, own = _others(hidden, weight, labels, mean), weight[labels].float()
        # With the label kept apart, a probability near 1 loses no digits.
        against = others - (hidden * own).sum(1)
        if mean is not None:
            ctx.save_for_backward(own.sub_(mean).mul_(against.sigmoid()[:, None]))
        return -F.softplus(against)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradients[0][:, None] * ctx.saved_tensors[0], None, None


def _apply(hidden: torch.Tensor, weight: torch.Tensor, bias: Any, labels: torch.Tensor, *settings: Any) -> Any:
    temperature, _, softcap, scale, *_ = settings
    plain = bias is None and softcap is None and not weight.requires_grad and hidden.dtype == weight.dtype
    if not (plain and (hidden.is_cuda or hidden.dtype == torch.float32)):
        return ChunkedLogProbFunction.apply(hidden, weight, bias, labels, *settings)
    logps = _LogProbabilities.apply(hidden * (scale / temperature), weight, labels)  # type: ignore[no-untyped-call]
    return logps, *[None] * 5


def log_probabilities(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> Any:
    """The log-probability of each label, through the kernel that a model with this head would get."""
    return _apply(hidden, weight, None, labels, 1.0, _WORDS, None, 1.0, ("log_probs",), None, None)[0]


def in_place_of_trls() -> AbstractContextManager[None]:
    """Makes TRL's fused head call this kernel, within the block."""
    return replacing_head_kernel(_apply)
