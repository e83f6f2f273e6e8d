"""DPO-Positive, from Pal et al. (2024). It needs a reference."""

import torch
from torch.nn.functional import softplus

from dpojob_trainer.objectives.pairs import Pairs

_LAMBDA = 50


def loss(pairs: Pairs) -> torch.Tensor:
    """DPO, with the margin lessened wherever the chosen answer has become less likely than under the reference."""
    weight = _LAMBDA if pairs.settings.dpop_lambda is None else pairs.settings.dpop_lambda
    return softplus(weight * (-pairs.rewards[:, 0]).relu() - pairs.margins)
