"""TR-DPO's reference: a running average of the weights that train, as fp32 slices in host memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.zero.slices import on_host


class EmaReference:
    """An exponential moving average of the policy's trainable weights."""

    def __init__(self, engine: Engine, parameters: dict[str, torch.Tensor], start: dict[str, torch.Tensor]) -> None:
        """It starts at `start`, if that is not empty, and else at the parameters themselves."""
        self._engine, self._weights, self._parameters = engine, engine.weights, parameters
        self.slices = start or {name: on_host(engine.weights.read(param)) for name, param in parameters.items()}

    def update(self, alpha: float) -> None:
        """Moves the average the share `alpha` of the way to the policy."""
        for name, parameter in self._parameters.items():
            self.slices[name].lerp_(self._weights.read(parameter).to("cpu", torch.float32), alpha)

    def _exchange(self) -> None:
        # ZeRO-3 keeps small weights gathered, and those copies would go on being used.
        self._engine.release()
        for name, parameter in self._parameters.items():
            held = on_host(self._weights.read(parameter))
            self._weights.write(parameter, self.slices[name])
            self.slices[name].copy_(held)

    @contextmanager
    def in_the_model(self, even_after: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """The average and the policy change places, so that neither needs a model of its own. No bit is lost.

        Changing back is collective, so it follows only an exception that every rank raises.
        """
        self._exchange()
        try:
            yield
        except even_after:
            self._exchange()
            raise
        self._exchange()
