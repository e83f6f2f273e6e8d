"""SimPO, from Meng et al. (2024). It needs no reference."""

import torch

from dpojob_trainer.objectives.base import gap
from dpojob_trainer.objectives.pairs import Pairs, logistic

_GAMMA = 0.5


def loss(pairs: Pairs) -> torch.Tensor:
    """The logistic loss on the log-probabilities per token, with a margin to reach."""
    gamma = _GAMMA if pairs.settings.gamma is None else pairs.settings.gamma
    return logistic(pairs.beta * gap(pairs.per_token) - gamma, pairs.smoothing)
