"""Makes sharded weights whole, one module at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.zero import GatheredParameters
from peft.tuners.lora import LoraLayer

Weights = dict[str, torch.Tensor]


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter's own shape is (0,)."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def _merged(layer: Any) -> torch.Tensor:
    """W plus the adapter's delta, rounded once. PEFT's merge() would change W itself."""
    merged: torch.Tensor = layer.get_base_layer().weight.float() + layer.get_delta_weight("default").float()
    return merged


def _whole(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each tensor's name without PEFT's wrappers, the tensor itself, and its merged value until the next is asked."""
    adapted = isinstance(module, LoraLayer)
    holder: Any = module.get_base_layer() if adapted else module  # type: ignore[operator]
    with GatheredParameters(list(module.parameters(recurse=adapted))):
        own = dict(holder.named_parameters(recurse=False)) | dict(holder.named_buffers(recurse=False))
        for name, tensor in own.items():
            yield prefix + name, tensor, _merged(module) if adapted and name == "weight" else tensor
    if not adapted:
        for name, child in module.named_children():
            yield from _whole(child, f"{prefix}{name}.")


def _to_host(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


@torch.no_grad()
def gather_model(model: torch.nn.Module, dtype: torch.dtype, *, keep: bool) -> Weights:
    """The state dict with any adapter merged in, on the ranks that `keep` it. Tied weights stay one tensor."""
    saved = {name.replace(".base_layer.", ".") for name in model.state_dict()}
    weights: Weights = {}
    copies: dict[int, torch.Tensor] = {}
    for name, source, value in _whole(model, ""):
        if keep and name in saved:
            if id(source) not in copies:
                copies[id(source)] = _to_host(value, dtype)
            weights[name] = copies[id(source)]
    return weights


@torch.no_grad()
def gather_adapter(model: torch.nn.Module, dtype: torch.dtype, *, keep: bool) -> Weights:
    weights: Weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            with GatheredParameters([parameter]):
                if keep:
                    weights[name] = _to_host(parameter, dtype)
    return weights
