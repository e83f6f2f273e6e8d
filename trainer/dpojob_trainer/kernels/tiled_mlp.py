"""An MLP that takes a tile of tokens at a time, in both directions, and keeps only its input.

Its inner activations are the widest in a layer. In a layer that is recomputed anyway, tiling them costs no matmul.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from dpojob_trainer.model.transformers_patches import computes_like

TILE = 4096
Forward = Callable[[torch.Tensor], torch.Tensor]


def is_worthwhile(longest: int, ranks_for_a_row: int) -> bool:
    """Whether to tile, given the most tokens in a prompt and its answer.

    The choice holds for every pass. ZeRO needs the gradients in one order on all ranks, and tiling changes that order.
    """
    return longest > 2 * TILE * ranks_for_a_row


def _tiles(tensor: torch.Tensor) -> Any:
    return tensor.split(TILE, dim=-2)


class _RandomState:
    """The generators as they are now, so that LoRA's dropout draws the same masks again."""

    def __init__(self, given: torch.Tensor) -> None:
        self._host, (self._devices, self._states) = torch.get_rng_state(), get_device_states(given)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices):
            torch.set_rng_state(self._host)
            if self._devices:
                set_device_states(self._devices, self._states)
            yield


class _Gradients(torch.autograd.Function):
    """Gives zeros in the shape of the MLP's output, and the MLP's gradients.

    Autograd gets each weight's gradient once, summed over the tiles in fp32, because ZeRO acts on each arrival.
    """

    @staticmethod
    def forward(ctx: Any, own: Forward, given: torch.Tensor, *trained: torch.Tensor) -> torch.Tensor:
        ctx.own, ctx.trained, ctx.random = own, trained, _RandomState(given)
        ctx.save_for_backward(given)
        return given.new_zeros(()).expand(given.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (given,) = ctx.saved_tensors
        of_given = torch.empty_like(given)
        totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in ctx.trained]
        with ctx.random.restored():
            for tile, incoming, outgoing in zip(*map(_tiles, (given.detach(), gradients[0], of_given)), strict=True):
                with torch.enable_grad():
                    output = ctx.own(tile.requires_grad_())
                of_tile, *parts = torch.autograd.grad(output, (tile, *ctx.trained), incoming, materialize_grads=True)
                outgoing.copy_(of_tile)
                for total in totals:
                    total.add_(parts.pop(0))
        return None, of_given, *totals


def _values(own: Forward, given: torch.Tensor) -> torch.Tensor:
    if given.shape[-2] <= TILE:
        return own(given)
    output = torch.empty_like(given)
    for tile, place in zip(_tiles(given), _tiles(output), strict=True):
        place.copy_(own(tile))
    return output


def forward(mlp: torch.nn.Module, own: Forward, given: torch.Tensor) -> Any:
    """Runs `own`, the MLP's forward, by tiles."""
    if not torch.is_grad_enabled():
        return _values(own, given)
    # This comes first. A layer's recomputation ends at the last tensor that it saves, and so skips the MLP.
    zeros = _Gradients.apply(own, given, *(param for param in mlp.parameters() if param.requires_grad))  # type: ignore[no-untyped-call]
    with torch.no_grad():
        values = _values(own, given.detach())
    return values + zeros


def mlps_in(layers: Iterable[torch.nn.Module]) -> list[Any]:
    """The MLPs of these decoder layers whose code is known to take each token by itself."""
    mlps = (getattr(layer, "mlp", None) for layer in layers)
    return [mlp for mlp in mlps if mlp is not None and (computes_like(mlp, LlamaMLP) or computes_like(mlp, Phi3MLP))]
