"""Chooses microBatchTokens and gradientCheckpointing as an attempt starts, and warns of a job that will not fit."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.lifecycle.restart import has_run_short, unmeasured_shortages
from dpojob_api.reports.plan import as_in_yaml
from dpojob_api.spec.quantities import in_units
from dpojob_api.spec.resolved import resolve
from dpojob_api.status.failures import JobError
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.trees import of_the_largest_trees
from dpojob_trainer.distributed.context import Budget
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.model.source import Sources
from dpojob_trainer.objectives.choice import choose_objective
from dpojob_trainer.plan.advice import Advisor, as_quantity, memory_limit
from dpojob_trainer.plan.estimate import Estimate, Estimator, ParallelConfig
from dpojob_trainer.plan.long_pairs import changes, on_more_ranks, with_other_settings
from dpojob_trainer.plan.skeleton import Configs
from dpojob_trainer.reporting.progress import Progress

# Where the job sets no microBatchTokens and memory cannot be estimated.
_MOST_WITHOUT_AN_ESTIMATE = 4096


def first_parallel_config(job: JobConfig, estimator: Estimator, ranks: int, memory: int | None) -> ParallelConfig:
    """The settings that the search starts from.

    After a shortage the estimate has proved too low, so activations are recomputed.
    """
    training = job.spec.training
    offloads = bool(training.offload_activations)
    recomputes = offloads or training.gradient_checkpointing
    if recomputes is None:
        recomputes = estimator.can_recompute and has_run_short(job.history, job.spec)
    is_given = training.micro_batch_tokens is not None
    most = (job.resolved if is_given else resolve(job.spec)).micro_batch_tokens
    return ParallelConfig(
        job.spec.zero, ranks, most, memory, recomputes, offloads=offloads, sp_size=training.ranks_for_a_row
    )


def after_shortages(job: JobConfig, chosen: int) -> int:
    """Lowers the chosen microBatchTokens after attempts that ran out of memory.

    Every attempt makes the same choice. Where the size of the failed pass is unknown, the operator's halved limit may
    still be above that choice, so the choice itself is halved.
    """
    limit = job.resolved.micro_batch_tokens
    # A low limit alone proves no shortage: the first release's operator stored a lower default.
    is_halved = limit < resolve(job.spec).micro_batch_tokens and has_run_short(job.history, job.spec)
    if job.spec.training.micro_batch_tokens is not None or not is_halved:
        return chosen
    return max(1, min(limit, chosen >> unmeasured_shortages(job.history)))


def longest_pairs(job: JobConfig, data: Dataset[Any]) -> Sequence[Example]:
    """A step's worth of the longest examples. Online, they are the longest prompts with completions of full length."""
    count, online = job.spec.training.global_batch_size, job.spec.online
    if online is None:
        examples = choose_objective(job.spec, data.summary).in_backward_passes(data.train)
        budget = job.resolved.micro_batch_tokens * job.spec.training.ranks_for_a_row
        return of_the_largest_trees(examples, count, budget)
    prompts, answer = heapq.nlargest(count, data.train, key=lambda prompt: len(prompt.ids)), [0] * online.max_new_tokens
    return [Example(prompt.ids, (answer, answer)) for prompt in prompts]


def _changes(advisor: Advisor, before: ParallelConfig, estimate: Estimate) -> list[str]:
    return [f"{field} to {as_in_yaml(value)}" for field, value in changes(advisor, before, estimate).items()]


