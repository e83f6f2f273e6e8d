"""Supervised fine-tuning. It needs no reference."""

import torch

from dpojob_api.status.status import Metrics
from dpojob_trainer.objectives.base import LossInputs, Objective, finite


def negative_log_likelihood(inputs: LossInputs, columns: slice = slice(1)) -> torch.Tensor:
    """The mean over the step's scored tokens in those completions, so a long answer counts more than a short one."""
    return -inputs.mean(inputs.policy[:, columns].sum(1)) / inputs.mean(inputs.counts[:, columns].sum(1).clamp(min=1))


class Supervised(Objective):
    """Makes each row's one answer more likely."""

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def comparable(self) -> set[str]:
        return {"loss"}

    def loss(self, inputs: LossInputs) -> torch.Tensor:
        return (1 + self.settings.sft_weight) * negative_log_likelihood(inputs)

    def rewards(self, inputs: LossInputs) -> None:
        return None

    def metrics(self, inputs: LossInputs) -> Metrics:
        return Metrics(loss=finite(self.loss(inputs)), perplexity=finite(negative_log_likelihood(inputs).exp()))
