"""Where the trainer reaches past transformers' public API. `test_transformers_patches.py` fails when a name moves."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedConfig, initialization
from transformers.cache_utils import DynamicLayer
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    MergeModulelist,
    Split,
    Transpose,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations import deepspeed

from dpojob_trainer.model.towers import language_modules, leaving_out, places_left_out

Tensors = dict[str, torch.Tensor]


@contextmanager
def unsharded() -> Iterator[None]:
    """Inside it, transformers does not know that ZeRO-3 is on, and builds and runs models as it does anywhere."""
    sharding, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = sharding


@contextmanager
def on_meta() -> Iterator[None]:
    """Inside it, models are built whole and without memory."""
    # A model that builds its parts with from_config would have ZeRO-3 shard them.
    with unsharded(), torch.device("meta"), initialization.meta_device_safe_creation_ops():
        yield


class AttentionSwitch:
    """Replaces the language model's attention, and gives each of its configs its own back.

    transformers' setter reaches the towers too, and it has no getter.
    """

    def __init__(self, model: Any) -> None:
        held = (vars(module).get("config") for module in language_modules(model).values())
        configs = {id(config): config for config in held if isinstance(config, PreTrainedConfig)}
        self._own = [(config, config._attn_implementation) for config in configs.values()]
        self.replacement: str | None = None

    def use(self, replacement: str | None) -> None:
        """Takes the name of a registered attention, or None for the model's own."""
        self.replacement = replacement
        for config, own in self._own:
            config._attn_implementation_internal = replacement or own


def checkpoint_layers_with(model: Any, function: Callable[..., Any]) -> None:
    """Has the layers that recompute call `function` in place of torch's `checkpoint`."""
    for module in model.modules():
        if "_gradient_checkpointing_func" in vars(module):
            module._gradient_checkpointing_func = function


def _instructions(function: Any) -> Any:
    # A decorator's instructions are the same whatever it wraps.
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def computes_like(layer: Any, original: Any) -> bool:
    """Whether the layer's `forward` is, instruction for instruction, that of the class `original`.

    Each model family has classes of its own, and most are copies of Llama's.
    """
    return bool(_instructions(type(layer).forward) == _instructions(original.forward))


def rotary_function(layer: Any) -> Any:
    """The function through which an attention layer's family applies its rotary embedding, or None."""
    return getattr(sys.modules[type(layer).__module__], "apply_rotary_pos_emb", None)


