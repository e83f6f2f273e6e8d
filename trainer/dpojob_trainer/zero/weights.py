"""Reads and writes parameters alike on every stage, at their full precision."""

from collections.abc import Callable
from typing import Any

import torch

from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.zero.masters import Master
from dpojob_trainer.zero.slices import is_sharded, join, local_tensor, on_host, slice_of, whole_shape


def rounded_slice(parameter: Any) -> torch.Tensor:
    """This rank's slice of the values that the forward pass uses."""
    part: torch.Tensor = parameter.ds_tensor.data if is_sharded(parameter) else slice_of(parameter)
    return part


def write_rounded(parameter: Any, part: torch.Tensor) -> None:
    """Sets the values that the forward pass uses.

    Under ZeRO-3 the engine must have released its gathered copies, which would now be stale.
    """
    if is_sharded(parameter):
        parameter.ds_tensor.data.copy_(part)
        parameter.ds_secondary_tensor = None
    else:
        parameter.data.copy_(join(part.to(parameter.dtype), parameter.shape))


def swap_rounded(parameter: Any, values: torch.Tensor) -> torch.Tensor:
    """Puts `values` in the place of the parameter's local tensor, with no copy, and returns what was there.

    As for `write_rounded`, the engine must have released its gathered copies.
    """
    local = local_tensor(parameter)
    before, local.data = local.data, values
    if is_sharded(parameter):
        parameter.ds_secondary_tensor = None
    return before


class Weights:
    """Access to a model's weights at their full precision.

    A parameter's true value is the optimizer's master while it trains.

    A bf16 or fp16 parameter rounds small updates away, so one that has stopped training, or is yet to start, keeps its
    fp32 slice here in host memory.
    """

    def __init__(self) -> None:
        self.masters: dict[torch.Tensor, Master] = {}
        self._kept: dict[torch.Tensor, torch.Tensor] = {}

    def read(self, parameter: torch.Tensor) -> torch.Tensor:
        """This rank's slice. It may share memory with the original."""
        heartbeat.tick("a read of weights")
        if master := self.masters.get(parameter):
            return master.read(master.flat)
        return self._kept[parameter] if parameter in self._kept else rounded_slice(parameter)

    def whole(self, parameter: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        part = self.read(parameter)
        return join(part.to(dtype or part.dtype), whole_shape(parameter))

    def write(self, parameter: torch.Tensor, part: torch.Tensor) -> None:
        if master := self.masters.get(parameter):
            master.write(master.flat, part.float())
        elif parameter.dtype != torch.float32 or parameter in self._kept:
            self._kept[parameter] = on_host(part)
        write_rounded(parameter, part)

    def replace(self, parameter: torch.Tensor, compute: "Callable[[Weights], torch.Tensor]") -> None:
        """Sets a parameter to the whole tensor that `compute` makes of the present weights."""
        self.write(parameter, slice_of(compute(self)))

    def untied(self, parameter: torch.Tensor) -> torch.nn.Parameter:
        """A new parameter with the same value."""
        return torch.nn.Parameter(self.whole(parameter).to(parameter.device))

    def buffer(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.clone()

    def write_buffer(self, buffer: torch.Tensor, value: torch.Tensor) -> None:
        buffer.copy_(value)

    def keep(self, parameter: torch.Tensor) -> None:
        """Keeps this rank's slice in fp32, so that rounding the parameter loses nothing."""
        self._kept[parameter] = on_host(self.read(parameter))

    def forget(self, parameter: torch.Tensor) -> None:
        self._kept.pop(parameter, None)

    def hand_over(self, masters: dict[torch.Tensor, Master]) -> None:
        """Gives the kept fp32 values to a new optimizer, whose masters are only copies of the rounded parameters."""
        self.masters = masters
        for parameter, master in masters.items():
            if parameter in self._kept:
                master.write(master.flat, self._kept.pop(parameter))

    def take_back(self) -> None:
        """Keeps the masters of an optimizer that is about to go."""
        for parameter in self.masters:
            if parameter.dtype != torch.float32:
                self.keep(parameter)
        self.masters = {}
