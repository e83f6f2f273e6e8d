"""A LoRA layer as one operation. PEFT's takes five, with two more copies of the output and one of its gradient."""

from types import MethodType
from typing import Any

import torch
from peft.tuners import lora

from dpojob_trainer.products import linear


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: torch.Tensor, weight: Any, bias: torch.Tensor | None, down: Any, up: Any, scale: float
    ) -> torch.Tensor:
        rows = given.reshape(-1, given.shape[-1])
        thin = linear(rows, down).mul_(scale)
        output = linear(rows, weight, bias).addmm_(thin, up.T)
        # The parameters themselves: a view would keep alive what ZeRO-3 has let go of.
        ctx.save_for_backward(rows, thin, weight, down, up)
        ctx.scale = scale
        # Detached, or autograd would forbid the model to change this view in place.
        return output.view(*given.shape[:-1], len(weight)).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, thin, weight, down, up = ctx.saved_tensors
        flat = gradients[0].reshape(-1, len(weight))
        of_thin, of_given = linear(flat, up.T).mul_(ctx.scale), None
        of_up = linear(thin.T, flat.T).T.contiguous()
        if ctx.needs_input_grad[0]:
            of_given = linear(flat, weight.T).addmm_(of_thin, down).view(*gradients[0].shape[:-1], rows.shape[1])
        return of_given, None, None, linear(of_thin.T, rows.T), of_up, None


def _forward(layer: Any, given: torch.Tensor) -> Any:
    base, down, up = layer.base_layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if not given.dtype == base.weight.dtype == down.dtype or torch.is_autocast_enabled(down.device.type):
        return lora.Linear.forward(layer, given)
    scale = layer.scaling["default"]
    return _Projection.apply(given, base.weight, base.bias, down, up, scale)  # type: ignore[no-untyped-call]


def _is_plain(layer: Any) -> bool:
    return (
        type(layer) is lora.Linear
        and type(layer.base_layer) is torch.nn.Linear
        and not any(it.requires_grad for it in layer.base_layer.parameters())
        and isinstance(layer.lora_dropout["default"], torch.nn.Identity)
        and layer.lora_B["default"].bias is None
    )


def fuse_lora(model: Any) -> list[torch.nn.Module]:
    """Returns the layers that it has fused. They no longer call their children, whose weights they read."""
    layers = list(filter(_is_plain, model.modules()))
    for layer in layers:
        layer.forward = MethodType(_forward, layer)
    return layers