@contextmanager
def replacing_rotary_function(layer: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Swaps that function in the family's module, since transformers has no hook for it."""
    family, theirs = vars(sys.modules[type(layer).__module__]), rotary_function(layer)
    family["apply_rotary_pos_emb"] = function
    try:
        yield
    finally:
        family["apply_rotary_pos_emb"] = theirs


def recast_cache_layers(cache: Any, subclass: type) -> None:
    """Turns each filled `DynamicLayer` of a cache into that subclass, in place.

    The model makes its own cache, so it cannot be given other layers beforehand. Layers with a window or a state stay.
    """
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = subclass


def skeleton_of(model: Any) -> Any:
    """The model with no weights and no adapter. It lacks the towers that the model lacks."""
    with on_meta(), leaving_out(places_left_out(model)):
        return type(model)(copy.deepcopy(model.config))


def saved_names(skeleton: Any) -> list[str]:
    """The names of the tensors that save_pretrained would write.

    A tied tensor is saved once, under the name that the others are tied to.
    """
    left_out = {*skeleton.all_tied_weights_keys, *(skeleton._keys_to_ignore_on_save or ())}
    return [name for name in skeleton.state_dict() if name not in left_out]


@dataclass
class Conversion:
    """How some tensors of a checkpoint become some of a model's, as when experts that are stored apart are fused."""

    skeleton: Any
    target: str
    """The first of the model's tensors."""
    converter: Any = None
    """None if one tensor is only renamed."""
    patterns: dict[str, Any] = field(default_factory=dict)
    """By their names in the checkpoint, the converter's pattern that each tensor matches."""

    def _run(self, converter: Any, target: str, tensors: Iterable[tuple[str, str, torch.Tensor]]) -> Tensors:
        for name, pattern, tensor in tensors:
            converter.add_tensor(target, name, pattern, tensor)
        made = converter.convert(target, model=self.skeleton, config=self.skeleton.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def load(self, stored: Tensors) -> Tensors:
        """What from_pretrained makes of the checkpoint's tensors."""
        if self.converter is None:
            return {self.target: stored[min(self.patterns)]}
        tensors = ((name, pattern, stored[name]) for name, pattern in self.patterns.items())
        return self._run(copy.deepcopy(self.converter), self.target, tensors)

    def only_joins_or_splits(self, axes: int) -> bool:
        """Whether `load` does no more than that, and only along the first `axes`."""
        movers = Chunk | Concatenate | MergeModulelist | Split
        return all(isinstance(step, movers) and 0 <= step.dim < axes for step in self.converter.operations)

    def save(self, loaded: Tensors, like: Tensors) -> Tensors:
        """The inverse of `load`, for the checkpoint whose tensors are `like`.

        save_pretrained's names and layouts follow from the model's class, and are not always the checkpoint's.
        """
        if self.converter is None:
            return dict.fromkeys(self.patterns, loaded[self.target])
        reverse = self.converter.reverse_transform()
        if any(isinstance(step, Transpose) and step.check_dims for step in reverse.operations):
            # Checkpoints come either way round, and the reverse would always leave the model's.
            ((name, _),), (step,) = self.patterns.items(), reverse.operations
            tensor = loaded[self.target]
            return {name: tensor if tensor.shape == like[name].shape else tensor.transpose(step.dim0, step.dim1)}
        tensors = ((name, reverse.rename_source_key(name)[1], loaded[name]) for name in sorted(loaded))
        made = self._run(reverse, reverse.rename_source_key(self.target)[0], tensors)
        alike: dict[str, list[torch.Tensor]] = {}
        for name in sorted(made, key=dot_natural_key):
            alike.setdefault(self.converter.rename_source_key(name)[1], []).append(made[name])
        return {name: alike[pattern].pop(0) for name, pattern in self.patterns.items() if alike.get(pattern)}


def match_checkpoint(skeleton: Any, names: Iterable[str]) -> list[Conversion]:
    """How from_pretrained loads a checkpoint's tensors. Those that it ignores are in no conversion."""
    transforms, tensors = conversions_of(skeleton), skeleton.state_dict()
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if transform not in converters]
    # A part of a model may have a pattern that the whole has too, and the whole's comes first.
    by_pattern = {pattern: converter for converter in converters[::-1] for pattern in converter.source_patterns}
    found: dict[str, Conversion] = {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, tensors)
        if target not in tensors and name in tensors:
            target, pattern = name, None
        if target in tensors:
            found.setdefault(target, Conversion(skeleton, target, by_pattern.get(pattern))).patterns[name] = pattern
    return list(found.values())


def conversions_of(skeleton: Any) -> list[Any]:
    """All that from_pretrained may do to the names and shapes of a file's tensors."""
    return list(get_model_conversion_mapping(skeleton))


def renamed(transforms: list[Any], name: str) -> str:
    """The name, after those of `conversions_of` that only rename."""
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    return str(rename_source_key(name, renamings, [])[0])


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[torch.Tensor]:
    """The tensors that from_pretrained loads in fp32 when it is asked for `dtype`."""
    patterns = [name.replace("*", ".*") for name in model._get_dtype_plan(dtype)]
    return {
        tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if any(re.search(pattern, name) for pattern in patterns)
    }


def may_be_missing(model: Any, name: str) -> bool:
    """Whether the model's class computes this tensor where the files lack it."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def initialize_again(model: Any, but: Iterable[torch.Tensor]) -> None:
    """Gives first values to the tensors that were put into a model after it was built."""
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    for tensor in but:
        vars(tensor)["_is_hf_initialized"] = True
    model.initialize_weights()


def as_on_disk(skeleton: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors with the names and shapes that save_pretrained would give them."""
    return dict(revert_weight_conversion(skeleton, tensors))
