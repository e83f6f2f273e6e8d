"""What the loop needs from a way of laying out pairs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from dpojob_trainer.data.example import Pair
from dpojob_trainer.engine.engine import Engine


class Scored(NamedTuple):
    scores: torch.Tensor
    """[pairs, 2] in fp32: the log-probability of each chosen and rejected answer, given its prompt."""
    balance: torch.Tensor | None


def router_arguments(routed: bool) -> dict[str, bool]:
    return {"output_router_logits": True} if routed else {}


class Scorer(Protocol):
    def cost(self, pairs: Sequence[Pair]) -> int:
        """The most tokens that one pass over pairs of these lengths computes."""

    def score(self, engine: Engine, pairs: Sequence[Pair], *, routed: bool = False) -> Scored:
        """With `routed`, a mixture of experts also gives its load-balancing loss."""
