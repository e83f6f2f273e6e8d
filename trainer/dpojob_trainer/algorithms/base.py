"""Where a step's pairs come from. Offline and online training differ in nothing else."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from dpojob_api.status.failures import JobError
from dpojob_api.status.status import Metrics
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.reference.ema import EmaReference

Pace = Callable[[str, list[list[int]]], Iterator[list[int]]]
"""Yields the chunks of a long pass, reports on it, and may break it off between two of them."""


class Interrupted(Exception):
    """The job was told to stop during a long pass. Every rank raises it at the same point."""


class BatchUnavailable(JobError):
    """The algorithm cannot make the next batch. The steps so far are sound, so the loop saves them first."""


class TrainBatch(NamedTuple):
    pairs: list[Example]
    """It can be empty."""
    reference: torch.Tensor
    tokens: int
    metrics: Metrics
    """Those that do not follow from the loss."""


class Resumption(NamedTuple):
    """What a checkpoint holds for a feed."""

    step: int
    state_dict: dict[str, torch.Tensor]
    is_own: bool
    """False for the checkpoint in `training.resumeFrom`."""
    is_same_precision: bool


class Algorithm(Protocol):
    """Every method is collective."""

    largest: Dataset[Example]
    """Pairs at least as large as any that will come."""

    def setup(self, resumption: Resumption | None) -> None:
        """Before the policy is loaded."""

    def bind(self, runner: ModelRunner, policy: Policy, ema: EmaReference | None) -> None:
        """While the policy has its starting weights."""

    def rehearse(self, most: int) -> Sequence[Example]:
        """Tries what only this feed does, and makes what the checkpoint lacks of the starting model.

        Returns at least one and at most that many of the run's first pairs.
        """

    def follow_reference(self, step: int, pace: Pace) -> None:
        """Before the first step, and after each sync."""

    def get_batch(self, step: int) -> TrainBatch: ...

    def evaluate(self, step: int, pace: Pace) -> Metrics | None:
        """None where nothing is held out."""

    def state_dict(self) -> dict[str, torch.Tensor]:
        """For a checkpoint. It is the same on every rank."""

    def restore(self, step: int) -> None:
        """After the weights and the average."""
