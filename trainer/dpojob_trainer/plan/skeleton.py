"""A job's models without their weights, and how many of those there would be."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch

from dpojob_api.spec.judge_roles import REWARD_MODELS
from dpojob_api.spec.spec import Spec
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.logprobs.obstacles import check_rows_can_be_shared
from dpojob_trainer.model.lisa import decoder_layers, find_layers
from dpojob_trainer.model.loader import POLICY, REFERENCE, ModelLoader
from dpojob_trainer.model.nf4 import dense_shape, packing_of
from dpojob_trainer.model.nf4_layers import adapting, dequantized_at_once
from dpojob_trainer.model.policy import adapt_skeleton
from dpojob_trainer.model.quantized_config import Quantization
from dpojob_trainer.model.quantizer import Quantizer
from dpojob_trainer.model.reward import RewardSource
from dpojob_trainer.model.source import Sources
from dpojob_trainer.zero.units import has_experts


@dataclass(frozen=True)
class Counts:
    """A model's sizes, in numbers of weights. A tied weight counts once.

    In `sizes`, `layer` and `unit`, a quantized tensor counts as the dense weights that would take its memory.
    """

    sizes: list[int]
    """The size of each tensor, an adapter's included."""
    trained: list[int]
    """The sizes of the tensors that train at one time."""
    layer: int
    """The largest layer, or module outside the layers."""
    unit: int
    """The layer for which ZeRO-3's prefetching is sized. 0 with experts, whose layers get no such room."""
    weights: int
    """All of them, quantized or not."""
    dequantized: int
    """The most that one module dequantizes."""
    changing: int = 0
    """All that the run may train."""
    base: int = 0
    """Without the adapter."""
    adapter: int = 0
    """What the adapter's file holds."""
    streamed: int = 0
    """What each rank holds whole in host memory while the model is converted as it loads."""


@dataclass(frozen=True)
class Skeleton:
    """A model on the meta device, with its sizes."""

    model: Any
    counts: Counts


def _held(parameter: torch.Tensor) -> int:
    packing = packing_of(parameter)
    return math.ceil(packing.size / packing.dtype.itemsize) if packing else parameter.numel()


def _size(module: torch.nn.Module) -> int:
    return sum(map(_held, module.parameters()))


def _weights(module: torch.nn.Module) -> int:
    return sum(dense_shape(param).numel() for param in module.parameters())


def _counted(model: Any, trained: list[int], **more: int) -> Skeleton:
    sizes, layers = list(map(_held, model.parameters())), list(find_layers(model) or ())
    unit = 0 if has_experts(model) else max(map(_size, layers), default=0)
    layer = max(*sizes, *map(_size, layers))
    return Skeleton(model, Counts(sizes, trained, layer, unit, _weights(model), dequantized_at_once(model), **more))


class Configs:
    """The configs of a job's models, from which it builds skeletons.

    Every rank must make it, because fetching a source is collective. It reads no weight.
    """

    def __init__(self, sources: Sources) -> None:
        self._spec: Spec = sources.job.spec
        job, locations = sources.job, self._spec.locations()
        self._policy = ModelLoader(job, sources, POLICY, lazy=True)
        self._reference = ModelLoader(job, sources, REFERENCE, lazy=True) if REFERENCE in locations else None
        self._rewards = {field: RewardSource(sources, field) for field in REWARD_MODELS if field in locations}
        self._quantizes = self._spec.model.quantization is not None

    def in_nf4(self) -> "Configs | None":
        """The same models with `model.quantization`, if the job could have that and does not."""
        if self._quantizes or not self._spec.lora:
            return None
        other = copy.copy(self)
        other._quantizes = True
        return other

    def _build(self, loader: ModelLoader, dtype: torch.dtype) -> Any:
        model = loader.build_meta(dtype)
        if self._quantizes and self._spec.lora:
            Quantizer(self._spec.lora, loader.adapter).pack_on_meta(model, dtype)
        return model

    def _streamed(self, loader: ModelLoader, model: Any) -> int:
        """A layer is dequantized whole. Its experts may be stored apart, and fusing them makes a copy."""
        is_quantized = bool(Quantization(loader.source.folder))
        copies = is_quantized + ((is_quantized or self._quantizes) and has_experts(model))
        return copies * max(map(_weights, find_layers(model) or ()), default=0)

    def check_rows_can_be_shared(self) -> None:
        for loader in filter(None, (self._policy, self._reference)):
            check_rows_can_be_shared(loader)

    @property
    def context(self) -> int | None:
        """The policy's positions, if its config gives them."""
        return getattr(self._policy.config.get_text_config(), "max_position_embeddings", None)

    def most_tokens(self) -> int:
        """The most tokens that the job allows in a prompt and its answer."""
        config, positions = self._policy.config.get_text_config(), self.context
        length = Conditions(context=positions).max_length(self._spec.data)
        # Rotary positions go on past their limit; a learned table does not.
        return length if getattr(config, "rope_parameters", None) else min(length, positions or length)

    def frozen(self, field: str, dtype: torch.dtype) -> Skeleton | None:
        """The reference or the reward model in that field, if the job has one."""
        if reward := self._rewards.get(field):
            return _counted(reward.skeleton(dtype).requires_grad_(False), [])
        if field == REFERENCE and self._reference:
            model = self._build(self._reference, dtype).requires_grad_(False)
            return _counted(model, [], streamed=self._streamed(self._reference, model))
        return None

    def policy(self, dtype: torch.dtype) -> Skeleton:
        """The policy, with its adapter, and with only what trains at one time unfrozen."""
        spec, model = self._spec, self._build(self._policy, dtype)
        base, streamed = _weights(model), self._streamed(self._policy, model)
        with adapting(model):
            adapter = adapt_skeleton(self._policy, model)
        stored = sum(tensor.numel() for tensor in adapter.tensors.values()) if adapter else 0
        changing = sum(param.numel() for param in model.parameters() if param.requires_grad)
        if spec.lisa:
            # Any layers may be drawn, so the largest stand for them.
            for layer in sorted(decoder_layers(model, spec.lisa), key=_size, reverse=True)[spec.lisa.active_layers :]:
                layer.requires_grad_(False)
        trained = [param.numel() for param in model.parameters() if param.requires_grad]
        return _counted(model, trained, changing=changing, base=base, adapter=stored, streamed=streamed)
