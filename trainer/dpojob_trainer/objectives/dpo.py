"""DPO and its variants, by their names in TRL. Each gives a loss for every pair, and needs a reference."""

import math
from collections.abc import Callable

import torch
from torch.nn.functional import softplus

from dpojob_api.spec.loss import TermType
from dpojob_trainer.objectives.base import gap
from dpojob_trainer.objectives.pairs import Pairs, logistic

_DISCOPOP_TEMPERATURE = 0.05


def _ipo(pairs: Pairs) -> torch.Tensor:
    """Azar et al. (2023), with log-ratios per token."""
    return ((gap(pairs.rewards / pairs.lengths) - 0.5) / pairs.beta).square()


def _exo(pairs: Pairs) -> torch.Tensor:
    """Ji et al. (2024): the KL divergence from the model's preference to the smoothed label."""
    log_preference = pairs.rewards.log_softmax(1)
    log_label = log_preference.new_tensor([1 - pairs.smoothing, pairs.smoothing]).log()
    return (log_preference.exp() * (log_preference - log_label)).sum(1)


def _robust(pairs: Pairs) -> torch.Tensor:
    """Chowdhury et al. (2024): unbiased when a share of the labels is flipped."""
    return ((1 - pairs.smoothing) * softplus(-pairs.margins) - pairs.smoothing * softplus(pairs.margins)) / (
        1 - 2 * pairs.smoothing
    )


def _udpo(pairs: Pairs) -> torch.Tensor:
    """A logistic loss that levels off for pairs that look mislabelled, scaled so that its steepest slope is 1."""
    if not pairs.smoothing:
        return softplus(-pairs.margins)
    odds = pairs.smoothing / (1 - pairs.smoothing)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return scale * (softplus(-pairs.margins) - softplus(math.log(odds) - pairs.margins))


def _sppo(pairs: Pairs) -> torch.Tensor:
    """Wu et al. (2024), with hard labels: the rewards go to a half and to minus a half."""
    return ((pairs.rewards - pairs.rewards.new_tensor([0.5, -0.5])) / pairs.beta).square().sum(1)


def _aot(pairs: Pairs) -> torch.Tensor:
    """Melnyk et al. (2024): compares the policy's and the reference's preferences quantile by quantile."""
    return logistic(
        pairs.beta * (gap(pairs.policy).sort().values - gap(pairs.reference).sort().values), pairs.smoothing
    )


def _discopop(pairs: Pairs) -> torch.Tensor:
    """Lu et al. (2024): logistic for a negative margin, and exponential for a positive one."""
    gate = (pairs.margins / _DISCOPOP_TEMPERATURE).sigmoid()
    # Far below zero the gate is shut, and an infinite exponential would make that NaN.
    return (1 - gate) * softplus(-pairs.margins) + gate * (-pairs.margins.clamp(min=-50)).exp()


LOSSES: dict[TermType, Callable[[Pairs], torch.Tensor]] = {
    # Rafailov et al. (2023).
    "sigmoid": lambda pairs: softplus(-pairs.margins),
    "sigmoid_norm": lambda pairs: softplus(-gap(pairs.rewards / pairs.lengths)),
    "hinge": lambda pairs: (1 - pairs.margins).relu(),
    "ipo": _ipo,
    "exo_pair": _exo,
    # Chen et al. (2024).
    "nca_pair": lambda pairs: softplus(-pairs.rewards[:, 0]) + softplus(pairs.rewards).mean(1),
    "robust": _robust,
    "udpo": _udpo,
    # Jung et al. (2024).
    "bco_pair": lambda pairs: softplus(-pairs.rewards[:, 0]) + softplus(pairs.rewards[:, 1]),
    "sppo_hard": _sppo,
    "aot": _aot,
    "aot_unpaired": lambda pairs: logistic(gap(pairs.rewards.sort(0).values), pairs.smoothing),
    # D'Oosterlinck et al. (2024).
    "apo_zero": lambda pairs: (-pairs.rewards[:, 0]).sigmoid() + pairs.rewards[:, 1].sigmoid(),
    "apo_down": lambda pairs: pairs.rewards[:, 0].sigmoid() + (-pairs.margins).sigmoid(),
    "discopop": _discopop,
}
