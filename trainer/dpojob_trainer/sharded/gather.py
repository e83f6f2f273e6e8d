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


def _unwrap(module: Any) -> tuple[torch.nn.Module, list[Any]]:
    """The model's own module, and the adapters around it. A block of experts has one for each of its tensors."""
    adapters = []
    while isinstance(module, LoraLayer):
        adapters.append(module)
        module = module.base_layer
    return module, adapters


def _whole(wrapped: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each tensor's name without PEFT's wrappers, the tensor itself, and its merged value until the next is asked."""
    module, adapters = _unwrap(wrapped)
    own = dict(module.named_parameters(recurse=False))
    factors = [it for name, it in wrapped.named_parameters() if "lora_" in name] if adapters else []
    with GatheredParameters([*own.values(), *factors]):
        values: Weights = own | dict(module.named_buffers(recurse=False))
        merged = dict(values)
        # W plus the delta, to be rounded once. PEFT's merge() would change W itself.
        for adapter in adapters:
            name = getattr(adapter, "parameter_name", "weight")
            merged[name] = merged[name].float() + adapter.get_delta_weight("default").float()
        yield from ((prefix + name, values[name], merged[name]) for name in values)
    for name, child in module.named_children():
        yield from _whole(child, f"{prefix}{name}.")


def _to_host(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


@torch.no_grad()
def gather_model(model: torch.nn.Module, dtype: torch.dtype, *, keep: bool) -> Weights:
    """The state dict with any adapter merged in, on the ranks that `keep` it. Tied weights stay one tensor."""
    saved = {name.replace(".base_layer", "") for name in model.state_dict() if ".lora_" not in name}
    weights: Weights = {}
    copies: dict[int, torch.Tensor] = {}
    for name, source, value in _whole(model, ""):
        if keep and name in saved:
            if id(source) not in copies:
                copies[id(source)] = _to_host(value, dtype)
            weights[name] = copies[id(source)]
    if keep and (lost := saved - weights.keys()):
        raise RuntimeError(f"The export would lack {len(lost)} of the model's tensors, such as {min(lost)}")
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