def _remedy(job: JobConfig, advisor: Advisor, parallel: ParallelConfig, device: Device) -> str:
    """The least change that makes the job fit on the device."""
    if advisor.is_given and (smaller := advisor.largest_that_fits(advisor.least(parallel).parallel)):
        return f"Lower training.microBatchTokens to {smaller.parallel.budget}, or leave it out."
    if advisor.forbids_recomputing and advisor.fits_on_device(advisor.least(replace(parallel, recomputes=True))):
        return "Set training.gradientCheckpointing to true."
    if lightest := with_other_settings(advisor, parallel) or advisor.lightest(parallel):
        return f"Set {' and '.join(_changes(advisor, parallel, lightest))}."
    memory = advisor.least_memory(parallel)
    if not device.is_gpu:
        pod = as_quantity(memory * job.resolved.processes_per_replica)
        return f"Give each pod {pod} of memory: on a cluster, in workers.resources. dpojob plan shows the choices."
    ranks = advisor.fewest_ranks(parallel)
    more = f"{ranks} of these GPUs, or " if ranks else ""
    if not ranks and (shared := on_more_ranks(advisor, parallel)):
        settings = " and ".join(_changes(advisor, parallel, shared))
        more = f"{shared.parallel.ranks} of these GPUs and set {settings}, or use "
    return f"Use {more}GPUs of {as_quantity(memory)} or more. dpojob plan shows the choices."


def _choose(
    job: JobConfig, estimator: Estimator, parallel: ParallelConfig, device: Device, progress: Progress
) -> ParallelConfig:
    """The settings that fit, or come nearest. Warns if the job is unlikely to fit even then."""
    advisor = Advisor(job, estimator)
    if advisor.surely_fits(parallel):
        return parallel
    estimate = advisor.best(parallel)
    need = f"about {in_units(estimate.peak)} for tensors on each rank, which has {in_units(parallel.usable(device))}"
    if advisor.fits(estimate):
        progress.say(f"The job needs {need} for them")
    if not advisor.fits_on_device(estimate):
        remedy = _remedy(job, advisor, parallel, device)
        if quantized := advisor.in_nf4(parallel):
            settings = " and ".join(["model.quantization to nf4", *_changes(advisor, parallel, quantized[1])])
            remedy += f" A new run would also fit as QLoRA: set {settings}."
        progress.warn(f"The job is unlikely to fit: it needs {need} for them. {remedy}")
    if not advisor.fits_on_host(estimate):
        pod, limit = in_units(advisor.host_need(estimate)), in_units(memory_limit(job) or 0)
        progress.warn(
            f"The job is unlikely to fit: a pod needs about {pod} of host memory, and its limit is {limit}. "
            f"Set workers.resources.limits.memory to {as_quantity(advisor.pod_need(estimate))} or more."
        )
    return estimate.parallel


def choose_budget(job: JobConfig, sources: Sources, data: Dataset[Any], device: Device, progress: Progress) -> Budget:
    """Chooses on rank 0, for all ranks. The choice follows from total memory, so a restart makes the same one."""
    coordinator, configs, training = sources.coordinator, Configs(sources), job.spec.training
    totals = coordinator.gather(device.total_bytes(job.resolved.processes_per_replica))
    is_given, is_unset = training.micro_batch_tokens is not None, training.gradient_checkpointing is None
    ran_short = has_run_short(job.history, job.spec)

    def choose() -> tuple[int, bool, int]:
        try:
            estimator = Estimator(job, configs, device, longest_pairs(job, data), longest_sequence=data.longest)
            parallel = _choose(
                job, estimator, first_parallel_config(job, estimator, coordinator.size, min(totals)), device, progress
            )
            return parallel.budget, parallel.recomputes, parallel.kept_layers
        except Exception as error:  # If the model or the spec is wrong, loading it says so better.
            if not isinstance(error, JobError):
                progress.say(f"Memory cannot be estimated for this model ({type(error).__name__}: {str(error)[:200]})")
            cautious = (
                job.resolved.gradient_checkpointing or (is_unset and ran_short) or bool(training.offload_activations)
            )
            default = min(resolve(job.spec).micro_batch_tokens, _MOST_WITHOUT_AN_ESTIMATE)
            return job.resolved.micro_batch_tokens if is_given else default, cautious, 0

    chosen, recomputes, kept_layers = coordinator.run_on_leader(choose)
    budget = after_shortages(job, chosen)
    progress.budgeted(budget, recomputes=recomputes, after_shortage=ran_short)
    return Budget(budget, recomputes, data.longest, kept_layers)
