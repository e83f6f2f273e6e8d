"""Llama's RMS norm as one operation, which keeps only its input for the backward pass."""

from typing import Any

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from dpojob_trainer.model.transformers_patches import computes_like


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        length = torch.linalg.vector_norm(given, dim=-1, keepdim=True, dtype=torch.float32)
        factor = length.square_().div_(given.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(given, weight, factor)
        return (given * factor).to(given.dtype).mul_(weight)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given, weight, factor = ctx.saved_tensors
        of_weight = None
        if ctx.needs_input_grad[1]:
            of_weight = (given * factor).mul_(gradients[0]).flatten(0, -2).sum(0).to(weight.dtype)
        of_unit = (gradients[0] * weight).float()
        along = (of_unit * given).mean(-1, keepdim=True).mul_(factor.square())
        return of_unit.addcmul_(given, along, value=-1).mul_(factor).to(given.dtype), of_weight, None


def normalize(given: torch.Tensor, weight: torch.Tensor, epsilon: float) -> Any:
    if given.is_cuda:
        # torch's own is one kernel on a GPU. On CPUs it is many, and keeps their intermediate results.
        return torch.rms_norm(given, weight.shape, weight, epsilon)
    return _Norm.apply(given, weight, epsilon)  # type: ignore[no-untyped-call]


def forward(norm: Any, given: torch.Tensor) -> Any:
    if given.dtype != norm.weight.dtype or norm.weight.dim() > 1:
        return type(norm).forward(norm, given)
    return normalize(given, norm.weight, norm.variance_epsilon)


def suits(layer: Any) -> bool:
    return computes_like(layer, LlamaRMSNorm)
