"""Recomputation, or gradient checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from dpojob_trainer.engine.offload import OffloadingCheckpoint
from dpojob_trainer.kernels import tiled_mlp
from dpojob_trainer.kernels.switch import Kernels
from dpojob_trainer.model.lisa import find_layers
from dpojob_trainer.model.transformers_patches import checkpoint_layers_with


@dataclass(frozen=True)
class Recomputation:
    """Which layers recompute, and what else they save."""

    kept_layers: int = 0
    """So many keep their activations. They are the last ones, whose memory is free before any layer runs again."""
    offloads: bool = False
    """Whether the others' inputs wait in host memory."""
    tiles: bool = False
    """Whether the others' MLPs run by tiles."""


def recomputable_layers(model: Any) -> list[Any]:
    """The decoder layers for which recomputation can be turned on and off one by one."""
    return [layer for layer in find_layers(model) or () if isinstance(layer, GradientCheckpointingLayer)]


def recompute(model: Any, layers: Sequence[Any], kernels: Kernels, how: Recomputation) -> str:
    """Sets the model up, whatever an earlier call has set, and returns a line for the log."""
    model.activation_checkpointing_enable()
    if how.offloads:
        checkpoint_layers_with(model, OffloadingCheckpoint())
    count = len(layers) - how.kept_layers
    for layer in layers[count:]:
        layer.gradient_checkpointing = False
    kernels.tile(mlps := tiled_mlp.mlps_in(layers[:count]) if how.tiles else [])
    which = f"{count} of {len(layers)} layers" if how.kept_layers else "all layers"
    more = ["their inputs in host memory"] * how.offloads + ["their MLPs in tiles"] * bool(mlps)
    return f"Recomputing {which}" + (f", with {' and '.join(more)}" if more else "")
