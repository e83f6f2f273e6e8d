"""Puts a LoRA adapter on the model."""

from typing import Any

from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from dpojob_api.failures import JobError, Reason
from dpojob_api.spec import Lora


def _check_targets(model: Any, targets: list[str]) -> None:
    """PEFT is content if any one name matches."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for target in targets:
        matches = [it for name, it in model.named_modules() if f".{name}".endswith(f".{target}")]
        if not matches:
            known = {name.rpartition(".")[2] for name, it in model.named_modules() if hasattr(it, "weight")}
            message = f"lora.targetModules: the model has no {target}. It has: {', '.join(sorted(known))}."
            raise JobError(Reason.BAD_SPEC, message)
        if embedding.weight is head.weight and any(it is embedding or it is head for it in matches):
            message = f"lora.targetModules: {target} holds the tied embedding, which cannot take an adapter. Remove it."
            raise JobError(Reason.BAD_SPEC, message)


def add_lora(model: Any, lora: Lora, origin: str, revision: str | None) -> Any:
    """`origin` and `revision` name the base model in the saved adapter."""
    everything = lora.target_modules == ["all-linear"]
    if not everything:
        _check_targets(model, lora.target_modules)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear" if everything else lora.target_modules,
        fan_in_fan_out=any(isinstance(it, Conv1D) for it in model.modules()),
    )
    try:
        # DeepSpeed keeps its own fp32 copy of what trains, and needs one type for all weights.
        adapted = get_peft_model(model, config, autocast_adapter_dtype=False, revision=revision)
    except ValueError as error:
        raise JobError(Reason.BAD_SPEC, f"lora.targetModules: {' '.join(str(error).split())[-600:]}") from error
    adapted.peft_config["default"].base_model_name_or_path = origin
    return adapted
