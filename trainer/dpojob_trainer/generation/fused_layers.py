"""Llama's decoder layer in few operations, for the passes of a continuous batch.

A pass adds one token to each answer, so its time goes to launching operations, and less to what they compute.
"""

import functools
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from dpojob_trainer.distributed.torch_patches import onednn_blocked
from dpojob_trainer.generation import projection
from dpojob_trainer.generation.projection import Projection
from dpojob_trainer.generation.slots import SlotPass
from dpojob_trainer.kernels import lora, onednn, rms_norm, rotary, swiglu, tiled_mlp
from dpojob_trainer.kernels.attention import Window
from dpojob_trainer.model.transformers_patches import computes_like

_ATTENTIONS = (LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention)
Group = tuple[Any, ...]
"""Linear layers that read the same input."""
Angles = tuple[torch.Tensor, torch.Tensor]


def _attention_groups(attention: Any) -> list[Group]:
    return [(attention.q_proj, attention.k_proj, attention.v_proj), (attention.o_proj,)]


def _mlp_groups(mlp: Any) -> list[Group]:
    """Empty for an MLP of another kind, such as a mixture of experts. Its own code then runs."""
    groups: list[Group] = [(mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)] if swiglu.suits(mlp) else []
    return groups if all(projection.suits(layer) for group in groups for layer in group) else []


def _head_norms(attention: Any) -> list[Any]:
    return [attention.q_norm, attention.k_norm] if computes_like(attention, Qwen3Attention) else []


def _suits(layer: Any) -> bool:
    if not computes_like(layer, LlamaDecoderLayer):
        return False
    attention = layer.self_attn
    return (
        any(computes_like(attention, kind) for kind in _ATTENTIONS)
        and rotary.suits(attention)
        and (getattr(attention.config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1) == 1
        and all(map(rms_norm.suits, (layer.input_layernorm, layer.post_attention_layernorm, *_head_norms(attention))))
        and all(projection.suits(linear) for group in _attention_groups(attention) for linear in group)
    )


def _by_halves(cos: torch.Tensor, sin: torch.Tensor) -> Angles:
    """The rotary embedding as [tokens, 1, 2, half a head], with the sign that the swapped halves take."""
    cos, sin = (table.view(table.shape[1], 1, 2, -1) for table in (cos, sin.clone()))
    sin[:, :, 0].neg_()
    return cos, sin


def _norm(norm: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    weight, epsilon = norm.weight, norm.variance_epsilon
    return lambda rows: torch.rms_norm(rows, weight.shape, weight, epsilon)


def _logits(head: Projection, hidden: torch.Tensor) -> torch.Tensor:
    return head(hidden[0])[None]


class _Layer:
    """Takes the place of one decoder layer's `forward`."""

    def __init__(self, layer: Any, project: Callable[[Group], Projection], angles: Callable[..., Angles]) -> None:
        attention, self._own_mlp, self._angles = layer.self_attn, layer.mlp, angles
        self._before_attention, self._before_mlp = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._qkv, self._out = map(project, _attention_groups(attention))
        self._mlp = list(map(project, _mlp_groups(layer.mlp)))
        self._size, self._scale = attention.head_dim, attention.scaling
        self._heads, self._key_heads = (own.out_features // self._size for own in (attention.q_proj, attention.k_proj))
        self._head_weights = None
        if norms := _head_norms(attention):
            counts = zip(norms, (self._heads, self._key_heads), strict=True)
            self._head_weights = torch.cat([norm.weight.expand(count, -1) for norm, count in counts])
            self._ones, self._epsilon = torch.ones_like(norms[0].weight), norms[0].variance_epsilon

    def _attend(self, rows: torch.Tensor, angles: Angles, window: int | None, step: SlotPass) -> torch.Tensor:
        by_head = self._qkv(rows).view(len(rows), -1, self._size)
        # Queries and keys lie side by side, and are normalized and rotated in place, together.
        both = by_head[:, : self._heads + self._key_heads]
        if self._head_weights is not None:
            torch.mul(torch.rms_norm(both, [self._size], self._ones, self._epsilon), self._head_weights, out=both)
        halves = both.view(*both.shape[:2], 2, -1)
        swapped = halves.flip(2)
        halves.mul_(angles[0]).addcmul_(swapped, angles[1])
        query, entries = by_head[:, : self._heads], by_head[:, self._heads :].flatten(1)
        return self._out(step.attend(query, entries, self._key_heads, window, self._scale).flatten(1))

    def _feed_forward(self, rows: torch.Tensor) -> Any:
        # In a job with long rows, the layer's own MLP takes a tile at a time.
        if not self._mlp or len(rows) > tiled_mlp.TILE:
            return self._own_mlp(rows[None])[0]
        gate, up = self._mlp[0](rows).chunk(2, 1)
        return self._mlp[1](F.silu(gate).mul_(up))

    def __call__(
        self, hidden: torch.Tensor, attention_mask: Window, position_embeddings: Angles, slot_pass: SlotPass, **_: Any
    ) -> Any:
        rows, angles = hidden[0], self._angles(*position_embeddings)
        rows = self._attend(self._before_attention(rows), angles, attention_mask.size, slot_pass).add_(rows)
        return self._feed_forward(self._before_mlp(rows)).add_(rows)[None]


class FusedLayers:
    """The decoder layers of a model that compute as Llama's do, and with them its output head.

    It does not keep the model alive: `dpojob evaluate` frees one model before it loads the next.
    """

    def __init__(self, model: Any) -> None:
        self.layers = WeakSet(filter(_suits, model.modules()))
        head = model.get_output_embeddings()
        self._heads = WeakSet([head] if self.layers and projection.suits(head) else [])
        self._blocked: WeakKeyDictionary[Any, torch.Tensor] = WeakKeyDictionary()
        """By each group's first layer."""

    def groups(self, layer: Any) -> list[Group]:
        return _attention_groups(layer.self_attn) + _mlp_groups(layer.mlp)

    def block(self, changing: Container[torch.Tensor], room: float) -> None:
        """On CPUs, copies the weights that never change into oneDNN's format, if that takes at most `room` bytes.

        Otherwise oneDNN rearranges each weight in each pass, which for a few rows takes as long as the matmul.
        """
        groups = [group for layer in self.layers for group in self.groups(layer)] + [(head,) for head in self._heads]
        stored = {group: [lora.stored_weight(projection.base_of(layer)) for layer in group] for group in groups}
        lasting = {
            group: weights
            for group, weights in stored.items()
            if all(onednn.can_block(weight) and weight not in changing for weight in weights)
        }
        if sum(weight.nbytes for weights in lasting.values() for weight in weights) <= room:
            for group, weights in lasting.items():
                self._blocked[group[0]] = onednn_blocked(torch.cat(weights).detach())

    def projection(self, group: Group) -> Projection:
        return Projection(group, self._blocked.get(group[0]))

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Puts them in the place of the model's own. The weights must be whole, and stay as they are meanwhile."""
        angles = functools.lru_cache(maxsize=1)(_by_halves)
        forwards: dict[Any, Any] = {layer: _Layer(layer, self.projection, angles) for layer in self.layers}
        forwards |= {head: functools.partial(_logits, self.projection((head,))) for head in self._heads}
        before = {module: vars(module).get("forward") for module in forwards}
        for module, forward in forwards.items():
            module.forward = forward
        try:
            yield
        finally:
            for module, own in before.items():
                del module.forward
                if own:
                    module.forward = own
