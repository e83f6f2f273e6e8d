"""The model's tensors under their own names, and their values with LoRA's updates merged in."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from dpojob_trainer.sharded.slices import slice_of
from dpojob_trainer.sharded.weights import Weights, write_rounded

_CHUNK = 2**20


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
    """By the names that they had before PEFT wrapped their modules. A tied tensor is there under each name."""
    return dict(_walk(model, ""))


def factors_of(lora: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if lora.lora_embedding_A:
        return lora.lora_embedding_A["default"], lora.lora_embedding_B["default"]
    return lora.lora_A["default"].weight, lora.lora_B["default"].weight


def _update(lora: Any, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
    """The update as left @ right, each with a first axis for the experts.

    PEFT's own product is the size of the weight, and comes from the rounded factors.
    """
    down, up = (weights.whole(it, torch.float32) for it in factors_of(lora))
    experts = getattr(lora, "num_experts", 1)
    left = up.reshape(len(up), -1, experts).permute(2, 0, 1) * lora.scaling["default"]
    right = down.reshape(experts, len(down) // experts, -1)
    if experts > 1:
        inputs_first = not lora._did_swap_in_out_features
    else:
        inputs_first = bool(lora.lora_embedding_A) or getattr(lora, "fan_in_fan_out", False)
    return (right.mT, left.mT) if inputs_first else (left, right)


def merged(entry: Entry, weights: Weights, dtype: torch.dtype) -> torch.Tensor:
    """W + ΔW, summed in fp32 and rounded once. The model stays as it is."""
    if not isinstance(entry.tensor, torch.nn.Parameter):
        return entry.tensor.clone()
    if entry.lora is None:
        return weights.whole(entry.tensor, dtype)
    base = weights.whole(entry.tensor)
    result = base if base.dtype == dtype else torch.empty_like(base, dtype=dtype)
    left, right = _update(entry.lora, weights)
    shape, rows = (*left.shape[:2], right.shape[2]), max(1, _CHUNK // right.shape[2])
    for expert, columns in enumerate(right):
        chunks = (it[expert].split(rows) for it in (base.view(shape), left, result.view(shape)))
        for weight, factor, into in zip(*chunks, strict=True):
            into.copy_(torch.addmm(weight.float(), factor, columns))
    return result


def absorb_adapter(model: torch.nn.Module, weights: Weights) -> None:
    """Adds LoRA's updates to the weights themselves, at full precision. The caller then removes its layers."""
    for entry in entries(model).values():
        if entry.lora is not None:
            weights.write(entry.tensor, slice_of(merged(entry, weights, torch.float32)))
            for factor in factors_of(entry.lora):
                weights.forget(factor)


def become_export(model: torch.nn.Module, weights: Weights, dtypes: dict[str, torch.dtype]) -> None:
    """Makes the model compute what its export would. It cannot train afterwards."""
    everything = entries(model)
    for name, dtype in dtypes.items():
        entry = everything[name]
        if isinstance(entry.tensor, torch.nn.Parameter):
            write_rounded(entry.tensor, slice_of(merged(entry, weights, dtype)))
        if entry.lora is not None:
            _, up = factors_of(entry.lora)
            write_rounded(up, torch.zeros_like(weights.read(up)))
