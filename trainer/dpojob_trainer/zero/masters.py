"""Where an optimizer keeps a trained parameter: its fp32 master, and its moments at the same place."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from dpojob_trainer.zero.slices import join, slice_of


@dataclass(frozen=True)
class Master:
    """A trained parameter's place in the optimizer.

    `size` of the flattened parameter's values, from `start` on, lie at `offset` in `flat`.
    """

    stage: int
    shape: torch.Size
    flat: torch.Tensor
    offset: int
    start: int
    size: int

    def _within(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.data.view(-1)[self.offset : self.offset + self.size]

    def read(self, flat: torch.Tensor) -> torch.Tensor:
        """This rank's slice of the parameter, out of `self.flat` or of a moment with its layout."""
        values = self._within(flat)
        if self.stage in (0, 3):
            return values if self.stage else slice_of(values)
        # Stages 1 and 2 cut a whole group of parameters at once, so a rank holds any stretch of this one, or none.
        whole = torch.zeros(self.shape.numel(), device=get_accelerator().current_device_name())
        whole[self.start : self.start + self.size] = values
        dist.all_reduce(whole)
        return slice_of(whole)

    def write(self, flat: torch.Tensor, part: torch.Tensor) -> None:
        if self.stage < 3:
            part = join(part, self.shape).view(-1)[self.start : self.start + self.size]
        self._within(flat).copy_(part)
