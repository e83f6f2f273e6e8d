"""Checks the data and the models for `dpojob validate`, with the trainer's own code, and loads no weights."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import torch

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.reports.validate import Band, Counts, Lengths, SamplePart, Span, ValidateReport
from dpojob_api.spec.judge_roles import REWARD_MODELS
from dpojob_api.spec.locations import claim_of, is_s3
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.checkpoints.continuity import Outlook, conditions_of, keep_held_out_unseen, outlook
from dpojob_trainer.data.dataset import Dataset, load_dataset
from dpojob_trainer.data.example import Mask, Prompt
from dpojob_trainer.data.formats.messages import Template
from dpojob_trainer.data.prepare import Summary, prompt_room
from dpojob_trainer.data.prompts import load_prompts, refuse_answer_columns
from dpojob_trainer.data.reader import Reader, Tally
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.data.sources.origin import locate
from dpojob_trainer.destination.fingerprint import identifying_locations
from dpojob_trainer.destination.identity import POLICY_FIELDS
from dpojob_trainer.hub.access import check_without_creating
from dpojob_trainer.logprobs.obstacles import check_rows_can_be_shared
from dpojob_trainer.model.load import check_tokens
from dpojob_trainer.model.loader import REFERENCE, ModelLoader
from dpojob_trainer.model.policy import adapt_skeleton
from dpojob_trainer.model.reward import RewardSource
from dpojob_trainer.model.source import Sources
from dpojob_trainer.objectives.choice import choose_objective
from dpojob_trainer.reference.check import ReferenceCheck
from dpojob_trainer.runtime.diagnosis import diagnose
from dpojob_trainer.runtime.ranks import Alone

_OUT_OF_REACH = (Reason.DOWNLOAD_FAILED, Reason.UPLOAD_FAILED, Reason.STORAGE_ERROR)
_SHORTEST_BIN = 16
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE")


def _lengths(summary: Summary, limit: int) -> Lengths:
    lengths = sorted(summary.lengths.items())
    below = list(itertools.accumulate(count for _, count in lengths))

    def reached_by(share: float) -> int:
        return next(length for (length, _), count in zip(lengths, below, strict=True) if count >= share * below[-1])

    shortest, longest = lengths[0][0], lengths[-1][0]
    edges = sorted({0, limit, *(_SHORTEST_BIN << power for power in range(32))})
    histogram: list[Band] = [
        {"from": low + 1, "to": high, "rows": sum(count for length, count in lengths if low < length <= high)}
        for low, high in itertools.pairwise(edges)
        if high >= shortest and low < longest
    ]
    return {"median": reached_by(0.5), "p95": reached_by(0.95), "longest": longest, "histogram": histogram}


def _sample(item: Any, tokenizer: Any) -> dict[str, SamplePart]:
    def decoded(ids: Iterable[int]) -> str:
        return str(tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def spans(ids: Sequence[int], mask: Mask) -> Iterator[Span]:
        end = shown = 0
        for scored, run in itertools.groupby(mask):
            end += len(list(run))
            # Decoded from the start, because SentencePiece drops the space before a text's first word.
            text = decoded(ids[:end])
            yield {"text": text[shown:], "scored": bool(scored)}
            shown = len(text)

    prompt = item.ids if isinstance(item, Prompt) else item.prompt
    sample: dict[str, SamplePart] = {"prompt": {"text": decoded(prompt), "ids": list(prompt), "scored": False}}
    answers = [] if isinstance(item, Prompt) else list(item.with_masks())
    for name, (ids, given) in zip(("chosen", "rejected") if answers[1:] else ["completion"], answers, strict=False):
        mask = given or [True] * len(ids)
        sample[name] = {
            "text": decoded(ids),
            "ids": list(ids),
            "scored": True,
            "scoredText": decoded(itertools.compress(ids, mask)),
            "spans": list(spans(ids, mask)),
        }
    return sample


def _add_data(report: ValidateReport, job: JobConfig, data: Dataset[Any], tokenizer: Any, schedule: Schedule) -> None:
    """Adds what the tokenized data shows."""
    spec, summary, counts, cut = job.spec, data.summary, data.counts, data.summary.cut
    limit = prompt_room(spec, summary.max_length) if spec.online else summary.max_length
    report["files"], report["layouts"] = summary.files, summary.layouts
    report["unusedColumns"], report["notes"] = summary.unused_columns, [*report.get("notes", ()), *summary.notes]
    report["data"] = cast(Counts, counts.to_json())
    report["steps"], report["lengths"] = schedule.steps, _lengths(summary, limit)
    report["cut"] = {"limit": limit, "prompts": cut["prompts"], "answers": cut["answers"], "tokens": cut["tokens"]}
    report["sample"], report["warnings"] = _sample(data.train[0], tokenizer), summary.warnings


def _add_rows(
    report: ValidateReport, job: JobConfig, fields: list[str], template: Template, ahead: Outlook | None
) -> None:
    """Adds what the rows show without a tokenizer."""
    is_earlier = bool(ahead and ahead.run.preparation.by_earlier_rules)
    tally, origins = Tally(), [locate(job, field) for field in fields]
    for origin in origins:
        reader = Reader(job.spec, origin, template, tally, text_stays_plain=is_earlier)
        if not sum(map(len, reader.batches(lambda: None))):
            raise JobError(Reason.BAD_DATA, f"{origin.source}: no usable row. Dropped: {', '.join(tally.dropped)}.")
    report["files"] = [name for origin in origins for name in origin.files]
    report["layouts"], report["warnings"] = dict(tally.layouts), tally.warnings
    report["unusedColumns"] = tally.unused_columns
    report["data"] = {"rows": tally.rows, "dropped": dict(tally.dropped)}


def _examine_hub(job: JobConfig, report: ValidateReport, is_mounted: Callable[[str], bool]) -> None:
    workers = job.spec.workers
    in_secrets = workers.env_from or any(variable.value_from for variable in workers.env or ())
    if (in_secrets or workers.pod_template) and not os.environ.get("HF_TOKEN"):
        report["notChecked"].append("output.hub: its token is on the cluster. Set HF_TOKEN here.")
        return
    repository = check_without_creating(job, has_destination=False)
    if repository and repository.model_files():
        # Only the destination knows whether the model that is there is this run's own.
        if not is_mounted("output.destination"):
            return
        check_without_creating(job)
    report["checked"].append("hub")


def examine(job: JobConfig, report: ValidateReport) -> None:
    """Fills in the report, and lists in its "notChecked" what is out of reach. Raises JobError for what is wrong."""
    refuse_answer_columns(job.spec)
    locations, workers = job.spec.locations(), job.spec.workers
    in_secrets = (
        workers.env_from or workers.service_account_name or any(variable.value_from for variable in workers.env or ())
    )

    @cache
    def is_mounted(field: str) -> bool:
        if is_s3(locations.get(field, "")) and in_secrets and not os.environ.keys() & _KEYS:
            report["notChecked"].append(f"{field}: its keys are on the cluster. Set {' or '.join(_KEYS)} here.")
            return False
        claim = claim_of(locations.get(field, ""))
        if claim and claim not in job.volumes:
            report["notChecked"].append(f"{field}: pvc://{claim} is not here. Add --volume {claim}=DIR.")
        return not claim or claim in job.volumes

    @contextmanager
    def if_in_reach() -> Iterator[None]:
        try:
            yield
        except (JobError, OSError) as error:
            failure = diagnose(error)
            # This machine's keys and endpoint need not be the pods'.
            refused_here = in_secrets and failure.reason == Reason.BAD_SPEC and is_s3(failure.message)
            if failure.reason not in _OUT_OF_REACH and not refused_here:
                raise
            report["notChecked"].append(failure.message)

    if job.spec.output.hub:
        with if_in_reach():
            _examine_hub(job, report, is_mounted)
    start, reference_check, coordinator = None, None, Alone()
    if all(list(map(is_mounted, POLICY_FIELDS))):
        with if_in_reach():
            start = ModelLoader(job, Sources(job, coordinator, {}))
            report["checked"].append("tokenizer")
            report["notes"] = start.notes()
            check_rows_can_be_shared(start)
            if job.spec.lora or start.adapter:
                adapt_skeleton(start, start.build_meta(torch.float32))
    if REFERENCE in locations and is_mounted(REFERENCE):
        with if_in_reach():
            reference = ModelLoader(job, Sources(job, coordinator, {}), REFERENCE, lazy=True)
            reference_check = ReferenceCheck(reference, start) if start else None
    for field in [field for field in REWARD_MODELS if field in locations and is_mounted(field)]:
        with if_in_reach():
            reward = RewardSource(Sources(job, coordinator, {}), field)
            reward.tokenizer()
            # An adapter's modules must be in its base.
            reward.skeleton(torch.float32)
            report["checked"] += {"reward model"} - set(report["checked"])
    fields = [field for field in job.spec.data.files() if is_mounted(f"{field}.source")]
    ahead, training = None, job.spec.training
    # A checkpoint is compared with all that the job reads, so all of it must be here.
    if training.resume_from and all(map(is_mounted, sorted(identifying_locations(job)))):
        with if_in_reach():
            ahead = outlook(job)
            report["checked"].append("checkpoint")
    elif not training.resume_from and all(map(is_mounted, POLICY_FIELDS)) and len(fields) == len(job.spec.data.files()):
        with if_in_reach():
            ahead = outlook(job)
    origin = ahead.run.origin if ahead else None
    if training.max_steps:
        Schedule(1, training, None, origin).check()
    with if_in_reach():
        if start and len(fields) == len(job.spec.data.files()):
            conditions = conditions_of(ahead.run, start.conditions) if ahead else start.conditions
            load = load_prompts if job.spec.online else load_dataset
            data: Dataset[Any] = load(job, start.tokenizer, None, conditions)
            choose_objective(job.spec, data.summary)
            if ahead:
                _, data = keep_held_out_unseen(job, ahead.run, data, ahead.checkpoint)
            schedule = Schedule(data.order, training, job.resolved.epochs, origin)
            _add_data(report, job, data, start.tokenizer, schedule)
            report["checked"].append("data")
            if origin or not training.resume_from:
                schedule.check()
            check_tokens(start.source, start.config, data)
            if reference_check:
                reference_check.check_data(data)
                report["checked"].append("reference")
        elif fields:
            template = start.tokenizer.chat_template if start else job.spec.model.chat_template
            _add_rows(report, job, fields, Template(template, known=bool(start or template)), ahead)
            report["checked"].append("rows")
            report["notChecked"].append("Lengths, truncation and the final counts need the tokenizer and all the data.")
