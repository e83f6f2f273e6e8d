"""Llama's MLP with its activation and gating as one operation, which does not keep the activation for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from dpojob_trainer.model.transformers_patches import computes_like


class _Gating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        if gate.is_cuda:
            from dpojob_trainer.kernels import triton_kernels

            return triton_kernels.swiglu(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        if gate.is_cuda:
            from dpojob_trainer.kernels import triton_kernels

            return triton_kernels.swiglu_backward(gradients[0], gate, up)
        return torch.ops.aten.silu_backward(gradients[0] * up, gate), F.silu(gate).mul_(gradients[0])


def gated(gate: torch.Tensor, up: torch.Tensor) -> Any:
    """`silu(gate) * up`."""
    if (gate.dtype, gate.shape) != (up.dtype, up.shape):
        return F.silu(gate) * up
    return _Gating.apply(gate, up)  # type: ignore[no-untyped-call]


def forward(mlp: Any, x: torch.Tensor) -> Any:
    return mlp.down_proj(gated(mlp.gate_proj(x), mlp.up_proj(x)))


def suits(layer: Any) -> bool:
    return computes_like(layer, LlamaMLP) and type(layer.act_fn) in (SiLUActivation, torch.nn.SiLU)
