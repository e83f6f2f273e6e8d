"""How the ranks divide a step. Data parallelism gives each group its own rows, and a group's ranks share each row."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from dpojob_api.lifecycle.job_config import JobConfig


@dataclass(frozen=True)
class ParallelDims:
    """This rank's place in the data-parallel (dp) and sequence-parallel (sp) dimensions. ZeRO shards over both.

    A group is made of neighbouring ranks, so that its traffic stays inside a pod where it can.
    """

    sp_size: int = 1
    sp_rank: int = 0
    sp_group: Any = None

    @classmethod
    def of(cls, job: JobConfig) -> Self:
        """Makes the job's groups. Collective."""
        if (size := job.spec.training.ranks_for_a_row) == 1:
            return cls()
        group, _ = dist.new_subgroups(size, timeout=timedelta(seconds=job.spec.timeouts.collective_seconds))
        return cls(size, dist.get_rank() % size, group)

    @property
    def dp_size(self) -> int:
        return dist.get_world_size() // self.sp_size

    @property
    def dp_rank(self) -> int:
        return dist.get_rank() // self.sp_size

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """Sends `parts[n]` to the group's rank n, and returns what each of them has sent here."""
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=self.sp_group)
        return received

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sums a tensor over the group, in place."""
        dist.all_reduce(tensor, group=self.sp_group)
