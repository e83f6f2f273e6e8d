"""The model in a judge's `rewardModel.source`: a sequence classifier, or a LoRA adapter that makes one."""

from collections.abc import Collection
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from dpojob_api.schema import Json
from dpojob_api.status.failures import Reason
from dpojob_trainer.model.adapter import load_adapter, load_reward_adapter_config, read_tensors
from dpojob_trainer.model.family import Family
from dpojob_trainer.model.load import load_tokenizer, loading
from dpojob_trainer.model.loader import load_config
from dpojob_trainer.model.lora import PREFIX, add_adapter
from dpojob_trainer.model.source import Source, Sources
from dpojob_trainer.model.streaming import load_streamed
from dpojob_trainer.model.transformers_patches import on_meta
from dpojob_trainer.zero.slices import whole_shape
from dpojob_trainer.zero.weights import Weights

_USE_PYTHON = "For any other, use a python judge."
_LANGUAGE_MODELS = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values()}


def _resize_as_saved(model: Any, shapes: dict[str, torch.Size]) -> None:
    """Tokens may have been added for training, often one for padding. PEFT then saves the whole embedding."""
    embedding = model.get_input_embeddings().weight
    shape = shapes.get(next(name for name, param in model.named_parameters() if param is embedding))
    if shape and shape[0] != whole_shape(embedding)[0]:
        model.resize_token_embeddings(shape[0], mean_resizing=False)


class RewardSource:
    """Loads a reward model. Making one reads and checks its configs, and fetches no weight."""

    def __init__(self, sources: Sources, field: str) -> None:
        self.source = source = Source(sources, field)
        self._adapter_config = adapter = load_reward_adapter_config(source) if source.is_adapter else None
        self._base = source.base(adapter.base_model_name_or_path, adapter.revision) if adapter else source
        self._has_own_tokenizer = (source.folder / "tokenizer_config.json").exists()
        self.config = load_config(self._base)
        if adapter:
            # PEFT would warn that the base, now in a folder here, has another name.
            adapter.base_model_name_or_path = None
            self.config.num_labels = 1
        self._check_config()
        self._family = Family(AutoModelForSequenceClassification, self.config, trusted=source.trusted)

    def _check_config(self) -> None:
        config = self.config
        names: list[str] = getattr(config, "architectures", None) or []
        brings_classifier = "AutoModelForSequenceClassification" in getattr(config, "auto_map", ())
        if not self._adapter_config and set(names) & _LANGUAGE_MODELS:
            problem = f"is a language model ({names[0]}), with no head for a score, and a reward model has one."
        elif config.num_labels != 1:
            problem = f"has {config.num_labels} outputs, and a reward model has one."
        elif config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES and not brings_classifier:
            problem = f"is of type {config.model_type}, and a reward model is a sequence classifier of transformers."
        else:
            return
        raise self._base.error(f"{problem} {_USE_PYTHON}", Reason.BAD_JUDGE)

    def tokenizer(self) -> Any:
        """The model's tokenizer. An adapter's own comes before its base's."""
        return load_tokenizer(self.source if self._has_own_tokenizer else self._base, self.config, generates=False)

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model without its weights."""
        with loading(self.source, "a config"), on_meta():
            model = self._family.from_config(self.config, dtype)
            if self._adapter_config:
                add_adapter(model, self._adapter_config, self._base)
        return model

    def _load_base(self, deepspeed_config: Json, dtype: torch.dtype, brought: Collection[str] = ()) -> Any:
        """`brought` names the tensors that the adapter holds."""
        base, noun = self._base, "a sequence classifier"
        base.fetch_weights()
        return load_streamed(self._family, base, self.config, deepspeed_config, dtype, noun=noun, brought=brought)

    def load(self, tokenizer: Any, deepspeed_config: Json, dtype: torch.dtype) -> Any:
        """The model with its weights.

        An adapter stays beside the weights: merged into 16 bits, part of it would be rounded away.
        """
        if not self._adapter_config:
            return self._load_base(deepspeed_config, dtype)
        self.source.fetch_weights()
        stored = read_tensors(self.source)
        shapes = {name.removeprefix(PREFIX).replace(".base_layer.", "."): stored[name].shape for name in stored}
        model = self._load_base(deepspeed_config, dtype, shapes)
        with loading(self._base, "weights"):
            _resize_as_saved(model, shapes)
        load_adapter(model, self.source, self._adapter_config, self._base, Weights(), stored)
        if self._has_own_tokenizer and tokenizer.pad_token_id is not None:
            # The score is read at the last token that is not padding. Trainers tell the model's config which token
            # that is, and an adapter is saved without the config.
            model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return model
