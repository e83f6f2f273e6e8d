"""Builds the report of `dpojob plan`. Sizes are in bytes."""

from dataclasses import asdict, replace

import torch

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.reports.plan import Choice, LongestFitting, MemoryParts, OtherSettings, PlanReport
from dpojob_trainer.distributed.device import Device, precision_of
from dpojob_trainer.model.source import Sources
from dpojob_trainer.plan.advice import Advisor, memory_limit, name_of
from dpojob_trainer.plan.budget import first_parallel_config
from dpojob_trainer.plan.estimate import Estimate, Estimator, ParallelConfig, memory_for
from dpojob_trainer.plan.lengths import Lengths, allowed, asked_for, of_the_data
from dpojob_trainer.plan.long_pairs import changes, longest_pair, on_more_ranks, with_other_settings
from dpojob_trainer.plan.memory import Memory
from dpojob_trainer.plan.shapes import pair_tokens, sequence_length
from dpojob_trainer.plan.skeleton import Configs
from dpojob_trainer.plan.waste import warnings
from dpojob_trainer.runtime.ranks import Alone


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
    leanest = replace(parallel, kept_layers=0)
    return {
        "name": name_of(parallel.zero),
        "zero": {
            "stage": parallel.zero.stage,
            "offloadOptimizer": parallel.zero.offload_optimizer,
            "offloadParameters": parallel.zero.offload_parameters,
        },
        "microBatchTokens": parallel.budget,
        "gradientCheckpointing": parallel.recomputes,
        "keptLayers": parallel.kept_layers,
        "peak": estimate.peak,
        "host": estimate.host.total,
        "leastMemory": memory_for(advisor.least(leanest).peak, device),
        "fits": advisor.fits(estimate) if known else None,
        "fitsOnHost": advisor.fits_on_host(estimate),
        "fewestRanks": advisor.fewest_ranks(leanest) if known and device.is_gpu else None,
    }


def _longest_fitting(job: JobConfig, configs: Configs, advisor: Advisor, parallel: ParallelConfig) -> LongestFitting:
    most = pair_tokens(job.spec, configs.context or configs.most_tokens())
    tokens = longest_pair(advisor, parallel, most)
    return {"tokens": tokens, "maxLength": tokens and sequence_length(job.spec, tokens), "isContext": tokens == most}


def _other_settings(advisor: Advisor, parallel: ParallelConfig, needs_ranks: bool) -> OtherSettings | None:
    """More ranks are worth naming only with `needs_ranks`: if they would not help without sharing rows."""
    found = with_other_settings(advisor, parallel) or (on_more_ranks(advisor, parallel) if needs_ranks else None)
    if not found:
        return None
    settings = changes(advisor, parallel, found)
    return {"settings": settings, "ranks": found.parallel.ranks, "peak": found.peak, "host": found.host.total}


def _lengths(job: JobConfig, configs: Configs, *, reads_data: bool, tokens: int | None) -> Lengths:
    if tokens:
        return asked_for(job, tokens)
    return of_the_data(job, configs) if reads_data else allowed(job, configs, "It was not asked for.")


def report(
    job: JobConfig, gpu_memory: int | None, *, reads_data: bool = False, tokens: int | None = None
) -> PlanReport:
    """Estimates the job with its own ZeRO settings, and with each of the other choices.

    With `tokens`, it is for pairs that have so many in their prompt and answers, whatever the data has.
    """
    spec, (device, memory, origin) = job.spec, hardware(job, gpu_memory)
    configs = Configs(Sources(job, Alone(), {}, only_configs=True))
    configs.check_rows_can_be_shared()
    lengths = _lengths(job, configs, reads_data=reads_data, tokens=tokens)
    estimator = Estimator(job, configs, device, lengths.pairs, lengths.all_prompt, lengths.longest)
    advisor, ranks = Advisor(job, estimator), spec.workers.replicas * job.resolved.processes_per_replica
    parallel = first_parallel_config(job, estimator, ranks, memory)
    run = advisor.least if memory is None else advisor.best
    own = run(parallel)
    choices = [_summary(advisor, run(choice), device) for choice in advisor.choices(parallel)]
    summary, smaller, other = _summary(advisor, own, device), None, None
    if memory and not advisor.fits_on_device(own):
        smaller = advisor.largest_that_fits(replace(parallel, recomputes=own.parallel.recomputes))
        other = _other_settings(advisor, parallel, needs_ranks=device.is_gpu and not summary["fewestRanks"])
    quantized = advisor.in_nf4(parallel) if memory and not advisor.fits(own) else None
    checkpoint, export = estimator.checkpoint_bytes(), estimator.export_bytes()
    return {
        "model": {"weights": estimator.counts.weights, "trained": sum(estimator.counts.trained)},
        "quantization": spec.model.quantization,
        "precision": device.precision,
        # The trainer's choice depends on the memory.
        "gradientCheckpointing": None if memory is None and advisor.may_recompute else own.parallel.recomputes,
        "layers": estimator.layers,
        "offloadActivations": parallel.offloads,
        "sequenceParallel": parallel.sp_size,
        "ranks": ranks,
        "ranksInPod": job.resolved.processes_per_replica,
        "device": {
            "isGpu": device.is_gpu,
            "memory": memory,
            "usable": memory and parallel.usable(device),
            "from": origin,
        },
        "hostLimit": memory_limit(job),
        "longestPair": lengths.pairs[0].tokens,
        "longestSequence": lengths.longest,
        "whyNoData": lengths.why_no_data,
        "askedPairTokens": tokens,
        "job": {
            **summary,
            "tokens": own.tokens,
            "smallerBudget": smaller.parallel.budget if smaller else None,
            "moments": {name: _parts(held) for name, held in own.moments.items()},
            "onHost": _parts(own.host),
        },
        "choices": choices,
        "lightest": next((choice["name"] for choice in choices if choice["fits"]), None),
        "longestFitting": _longest_fitting(job, configs, advisor, parallel) if memory and device.is_gpu else None,
        "forLongPairs": other,
        "withNf4": quantized and _summary(*quantized, device),
        # A new checkpoint is written before an old one goes.
        "disk": {
            "checkpoint": checkpoint,
            "export": export,
            "most": spec.checkpoint.keep * checkpoint + max(checkpoint, export),
        },
        "isRough": estimator.is_rough,
        "warnings": warnings(job, estimator, advisor, own),
    }
