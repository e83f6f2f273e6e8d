"""What every objective takes and gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dpojob_api.spec.loss import Loss
from dpojob_api.status.status import Metrics
from dpojob_trainer.data.example import Example

NOTHING_MEASURED = Metrics(
    loss=None,
    reward_accuracy=None,
    reward_margin=None,
    reward_chosen=None,
    reward_rejected=None,
    logp_chosen=None,
    logp_rejected=None,
    likelihood_accuracy=None,
)


@dataclass(frozen=True)
class LossInputs:
    """What a loss takes, for all the examples of a step or of an evaluation. Matrices are [examples, completions]."""

    policy: torch.Tensor
    reference: torch.Tensor
    """It has no columns if the objective needs no reference."""
    counts: torch.Tensor
    """The scored tokens of each completion."""
    weights: torch.Tensor
    is_desirable: torch.Tensor

    @classmethod
    def of(cls, examples: Sequence[Example], policy: torch.Tensor, reference: torch.Tensor) -> "LossInputs":
        """The inputs on the device of `policy`. The examples are those that `Objective.to_score` gives."""
        facts = policy.new_tensor([[*each.scored_lengths, each.weight, each.is_desirable] for each in examples])
        return cls(policy, reference.to(policy.device), facts[:, :-2], facts[:, -2], facts[:, -1] > 0)

    def of_rows(self, rows: list[int]) -> "LossInputs":
        return LossInputs(*(tensor[rows] for tensor in vars(self).values()))

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """The mean of a value for each example, by their weights."""
        return (self.weights * values).sum() / self.weights.sum()


@dataclass(frozen=True)
class Objective(ABC):
    """A loss and its metrics, from the log-probabilities of completions."""

    settings: Loss

    @property
    def needs_reference(self) -> bool:
        return True

    @property
    def columns(self) -> str:
        """A name for what is scored besides the data's answers. Stored log-probabilities hold only under the same."""
        return ""

    @property
    def known_ahead(self) -> Sequence[int]:
        """The completions whose log-probabilities, in all examples of a step, decide the gradient of each."""
        return ()

    @property
    @abstractmethod
    def comparable(self) -> set[str]:
        """The metrics that `output.best` can go by, besides a judge's."""

    def to_score(self, split: Sequence[Example]) -> Sequence[Example]:
        """The examples of a whole split, with any further completions that the loss needs after their own."""
        return split

    def to_train(self, example: Example) -> Example:
        """Such an example with only its first completions, if the others get no gradient."""
        return example

    def in_backward_passes(self, split: Sequence[Example]) -> Sequence[Example]:
        """The split's examples as they train, which decides the memory that they need."""
        return self.to_score(split)

    @abstractmethod
    def loss(self, inputs: LossInputs) -> torch.Tensor: ...

    @abstractmethod
    def rewards(self, inputs: LossInputs) -> torch.Tensor | None:
        """The implicit reward of each of the data's answers, as [examples, answers], if the loss has one."""

    @abstractmethod
    def metrics(self, inputs: LossInputs) -> Metrics: ...


def gap(values: torch.Tensor) -> torch.Tensor:
    """Chosen minus rejected, for each pair."""
    return values[:, 0] - values[:, 1]


def finite(value: float | torch.Tensor) -> float | None:
    """The value as a float, or None for NaN and infinity, which JSON cannot hold."""
    return float(value) if math.isfinite(value) else None
