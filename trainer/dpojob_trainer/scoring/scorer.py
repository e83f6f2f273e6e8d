"""What the loop needs from a way of laying out pairs."""

from collections.abc import Sequence
from typing import Protocol

import torch

from dpojob_trainer.data.pair import Pair
from dpojob_trainer.engine import Engine


class Scorer(Protocol):
    def cost(self, pairs: Sequence[Pair]) -> int:
        """The tokens that one pass over these pairs computes."""

    def score(self, engine: Engine, pairs: Sequence[Pair]) -> torch.Tensor:
        """[pairs, 2] in fp32: the log-probability of each chosen and rejected answer, given its prompt."""
