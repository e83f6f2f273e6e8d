"""A LoRA layer as one operation. PEFT's takes five, with two more copies of the output and one of its gradient."""

from typing import Any

import torch
from peft.tuners import lora

from dpojob_trainer.kernels.onednn import linear
from dpojob_trainer.model.nf4 import dense, packing_of
from dpojob_trainer.model.nf4_layers import PackedLinear, packed_in


def _sum_of_matmuls(
    rows: torch.Tensor, weight: torch.Tensor, thin: torch.Tensor, up: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`rows @ weight.T + thin @ up.T + bias`."""
    if rows.is_cuda:
        # The thin matmul is bound by memory and the large one is not, so the large one does the adding.
        return linear(thin, up, bias).addmm_(rows, weight.T)
    return linear(rows, weight, bias).addmm_(thin, up.T)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: torch.Tensor, weight: Any, bias: torch.Tensor | None, down: Any, up: Any, scale: float
    ) -> torch.Tensor:
        rows = given.reshape(-1, given.shape[-1])
        thin = linear(rows, down).mul_(scale)
        output = _sum_of_matmuls(rows, dense(weight), thin, up, bias)
        # The parameters themselves: a view would keep alive what ZeRO-3 has let go of.
        ctx.save_for_backward(rows, thin, down, up)
        # Checkpointing would hand back a plain tensor, which does not know that it is packed.
        ctx.weight, ctx.scale = weight, scale
        # Detached, or autograd would forbid the model to change this view in place.
        return output.view(*given.shape[:-1], len(up)).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, thin, down, up = ctx.saved_tensors
        flat = gradients[0].reshape(-1, len(up))
        of_thin, of_given = linear(flat, up.T).mul_(ctx.scale), None
        of_up = linear(thin.T, flat.T).T.contiguous()
        if ctx.needs_input_grad[0]:
            of_rows = _sum_of_matmuls(flat, dense(ctx.weight).T, of_thin, down.T)
            of_given = of_rows.view(*gradients[0].shape[:-1], rows.shape[1])
        return of_given, None, None, linear(of_thin.T, rows.T), of_up, None


def project(given: torch.Tensor, weight: Any, bias: torch.Tensor | None, down: Any, up: Any, scale: float) -> Any:
    """A frozen linear layer's output plus its scaled adapter's. A packed weight is dequantized in each direction."""
    return _Projection.apply(given, weight, bias, down, up, scale)  # type: ignore[no-untyped-call]


def stored_weight(layer: Any) -> Any:
    """A linear layer's weight as it is stored, which may be packed."""
    return packed_in(layer)["weight"] if isinstance(layer, PackedLinear) else layer.weight


def forward(layer: Any, given: torch.Tensor) -> Any:
    base, down, up = layer.base_layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    weight = stored_weight(base)
    if not given.dtype == (packing_of(weight) or weight).dtype == down.dtype or torch.is_autocast_enabled(
        down.device.type
    ):
        return lora.Linear.forward(layer, given)
    # The layer's children are not called: ZeRO-3 must gather their weights with it.
    return project(given, weight, base.bias, down, up, layer.scaling["default"])


def is_linear(layer: Any) -> bool:
    """Whether the layer only multiplies by its weight, and adds its bias."""
    return isinstance(layer, torch.nn.Linear) and type(layer).forward in (torch.nn.Linear.forward, PackedLinear.forward)


def is_adapted_linear(layer: Any) -> bool:
    """Whether it is such a layer with a plain adapter, apart from dropout."""
    return type(layer) is lora.Linear and is_linear(layer.base_layer) and layer.lora_B["default"].bias is None


def suits(layer: Any) -> bool:
    return (
        is_adapted_linear(layer)
        and not any(param.requires_grad for param in layer.base_layer.parameters())
        and isinstance(layer.lora_dropout["default"], torch.nn.Identity)
    )
