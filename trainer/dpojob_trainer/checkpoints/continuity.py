"""Carries a run's data over to its later attempts and to its successors: the same tokens, and no trained row held out.

For each source of training data, a run records which of its rows the weights have learned from, as the digest of the
training split. Rows that `data.evalFraction` holds out are evaluated only if that is the digest of today's split.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from safetensors.torch import load

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.locations import claim_of, is_s3
from dpojob_trainer.checkpoints.resume_from import Parent, open_parent
from dpojob_trainer.checkpoints.store import Stored
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.errors import Drop
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.fingerprint import identifying_locations
from dpojob_trainer.destination.identity import Run, identify, of_training_data, read_run
from dpojob_trainer.destination.manifest import REF_LOGPS, Damaged, read_manifest, stored_checkpoints

ANY_ROW = "any"
"""In place of a split's digest: the weights may have learned from any row of the source."""

_TRAIN_DIGEST_LENGTH = 64
_REMEDY = "give rows that it has never seen in data.eval, in place of data.evalFraction."
_MAY_OVERLAP = (
    "The checkpoint in training.resumeFrom was trained on other files. If this job's have some of the same rows, "
    f"data.evalFraction may hold those out. In that case, {_REMEDY}"
)


def conditions_of(run: Run, model: Conditions) -> Conditions:
    """The model's conditions, with those that the run has recorded."""
    kept = run.preparation
    return replace(
        model,
        # At inference a template is told the local time, with no zone.
        now=kept.time and kept.time.replace(tzinfo=None),
        default_max_length=kept.default_max_length,
        by_earlier_rules=kept.by_earlier_rules,
        split_seed=run.split_seed,
    )


def _trained_on(checkpoint: Stored | Parent, *, is_dated: bool) -> dict[str, str]:
    """What a checkpoint's weights have learned from, in the form of `Run.trained_on`."""
    if recorded := checkpoint.manifest.run.trained_on:
        return recorded
    # Formats 1 and 2 split by the prompts' tokens, and kept a digest only of the last attempt's. With the date in the
    # prompts, every attempt may have had another split. An online run in format 1 kept no digest at all.
    tokens = load(checkpoint.folder.read(REF_LOGPS)).get("tokens")
    (source,) = of_training_data(checkpoint.manifest.run.contents).values()
    if tokens is None or is_dated:
        return {source: ANY_ROW}
    return {source: bytes(tokens.tolist()).decode()[:_TRAIN_DIGEST_LENGTH]}


def _with_warning(data: Dataset[Any], warning: str) -> Dataset[Any]:
    return replace(data, summary=data.summary.model_copy(update={"warnings": [*data.summary.warnings, warning]}))


def _without_held_out(data: Dataset[Any], why: str) -> Dataset[Any]:
    dropped = dict(data.counts.dropped)
    dropped[Drop.ALSO_TRAINED.value] = dropped.get(Drop.ALSO_TRAINED.value, 0) + len(data.eval)
    sources = data.counts.sources and [source.model_copy(update={"eval": 0}) for source in data.counts.sources]
    counts = data.counts.model_copy(update={"eval": 0, "dropped": dropped, "sources": sources})
    warning = (
        f"The run has no evaluation: the checkpoint may have trained on the rows that data.evalFraction now holds out, "
        f"because {why}. To evaluate, {_REMEDY}"
    )
    # With another digest, nothing that was computed for the held-out rows is used.
    summary = data.summary.model_copy(update={"counts": counts, "digest": data.summary.train_digest})
    return _with_warning(replace(data, eval=[], eval_originals=[], counts=counts, summary=summary), warning)


def keep_held_out_unseen(
    job: JobConfig, run: Run, data: Dataset[Any], checkpoint: Stored | Parent | None
) -> tuple[Run, Dataset[Any]]:
    """The run with a record of what it trains on, and its data without held-out rows that may have been trained on."""
    sources, split = of_training_data(run.contents).values(), data.summary.train_digest
    # A finished run's export outlasts its checkpoints.
    exported = run.trained_on if run.finished else {}
    before = _trained_on(checkpoint, is_dated=data.summary.is_dated) if checkpoint else exported
    now = {source: split if before.get(source, split) == split else ANY_ROW for source in sources}
    if ANY_ROW in now.values() and job.spec.data.eval_fraction:
        of_a_mix = ", or with other sources" * bool(job.spec.data.mix)
        why = (
            "an earlier release split the rows, and its split cannot be reproduced"
            if run.preparation.by_earlier_rules
            else "it was trained on another split of the same data, or on other tokens of it" + of_a_mix
        )
        data = _without_held_out(data, why)
    elif before and now.keys() - before.keys() and job.spec.data.eval_fraction:
        data = _with_warning(data, _MAY_OVERLAP)
    return run.model_copy(update={"trained_on": before | now}), data


@dataclass(frozen=True)
class Outlook:
    """What a job would go on from, for the commands that do not run it."""

    run: Run
    checkpoint: Parent


def newest_checkpoint(job: JobConfig) -> Parent | None:
    """The newest checkpoint in the job's destination whose manifest can be read."""
    for folder in stored_checkpoints(claim.destination(job)):
        with suppress(Damaged):
            return Parent(folder, read_manifest(job, folder))
    return None


def _own_checkpoint(job: JobConfig) -> Outlook | None:
    """The job's own run with its newest checkpoint, if the destination is a folder on this machine that holds them."""
    claims = set(map(claim_of, (*identifying_locations(job).values(), job.spec.output.destination))) - {None}
    if is_s3(job.spec.output.destination) or not claims <= job.volumes.keys():
        return None
    # Whoever validates a job need not have the rights of its pods.
    with suppress(PermissionError):
        run = read_run(job, claim.destination(job))
        if run and not run.differences(identify(job)) and (checkpoint := newest_checkpoint(job)):
            return Outlook(run, checkpoint)
    return None


def outlook(job: JobConfig) -> Outlook | None:
    """The checkpoint that the job would start from, if any. All that the job reads must be in reach."""
    if own := _own_checkpoint(job):
        return own
    if not job.spec.training.resume_from or (parent := open_parent(job, run := identify(job))) is None:
        return None
    return Outlook(parent.carried_on_by(job, run.model_copy(update={"commits": parent.manifest.run.commits})), parent)
