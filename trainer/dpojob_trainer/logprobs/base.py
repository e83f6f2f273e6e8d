"""What the loop needs from a way of laying out pairs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from dpojob_trainer.data.example import Example
from dpojob_trainer.engine.engine import Engine


class Logprobs(NamedTuple):
    logps: torch.Tensor
    """[pairs, 2] in fp32: the log-probability of each chosen and rejected answer, given its prompt."""
    balance: torch.Tensor | None


def router_arguments(routed: bool) -> dict[str, bool]:
    return {"output_router_logits": True} if routed else {}


class LogprobsComputer(Protocol):
    def cost(self, pairs: Sequence[Example]) -> int:
        """The most tokens that one pass over pairs of these lengths computes."""

    def get_logprobs(self, engine: Engine, pairs: Sequence[Example], *, routed: bool = False) -> Logprobs:
        """With `routed`, a mixture of experts also gives its load-balancing loss."""
