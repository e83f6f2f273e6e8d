"""`spec.zero`, and the DeepSpeed configuration that follows from it."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, WithJsonSchema

from dpojob_api.schema import Json, Rule, Section
from dpojob_api.spec.reserved import refuse_reserved, schema_without

_BATCH = "is set by training.globalBatchSize and training.microBatchTokens"
_PRECISION = "is set by training.precision"

# DeepSpeed keys that overrides cannot hold, each with its JSON type and the reason. A dictionary nests more.
_RESERVED: Json = {
    "train_batch_size": ("integer", _BATCH),
    "train_micro_batch_size_per_gpu": ("integer", _BATCH),
    "gradient_accumulation_steps": ("integer", _BATCH),
    "managed_gradient_accumulation": ("boolean", _BATCH),
    "gradient_allreduce_op": ("string", "is fixed, because the loss is a mean over the pairs of a step"),
    "gradient_clipping": ("number", "is set by training.maxGradNorm"),
    "optimizer": ("object", "is set by training.optimizer"),
    "scheduler": ("object", "is set by training.schedule"),
    "bf16": ("object", _PRECISION),
    "bfloat16": ("object", _PRECISION),
    "fp16": ("object", _PRECISION),
    "torch_autocast": ("object", _PRECISION),
    "activation_checkpointing": ("object", "is set by training.gradientCheckpointing"),
    "zero_optimization": {
        "stage": ("integer", "is set by zero.stage"),
        "offload_optimizer": {"device": ("string", "is set by zero.offloadOptimizer")},
        "offload_param": {"device": ("string", "is set by zero.offloadParameters")},
    },
}


Overrides = Annotated[
    Json, AfterValidator(lambda given: refuse_reserved(given, _RESERVED)), WithJsonSchema(schema_without(_RESERVED))
]


class Zero(Section):
    """The ZeRO stage and offloading."""

    stage: int = Field(default=3, ge=0, le=3)
    """The ZeRO stage, which says what is sharded over the ranks: 0 nothing, 1 the optimizer's state, 2 the gradients
    too, and 3 the weights too."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in CPU memory, to save GPU memory. Needs stage 1 or above."""
    offload_parameters: bool = False
    """Keep the weights in CPU memory, to save GPU memory. Needs stage 3."""
    overrides: Overrides = Field(default={})
    """DeepSpeed settings, as in its JSON configuration, to merge over those that dpojob generates. The keys for batch
    size, gradient accumulation, averaging and clipping, the optimizer, the scheduler, precision, activation
    checkpointing, the ZeRO stage and the offload devices are refused, because dpojob sets them."""

    # The API server also checks the default, {}, before it has filled in any field.
    rules = (
        Rule(
            "offloadOptimizer",
            "needs stage 1 or above",
            "!has(self.offloadOptimizer) || !self.offloadOptimizer || self.stage >= 1",
            lambda zero: not zero.offload_optimizer or zero.stage >= 1,
        ),
        Rule(
            "offloadParameters",
            "needs stage 3",
            "!has(self.offloadParameters) || !self.offloadParameters || self.stage == 3",
            lambda zero: not zero.offload_parameters or zero.stage == 3,
        ),
    )


def deepspeed_config(zero: Zero, *, max_grad_norm: float, on_gpus: bool) -> Json:
    """DeepSpeed's configuration, without the precision, which the trainer adds once it has seen the device."""
    sharding: Json = {"stage": zero.stage, "overlap_comm": on_gpus and zero.stage >= 2}
    if zero.stage == 3:
        # The search for weights worth keeping gathered is quadratic in the modules within this distance, and it is
        # run again after each evaluation. With LoRA it takes longer than the gathers that it saves.
        sharding["stage3_max_reuse_distance"] = 0
    if zero.offload_optimizer:
        sharding["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpus}
    if zero.offload_parameters:
        sharding["offload_param"] = {"device": "cpu", "pin_memory": on_gpus}
    if not on_gpus:
        # The default buckets take gigabytes a rank, and on CPUs they buy nothing.
        sharding |= {"reduce_bucket_size": 20_000_000, "allgather_bucket_size": 20_000_000}
    config = {
        # The trainer decides where a step ends, because the number of micro-batches varies.
        "managed_gradient_accumulation": False,
        "gradient_accumulation_steps": 1,
        "train_micro_batch_size_per_gpu": 1,
        # Without this key DeepSpeed clips at 1.0.
        "gradient_clipping": max_grad_norm,
        "zero_force_ds_cpu_optimizer": on_gpus,
        "zero_optimization": sharding,
    }
    merged: Json = _merge(config, zero.overrides)
    return merged


def _merge(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: _merge(base.get(key), value) for key, value in override.items()}
    return override
