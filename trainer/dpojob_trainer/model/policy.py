"""The model that trains: its source, with the adapter that it starts from or gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import set_seed

from dpojob_api.schema import Json
from dpojob_api.status.failures import Reason
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.lora import Adapter, Choice, new_adapter
from dpojob_trainer.model.lora_merge import absorb_adapter
from dpojob_trainer.model.nf4 import PackedWeights
from dpojob_trainer.model.nf4_layers import adapting
from dpojob_trainer.model.on_disk import WeightsOnDisk
from dpojob_trainer.model.source_files import SourceFiles
from dpojob_trainer.model.stop_tokens import add_stops, missing_stops
from dpojob_trainer.zero.weights import Weights


@dataclass(frozen=True)
class Policy:
    """The model that trains, and which of its parameters may change."""

    base: Any
    """The transformers model, with any LoRA layers inside it."""
    dtype: torch.dtype
    trainable: dict[str, torch.Tensor]
    """The parameters that the run may change."""
    weights: Weights
    adapter: Adapter | None
    wide: set[torch.Tensor]
    """The parameters that a 16-bit model holds in fp32 on purpose."""


def _check_learns_new_tokens(loader: ModelLoader, model: Any) -> None:
    """Refuses to go on with a saved adapter that would leave the new tokens' rows frozen, and out of its file."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    if loader.adapter and loader.new_tokens and not all(table.weight.requires_grad for table in tables):
        raise loader.adapter.source.error(
            "does not train the embedding and the head, so it cannot learn the tokens that model.chatTemplateFrom "
            "adds. Remove lora, to train all weights.",
            Reason.BAD_SPEC,
        )


def _put_adapter_on(
    loader: ModelLoader, model: Any, weights: Weights, rounding: str, choice: Choice, device: str = "cpu"
) -> Adapter | None:
    """Gives the model the job's adapter, or merges `model.adapter` into it. `device` is where that is read to."""
    lora, adapter = loader.spec.lora, None
    frozen = {param for param in model.parameters() if not param.requires_grad}
    if loader.adapter:
        adapter = loader.adapter.put_on(model, loader.source, weights, device)
    elif lora:
        adapter = new_adapter(model, lora, loader.source, with_tables=loader.trains_tables, choice=choice)
    if adapter and lora is None:
        absorb_adapter(model, weights, rounding)
        adapter.wrapper.unload()
        adapter = None
        for parameter in model.parameters():
            parameter.requires_grad_(parameter not in frozen)
    _check_learns_new_tokens(loader, model)
    return adapter


class _NoWeights(Weights):
    """Those of a model on the meta device."""

    def replace(self, parameter: torch.Tensor, compute: Callable[[Weights], torch.Tensor]) -> None:
        """Does nothing."""

    def untied(self, parameter: torch.Tensor) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty_like(parameter))


def adapt_skeleton(loader: ModelLoader, model: Any) -> Adapter | None:
    """Adapts a model from `ModelLoader.build_meta` as the run will adapt its own, and refuses what the run would."""
    with torch.device("meta"):
        return _put_adapter_on(loader, model, _NoWeights(), "stochastic", "dpojob", "meta")


def _adapt(
    loader: ModelLoader, model: Any, weights: Weights, dtype: torch.dtype, rounding: str, choice: Choice
) -> Policy:
    # LoRA starts from the same weights on any layout.
    set_seed(loader.spec.training.seed)
    adapter = _put_adapter_on(loader, model, weights, rounding, choice)
    add_stops(model.generation_config, missing_stops(model.generation_config, loader.stop_ids))
    trainable = {name: param for name, param in model.named_parameters() if param.requires_grad}
    wide = {param for param in model.parameters() if param.dtype == torch.float32 != dtype}
    for parameter in wide:
        # Below stage 3 DeepSpeed will round them.
        weights.keep(parameter)
    return Policy(model, dtype, trainable, weights, adapter, wide)


def load_policy(
    loader: ModelLoader,
    deepspeed_config: Json,
    dtype: torch.dtype,
    rounding: str = "stochastic",
    choice: Choice = "dpojob",
) -> Policy:
    """Loads the model and adapts it. `rounding` is how `model.adapter` is rounded, where it is merged in."""
    model = loader.load(deepspeed_config, dtype)
    with adapting(model):
        return _adapt(loader, model, PackedWeights(), dtype, rounding, choice)


def open_policy_on_disk(loader: ModelLoader, dtype: torch.dtype, rounding: str, choice: Choice = "dpojob") -> Policy:
    """The same policy, but it cannot compute: its weights are read only as `Policy.weights` is asked for them."""
    model = loader.load(None, dtype)
    weights = WeightsOnDisk(SourceFiles(model, loader.source.folder))
    if loader.quantizer:
        loader.quantizer.round_on_disk(model, dtype, weights)
    loader.resize(model, weights)
    return _adapt(loader, model, weights, dtype, rounding, choice)
