"""A second set of values for some of the model's parameters, which can take their place at no cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.zero.slices import is_sharded
from dpojob_trainer.zero.weights import write_rounded


def _holder(parameter: Any) -> torch.Tensor:
    holder: torch.Tensor = parameter.ds_tensor if is_sharded(parameter) else parameter
    return holder


class Snapshot:
    """It starts as a copy: rounded, placed and sharded like the parameters themselves."""

    def __init__(self, engine: Engine, parameters: dict[str, torch.Tensor]) -> None:
        self._engine, self._parameters = engine, parameters
        self._values = {name: _holder(it).data.clone() for name, it in parameters.items()}

    def _exchange(self) -> None:
        # ZeRO-3 keeps small weights gathered, and those copies would go on being used.
        self._engine.release()
        parameter: Any
        for name, parameter in self._parameters.items():
            holder = _holder(parameter)
            holder.data, self._values[name] = self._values[name], holder.data
            if is_sharded(parameter):
                parameter.ds_secondary_tensor = None

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """For passes without gradients."""
        self._exchange()
        yield
        self._exchange()

    def slices(self) -> dict[torch.Tensor, torch.Tensor]:
        """Under ZeRO-3."""
        return {it: self._values[name] for name, it in self._parameters.items()}

    def write(self, slices: dict[str, torch.Tensor]) -> None:
        with self.in_the_model():
            for name, parameter in self._parameters.items():
                write_rounded(parameter, slices[name])
