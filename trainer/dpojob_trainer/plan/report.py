"""Builds the report of `dpojob plan`. Sizes are in bytes."""

from dataclasses import asdict, replace

import torch

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.reports.plan import Choice, MemoryParts, PlanReport
from dpojob_api.spec.spec import Spec
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.device import Device, precision_of
from dpojob_trainer.model.source import Sources
from dpojob_trainer.plan.advice import Advisor, memory_limit, name_of
from dpojob_trainer.plan.budget import first_parallel_config
from dpojob_trainer.plan.estimate import Estimate, Estimator, memory_for
from dpojob_trainer.plan.memory import Memory
from dpojob_trainer.plan.skeleton import Configs
from dpojob_trainer.plan.waste import warnings
from dpojob_trainer.runtime.ranks import Alone

# More pairs than this in a step fill any micro-batch on any number of ranks.
_MOST_PAIRS = 2**16


def _longest_pairs(spec: Spec, positions: int | None) -> tuple[Example, Example]:
    """The two extremes that maxLength allows: the one with the longest answers, and the one with the longest prompt."""
    length = min(spec.data.max_length, positions or spec.data.max_length)

    def with_answers(answer: int) -> Example:
        prompt = max(1, min(length - answer, spec.data.max_prompt_length or length))
        return Example(range(prompt), (range(answer), range(answer)))

    return with_answers(spec.online.max_new_tokens if spec.online else max(1, length - 1)), with_answers(1)


def hardware(job: JobConfig, gpu_memory: int | None) -> tuple[Device, int | None, str | None]:
    """The device, a rank's memory, and where that figure is from."""
    here = job.resolved.processes_per_replica
    if not job.on_gpus:
        device = Device(torch.device("cpu"), precision_of(job, has_bf16_gpu=False))
        if limit := memory_limit(job):
            return device, limit // here, "workers.resources.limits.memory"
        return device, device.total_bytes(here), "this machine"
    if gpu_memory or not torch.cuda.is_available():
        device = Device(torch.device("cuda"), precision_of(job, has_bf16_gpu=True))
        return device, gpu_memory, "--gpu-memory" if gpu_memory else None
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    device = Device(torch.device("cuda", 0), precision_of(job, has_bf16_gpu=has_bf16))
    return device, device.total_bytes(here), f"this machine's {torch.cuda.get_device_name(0)}"


def _parts(memory: Memory) -> MemoryParts:
    return {name: round(size) for name, size in asdict(memory).items()} | {"total": memory.total}


def _summary(advisor: Advisor, estimate: Estimate, device: Device) -> Choice:
    parallel, known = estimate.parallel, estimate.parallel.memory is not None
    return {
        "name": name_of(parallel.zero),
        "zero": {
            "stage": parallel.zero.stage,
            "offloadOptimizer": parallel.zero.offload_optimizer,
            "offloadParameters": parallel.zero.offload_parameters,
        },
        "microBatchTokens": parallel.budget,
        "gradientCheckpointing": parallel.recomputes,
        "peak": estimate.peak,
        "host": estimate.host.total,
        "leastMemory": memory_for(advisor.least(parallel).peak, device),
        "fits": advisor.fits(estimate) if known else None,
        "fitsOnHost": advisor.fits_on_host(estimate),
        "fewestRanks": advisor.fewest_ranks(parallel) if known and device.is_gpu else None,
    }


def report(job: JobConfig, gpu_memory: int | None) -> PlanReport:
    """Estimates the job with its own ZeRO settings, and with each of the other choices."""
    spec, (device, memory, origin) = job.spec, hardware(job, gpu_memory)
    configs = Configs(Sources(job, Alone(), {}, only_configs=True))
    pair, all_prompt = _longest_pairs(spec, configs.most_positions())
    count = min(spec.training.global_batch_size, _MOST_PAIRS)
    estimator = Estimator(job, configs, device, [pair] * count, all_prompt)
    advisor, ranks = Advisor(job, estimator), spec.workers.replicas * job.resolved.processes_per_replica
    parallel = first_parallel_config(job, estimator, ranks, memory)
    run = advisor.least if memory is None else advisor.best
    own = run(parallel)
    choices = [_summary(advisor, run(choice), device) for choice in advisor.choices(parallel)]
    smaller = None
    if memory and not advisor.fits_on_device(own):
        smaller = advisor.largest_that_fits(replace(parallel, recomputes=own.parallel.recomputes))
    checkpoint, export = estimator.checkpoint_bytes(), estimator.export_bytes()
    return {
        "model": {"weights": sum(estimator.counts.sizes), "trained": sum(estimator.counts.trained)},
        "precision": device.precision,
        # The trainer's choice depends on the memory.
        "gradientCheckpointing": None if memory is None and advisor.may_recompute else own.parallel.recomputes,
        "ranks": ranks,
        "ranksInPod": job.resolved.processes_per_replica,
        "device": {
            "isGpu": device.is_gpu,
            "memory": memory,
            "usable": memory and parallel.usable(device),
            "from": origin,
        },
        "hostLimit": memory_limit(job),
        "longestPair": pair.tokens,
        "job": {
            **_summary(advisor, own, device),
            "tokens": own.tokens,
            "smallerBudget": smaller.parallel.budget if smaller else None,
            "moments": {name: _parts(held) for name, held in own.moments.items()},
            "onHost": _parts(own.host),
        },
        "choices": choices,
        "lightest": next((choice["name"] for choice in choices if choice["fits"]), None),
        # A new checkpoint is written before an old one goes.
        "disk": {
            "checkpoint": checkpoint,
            "export": export,
            "most": spec.checkpoint.keep * checkpoint + max(checkpoint, export),
        },
        "isRough": estimator.is_rough,
        "warnings": warnings(job, estimator, advisor, own),
    }
