"""Linear layers that read the same input, computed together and without gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from dpojob_trainer.distributed.torch_patches import onednn_linear
from dpojob_trainer.kernels import lora
from dpojob_trainer.kernels.onednn import linear
from dpojob_trainer.model.nf4 import dense


def suits(layer: Any) -> bool:
    return lora.is_linear(layer) or lora.is_adapted_linear(layer)


def base_of(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _adapter(layer: Any, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A layer's two thin matrices, with the scale in the second. With no adapter, their rank is 0."""
    if not lora.is_adapted_linear(layer):
        return like.new_empty(0, layer.in_features), like.new_empty(0, layer.out_features)
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight.T * layer.scaling["default"]


class Projection:
    """Gives the layers' outputs side by side. It holds copies of their adapters, so it is out of date after an update.

    The adapters are stacked, and take two matmuls in all. They are not merged into the weights: 16 bits would round a
    small update away, and the answers would then not be the policy's. `blocked` is all the weights in oneDNN's format.
    """

    def __init__(self, layers: Sequence[Any], blocked: torch.Tensor | None = None) -> None:
        bases = list(map(base_of, layers))
        self._weights, self._blocked = list(map(lora.stored_weight, bases)), blocked
        self._sizes = [base.out_features for base in bases]
        self._bias: torch.Tensor | None = None
        if biases := [base.bias for base in bases if base.bias is not None]:
            zeros = biases[0].new_zeros
            self._bias = torch.cat([zeros(base.out_features) if base.bias is None else base.bias for base in bases])
        self._adapters: tuple[torch.Tensor, torch.Tensor] | None = None
        if adapted := list(filter(lora.is_adapted_linear, layers)):
            downs, ups = zip(*(_adapter(layer, adapted[0].lora_A["default"].weight) for layer in layers), strict=True)
            self._adapters = torch.cat(downs).T, torch.block_diag(*ups)

    def _on_gpu(self, rows: torch.Tensor) -> torch.Tensor:
        """The large matmuls come last and do the adding, as in training, so an update is summed in fp32."""
        if self._adapters:
            thin, up = rows @ self._adapters[0], self._adapters[1]
            output = thin @ up if self._bias is None else torch.addmm(self._bias, thin, up)
        else:
            output = rows.new_empty(len(rows), sum(self._sizes))
            if self._bias is not None:
                output.copy_(self._bias)
        is_filled = self._adapters is not None or self._bias is not None
        for part, weight in zip(output.split_with_sizes(self._sizes, 1), self._weights, strict=True):
            part.addmm_(rows, dense(weight).T, beta=int(is_filled))
        return output

    def _on_cpu(self, rows: torch.Tensor) -> torch.Tensor:
        if self._blocked is not None:
            output = onednn_linear(rows, self._blocked, self._bias)
        else:
            parts = [linear(rows, dense(weight)) for weight in self._weights]
            output = torch.cat(parts, 1) if parts[1:] else parts[0]
            if self._bias is not None:
                output += self._bias
        return output.addmm_(rows @ self._adapters[0], self._adapters[1]) if self._adapters else output

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return self._on_gpu(rows) if rows.is_cuda else self._on_cpu(rows)
