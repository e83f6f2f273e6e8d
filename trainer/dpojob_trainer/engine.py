"""The DeepSpeed engine, with its optimizer and learning-rate schedule."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils import get_z3_leaf_modules
from transformers import get_scheduler

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
from dpojob_api.spec import Spec
from dpojob_trainer.deepspeed_patches import leaf_gradients_unseen, unread_keys
from dpojob_trainer.device import Device
from dpojob_trainer.diagnosis import diagnose
from dpojob_trainer.model.load import base_of
from dpojob_trainer.sharded.gather import whole_shape


@contextmanager
def _blaming_overrides(spec: Spec) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not spec.zero.overrides or diagnose(error).reason != Reason.CRASHED:
            raise
        message = f"DeepSpeed cannot start with these zero.overrides: {' '.join(str(error).split())}"
        raise JobError(Reason.BAD_SPEC, message) from error


def complete_config(config: Json, spec: Spec, device: Device) -> Json:
    """Adds the precision to the job's DeepSpeed configuration, and has DeepSpeed check the result."""
    if device.precision == "bf16":
        # Left alone, DeepSpeed sums a step's gradients in bf16. Under stage 3 a wider sum costs only a shard.
        wide = {"data_types": {"grad_accum_dtype": "fp32"}} if spec.zero.stage == 3 else {}
        config = wide | config | {"bf16": {"enabled": True}}
    elif spec.zero.stage == 0:
        # Here DeepSpeed would clip and throw the norm away, so the engine below does it.
        config = config | {"gradient_clipping": 0.0}
    with _blaming_overrides(spec):
        unknown = unread_keys(config) & set(spec.zero.overrides)
    if unknown:
        names = ", ".join(sorted(unknown))
        raise JobError(Reason.BAD_SPEC, f"zero.overrides has keys that DeepSpeed would ignore: {names}. Remove them.")
    return config


def _optimizer(job: Handoff, parameters: list[torch.nn.Parameter], device: Device) -> Any:
    groups = [
        {"params": members, "weight_decay": job.spec.training.weight_decay if matrices else 0.0}
        for matrices in (True, False)
        if (members := [it for it in parameters if (len(whole_shape(it)) > 1) == matrices])
    ]
    kind = DeepSpeedCPUAdam if device.is_gpu and job.spec.zero.offload_optimizer else torch.optim.AdamW
    return kind(groups, lr=job.resolved.learning_rate)


class Engine:
    def __init__(self, job: Handoff, model: Any, config: Json, device: Device, steps: int) -> None:
        training = job.spec.training
        self.model = model
        self.device = device
        self._stage = job.spec.zero.stage
        self._trained = [it for it in model.parameters() if it.requires_grad]
        optimizer = _optimizer(job, self._trained, device)
        self._schedule = get_scheduler(
            "constant_with_warmup" if training.schedule == "constant" else training.schedule,
            optimizer,
            num_warmup_steps=training.warmup_steps or math.ceil(steps * (training.warmup_ratio or 0)),
            num_training_steps=steps,
        )
        with _blaming_overrides(job.spec):
            self._deepspeed, *_ = deepspeed.initialize(
                model=model, optimizer=optimizer, lr_scheduler=self._schedule, config=config
            )
        if get_z3_leaf_modules(model):
            # Unless its input needs a gradient, an expert block's are collected before they are computed.
            base_of(model).enable_input_require_grads()
        self._forward = self._deepspeed
        self._norm: torch.Tensor | None = None
        if self._deepspeed.optimizer is optimizer:
            optimizer.register_step_pre_hook(lambda *_: self._clip(training.max_grad_norm or math.inf))
        self.train()

    def _clip(self, limit: float) -> None:
        self._norm = torch.nn.utils.clip_grad_norm_(self._trained, limit)

    def describe(self) -> str:
        trained, total = (sum(whole_shape(it).numel() for it in ps) for ps in (self._trained, self.model.parameters()))
        return f"Training {trained:,} of {total:,} weights under ZeRO-{self._stage}"

    def recompute_activations(self) -> None:
        base = base_of(self.model)
        if not base.supports_gradient_checkpointing:
            message = f"{type(base).__name__} cannot recompute activations. Set training.gradientCheckpointing: false."
            raise JobError(Reason.BAD_SPEC, message)
        base.activation_checkpointing_enable()

    def __call__(self, **inputs: Any) -> Any:
        return self._forward(**inputs)

    def train(self, on: bool = True) -> None:
        self._deepspeed.train(on)

    def backward(self, loss: torch.Tensor) -> None:
        """Adds this rank's share of the step's loss. DeepSpeed averages over ranks, and the step needs the sum."""
        self._deepspeed.backward(loss * dist.get_world_size(), scale_wrt_gas=False)

    def step(self) -> tuple[float, float]:
        """Updates the weights. Returns the gradient's norm before clipping, and the learning rate that was used."""
        rate = self._schedule.get_last_lr()[0]
        self._deepspeed.step()
        norm = float(self._deepspeed.get_global_grad_norm() if self._norm is None else self._norm)
        # DeepSpeed reports a norm that is not finite as -1.
        return norm if norm >= 0 else math.nan, rate

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """For a pass that is no part of a step: DeepSpeed gathers the weights, and does not see the gradients."""
        self._forward = self.model
        try:
            with leaf_gradients_unseen(self.model):
                yield
        finally:
            self._forward = self._deepspeed
            self.release()

    def release(self) -> None:
        """Lets go of the weights that ZeRO-3 has gathered, or is gathering, for a pass that will not come."""
        self._deepspeed.empty_partition_cache()
