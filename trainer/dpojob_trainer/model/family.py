"""Builds a model as the class that its config names, so that its modules have the names that PEFT sees there."""

import copy
from functools import cached_property
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
)
from transformers.models.auto import modeling_auto

from dpojob_trainer.model.towers import Place, freeze_towers, leaving_out, places_of_towers
from dpojob_trainer.model.transformers_patches import on_meta

# Some decoder-only models with an audio tower are listed only as sequence to sequence.
_AUTO_CLASSES: dict[Any, dict[str, str]] = {
    AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    AutoModelForMultimodalLM: modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def auto_class_of(config: Any, *, trusted: bool = False) -> Any:
    """The auto class that loads the language model that the config names, or None if there is none."""
    brought = [auto for auto in _AUTO_CLASSES if auto.__name__ in (getattr(config, "auto_map", None) or ())]
    if trusted and brought:
        return AutoModelForCausalLM if AutoModelForCausalLM in brought else brought[0]
    known = {auto: names[config.model_type] for auto, names in _AUTO_CLASSES.items() if config.model_type in names}
    named = [auto for auto, name in known.items() if name in (config.architectures or ())]
    return next(iter([*named, *known, *brought]), None)


def with_its_head(model: Any) -> Any:
    """Some models wrap a whole language model, and do not say that its head is theirs."""
    if model.get_output_embeddings() is None and hasattr(inner := model.get_decoder(), "lm_head"):
        model.get_output_embeddings = inner.get_output_embeddings
    return model


class Family:
    """Stands in for one of transformers' auto classes. What it builds lacks its towers, or has them frozen."""

    def __init__(self, auto_class: Any, config: Any, *, trusted: bool) -> None:
        self._auto_class, self._config, self._trusted = auto_class, config, trusted

    def _build(self, config: Any, **options: Any) -> Any:
        model = self._auto_class.from_config(copy.deepcopy(config), trust_remote_code=self._trusted, **options)
        return with_its_head(model)

    @cached_property
    def whole(self) -> Any:
        """The model with its towers, on the meta device."""
        with on_meta(), leaving_out(()):
            return self._build(self._config)

    @cached_property
    def _left_out(self) -> frozenset[Place]:
        if not self._config.sub_configs:
            return frozenset()
        places = places_of_towers(self.whole)
        try:
            with on_meta(), leaving_out(places):
                self._build(self._config)
        except (AttributeError, StopIteration):
            # The model takes a size or a type from its tower as it is built.
            return frozenset()
        return places

    def keep_towers(self) -> None:
        """From now on, what it builds has its towers, frozen."""
        self._left_out = frozenset()

    def from_config(self, config: Any, dtype: torch.dtype) -> Any:
        """A model with no weights loaded, on the default device. It gets a copy of the config."""
        with leaving_out(self._left_out):
            model = self._build(config, dtype=dtype)
        freeze_towers(model)
        return model
