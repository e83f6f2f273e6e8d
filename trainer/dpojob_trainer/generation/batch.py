"""What the generation loop needs of a batch of growing sequences."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from dpojob_trainer.engine.engine import Engine

Prompts = Sequence[Sequence[int]]


class Batch(Protocol):
    """The answers that a rank is generating, one in each row. It starts with no row, and all its prompts wait."""

    def advance(self, tokens: list[int]) -> torch.Tensor:
        """Adds a token to each row, and appends the rows of the next prompts that there is room for.

        Returns each row's next logits, in fp32. It is always exactly one pass through the model, even with no row,
        because under ZeRO-3 the other ranks may need this one in their gathers.
        """

    def keep(self, rows: list[int]) -> None:
        """Leaves only these rows, in this order."""


NewBatch = Callable[[Engine, Prompts, int, int], Batch]
"""Also takes the number of rows for each prompt, and the most tokens in an answer."""


def without_router_loss(model: Any) -> dict[str, bool]:
    """With its config's flag on, a mixture of experts would add a loss over positions that are only in the cache."""
    return {"output_router_logits": False} if hasattr(model.config.get_text_config(), "output_router_logits") else {}
