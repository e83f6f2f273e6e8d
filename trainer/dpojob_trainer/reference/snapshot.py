"""A second set of values for some of the model's parameters, which can take their place at no cost."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.zero.slices import local_tensor
from dpojob_trainer.zero.weights import swap_rounded, write_rounded


class Snapshot:
    """Starts as a copy of the parameters: rounded, placed and sharded as they are."""

    def __init__(self, engine: Engine, parameters: dict[str, torch.Tensor]) -> None:
        self._engine, self._parameters = engine, parameters
        self._values = {name: local_tensor(param).data.clone() for name, param in parameters.items()}

    def _exchange(self) -> None:
        # ZeRO-3 keeps small weights gathered, and those copies would go on being used.
        self._engine.release()
        for name, parameter in self._parameters.items():
            self._values[name] = swap_rounded(parameter, self._values[name])

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Swaps the values into the model, for passes without gradients."""
        self._exchange()
        yield
        self._exchange()

    def slices(self) -> dict[torch.Tensor, torch.Tensor]:
        """This rank's slice of the values, by parameter. Only for ZeRO-3."""
        return {param: self._values[name] for name, param in self._parameters.items()}

    def write(self, slices: dict[str, torch.Tensor]) -> None:
        with self.in_the_model():
            for name, parameter in self._parameters.items():
                write_rounded(parameter, slices[name])
