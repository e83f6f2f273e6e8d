"""The model that trains: its source, with the adapter that it starts from or gets."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from transformers import set_seed

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_api.status.failures import Reason
from dpojob_trainer.model.adapter import check_all_linear, load_adapter, load_adapter_config
from dpojob_trainer.model.load import load_config, load_model, load_tokenizer
from dpojob_trainer.model.lora import Adapter, new_adapter
from dpojob_trainer.model.lora_merge import absorb_adapter
from dpojob_trainer.model.on_disk import SourceFiles, WeightsOnDisk
from dpojob_trainer.model.source import Source, Sources
from dpojob_trainer.zero.weights import Weights

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policy:
    base: Any
    """The transformers model, with any LoRA layers inside it."""
    dtype: torch.dtype
    trainable: dict[str, torch.Tensor]
    """The parameters that the run may change."""
    weights: Weights
    adapter: Adapter | None
    wide: set[torch.Tensor]
    """The parameters that a 16-bit model holds in fp32 on purpose."""


class ModelLoader:
    """All that can be read and checked of the starting model before any weight is fetched."""

    def __init__(self, job: JobConfig, sources: Sources) -> None:
        self._spec = spec = job.spec
        self.source = Source(sources, "model.source")
        self.config = load_config(self.source)
        if spec.loss.router_aux_weight and not hasattr(self.config.get_text_config(), "output_router_logits"):
            raise self.source.error("has no router, so loss.routerAuxWeight would do nothing.", Reason.BAD_SPEC)
        self._adapter = Source(sources, "model.adapter") if spec.model.adapter else None
        self._adapter_config = self._adapter and load_adapter_config(self._adapter, spec.lora)
        # A base model often has no chat template, and the adapter's folder holds the one that it learned.
        own = self._adapter if self._adapter and (self._adapter.folder / "tokenizer_config.json").exists() else None
        self.tokenizer = load_tokenizer(own or self.source, self.config)
        if spec.model.chat_template:
            self.tokenizer.chat_template = spec.model.chat_template

    def load(self, deepspeed_config: Json, dtype: torch.dtype, rounding: str = "stochastic") -> Policy:
        """`rounding` is that of an adapter that is merged into the model."""
        return self._adapt(load_model(self.source, self.config, deepspeed_config, dtype), Weights(), dtype, rounding)

    def open_on_disk(self, dtype: torch.dtype, rounding: str) -> Policy:
        """The same policy, but it cannot compute: its weights are read only as `Policy.weights` is asked for them."""
        model = load_model(self.source, self.config, None, dtype)
        return self._adapt(model, WeightsOnDisk(SourceFiles(model, self.source.folder)), dtype, rounding)

    def _adapt(self, model: Any, weights: Weights, dtype: torch.dtype, rounding: str) -> Policy:
        if model.config.model_type != self.config.model_type:
            _log.warning("Only the language model of %s is trained and exported.", self.source.name)
        frozen = {it for it in model.parameters() if not it.requires_grad}
        # LoRA starts from the same weights on any layout.
        set_seed(self._spec.training.seed)
        if self._adapter is None:
            adapter = new_adapter(model, self._spec.lora, self.source) if self._spec.lora else None
        else:
            adapter = load_adapter(model, self._adapter, self._adapter_config, self.source, weights)
            check_all_linear(model, self._adapter, self._spec.lora)
        if adapter and self._spec.lora is None:
            absorb_adapter(model, weights, rounding)
            model, adapter = adapter.wrapper.unload(), None
            for parameter in model.parameters():
                parameter.requires_grad_(parameter not in frozen)
        trainable = {name: it for name, it in model.named_parameters() if it.requires_grad}
        wide = {it for it in model.parameters() if it.dtype == torch.float32 != dtype}
        for parameter in wide:
            # Below stage 3 DeepSpeed will round them.
            weights.keep(parameter)
        return Policy(model, dtype, trainable, weights, adapter, wide)
