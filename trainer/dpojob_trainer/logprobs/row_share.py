"""One rank's share of a packed row, under sequence parallelism. `kernels/attention/ulysses.py` has the attention."""

from collections.abc import Sequence
from typing import Any

import torch

from dpojob_trainer.distributed.parallel_dims import ParallelDims


class _AllReduce(torch.autograd.Function):
    """Every rank of the group takes the same loss of the sum, so each already has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, given: torch.Tensor, dims: ParallelDims) -> torch.Tensor:
        dims.all_reduce(total := given.clone())
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


class RowShare:
    """Picks this rank's tokens from a row, and puts the group's results together. On one rank it changes nothing."""

    def __init__(self, scored: Sequence[int], labels: Sequence[int], dims: ParallelDims) -> None:
        """`scored` has the row's positions that predict a scored token, and `labels` has those tokens."""
        self._dims, self._count = dims, len(scored)
        self._own = [number for number, place in enumerate(scored) if place % dims.sp_size == dims.sp_rank]
        # The head must run even if no token is scored: ZeRO-3 gathers its weights together with the other ranks.
        self.scored = [scored[number] // dims.sp_size for number in self._own] or [0]
        """Which of this rank's tokens go through the output head."""
        self.labels = [labels[number] for number in self._own] or [0]

    def pick(self, row: list[int]) -> list[int]:
        """This rank's part of a list with a value for each token. The padding repeats the last one."""
        size = self._dims.sp_size
        return (row + row[-1:] * (-len(row) % size))[self._dims.sp_rank :: size]

    def joined(self, logps: torch.Tensor) -> Any:
        """The log-probabilities of all the row's scored tokens, from those of this rank's. Collective."""
        own = logps[: len(self._own)]
        if self._dims.sp_size == 1:
            return own
        places = torch.tensor(self._own, dtype=torch.long, device=logps.device)
        return _AllReduce.apply(logps.new_zeros(self._count).index_copy(0, places, own), self._dims)  # type: ignore[no-untyped-call]
