"""The interface of the two ways to compute log-probabilities: from one packed row, or from padded rows."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.engine import Engine


class Logprobs(NamedTuple):
    """The result of one forward pass."""

    logps: torch.Tensor
    """For each completion of each example in turn: the sum of the log-probabilities of its scored tokens, in fp32."""
    balance: torch.Tensor | None
    """This rank's part of the load-balancing loss of a mixture of experts, if it was asked for."""


def router_arguments(routed: bool) -> dict[str, bool]:
    return {"output_router_logits": True} if routed else {}


class LogprobsComputer(Protocol):
    """Lays out a micro-batch and runs it through the model."""

    @property
    def dims(self) -> ParallelDims:
        """Which ranks run a micro-batch together."""

    def cost(self, examples: Sequence[Example]) -> int:
        """The most tokens that one pass over examples of these lengths computes, on all those ranks."""

    def get_logprobs(self, engine: Engine, examples: Sequence[Example], *, routed: bool = False) -> Logprobs:
        """Runs one forward pass. With `routed`, a mixture of experts also gives its load-balancing loss."""
