"""Under ZeRO-3, a model that is small next to the free memory stays gathered until its weights change."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.zero.gathered import wholes
from dpojob_trainer.zero.patches import lend
from dpojob_trainer.zero.slices import whole_bytes
from dpojob_trainer.zero.weights import rounded_slice

SHARE_OF_FREE_MEMORY = 0.25
# A user who overrides one of these has chosen what stays gathered.
_OWN_CHOICE = {
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_model_persistence_threshold",
    "stage3_param_persistence_threshold",
    "stage3_prefetch_bucket_size",
}


def may_stay_gathered(job: JobConfig) -> bool:
    """Whether the job's settings and history allow the weights to stay gathered."""
    zero = job.spec.zero
    return (
        zero.stage == 3
        and not zero.offload_parameters
        and not _OWN_CHOICE & zero.overrides.get("zero_optimization", {}).keys()
        and not job.history.shortages
    )


def has_room(job: JobConfig, parameters: Iterable[torch.Tensor], device: Device) -> bool:
    """Whether the whole weights fit on every rank. Collective.

    A single rank's shards are the weights themselves, and need no more room.
    """
    size = whole_bytes(parameters) * (dist.get_world_size() > 1)
    free = device.free_bytes(job.resolved.processes_per_replica)
    return not device.on_any_rank(size > max(0, SHARE_OF_FREE_MEMORY * free))[0]


class Resident:
    """Gathered copies of weights, kept until they are forgotten."""

    def __init__(self) -> None:
        self._whole: dict[torch.Tensor, torch.Tensor] = {}

    def lent(self, parameters: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
        """Makes the parameters whole, and gathers only those that it does not hold yet. Collective."""
        wanted = list(parameters)
        self._whole |= wholes({param: rounded_slice(param) for param in wanted if param not in self._whole})
        return lend((param, self._whole[param]) for param in wanted)

    def forget(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self._whole.pop(parameter, None)
