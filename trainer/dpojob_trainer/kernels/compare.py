"""Compares each fast kernel, forward and backward, with plain code in fp32 on the CPU. It needs no model.

Random inputs reach what a short pass through a model does not: a sliding window, the weights' gradients, and the
output of a LoRA adapter, which starts at zero.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from dpojob_trainer.kernels import Kernel, lm_head, lora, rms_norm, rotary, swiglu
from dpojob_trainer.kernels.attention import Window, packed_attention
from dpojob_trainer.kernels.attention.layout import PackedLayout
from dpojob_trainer.model.transformers_patches import unsharded
from dpojob_trainer.runtime.redaction import redact

# The relative error that rounding explains, with TF32 too.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Two pairs and a tree, after a lead of two tokens.
_LAYOUT = PackedLayout.of(((0, 15), (11, 6), (2, 1), (2, 1), (2, 7), (7, 2), (5, 2), (5, 2)))
_TOKENS = _LAYOUT.tokens
_HEAD_SIZE = 128
TRLS_HEAD = "TRL's output head"


@dataclass(frozen=True)
class Comparison:
    """How one kernel compared with the plain code."""

    name: str
    error: float | None
    """The largest relative error of the output and the gradients, or None if the kernel did not run."""
    problem: str | None


class _Case(NamedTuple):
    fast: Callable[..., Any]
    plain: Callable[..., Any]
    trained: Sequence[tuple[int, ...]]
    """The shapes of the inputs that get a gradient."""
    frozen: tuple[tuple[int, ...], ...] = ()
    """The shapes of the inputs that follow them."""


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *, pairwise_only: bool) -> torch.Tensor:
    attend = functools.partial(packed_attention, torch.nn.Module(), pair_layout=_LAYOUT, pairwise_only=pairwise_only)
    return torch.cat([attend(query, key, value, Window(size))[0] for size in (None, 4)])


def _labels(hidden: torch.Tensor) -> torch.Tensor:
    return torch.arange(0, 7 * len(hidden), 7, device=hidden.device)


def _cases() -> dict[str, _Case]:
    rows, heads = (_TOKENS, 64), [(1, count, _TOKENS, _HEAD_SIZE) for count in (4, 2, 2)]
    output_head = (
        lambda hidden, weight: lm_head.log_probabilities(hidden / 4, weight, _labels(hidden)),
        lambda hidden, weight: -F.cross_entropy(hidden / 4 @ weight.T, _labels(hidden), reduction="none"),
    )
    return {
        Kernel.ATTENTION: _Case(
            functools.partial(_attend, pairwise_only=False), functools.partial(_attend, pairwise_only=True), heads
        ),
        Kernel.LM_HEAD: _Case(*output_head, [rows], ((300, 64),)),
        TRLS_HEAD: _Case(*output_head, [rows, (300, 64)]),
        Kernel.LORA: _Case(
            lambda given, down, up, weight, bias: lora.project(given, weight, bias, down, up, 0.5),
            lambda given, down, up, weight, bias: given @ weight.T + bias + 0.5 * (given @ down.T @ up.T),
            [rows, (8, 64), (48, 8)],
            ((48, 64), (48,)),
        ),
        Kernel.RMS_NORM: _Case(
            lambda given, weight: rms_norm.normalize(given, weight, 0.1),
            lambda given, weight: given * (given.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight,
            [rows, (64,)],
        ),
        Kernel.ROTARY: _Case(
            lambda *inputs: torch.cat(rotary.rotate(*inputs), 1),
            lambda *inputs: torch.cat(apply_rotary_pos_emb(*inputs), 1),
            heads[:2],
            ((1, _TOKENS, _HEAD_SIZE),) * 2,
        ),
        Kernel.SWIGLU: _Case(swiglu.gated, lambda gate, up: F.silu(gate) * up, [rows, rows]),
    }


def _error(case: _Case, device: torch.device, dtype: torch.dtype) -> float:
    def results(code: Callable[..., Any], *kind: Any) -> list[torch.Tensor]:
        random = torch.Generator().manual_seed(0)

        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            return torch.randn(shape, generator=random).to(dtype).to(*kind)

        trained = [draw(shape).requires_grad_() for shape in case.trained]
        output = code(*trained, *map(draw, case.frozen))
        gradients = torch.autograd.grad(output, trained, draw(output.shape).to(output.dtype))
        return [tensor.detach().float().cpu() for tensor in (output, *gradients)]

    # Under ZeRO-3, TRL's head would try to gather these weights.
    with torch.enable_grad(), unsharded():
        both = zip(results(case.fast, device, dtype), results(case.plain, torch.float32), strict=True)
    return float(torch.stack([(fast - plain).norm() / plain.norm() for fast, plain in both]).max())


def compare(name: str, device: torch.device, dtype: torch.dtype) -> Comparison:
    """Runs one kernel on the device, against the plain code. A failure is reported as its problem, not raised."""
    try:
        error = _error(_cases()[name], device, dtype)
    except Exception as failure:  # Triton runs a C compiler and loads what it builds, which can raise anything.
        return Comparison(name, None, f"it fails ({type(failure).__name__}: {redact(str(failure))[:200]})")
    return Comparison(name, error, None if error <= _TOLERANCE[dtype] else f"it is {error:.1%} off the plain result")


def compare_kernels(device: torch.device, dtype: torch.dtype) -> list[Comparison]:
    return [compare(str(name), device, dtype) for name in (*Kernel, TRLS_HEAD)]
