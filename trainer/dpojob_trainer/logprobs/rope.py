"""Rotary embeddings that change with a sequence's length: LongRoPE and dynamic NTK scaling.

transformers scales a whole pass for its highest position, and dynamic scaling also remembers earlier passes. Here
each sequence gets the embedding that the model would give it alone.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from dpojob_trainer.distributed.torch_patches import tree_map


@dataclass(frozen=True)
class RopeScaling:
    """The lengths at which a model's rotary embedding changes. By default there are none."""

    switches: tuple[int, ...] = ()
    """A sequence that is longer than one of these takes another set of frequencies."""
    grows_after: float = math.inf
    """Each length above this has frequencies of its own."""

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        parameters = getattr(config, "rope_parameters", None) or {}
        by_layer_type = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
        # Phi-MoE changes its magnitude at that length, whatever its type of scaling.
        switching = [rope for rope in by_layer_type if rope.get("rope_type") == "longrope" or "long_mscale" in rope]
        is_dynamic = any("dynamic" in rope.get("rope_type", "") for rope in by_layer_type)
        return cls(
            tuple(rope["original_max_position_embeddings"] for rope in switching),
            config.max_position_embeddings if is_dynamic else math.inf,
        )

    def scale(self, length: int) -> int:
        """The shortest length that has the same embedding as this one."""
        if length > self.grows_after:
            return length
        return max((switch for switch in self.switches if switch < length), default=0) + 1


def _rotary_modules(model: Any) -> list[torch.nn.Module]:
    """The rotary modules of transformers' kind that run once for all layers. Remote code may have none."""
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    # Inside a layer, one would run again in the backward pass, without the lengths.
    recomputed = {module for layer in layers for module in layer.modules()}
    modules = (module for module in model.modules() if hasattr(module, "rope_type") and module not in recomputed)
    return [module for module in modules if "position_ids" in inspect.signature(module.forward).parameters]


def can_share_a_pass(model: Any, longest: int) -> bool:
    """Whether sequences of up to that length can be in one pass without changing each other's embedding."""
    return RopeScaling.of(model).scale(longest) == 1 or bool(_rotary_modules(model))


def _embed(
    own: Callable[..., Any],
    groups: dict[int, torch.Tensor],
    x: torch.Tensor,
    position_ids: torch.Tensor,
    *rest: Any,
    **options: Any,
) -> Any:
    """Calls a rotary module's own forward once for each length, and merges the results.

    `groups` holds, for each length, a mask of the tokens that take its embedding.
    """
    merged = None
    for length, mask in groups.items():
        # A short sequence makes dynamic scaling forget the longest that it has seen.
        own(x, torch.zeros_like(position_ids[..., :1]), *rest, **options)
        # The module takes its highest position for the length, so a last position of length - 1 is appended.
        positions = F.pad(position_ids.clamp(max=length - 1), (0, 1), value=length - 1)
        found = tree_map(lambda table: table[..., :-1, :].contiguous(), own(x, positions, *rest, **options))
        merged = found if merged is None else tree_map(functools.partial(torch.where, mask[..., None]), found, merged)
    return merged


@contextmanager
def scaled_for(model: Any, lengths: Sequence[Sequence[int]]) -> Iterator[None]:
    """Gives each token the rotary embedding of its own sequence's length, for one forward pass.

    `lengths` is [rows, tokens] or [rows, 1].
    """
    scaling = RopeScaling.of(model)
    if scaling == RopeScaling():
        yield
        return
    longest = {scaling.scale(length): length for length in sorted(set().union(*lengths))}
    taken = torch.tensor([[scaling.scale(length) for length in row] for row in lengths])

    def forward(own: Callable[..., Any], x: torch.Tensor, *rest: Any, **options: Any) -> Any:
        groups = {length: (taken == scale).to(x.device) for scale, length in longest.items()}
        return _embed(own, groups, x, *rest, **options)

    modules = _rotary_modules(model)
    for module in modules:
        module.forward = functools.partial(forward, module.forward)
    try:
        yield
    finally:
        for module in modules:
            del module.forward
