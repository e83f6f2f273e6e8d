"""What a loss for pairs takes. Matrices are [pairs, 2]: the chosen answer, then the rejected one."""

from dataclasses import dataclass

import torch
from torch.nn.functional import softplus

from dpojob_api.spec.loss import Loss
from dpojob_trainer.objectives.base import LossInputs, gap


@dataclass(frozen=True)
class Pairs:
    """The log-probabilities of a step's pairs, and the loss's settings."""

    policy: torch.Tensor
    reference: torch.Tensor
    settings: Loss
    whole: LossInputs
    """All that was scored, before `ldAlpha`."""

    @property
    def beta(self) -> float:
        return self.settings.beta

    @property
    def smoothing(self) -> float:
        return self.settings.label_smoothing

    @property
    def lengths(self) -> torch.Tensor:
        """The scored tokens of each answer. One that has none counts as 1, because losses divide by this."""
        return self.whole.counts[:, :2].clamp(min=1)

    @property
    def per_token(self) -> torch.Tensor:
        """The policy's mean log-probability of a token."""
        return self.whole.policy[:, :2] / self.lengths

    @property
    def rewards(self) -> torch.Tensor:
        """DPO's implicit rewards."""
        return self.beta * (self.policy - self.reference)

    @property
    def margins(self) -> torch.Tensor:
        return gap(self.rewards)


def logistic(margins: torch.Tensor, smoothing: float = 0) -> torch.Tensor:
    return (1 - smoothing) * softplus(-margins) + smoothing * softplus(margins)
