"""Llama's rotary embedding as one operation, without the copy that swaps the halves of each head."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dpojob_trainer.model.transformers_patches import replacing_rotary_function, rotary_function


def _turned(given: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *, backward: bool) -> torch.Tensor:
    if given.is_cuda:
        from dpojob_trainer.kernels import triton_kernels

        return triton_kernels.rotate(given, cos, sin, backward=backward)
    first, second = sin[:, None].chunk(2, -1)
    into_first, into_second = (second, -first) if backward else (-first, second)
    result, half = given * cos[:, None], given.shape[-1] // 2
    result[..., :half].addcmul_(given[..., half:], into_first)
    result[..., half:].addcmul_(given[..., :half], into_second)
    return result


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(given, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _turned(gradients[0], *ctx.saved_tensors, backward=True), None, None


def rotate(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[Any, ...]:
    return tuple(_Rotation.apply(tensor, cos, sin) for tensor in (query, key))  # type: ignore[no-untyped-call]


def _rotate_if_plain(theirs: Callable[..., Any], *given: Any, **options: Any) -> Any:
    is_plain = (
        not options
        and [argument.dim() for argument in given if torch.is_tensor(argument)] == [4, 4, 3, 3]
        and not given[2].requires_grad
    )
    if is_plain and len(given) == 4 and len({(tensor.dtype, tensor.shape[-1]) for tensor in given}) == 1:
        return rotate(*given)
    return theirs(*given, **options)


@functools.cache
def _is_llamas(theirs: Callable[..., Any]) -> bool:
    """Whether a family's rotary function computes what Llama's does. Some pair a head's numbers in another way."""
    numbers = torch.arange(192.0, device="cpu").sin().view(4, 1, 2, 3, 8)
    given = numbers[0], numbers[1], numbers[2, :, 0], numbers[3, :, 0]
    try:
        return torch.allclose(torch.stack(theirs(*given)), torch.stack(rotate(*given)), atol=1e-5)
    except (TypeError, ValueError, IndexError, RuntimeError):
        return False


def forward(layer: Any, *inputs: Any, **options: Any) -> Any:
    """Runs an attention layer with the fused rotation. Other models of its family keep their own."""
    with replacing_rotary_function(layer, functools.partial(_rotate_if_plain, rotary_function(layer))):
        return type(layer).forward(layer, *inputs, **options)


def suits(layer: Any) -> bool:
    kind = type(layer)
    if not (kind.__module__.startswith("transformers.models.") and kind.__name__.endswith("Attention")):
        return False
    theirs = rotary_function(layer)
    return theirs is not None and _is_llamas(theirs)
