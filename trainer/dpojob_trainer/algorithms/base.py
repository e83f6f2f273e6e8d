"""Where a step's examples come from. Offline and online training differ in nothing else."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from dpojob_api.status.failures import JobError
from dpojob_api.status.status import Metrics
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.objectives.base import LossInputs, Objective
from dpojob_trainer.reference.ema import EmaReference

Pace = Callable[[str, list[list[int]]], Iterator[list[int]]]
"""Given a long pass's name and chunks of rows, yields the chunks and reports progress. It may raise `Interrupted`."""


class Interrupted(Exception):
    """The job was told to stop during a long pass. Every rank raises it at the same point."""


class BatchUnavailable(JobError):
    """The algorithm cannot make the next batch. The steps so far are sound, so the loop saves them first."""


class TrainBatch(NamedTuple):
    """The examples that one step trains on."""

    examples: list[Example]
    """As the objective scores them. It can be empty, as when the judge calls every prompt a tie."""
    reference: torch.Tensor
    """The reference's log-probabilities for them."""
    tokens: int
    metrics: Metrics
    """The algorithm's own, such as the judge's scores. The loop adds those of the loss."""


class Evaluated(NamedTuple):
    """What an evaluation found."""

    metrics: Metrics
    examples: Sequence[Example]
    """As the data has them."""
    indices: Sequence[int]
    """Each example's place in the held-out data. Online, only a prompt that was decided has a pair."""
    inputs: LossInputs | None
    """None if there is no example."""
    objective: Objective


class Resumption(NamedTuple):
    """What a checkpoint holds for an algorithm."""

    step: int
    state_dict: dict[str, torch.Tensor]
    is_own: bool
    """False for the checkpoint in `training.resumeFrom`."""
    is_same_precision: bool


class Algorithm(Protocol):
    """Supplies each step's batch, and evaluates. Every method is collective."""

    objective: Objective
    largest: Dataset[Example]
    """Examples at least as large as any that will come, as the data would have them."""

    def setup(self, resumption: Resumption | None) -> None:
        """Takes over a checkpoint's state, and does what must happen before the policy is loaded."""

    def bind(self, runner: ModelRunner, policy: Policy, ema: EmaReference | None) -> None:
        """Receives the model, while the policy still has its starting weights."""

    def rehearse(self, most: int) -> Sequence[Example]:
        """Tries what only this algorithm does, and computes what the checkpoint lacks of the starting model.

        Returns at least one and at most `most` of the run's first examples, as the data would have them.
        """

    def follow_reference(self, step: int, pace: Pace) -> None:
        """Catches up with a new reference: before the first step, and after each TR-DPO sync."""

    def get_batch(self, step: int) -> TrainBatch: ...

    def evaluate(self, step: int, pace: Pace) -> Evaluated | None:
        """Evaluates on the held-out data, if there is any."""

    def state_dict(self) -> dict[str, torch.Tensor]:
        """What a checkpoint must hold for this algorithm. It is the same on every rank."""

    def restore(self, step: int) -> None:
        """Finishes resuming, once the checkpoint's weights and TR-DPO's average are back."""
