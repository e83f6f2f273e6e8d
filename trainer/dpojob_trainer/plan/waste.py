"""Warnings of settings that would waste a run's time or its hardware. Each names a value that ends it."""

import math

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.quantities import in_units
from dpojob_trainer.plan.advice import Advisor, as_quantity, memory_limit
from dpojob_trainer.plan.estimate import Estimate, Estimator

# Assumed of each pod, to a volume or a bucket. `dpojob check` measures the real speed.
_BYTES_PER_SECOND = 200 * 10**6
_MINUTE = 60


def _slow_checkpoint(job: JobConfig, size: int) -> str | None:
    limit, pods = job.spec.timeouts.shutdown_seconds, job.spec.workers.replicas
    seconds = size / (pods * _BYTES_PER_SECOND)
    if seconds <= limit:
        return None
    # One more minute is for the step that is under way.
    enough = _MINUTE * (math.ceil(seconds / _MINUTE) + 1)
    return (
        f"A checkpoint of {in_units(size)} takes {math.ceil(seconds):,} s if each pod writes "
        f"{_BYTES_PER_SECOND // 10**6} MB/s, and a pod that is told to stop has {limit:,} s. A preemption would lose "
        f"the steps since the last checkpoint. Set timeouts.shutdownSeconds to {enough}."
    )


def _idle_ranks(job: JobConfig, ranks: int) -> str | None:
    batch, sharing = job.spec.training.global_batch_size, job.spec.training.ranks_for_a_row
    if (idle := ranks - batch * sharing) <= 0:
        return None
    return (
        f"A batch of {batch:,} leaves {idle:,} of the {ranks:,} ranks with nothing to train on in each step. "
        f"Set training.globalBatchSize to {ranks // sharing} or more, or use fewer ranks."
    )


def _small_memory_limit(job: JobConfig, advisor: Advisor, estimate: Estimate) -> str | None:
    limit = memory_limit(job)
    if limit is None or limit >= (need := advisor.pod_need(estimate)):
        return None
    return (
        f"A pod needs about {in_units(need)} of memory with its processes, and would be killed at its limit of "
        f"{in_units(limit)}. Set workers.resources.limits.memory to {as_quantity(need)} or more."
    )


def warnings(job: JobConfig, estimator: Estimator, advisor: Advisor, estimate: Estimate) -> list[str]:
    found = (
        _slow_checkpoint(job, estimator.checkpoint_bytes()),
        _idle_ranks(job, estimate.parallel.ranks),
        _small_memory_limit(job, advisor, estimate),
    )
    return [warning for warning in found if warning]
