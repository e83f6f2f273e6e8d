"""A model's log-probabilities for a run's pairs."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class RefLogps:
    """The reference's log-probabilities, as [rows, 2] on the host. A row that has not been computed is zero."""

    train: torch.Tensor
    eval: torch.Tensor

    @classmethod
    def none(cls, train: int, held_out: int) -> "RefLogps":
        return cls(torch.zeros(train, 2), torch.zeros(held_out, 2))
