"""What the parts of an attempt share on one rank."""

from dataclasses import dataclass

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.reporting.progress import Progress


@dataclass(frozen=True)
class Budget:
    """The memory settings of this attempt. Those in `job.resolved` are only where the choice starts."""

    micro_batch_tokens: int
    gradient_checkpointing: bool
    longest: int
    """The most tokens in a prompt of the data and its answer."""
    kept_layers: int = 0
    """With gradient checkpointing, how many layers keep their activations all the same."""


@dataclass(frozen=True)
class RankContext:
    """The job, and what this rank runs it with.

    Only what `training/` builds takes it. Code that also serves `dpojob export`, `validate` or `plan` takes values,
    because those commands have no device. So do kernels, objectives and `zero/`.
    """

    job: JobConfig
    coordinator: Coordinator
    device: Device
    progress: Progress
    deepspeed_config: Json
    """Completed for the device."""
    budget: Budget
    dims: ParallelDims
