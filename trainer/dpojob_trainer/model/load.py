"""Loads the config, the tokenizer and the model. Under ZeRO-3 the weights are sharded as they load."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from transformers.integrations import HfDeepSpeedConfig
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
from dpojob_api.spec import Model
from dpojob_trainer.diagnosis import diagnose
from dpojob_trainer.model.lora import add_lora
from dpojob_trainer.model.source import hub_id

_log = logging.getLogger(__name__)


def base_of(model: Any) -> Any:
    """The transformers model, with or without PEFT's wrapper around it."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _bad_model(model: Model, problem: str) -> JobError:
    return JobError(Reason.BAD_MODEL, f"model.source: {model.source} {problem}")


@contextmanager
def _loading(model: Model, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if diagnose(error).reason != Reason.CRASHED:
            raise
        if "trust_remote_code" in str(error):
            raise _bad_model(model, "brings its own code. To run it, set model.trustRemoteCode: true.") from error
        raise _bad_model(model, f"has {what} that cannot be loaded: {' '.join(str(error).split())[:600]}") from error


def load_config(folder: Path, model: Model) -> Any:
    with _loading(model, "a config"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise _bad_model(model, "is quantized, and ZeRO cannot shard or merge such weights. Use the original model.")
    return config


def load_tokenizer(folder: Path, model: Model) -> Any:
    with _loading(model, "a tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    # With no tokenizer files, transformers makes an empty tokenizer of the model's class.
    if tokenizer.eos_token is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise _bad_model(model, "has no tokenizer with a vocabulary and an end-of-sequence token.")
    if model.chat_template:
        tokenizer.chat_template = model.chat_template
    return tokenizer


def check_positions(config: Any, longest: int) -> None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if limit and longest > limit:
        message = f"The longest pair has {longest} tokens, and the model has {limit} positions."
        # Rotary positions go on past the limit; a learned table does not.
        if not getattr(text, "rope_parameters", None):
            raise JobError(Reason.BAD_SPEC, f"{message} Set data.maxLength to {limit} or less.")
        _log.warning(message)


def _turn_dropout_off(model: Any) -> None:
    disable_dropout_in_model(model)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def _mend_generation_config(model: Any) -> None:
    """transformers loads a generation config that contradicts itself, then refuses to save it at the end of the run."""
    config = model.generation_config
    try:
        config.validate(strict=True)
    except ValueError as error:
        flags = [name for name in config.to_diff_dict() if f"- `{name}`" in str(error)]
        for name in flags:
            setattr(config, name, None)
        _log.warning("The export leaves out generation settings that had no effect: %s", ", ".join(flags))
        config.validate(strict=True)


def load_model(job: Handoff, folder: Path, config: Any, deepspeed_config: Json, dtype: torch.dtype) -> Any:
    spec = job.spec
    # transformers and TRL look for this object, through a weak reference, to learn that ZeRO-3 is on.
    sharding = HfDeepSpeedConfig(deepspeed_config)
    with _loading(spec.model, "weights"):
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=spec.model.trust_remote_code,
            output_loading_info=True,
            # By default, transformers may fetch GPU kernels from the Hub, and swap them between training and scoring.
            use_kernels=False,
        )
        _mend_generation_config(model)
    if missing := sorted(report["missing_keys"]):
        raise _bad_model(spec.model, f"lacks {len(missing)} weights of a causal language model, such as {missing[0]}.")
    model._dpojob_sharding = sharding
    _turn_dropout_off(model)
    add_fused_lm_head(model)
    # LoRA starts from the same weights on any layout, and its dropout differs between ranks.
    set_seed(spec.training.seed)
    if job.resolved.lora:
        origin = hub_id(job) or (spec.model.source if job.owner else str(folder.resolve()))
        model = add_lora(model, job.resolved.lora, origin, spec.model.revision)
    set_seed((spec.training.seed + dist.get_rank()) % 2**32)
    return model
