"""Tries, before step 1, whatever could fail later. Its cost does not grow with the run, and it changes nothing."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import OUT_OF_MEMORY_REMEDY, JobError, Reason
from dpojob_trainer.checkpoints.store import Store
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.microbatches import largest_micro_batch
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.step_log import StepLog
from dpojob_trainer.destination.unfit import refusing_if_unfit, unfit
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.export.exporter import Exporter
from dpojob_trainer.logprobs.obstacles import one_of, sharing_sizes
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.objectives.base import Objective
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.diagnosis import diagnose
from dpojob_trainer.storage import errors


def _next_attempt_needs_less(context: RankContext, engine: Engine, *, backward: bool) -> bool:
    """Whether the next attempt would need less memory for a single pair, which cannot be split.

    After a shortage, the weights stay sharded and activations are recomputed.
    """
    is_unset = context.job.spec.training.gradient_checkpointing is None
    keeps_by_choice = is_unset and (not context.budget.gradient_checkpointing or context.budget.kept_layers > 0)
    would_recompute = backward and keeps_by_choice and engine.model.supports_gradient_checkpointing
    return would_recompute or (engine.stays_gathered and dist.get_world_size() > 1)


def _for_a_long_pair(context: RankContext, engine: Engine, *, backward: bool) -> str:
    """The settings that the job does not have yet, and with which a rank would hold less of one pair."""
    training, ranks, remedies = context.job.spec.training, context.coordinator.size, list[str]()
    if backward and engine.model.supports_gradient_checkpointing:
        if training.gradient_checkpointing is False:
            remedies.append("training.gradientCheckpointing: true")
        elif engine.device.is_gpu and not training.offload_activations:
            remedies.append("training.offloadActivations: true")
    is_packed = engine.attention.replacement is not None
    larger = [size for size in sharing_sizes(engine.model) if is_packed and size > training.ranks_for_a_row]
    if here := [size for size in larger if ranks % size == 0]:
        remedies.append(f"training.sequenceParallel: {one_of(here)}")
    elif larger:
        remedies.append(f"training.sequenceParallel: {larger[0]} on a multiple of {larger[0]} ranks")
    settings = f"Set {', or '.join(remedies)}. Or give" if remedies else "Give"
    return f"{settings} the job more memory. dpojob plan shows what fits, and with which data.maxLength."


@contextmanager
def _advising_on_one_pair(tokens: int, remedy: str) -> Iterator[None]:
    """Replaces the usual advice for a shortage, a smaller micro-batch, which cannot help."""
    try:
        yield
    except Exception as error:
        if (failure := diagnose(error)).reason != Reason.OUT_OF_MEMORY:
            raise
        cause = failure.message.removesuffix(OUT_OF_MEMORY_REMEDY).strip()
        message = f"The longest pair, of {tokens:,} tokens, does not fit even alone. {remedy} {cause}"
        raise JobError(Reason.OUT_OF_MEMORY, message) from error


def _largest_pass(context: RankContext, runner: ModelRunner, examples: Sequence[Example], *, backward: bool) -> int:
    """Runs the largest micro-batch that these examples can give, and returns a rank's tokens in it."""
    batch_size, engine, dims = context.job.spec.training.global_batch_size, runner.engine, runner.computer.dims
    batch = largest_micro_batch(examples, batch_size, dims.dp_size, runner.row_budget, runner.computer.cost)
    if len(batch) > 1:
        # Prompts that begin alike take less, and a step's may not.
        batch[-1] = replace(batch[-1], prompt=[int(batch[0].prompt[0] == 0), *batch[-1].prompt[1:]])
    tokens = math.ceil(runner.computer.cost(batch) / dims.sp_size)
    is_a_tree = len(batch[0].completions) > len(examples[0].completions)
    can_shrink = len(batch) > 1 or is_a_tree or _next_attempt_needs_less(context, engine, backward=backward)
    heartbeat.note(tokens=tokens if can_shrink else 0)
    advice = _advising_on_one_pair(batch[0].tokens, _for_a_long_pair(context, engine, backward=backward))
    with nullcontext() if can_shrink else advice, engine.resident_weights():
        logps = runner.run_one(batch, (lambda policy: policy.sum() * 0) if backward else None)
    if not logps.isfinite().all():
        remedy = "Use bf16 or fp32." if runner.engine.device.precision == "fp16" else "Check its weights."
        raise JobError(Reason.BAD_MODEL, f"Before any training, the model gives scores that are not finite. {remedy}")
    return tokens


def _try_a_log(job: JobConfig) -> None:
    log = StepLog(job, name := claim.draft_name(job, "log"))
    log.rewind(0)
    for step in (1, 2):
        log.add(step, "train", {})
        log.flush()
    if len(log.lines(2)) != 2:
        raise unfit(job, "lines that were added to a file are not in it")
    claim.destination(job).remove(name)


def rehearse(
    context: RankContext,
    runner: ModelRunner,
    exporter: Exporter,
    store: Store,
    data: Dataset[Example],
    objective: Objective,
    checkpoint_bytes: int,
) -> None:
    """Tries a checkpoint, a log, an export, the largest passes, and an optimizer step at a rate of zero."""
    engine = runner.engine
    with refusing_if_unfit(context.job):
        store.rehearse(checkpoint_bytes)
        context.coordinator.run_on_leader(lambda: _try_a_log(context.job))
        exporter.rehearse()
    errors.REHEARSED.set()
    with torch.random.fork_rng([engine.device.where] if engine.device.is_gpu else []):
        tokens = _largest_pass(context, runner, objective.in_backward_passes(data.train), backward=True)
    engine.step(rate=0)
    engine.optimizer.clear(engine.weights.masters)
    if data.eval:
        with engine.evaluating():
            _largest_pass(context, runner, objective.to_score(data.eval), backward=False)
    # What has fitted once may fit again, so from here on even a single pair is worth another attempt.
    heartbeat.note(tokens=tokens)
