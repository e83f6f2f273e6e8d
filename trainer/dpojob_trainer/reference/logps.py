"""A model's log-probabilities for a run's examples."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class RefLogps:
    """The reference's log-probabilities, as [rows, completions] on the host. A row that is not computed is zero."""

    train: torch.Tensor
    eval: torch.Tensor

    @classmethod
    def none(cls, train: int, held_out: int, columns: int) -> "RefLogps":
        return cls(torch.zeros(train, columns), torch.zeros(held_out, columns))
