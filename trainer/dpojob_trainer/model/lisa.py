"""LISA (Pan et al., 2024): a few layers train at a time, and everything outside the layers always does."""

from typing import Any

import torch

from dpojob_api.spec.spec import Lisa
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.order import stable_hash
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.zero.slices import whole_shape


def drawn_layers(lisa: Lisa, seed: int, layers: int, step: int) -> list[int]:
    """The layers that train in a step. They follow from the seed, so every rank and every attempt draws the same."""
    period = (step - 1) // lisa.every_steps
    return sorted(
        sorted(range(layers), key=lambda layer: stable_hash(seed, "lisa", period, layer))[: lisa.active_layers]
    )


def find_layers(model: Any) -> torch.nn.ModuleList | None:
    """The model's list of decoder layers, if it has one."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == count]
    return max(lists, key=lambda layers: sum(whole_shape(param).numel() for param in layers.parameters()), default=None)


def decoder_layers(model: Any, lisa: Lisa) -> list[torch.nn.Module]:
    """The layers that LISA draws from. Refuses a model that has too few."""
    if (layers := find_layers(model)) is None:
        raise JobError(
            Reason.BAD_SPEC, f"lisa: {type(model).__name__} has no list of layers to draw from. Remove lisa."
        )
    if lisa.active_layers > len(layers):
        message = f"lisa.activeLayers is {lisa.active_layers}, and the model has {len(layers)}. Lower it."
        raise JobError(Reason.BAD_SPEC, message)
    return list(layers)


class Layers:
    """Which parameters train at each step under LISA. `lasting` are those that always do."""

    def __init__(self, policy: Policy, lisa: Lisa, seed: int) -> None:
        self._lisa, self._seed = lisa, seed
        self._trainable = list(policy.trainable.values())
        self._layers: list[set[torch.Tensor]] = [set(layer.parameters()) for layer in decoder_layers(policy.base, lisa)]
        inside = set().union(*self._layers)
        self.lasting = [param for param in self._trainable if param not in inside]

    def drawn(self, step: int) -> list[int]:
        return drawn_layers(self._lisa, self._seed, len(self._layers), step)

    def parameters(self, step: int) -> list[torch.Tensor]:
        active = set().union(*(self._layers[number] for number in self.drawn(step)))
        return [param for param in self._trainable if param in active]

    def untouched(self, step: int) -> set[torch.Tensor]:
        """The parameters of the layers that no step up to this one has drawn."""
        left = set(range(len(self._layers)))
        for first in range(1, step + 1, self._lisa.every_steps):
            if left:
                left -= set(self.drawn(first))
        touched = set().union(*(layer for number, layer in enumerate(self._layers) if number not in left))
        return set().union(*self._layers) - touched
