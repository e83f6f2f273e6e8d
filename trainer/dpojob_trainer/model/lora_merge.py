"""The model's tensors under their own names, and their values with LoRA's updates merged in."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from dpojob_trainer.model import stochastic_rounding
from dpojob_trainer.model.peft_patches import experts_have_inputs_first
from dpojob_trainer.zero.weights import Weights

Read = Callable[[torch.Tensor], torch.Tensor]
"""Gives a parameter's whole value, in memory of its own."""


@dataclass(frozen=True)
class Entry:
    """A parameter or a buffer, and the LoRA layer that adds to it, if one does."""

    tensor: torch.Tensor
    lora: Any = None


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, Entry]]:
    adapters = {}
    # A block of experts has a wrapper for each of its tensors.
    while isinstance(module, LoraLayer):
        adapters[getattr(module, "parameter_name", "weight")] = module
        module = module.base_layer
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, Entry(tensor, adapters.get(name))
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.")


def entries(model: torch.nn.Module) -> dict[str, Entry]:
    """The model's tensors, by the names that they had before PEFT wrapped their modules.

    A tied tensor is there under each of its names.
    """
    return dict(_walk(model, ""))


def layer_of(name: str) -> str:
    """The layer that a tensor belongs to: its name up to the first number, or else its module."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def factors_of(lora: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A LoRA layer's A and B."""
    if lora.lora_embedding_A:
        return lora.lora_embedding_A["default"], lora.lora_embedding_B["default"]
    return lora.lora_A["default"].weight, lora.lora_B["default"].weight


def _update(lora: Any, read: Read) -> tuple[torch.Tensor, torch.Tensor]:
    """The update as left @ right, each with a first axis for the experts.

    PEFT's own delta is as large as the weight.
    """
    down, up = (read(matrix).double() for matrix in factors_of(lora))
    experts = getattr(lora, "num_experts", 1)
    left = up.reshape(len(up), -1, experts).permute(2, 0, 1) * lora.scaling["default"]
    right = down.reshape(experts, len(down) // experts, -1)
    if experts > 1:
        inputs_first = experts_have_inputs_first(lora)
    else:
        inputs_first = bool(lora.lora_embedding_A) or getattr(lora, "fan_in_fan_out", False)
    return (right.mT, left.mT) if inputs_first else (left, right)


def merged(entry: Entry, read: Read, dtype: torch.dtype, name: str) -> torch.Tensor:
    """W + ΔW, rounded once and without bias. The model stays as it is.

    The sum is in fp64, so that the order in which a device adds cannot change a bit of the result.
    """
    base = read(entry.tensor)
    result = base if base.dtype == dtype else torch.empty_like(base, dtype=dtype)
    left, right = _update(entry.lora, read)
    shape, rows = (*left.shape[:2], right.shape[2]), max(1, stochastic_rounding.CHUNK // right.shape[2])
    start = 0
    for expert, columns in enumerate(right):
        chunks = (matrix[expert].split(rows) for matrix in (base.view(shape), left, result.view(shape)))
        for weight, factor, into in zip(*chunks, strict=True):
            stochastic_rounding.round_into(into, torch.addmm(weight.double(), factor, columns), name, start)
            start += into.numel()
    return result


def _absorbed(entry: Entry, dtype: torch.dtype, name: str, weights: Weights) -> torch.Tensor:
    return merged(entry, weights.whole, dtype, name)


def absorb_adapter(model: torch.nn.Module, weights: Weights, rounding: str) -> None:
    """Adds LoRA's updates to the weights themselves. The caller then removes its layers."""
    for name, entry in entries(model).items():
        if entry.lora is not None:
            # A finer value stays as the master, and the model computes with the one nearest to it.
            dtype = torch.float32 if rounding == "nearest" else entry.tensor.dtype
            weights.replace(entry.tensor, partial(_absorbed, entry, dtype, name))
            for factor in factors_of(entry.lora):
                weights.forget(factor)
