"""The optimizer, its learning rate, and its state by parameter."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import CPUAdamBuilder
from transformers import get_scheduler

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_trainer.zero.masters import Master
from dpojob_trainer.zero.slices import whole_shape

MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "rmsprop": ("square_avg",)}


def learning_rates(job: JobConfig, steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1. It has no state, so it outlives any one optimizer."""
    training = job.spec.training
    schedule = get_scheduler(
        "constant_with_warmup" if training.schedule == "constant" else training.schedule,
        torch.optim.SGD([torch.zeros(1)]),
        num_warmup_steps=training.warmup_steps or min(math.ceil(steps * (training.warmup_ratio or 0)), steps - 1),
        num_training_steps=steps,
    )
    return lambda step: float(job.resolved.learning_rate * schedule.lr_lambdas[0](step - 1))


def _needs_compiling(job: JobConfig) -> bool:
    return job.on_gpus and job.spec.zero.offload_optimizer and job.spec.training.optimizer == "adamw"


def compile_optimizer(job: JobConfig) -> None:
    """Compiles DeepSpeed's CPU Adam, if the job needs it.

    That takes a minute, which ranks should not spend waiting for each other in a collective.
    """
    if _needs_compiling(job):
        CPUAdamBuilder().load(verbose=False)


@dataclass
class State:
    """One parameter's optimizer state: the steps that it has taken, and this rank's slice of each moment."""

    steps: int
    moments: dict[str, torch.Tensor]


class Optimizer:
    """AdamW or RMSprop, with its state readable and writable by parameter on every stage."""

    def __init__(self, job: JobConfig, param_groups: Sequence[Sequence[torch.Tensor]]) -> None:
        """Each group has parameters that began to train together: ZeRO counts steps for a whole group at once."""
        training = job.spec.training
        groups = [
            {"params": members, "weight_decay": training.weight_decay if matrices else 0.0}
            for params in param_groups
            for matrices in (True, False)
            if (members := [param for param in params if (len(whole_shape(param)) > 1) == matrices])
        ]
        adam = DeepSpeedCPUAdam if _needs_compiling(job) else functools.partial(torch.optim.AdamW, fused=True)
        # In bf16 and fp16, stage 0 takes a step of its own as it starts. At a rate of zero that changes no weight.
        self.inner: Any = (adam if training.optimizer == "adamw" else torch.optim.RMSprop)(groups, lr=0.0)
        self.moments = MOMENTS[training.optimizer]

    def set_rate(self, rate: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = rate

    def _set_steps(self, flat: torch.Tensor, steps: int) -> None:
        count = torch.tensor(float(steps), device=flat.device if self.inner.defaults.get("fused") else "cpu")
        self.inner.state[flat]["step"] = steps if isinstance(self.inner, DeepSpeedCPUAdam) else count

    def clear(self, masters: dict[torch.Tensor, Master]) -> None:
        """Resets the state to that before any step. Its memory is taken now, and not in the first step."""
        for flat in {master.flat for master in masters.values()}:
            state = self.inner.state[flat]
            self._set_steps(flat, 0)
            for name in self.moments:
                state[name] = state[name].zero_() if name in state else torch.zeros_like(flat.data)

    def steps(self, master: Master) -> int:
        return int(self.inner.state[master.flat]["step"])

    def read(self, master: Master) -> State:
        state = self.inner.state[master.flat]
        return State(self.steps(master), {name: master.read(state[name]) for name in self.moments})

    def write(self, master: Master, state: State) -> None:
        self._set_steps(master.flat, state.steps)
        for name in self.moments:
            master.write(self.inner.state[master.flat][name], state.moments[name])
