"""Turns the fast kernels of one model on and off."""

import functools
from collections.abc import Iterable
from types import MethodType
from typing import Any

from dpojob_trainer.kernels import Kernel, lora, rms_norm, rotary, swiglu, tiled_mlp

# Each of these has a `forward` that replaces the forward of every layer that it `suits`.
_FOR_LAYERS: dict[Kernel, Any] = {
    Kernel.LORA: lora,
    Kernel.RMS_NORM: rms_norm,
    Kernel.ROTARY: rotary,
    Kernel.SWIGLU: swiglu,
}
# These replace no layer. `PackedPairs` calls them if they are active.
FOR_PACKED_PAIRS = frozenset({Kernel.ATTENTION, Kernel.LM_HEAD})


class Kernels:
    """The kernels that suit a model. They all start active."""

    def __init__(self, model: Any) -> None:
        untouched = [layer for layer in model.modules() if "forward" not in vars(layer)]
        self.layers = {kernel: list(filter(code.suits, untouched)) for kernel, code in _FOR_LAYERS.items()}
        self.suitable = [kernel for kernel in Kernel if kernel in FOR_PACKED_PAIRS or self.layers[kernel]]
        self._tiled: list[Any] = []
        self.use(self.suitable)

    def tile(self, mlps: Iterable[Any]) -> None:
        """Runs exactly these MLPs by tiles, whichever kernels are active."""
        for mlp in self._tiled:
            del mlp.forward
        self._tiled = list(mlps)
        self.use(self.active)

    def use(self, kernels: Iterable[Kernel]) -> None:
        """Makes exactly these active. The model's own code runs in place of the others."""
        self.active = frozenset(kernels)
        for mlp in self._tiled:
            vars(mlp).pop("forward", None)
        for kernel, layers in self.layers.items():
            for layer in layers:
                if kernel in self.active:
                    layer.forward = MethodType(_FOR_LAYERS[kernel].forward, layer)
                else:
                    vars(layer).pop("forward", None)
        for mlp in self._tiled:
            mlp.forward = functools.partial(tiled_mlp.forward, mlp, mlp.forward)
